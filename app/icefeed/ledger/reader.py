"""Reads one job's rows of the ledger."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import IcefeedError
from icefeed.ledger.keys import KEY_COLUMNS
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.schema.types import Struct, plain_arrow
from icefeed.tables.table import Table, Where

PAGE_FILES = 1_000_000


def read(table: Table, schema: Struct, columns: Sequence[str], where: Where) -> pa.Table:
    """At once, from a table of icefeed's own schema."""
    fields = tuple(schema.by_name[name] for name in columns)
    none = pa.schema(plain_arrow(Struct(fields))).empty_table()
    return pa.concat_tables([none, *table.scan(fields, where)]) if all(where.values()) else none


class LedgerReader:
    """It knows nothing of which batches count."""

    def __init__(self, table: Table, job: str) -> None:
        self.table = table
        self.job = job

    def rows(self, columns: Sequence[str], **where: Collection[Any]) -> pa.Table:
        return read(self.table, LEDGER_SCHEMA, columns, {"job": [self.job], **where})

    def batches(self, first: int, last: int) -> tuple[dict[int, int], set[int]]:
        """Each batch's number of rows, and the void batches, as told by those after them."""
        sizes, void = Counter[int](), set()
        fields = [LEDGER_SCHEMA.by_name[name] for name in ("batch", "previous_void")]
        for page in self.table.scan(fields, {"job": [self.job], "batch": range(first, last + 1)}):
            groups = page.group_by(page.column_names, use_threads=False)
            for row in groups.aggregate([([], "count_all")]).to_pylist():
                sizes[row["batch"]] += row["count_all"]
                void |= {row["batch"] - 1} if row["previous_void"] else set()
        return dict(sorted(sizes.items())), void

    def keys(self, sizes: Mapping[int, int], void: Collection[int] = ()) -> Iterator[pa.Table]:
        """The outcome, reason and keys of these batches' files, in pages of whole batches."""
        columns = ("batch", "outcome", "reason", "modified_at", *KEY_COLUMNS)
        for batches in _pages(sizes):
            yield of_files(self.rows(columns, batch=batches), void)

    def record(self, batch: int) -> dict[str, Any]:
        """The columns that all rows of a batch share."""
        rows = self.rows(("previous_void", "source", "job_state", "attempt"), batch=[batch])
        if not rows:
            raise IcefeedError(
                f"Batch {batch} is missing from {self.table.name}. Start the job again."
            )
        return dict(rows[:1].to_pylist()[0])


def of_files(rows: pa.Table, void: Collection[int]) -> pa.Table:
    """Without the one row of a batch that had no file."""
    is_void = pc.is_in(rows["batch"], pa.array(void, pa.int64()))
    return rows.filter(pc.and_not(rows["path_key"].is_valid(), is_void))


def _pages(sizes: Mapping[int, int]) -> Iterator[range]:
    first, files = min(sizes, default=0), 0
    for number, size in sizes.items():
        if files and files + size > PAGE_FILES:
            yield range(first, number)
            first, files = number, 0
        files += size
    yield range(first, max(sizes, default=-1) + 1)
