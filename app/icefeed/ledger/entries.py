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
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.jvm import translated
from icefeed.tables.table import Table

COUNTS = ("rows_loaded", "rows_rejected", "rows_filtered")
UNTRACED = "untraced"
"""Of a loaded file, some of whose rows came before lineage was on."""
READ = (Outcome.LOADED, Outcome.EMPTY)

Narrowing = Callable[[DataFrame], DataFrame]

_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_NAMES = ("unknown_fields", "missing_fields")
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
        return FileResult(self.file, outcome, reason, amends_batch=self.batch)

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
    return rows.where((col("outcome") == Outcome.FAILED.value) | (col("rows_rejected") > 0))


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

    def named(self, hints: Iterable[str], names: Callable[[str], bool]) -> Narrowing:
        """To the paths that `names` picks of those that hold a hint."""
        with translated(f"read {self._ledger.name}"):
            rows = containing(hints)(self._ledger.rows().where(col("job") == self._job))
            found = rows.select("path", "path_key").distinct().toArrow()
        paths = zip(found["path"].to_pylist(), found["path_key"].to_pylist(), strict=True)
        return _with_keys([key for path, key in paths if names(_url(path, key))])

    def after(self, batch: int) -> list[Entry]:
        return self.collected(lambda: self.latest(lambda rows: rows.where(col("batch") > batch)))

    def set_aside(self, narrowed: Narrowing) -> list[Entry]:
        return self.collected(lambda: with_trouble(self.present(narrowed)))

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
        """Without the failures that other content at the same path has since made good."""
        is_read = col("outcome").isin([outcome.value for outcome in READ])
        is_of_rejects = (col("action") == "retry") & col("before").eqNullSafe(Outcome.LOADED.value)
        read_in = sql.when(is_read & ~is_of_rejects, col("batch")).otherwise(0)
        last_read = sql.max(read_in).over(Window.partitionBy("path_key"))
        rows = self._aged(narrowed).withColumn("last_read", last_read).where(col("age") == 1)
        is_failure = col("outcome").isin(Outcome.FAILED.value, Outcome.GONE.value)
        return rows.where(~is_failure | (col("batch") > col("last_read")))

    def collected(self, rows: Callable[[], DataFrame]) -> list[Entry]:
        with translated(f"read {self._ledger.name}"):
            times = (sql.unix_micros(name).alias(name) for name in ("modified_at", "recorded_at"))
            found = rows().select(*_COLUMNS, "error", "action", *COUNTS, *_NAMES, *times).toArrow()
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
    details: dict[str, Any] = {name: row[name] for name in COUNTS}
    details |= {name: tuple(row[name] or ()) for name in _NAMES}
    result = FileResult(file, Outcome(row["outcome"]), row["reason"], row["error"], **details)
    return Entry(row["batch"], result, row["action"], row["recorded_at"])
