"""Tables of text as chunks, once their file has shown how it writes numbers and dates.

CSV, text and workbooks differ only in how they cut their records into cells.
"""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.csv.conventions import Conventions, Doubts, Readings, Ways
from icefeed.formats.csv.header import UNNAMED
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Findings, Record, Reject
from icefeed.formats.rows.not_rows import (
    SECOND_HEADER,
    TOTAL,
    RowsAbove,
    count_total_rows,
    is_second_header,
    may_have_non_rows,
)
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.text import Cell
from icefeed.schema.types import STRING, Field, Struct

_Block = TypeVar("_Block")
_HELD_IN_MEMORY_BYTES = 32 * 1024**2


@dataclass(frozen=True)
class TextTable:
    batch: pa.RecordBatch
    record: Callable[[int], Record]
    refused: list[Reject]
    passed_over: Sequence[tuple[NoteKind, int]] = ()
    """The kind and the line of each row that is neither."""
    exact: dict[str, pa.Array] = field(default_factory=dict)
    """Cells that had a type, which say nothing of how text is written. They are null in `batch`."""
    faults: Doubts = field(default_factory=dict)

    @property
    def texts(self) -> dict[str, pa.Array]:
        """Each column with its typed cells among the others."""
        columns = dict(zip(self.batch.schema.names, self.batch.columns, strict=True))
        return columns | {n: pc.coalesce(exact, columns[n]) for n, exact in self.exact.items()}

    def refusing(self, position: int, cause: BadRow) -> "TextTable":
        """The table with that row among the refused."""
        kept = np.delete(np.arange(self.batch.num_rows), position)
        faults = self.faults.items()
        return replace(
            self,
            batch=self.batch.take(kept),
            record=lambda at: self.record(at + (at >= position)),
            refused=[*self.refused, Reject(self.record(position), cause)],
            exact={name: cells.take(kept) for name, cells in self.exact.items()},
            faults={at - (at > position): cells for at, cells in faults if at != position},
        )


def settled_chunks(
    blocks: Iterator[_Block],
    table_of: Callable[[_Block], TextTable],
    conventions: Conventions,
    found: Findings,
) -> Iterator[Chunk]:
    """From a value in doubt on, the blocks wait until their file has shown how to read it."""
    passed_over: Counter[NoteKind] = Counter()
    first_lines: dict[str, int] = {}
    in_doubt: set[str] = set()
    block, held, is_first = next(blocks, None), 0, True
    ways: Ways = {}

    def only_rows(block: _Block, is_first: bool, is_last: bool) -> TextTable:
        has_header = is_first and found.header is not None
        return _only_rows(table_of(block), conventions, has_header, is_first, is_last)

    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as spool:
        while block is not None:
            following = next(blocks, None)
            table = only_rows(block, is_first, following is None)
            for kind, line in table.passed_over:
                passed_over[kind] += 1
                first_lines.setdefault(kind, line)
            readings = conventions.readings(table.batch)
            if following or not is_first or not conventions.are_plain(readings):
                conventions.observe(table.batch, readings)
            in_doubt |= {name for name, column in readings.items() if column.in_doubt.any()}
            if following and conventions.unsettled(in_doubt):
                pickle.dump((block, is_first, False), spool)
                held += 1
            else:
                ways = conventions.ways()
                conventions.use(ways, in_doubt)
                spool.seek(0)
                for earlier in (only_rows(*pickle.load(spool)) for _ in range(held)):
                    yield chunk_of(earlier, conventions, ways)
                held = spool.seek(0)
                yield chunk_of(table, conventions, ways, readings)
            block, is_first = following, False
    found.detect(ways={name: way for name, way in ways.items() if way})
    for name, way in ways.items():
        if way and conventions.is_news(name, way):
            kind = NoteKind.DECIMAL_MARK if way in ".," else NoteKind.DATE_ORDER
            found.note(kind, f'"{way}" in {name}')
    for kind, count in passed_over.items():
        found.note(kind, f"{count:,}, from line {first_lines[kind]:,}")


def _only_rows(
    table: TextTable, conventions: Conventions, has_header: bool, is_first: bool, is_last: bool
) -> TextTable:
    """Refuses a second row of the header, and a total. A database writes neither."""
    options = conventions.options
    if not may_have_non_rows(options):
        return table
    above = RowsAbove.SOME if table.refused else RowsAbove.ALL
    if has_header and table.batch.num_rows and is_second_header(table.texts, conventions.fields):
        table = table.refusing(0, SECOND_HEADER)
    if not (is_last and table.batch.num_rows and options.trailer is None):
        return table
    count = count_total_rows(table.texts, above if is_first else RowsAbove.LAST)
    if not count:
        return table
    for _ in range(count):
        table = table.refusing(table.batch.num_rows - 1, TOTAL)
    # Short lines of its footer are refused already, for a cause that `retry` could remove.
    line = table.refused[-1].record.line
    refused = []
    for reject in table.refused:
        is_footer = reject.record.line > line and reject.cause.code == RejectCode.CELL_COUNT
        refused.append(Reject(reject.record, TOTAL) if is_footer else reject)
    return replace(table, refused=refused)


def chunk_of(
    table: TextTable, conventions: Conventions, ways: Ways, readings: Readings | None = None
) -> Chunk:
    readings = conventions.readings(table.batch) if readings is None else readings
    batch, doubts = conventions.applied(table.batch, readings, ways)
    for name, exact in table.exact.items():
        at = batch.schema.get_field_index(name)
        batch = batch.set_column(at, name, pc.coalesce(exact, batch[at]))
    columns = cache(batch.to_pydict)

    def values(position: int) -> dict[str, Any]:
        texts = {name: column[position] for name, column in columns().items()}
        cells = {name: None if text is None else Cell(text) for name, text in texts.items()}
        return cells | doubts.get(position, {}) | table.faults.get(position, {})

    is_plain = not (doubts or table.faults)
    return Chunk(batch.num_rows, batch if is_plain else None, table.record, values, table.refused)


def named_columns(names: Sequence[str], schema: Struct | None) -> Struct:
    """One without a name only counts if the schema asks for it."""
    return Struct(
        tuple(
            Field(n, STRING)
            for n in names
            if not UNNAMED.fullmatch(n) or (schema and schema.reads(n))
        )
    )
