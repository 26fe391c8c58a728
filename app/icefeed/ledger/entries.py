"""The latest entry for each version of some files."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.functions import col

from icefeed.ledger.keys import key_of
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.ledger.skips import EXISTING, REPEATS, UNCOMMITTED
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.frames import with_columns_of
from icefeed.tables.jvm import translated
from icefeed.tables.table import Table

COUNTS = ("rows_loaded", "rows_rejected", "rows_filtered")
UNTRACED = "untraced"
"""Of a loaded file, some of whose rows came before lineage was on."""
READ = (Outcome.LOADED, Outcome.EMPTY)

Narrowing = Callable[[DataFrame], DataFrame]

_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_LISTS = ("unknown_fields", "missing_fields", "notes")
_TEXTS = ("detected", "checksum")
_COLUMNS = ("batch", "path", "path_key", "etag", "size", "version_id", "outcome", "reason")


@dataclass(frozen=True)
class Entry:
    batch: int
    result: FileResult
    action: str = "load"
    recorded_micros: int = 0

    @property
    def file(self) -> SourceFile:
        return self.result.file

    @property
    def stands(self) -> bool:
        """Whether the table shows this version, or is meant to lack it."""
        return self.result.outcome in (*READ, Outcome.UNDONE, Outcome.ADOPTED)

    def superseded(self, outcome: Outcome, reason: str | None = None) -> FileResult:
        checksum = self.result.checksum
        return FileResult(self.file, outcome, reason, checksum=checksum, amends_batch=self.batch)

    def in_place_of(self, other: "Entry") -> FileResult:
        return replace(self.result, amends_batch=other.batch)


def superseding(results: Sequence[FileResult], earlier: Sequence[Entry]) -> list[FileResult]:
    """The ledger's rows for `results`, where each that was read takes the place of its path's."""
    read = {r.file.url for r in results if r.outcome in READ}
    old = {entry.file.identity: entry for entry in earlier if entry.file.url in read}
    rows = []
    for result in results:
        same = old.pop(result.file.identity, None)
        rows.append(replace(result, amends_batch=same.batch) if same else result)
    return rows + [entry.superseded(Outcome.REPLACED) for entry in old.values() if entry.stands]


def among(urls: Iterable[str]) -> Narrowing:
    return _with_keys(set(map(key_of, urls)))


def _with_keys(path_keys: Collection[bytes]) -> Narrowing:
    keys = pa.table({"path_key": pa.array(path_keys, pa.binary())})

    def narrowed(rows: DataFrame) -> DataFrame:
        return rows.join(rows.sparkSession.createDataFrame(keys), "path_key", "left_semi")

    return narrowed if len(keys) else lambda rows: rows.limit(0)


def containing(texts: Iterable[str]) -> Narrowing:
    """To the files that have one of these in their path."""
    wanted: Column = reduce(or_, (col("path").contains(text) for text in texts))
    return lambda rows: rows.where(wanted)


def with_trouble(rows: DataFrame) -> DataFrame:
    """To the files that failed or have rejects."""
    return rows.where(_has_trouble())


def _has_trouble() -> Column:
    return (col("outcome") == Outcome.FAILED.value) | (col("rows_rejected") > 0)


def left_out(rows: DataFrame) -> DataFrame:
    """To the files that have no rows in the table, though they may hold some."""
    outcomes = (Outcome.FAILED, Outcome.GONE, Outcome.SKIPPED)
    return rows.where(col("outcome").isin(*map(str, outcomes)) & ~col("reason").isin(*REPEATS))


def everything(rows: DataFrame) -> DataFrame:
    return rows


class Entries:
    """As of the batch `last`."""

    def __init__(self, ledger: Table, job: str, last: int, void: Collection[int]) -> None:
        self.last = last
        self.void = void
        self.landed = (col("job") == job) & (col("batch") <= last)
        """Picks this job's rows that count, in the rejects too."""
        if void:
            self.landed &= ~col("batch").isin(sorted(void))
        self._job = job
        self._ledger = ledger

    def of_paths(self, urls: Iterable[str]) -> list[Entry]:
        return self.collected(lambda: self.latest(among(urls)))

    def containing(self, texts: Iterable[str]) -> list[Entry]:
        return self.collected(lambda: self.latest(containing(texts)))

    def named(
        self, hints: Iterable[str], picked: Callable[[Collection[str]], set[str]]
    ) -> Narrowing:
        """To the paths that are picked of those that hold a hint."""
        with translated(f"read {self._ledger.name}"):
            rows = containing(hints)(self._ledger.rows().where(col("job") == self._job))
            found = rows.select("path", "path_key").distinct().toArrow()
        paths = zip(found["path"].to_pylist(), found["path_key"].to_pylist(), strict=True)
        return among(picked({_url(path, key) for path, key in paths}))

    def after(self, batch: int) -> list[Entry]:
        return self.collected(lambda: self.latest(lambda rows: rows.where(col("batch") > batch)))

    def retriable(self, narrowed: Narrowing, with_existing: bool) -> list[Entry]:
        """With rejects, failed or skipped. Files that were there at the start may be millions."""
        kept_out = [*REPEATS, UNCOMMITTED, *[EXISTING] * (not with_existing)]
        is_skip = (col("outcome") == Outcome.SKIPPED.value) & ~col("reason").isin(kept_out)
        return self.collected(lambda: self.present(narrowed).where(is_skip | _has_trouble()))

    def uncommitted(self) -> list[Entry]:
        return self.collected(lambda: self.present(everything).where(col("reason") == UNCOMMITTED))

    def newest_loaded_micros(self) -> int:
        """The time of the newest file, as far as that had come when it loaded."""
        with translated(f"read {self._ledger.name}"):
            rows = self._ledger.rows().where(self.landed & (col("rows_loaded") > 0))
            newest = sql.max(sql.unix_micros(sql.least("modified_at", "recorded_at")))
            return int(rows.agg(newest).collect()[0][0] or 0)

    def history(self, narrowed: Narrowing) -> list[Entry]:
        """Every entry, even of batches that are void or later than `last`."""
        is_own = (col("job") == self._job) & col("path").isNotNull()
        return self.collected(lambda: narrowed(self._ledger.rows().where(is_own)))

    def latest(self, narrowed: Narrowing) -> DataFrame:
        return self._aged(narrowed).where(col("age") == 1)

    def _aged(self, narrowed: Narrowing) -> DataFrame:
        newest_first = Window.partitionBy("path_key", "version_key").orderBy(col("batch").desc())
        rows = narrowed(self._ledger.rows().where(self.landed & col("path").isNotNull()))
        age, before = sql.row_number(), sql.lead("outcome")
        return rows.withColumns(
            {"age": age.over(newest_first), "before": before.over(newest_first)}
        )

    def present(self, narrowed: Narrowing) -> DataFrame:
        """Without what was left out, where other content at its path has since been read."""
        is_read = col("outcome").isin([outcome.value for outcome in READ])
        is_of_rejects = (col("action") == "retry") & col("before").eqNullSafe(Outcome.LOADED.value)
        read_in = sql.when(is_read & ~is_of_rejects, col("batch")).otherwise(0)
        last_read = sql.max(read_in).over(Window.partitionBy("path_key"))
        rows = self._aged(narrowed).withColumn("last_read", last_read).where(col("age") == 1)
        is_failure = col("outcome").isin(
            Outcome.FAILED.value, Outcome.GONE.value, Outcome.SKIPPED.value
        )
        return rows.where(~is_failure | (col("batch") > col("last_read")))

    def collected(self, rows: Callable[[], DataFrame]) -> list[Entry]:
        with translated(f"read {self._ledger.name}"):
            times = (sql.unix_micros(name).alias(name) for name in ("modified_at", "recorded_at"))
            columns = (*_COLUMNS, "error", "action", *COUNTS, *_LISTS, *_TEXTS)
            found = with_columns_of(LEDGER_SCHEMA, rows()).select(*columns, *times).toArrow()
        entries = map(_entry, found.to_pylist())
        return sorted(entries, key=lambda entry: (entry.batch, entry.file.url))


def _url(path: str, path_key: bytes) -> str:
    """A local name that is not UTF-8 is stored spelled out."""
    if key_of(path) == path_key:
        return path
    return _ESCAPED_BYTE.sub(lambda escape: chr(int(escape[1], 16)), path)


def _entry(row: dict[str, Any]) -> Entry:
    url = _url(row["path"], row["path_key"])
    file = SourceFile(url, row["size"], row["modified_at"], row["etag"], row["version_id"])
    details: dict[str, Any] = {name: row[name] for name in (*COUNTS, *_TEXTS)}
    details |= {name: tuple(row[name] or ()) for name in _LISTS}
    result = FileResult(file, Outcome(row["outcome"]), row["reason"], row["error"], **details)
    return Entry(row["batch"], result, row["action"], row["recorded_at"])
