"""Reads one job's rows of the ledger."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import col, count, pmod, unix_micros, xxhash64

from icefeed.errors import IcefeedError
from icefeed.ledger.keys import KEY_COLUMNS
from icefeed.staging.receipts import Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.jvm import translated
from icefeed.tables.table import Table

# Spark holds a whole result in the driver's heap.
PAGE_FILES = 1_000_000
_RECENT_BATCHES = 1000


class LedgerQueries:
    def __init__(self, table: Table, job: str) -> None:
        self._table = table
        self._job = job
        self._attempt = f"read {table.name}"

    def batches(self, first: int, last: int) -> tuple[dict[int, int], set[int]]:
        """Each batch's number of files, and the void batches, as told by those after them."""
        with translated(self._attempt):
            groups = self._rows(first, last).groupBy("batch", "previous_void")
            counts = groups.agg(count("path_key")).toArrow()
        numbers, previous_void, sizes = (column.to_pylist() for column in counts.columns)
        void = {
            number - 1 for number, is_void in zip(numbers, previous_void, strict=True) if is_void
        }
        return dict(sorted(zip(numbers, sizes, strict=True))), void

    def keys(self, sizes: Mapping[int, int], void: Collection[int] = ()) -> Iterator[pa.Table]:
        """The outcome, reason and keys of these batches' files, in pages."""
        for first, last, slices in _pages(sizes):
            for slice_ in range(slices):
                with translated(self._attempt):
                    rows = self._rows(first, last).where(col("path_key").isNotNull())
                    if left_out := [number for number in void if first <= number <= last]:
                        rows = rows.where(~col("batch").isin(left_out))
                    if slices > 1:
                        rows = rows.where(pmod(xxhash64("path_key"), slices) == slice_)
                    page = rows.select(
                        "batch", "outcome", "reason", "modified_at", *KEY_COLUMNS
                    ).toArrow()
                yield page

    def record(self, batch: int) -> dict[str, Any]:
        """The columns that all rows of a batch share, and whether it `amends` any entry."""
        with translated(self._attempt):
            shared = self._rows(batch, batch).groupBy("previous_void", "source", "job_state")
            row = shared.agg(count("amends_batch").alias("amends")).first()
        if row is None:
            raise IcefeedError(
                f"Batch {batch} is missing from {self._table.name}. Start the job again."
            )
        return row.asDict()

    def last_loaded(self, last: int, count: int) -> list[SourceFile]:
        """From recent batches."""
        with translated(self._attempt):
            rows = self._rows(last - _RECENT_BATCHES, last)
            rows = rows.where(col("outcome") == Outcome.LOADED.value)
            newest = rows.orderBy(col("batch").desc()).limit(count)
            found = newest.select("path", "size", unix_micros("modified_at"), "etag", "version_id")
            return [SourceFile(*row) for row in found.collect()]

    def _rows(self, first: int, last: int) -> DataFrame:
        return self._table.rows().where(
            (col("job") == self._job) & col("batch").between(first, last)
        )


def rejected_messages(rejects: Table, job: str, last: int, message_ids: Sequence[str]) -> set[str]:
    """A batch above `last` may yet be voided, so its rejects do not count."""
    with translated(f"read {rejects.name}"):
        rows = rejects.rows().where(
            (col("job") == job) & (col("kind") == "message") & (col("batch") <= last)
        )
        wanted = rows.sparkSession.createDataFrame(pa.table({"message_id": message_ids}))
        found = rows.select("message_id").join(wanted, "message_id", "left_semi").toArrow()
    return set(found["message_id"].to_pylist())


def _pages(sizes: Mapping[int, int]) -> Iterator[tuple[int, int, int]]:
    """Runs of batches that fit a page; one that is larger by itself is read in several slices."""
    run: list[int] = []
    files = 0
    for number, size in sizes.items():
        if run and files + size > PAGE_FILES:
            yield run[0], run[-1], math.ceil(files / PAGE_FILES)
            run, files = [], 0
        run.append(number)
        files += size
    if run:
        yield run[0], run[-1], math.ceil(files / PAGE_FILES)
