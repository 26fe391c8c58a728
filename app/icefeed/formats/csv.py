"""CSV, as columns of text under names that the schema knows."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.csv_conventions import Conventions
from icefeed.formats.csv_header import Columns, Names, match_columns
from icefeed.formats.csv_layout import HEAD_BYTES, find_layout, is_shown_by
from icefeed.formats.csv_records import Block, line_count, record_blocks, without_trailer
from icefeed.formats.csv_table import Table, Tabulator
from icefeed.formats.plan import Chunk, Findings, FormatOptions
from icefeed.schema.text import Cell
from icefeed.schema.types import STRING, Field, Struct

# Rows wait this long for a value that shows how the file writes its numbers and dates.
_MOST_HELD_BYTES = 64 * 1024**2
NULL_WORDS = ("NULL", "null", "\\N")
_UNNAMED = re.compile(r"_c\d+")


class CsvReader:
    def __init__(self, options: FormatOptions, schema: Struct | None, keeps_unknown: bool) -> None:
        self._options = options
        self._schema = schema
        self._keeps_unknown = keeps_unknown or schema is None
        self._names = lru_cache(lambda from_path: Names(schema, from_path) if schema else None)

    def chunks(
        self, blocks: Iterator[bytes], from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        names = self._names(frozenset(from_path))
        records = self._records(blocks, names, found)
        for block in records:
            if started := self._columns(block, names, found):
                yield from self._rows(*started, records, found)
            elif block.refused:
                yield Chunk.of_refused(block.refused)

    def exact_batch(
        self, text: bytes, from_path: Collection[str], found: Findings
    ) -> pa.RecordBatch | None:
        """The rows below a header, if that alone decides how each of them is read."""
        names = self._names(frozenset(from_path))
        try:
            block = next(self._records(iter([text]), names, found))
            started = None if block.refused else self._columns(block, names, found)
        except BrokenFile:
            return None  # `chunks` meets the same fault.
        if not (started and names and found.header and text.startswith(found.header)):
            return None
        (columns, body), dialect = started, block.dialect
        if not is_shown_by(found.header, dialect, names) or any(map(_UNNAMED.match, columns.names)):
            return None
        tabulator = Tabulator(columns, found.header, self._is_wanted, self._options.is_ragged)
        if (batch := tabulator.ordinary_batch(body)) is None:
            return None
        fields = self._fields(columns)
        batch = self._with_nulls(batch, fields)
        conventions = Conventions(fields, self._options, dialect.delimiter)
        conventions.observe(batch)
        return None if conventions.has_work else batch

    def _records(
        self, blocks: Iterator[bytes], names: Names | None, found: Findings
    ) -> Iterator[Block]:
        options = self._options
        if options.trailer:
            blocks = without_trailer(blocks, options.trailer)
        head, blocks = streams.with_head(blocks, HEAD_BYTES)
        layout = find_layout(head, options, names)
        found.settings["csv.delimiter"] = layout.dialect.delimiter
        if layout.dialect.escape:
            found.settings["csv.escape"] = layout.dialect.escape
        if layout.title_rows:
            found.notes.add("has a title above its header, which is not loaded")
        first_line = 1 + line_count(head[: layout.start])
        return record_blocks(streams.after(blocks, layout.start), layout.dialect, first_line)

    def _columns(
        self, block: Block, names: Names | None, found: Findings
    ) -> tuple[Columns, Block] | None:
        """And the block without its header. None while there has been no row."""
        body = replace(block)
        first = body.pop_first()
        bad_start = block.refused and (not first or block.refused[0].record.line < first.line)
        if bad_start and self._options.header is not False:
            raise BrokenFile(f"in its first row, {block.refused[0].misfit.reason}")
        if first is None:
            return None
        columns = match_columns(block.dialect.cells(first.text), names, self._options)
        found.settings["header"] = columns.has_header
        found.header = first.text if columns.has_header else None
        found.present_fields.update(field.name for field in self._fields(columns).values())
        found.unknown_fields.update(name for name in columns.names if not self._is_wanted(name))
        return columns, body if columns.has_header else block

    def _rows(
        self, columns: Columns, first: Block, others: Iterator[Block], found: Findings
    ) -> Iterator[Chunk]:
        options, fields = self._options, self._fields(columns)
        tabulator = Tabulator(columns, found.header, self._is_wanted, options.is_ragged)
        conventions = Conventions(fields, options, first.dialect.delimiter)
        held: list[Table] = []
        block: Block | None = first
        while block is not None:
            table = tabulator.table(block)
            held.append(replace(table, batch=self._with_nulls(table.batch, fields)))
            conventions.observe(held[-1].batch)
            block = next(others, None)
            has_room = len(held) * streams.BLOCK_BYTES < _MOST_HELD_BYTES
            if block is None or not (has_room and conventions.is_undecided):
                yield from (_chunk(table, conventions) for table in held)
                held = []
        if tabulator.repeats_header:
            found.notes.add("repeats its header, which is not loaded")

    def _fields(self, columns: Columns) -> dict[str, Field]:
        schema = self._schema
        return {n: schema.field_for(n) for n in columns.names if schema and schema.reads(n)}

    def _is_wanted(self, name: str) -> bool:
        """A column without a name is read to see whether it has values."""
        return (
            self._keeps_unknown
            or bool(self._schema and self._schema.reads(name))
            or bool(_UNNAMED.fullmatch(name))
        )

    def _with_nulls(self, batch: pa.RecordBatch, fields: dict[str, Field]) -> pa.RecordBatch:
        configured = self._options.null_values
        arrays: dict[str, pa.Array] = {}
        for name, text in zip(batch.schema.names, batch.columns, strict=True):
            words = configured or ()
            is_null = None
            # Only a string can be empty without being absent, or be the very word NULL.
            if name in fields and (fields[name].type != STRING or fields[name].as_json):
                words = ("", *(NULL_WORDS if configured is None else configured))
                is_null = pc.ascii_is_space(text)
            if words:
                is_word = pc.is_in(text, pa.array(words))
                is_null = is_word if is_null is None else pc.or_kleene(is_word, is_null)
            if is_null is not None and is_null.true_count:
                text = pc.if_else(is_null, None, text)
            is_idle = (
                name not in fields and _UNNAMED.fullmatch(name) and text.null_count == len(text)
            )
            if not is_idle or (self._schema is None and not arrays):
                arrays[name] = text
        return pa.record_batch(arrays)


def _chunk(table: Table, conventions: Conventions) -> Chunk:
    batch, doubts = conventions.applied(table.batch)
    columns = cache(batch.to_pydict)

    def values(position: int) -> dict[str, Any]:
        texts = {name: column[position] for name, column in columns().items()}
        cells = {name: None if text is None else Cell(text) for name, text in texts.items()}
        return cells | doubts.get(position, {})

    return Chunk(batch.num_rows, None if doubts else batch, table.record, values, table.refused)
