"""The latest entry for each version of some files, for batches that take rows back."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql.functions import col, row_number, unix_micros

from icefeed.ledger.keys import key_of
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.jvm import translated
from icefeed.tables.table import Table

_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_COUNTS = ("rows_loaded", "rows_rejected", "rows_filtered")


@dataclass(frozen=True)
class Entry:
    batch: int
    result: FileResult

    @property
    def file(self) -> SourceFile:
        return self.result.file

    @property
    def stands(self) -> bool:
        """Whether the table shows this version, or is meant to lack it."""
        return self.result.outcome in (
            Outcome.LOADED,
            Outcome.EMPTY,
            Outcome.UNDONE,
            Outcome.ADOPTED,
        )

    def superseded(self, outcome: Outcome, reason: str | None = None) -> FileResult:
        return FileResult(self.file, outcome, reason, amends_batch=self.batch)

    def in_place_of(self, other: "Entry") -> FileResult:
        return replace(self.result, amends_batch=other.batch)


def superseding(results: Sequence[FileResult], earlier: Sequence[Entry]) -> list[FileResult]:
    """The ledger's rows for `results`, where each that was read takes the place of its path's."""
    read = {r.file.url for r in results if r.outcome in (Outcome.LOADED, Outcome.EMPTY)}
    old = {entry.file.identity: entry for entry in earlier if entry.file.url in read}
    rows = []
    for result in results:
        same = old.pop(result.file.identity, None)
        rows.append(replace(result, amends_batch=same.batch) if same else result)
    return rows + [entry.superseded(Outcome.REPLACED) for entry in old.values() if entry.stands]


class Entries:
    """As of the batch `last`."""

    def __init__(self, ledger: Table, job: str, last: int, void: Collection[int]) -> None:
        self._ledger = ledger
        self._landed = (col("job") == job) & (col("batch") <= last) & col("path").isNotNull()
        if void:
            self._landed &= ~col("batch").isin(sorted(void))

    def of_paths(self, urls: Iterable[str]) -> list[Entry]:
        keys = pa.table({"path_key": pa.array(set(map(key_of, urls)), pa.binary())})

        def among(rows: DataFrame) -> DataFrame:
            return rows.join(rows.sparkSession.createDataFrame(keys), "path_key", "left_semi")

        return self._latest(among) if len(keys) else []

    def containing(self, texts: Iterable[str]) -> list[Entry]:
        """Of the files that have one of these in their path."""
        wanted: Column = reduce(or_, (col("path").contains(text) for text in texts))
        return self._latest(lambda rows: rows.where(wanted))

    def after(self, batch: int) -> list[Entry]:
        return self._latest(lambda rows: rows.where(col("batch") > batch))

    def _latest(self, narrowed: Callable[[DataFrame], DataFrame]) -> list[Entry]:
        newest_first = Window.partitionBy("path_key", "version_key").orderBy(col("batch").desc())
        columns = ("batch", "path", "path_key", "etag", "size", "version_id", "outcome", "reason")
        with translated(f"read {self._ledger.name}"):
            rows = narrowed(self._ledger.rows().where(self._landed))
            latest = rows.withColumn("age", row_number().over(newest_first)).where(col("age") == 1)
            micros = unix_micros("modified_at").alias("micros")
            found = latest.select(*columns, *_COUNTS, micros).toArrow()
        entries = map(_entry, found.to_pylist())
        return sorted(entries, key=lambda entry: (entry.batch, entry.file.url))


def _entry(row: dict[str, Any]) -> Entry:
    url = row["path"]
    if key_of(url) != row["path_key"]:  # A local name that is not UTF-8 is stored spelled out.
        url = _ESCAPED_BYTE.sub(lambda escape: chr(int(escape[1], 16)), url)
    file = SourceFile(url, row["size"], row["micros"], row["etag"], row["version_id"])
    counts = {name: row[name] for name in _COUNTS}
    return Entry(row["batch"], FileResult(file, Outcome(row["outcome"]), row["reason"], **counts))
