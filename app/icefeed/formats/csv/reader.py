"""CSV, as columns of text under names that the schema knows."""

import json
import pickle
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache, lru_cache, partial
from typing import Any

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.csv.conventions import Conventions, Readings, Ways, with_nulls
from icefeed.formats.csv.dialect import Dialect
from icefeed.formats.csv.header import UNNAMED, Names
from icefeed.formats.csv.layout import HEAD_BYTES, Layout, find_layout, is_shown_by
from icefeed.formats.csv.records import Block, record_blocks, without_trailer
from icefeed.formats.csv.table import Table, Tabulator
from icefeed.formats.plan import Chunk, Findings, FormatOptions
from icefeed.logs import counted
from icefeed.schema.text import Cell, shown
from icefeed.schema.types import STRING, Field, Struct

_HELD_IN_MEMORY_BYTES = 32 * 1024**2
_LONGEST_TITLE = 2000


class CsvReader:
    def __init__(self, options: FormatOptions, schema: Struct | None, keeps_unknown: bool) -> None:
        self._options = options
        self._schema = schema
        self._keeps_unknown = keeps_unknown or schema is None
        self.names = lru_cache(lambda from_path: Names(schema, from_path) if schema else None)

    def chunks(
        self, blocks: Iterator[bytes], from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        if self._options.trailer:
            blocks = without_trailer(blocks, self._options.trailer, found)
        head, blocks = streams.with_head(blocks, HEAD_BYTES)
        if layout := find_layout(head, self._options, self.names(frozenset(from_path))):
            self._note(layout, found)
            first_line = 1 + streams.line_count(head[: layout.start])
            records = record_blocks(streams.after(blocks, layout.start), layout.dialect, first_line)
            yield from self._rows(layout, records, found)

    def chunk_as_before(
        self, layout: Layout, block: Block, ways: Ways | None, found: Findings
    ) -> Chunk:
        """A few of a file's rows, which settle nothing. Without `ways`, nothing is presumed."""
        self._note_columns(layout, found)
        conventions = self._conventions(layout, is_unknown=ways is None)
        table = self._table(Tabulator(layout, self._is_wanted, self._options), layout, block)
        return _chunk(table, conventions, conventions.readings(table.batch), ways or {})

    def exact_batch(
        self, text: bytes, from_path: Collection[str], found: Findings
    ) -> pa.RecordBatch | None:
        """The rows below a header, if that alone decides how each of them is read."""
        names = self.names(frozenset(from_path))
        try:
            layout = find_layout(text[:HEAD_BYTES], self._options, names)
        except BrokenFile:
            return None  # `chunks` meets the same fault.
        if not (layout and names and layout.header and text.startswith(layout.header)):
            return None
        columns = layout.columns.names
        if (
            not is_shown_by(layout, names)
            or layout.width > len(columns)
            or any(map(UNNAMED.match, columns))
        ):
            return None
        block = next(record_blocks(iter([text[layout.start :]]), layout.dialect, 2))
        batch = Tabulator(layout, self._is_wanted, self._options).ordinary_batch(block)
        if batch is None or block.refused:
            return None
        self._note(layout, found)
        batch = with_nulls(batch, layout.columns.fields(self._schema), self._options)
        conventions = self._conventions(layout)
        return batch if conventions.are_plain(conventions.readings(batch)) else None

    def _rows(self, layout: Layout, blocks: Iterator[Block], found: Findings) -> Iterator[Chunk]:
        """From a value in doubt on, the blocks wait until their file has shown how to read it."""
        table_of = partial(self._table, Tabulator(layout, self._is_wanted, self._options), layout)
        conventions = self._conventions(layout)
        passed_over: Counter[str] = Counter()
        first_lines: dict[str, int] = {}
        in_doubt: set[str] = set()
        block, held, is_first = next(blocks, None) or Block(b"", 1, layout.dialect, []), 0, True
        with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as spool:
            while True:
                following, table = next(blocks, None), table_of(block)
                for kind, line in table.passed_over:
                    passed_over[kind] += 1
                    first_lines.setdefault(kind, line)
                readings = conventions.readings(table.batch)
                if following or not is_first or not conventions.are_plain(readings):
                    conventions.observe(table.batch, readings)
                in_doubt |= {name for name, column in readings.items() if column.in_doubt.any()}
                if following and conventions.unsettled(in_doubt):
                    pickle.dump(block, spool)
                    held += 1
                else:
                    ways = conventions.ways()
                    conventions.use(ways, in_doubt)
                    spool.seek(0)
                    for earlier in (table_of(pickle.load(spool)) for _ in range(held)):
                        yield _chunk(
                            earlier, conventions, conventions.readings(earlier.batch), ways
                        )
                    held = spool.seek(0)
                    yield _chunk(table, conventions, readings, ways)
                if following is None:
                    break
                block, is_first = following, False
        found.detect(ways={name: way for name, way in ways.items() if way})
        for name, way in ways.items():
            if way and conventions.is_news(name, way):
                found.note("decimal mark" if way in ".," else "date order", f'"{way}" in {name}')
        for kind, count in passed_over.items():
            found.note(f"{kind}, not loaded", f"{count:,}, from line {first_lines[kind]:,}")

    def _table(self, tabulator: Tabulator, layout: Layout, block: Block) -> Table:
        table, fields = tabulator.table(block), layout.columns.fields(self._schema)
        batch = with_nulls(table.batch, fields, self._options)
        idle = [
            name
            for position, name in enumerate(batch.schema.names)
            if name not in fields and UNNAMED.fullmatch(name) and (position or self._schema)
            if batch[name].null_count == batch.num_rows
        ]
        return Table(batch.drop_columns(idle), table.record, table.refused, table.passed_over)

    def _conventions(self, layout: Layout, is_unknown: bool = False) -> Conventions:
        has_commas = is_unknown or layout.dialect.delimiter == ";"
        return Conventions(layout.columns.fields(self._schema), self._options, has_commas)

    def _note(self, layout: Layout, found: Findings) -> None:
        self._note_columns(layout, found)
        dialect, usual = layout.dialect, Dialect()
        found.settings |= {"header": layout.header is not None, "csv.delimiter": dialect.delimiter}
        for name in ("delimiter", "quote", "escape"):
            found.detect(**{name: (mark := getattr(dialect, name))})
            if mark != getattr(usual, name) and getattr(self._options, name) is None:
                found.settings[f"csv.{name}"] = mark
                found.note(name, json.dumps(mark))
        found.detect(is_padded=dialect.is_padded, width=layout.width)
        if dialect.is_padded:
            found.note("spaces, not loaded", "those around each cell")
        if layout.title:
            text = shown(b"\n".join(layout.title).decode(errors="replace"), _LONGEST_TITLE)
            found.note("title, not loaded", f"{counted(len(layout.title), 'row')}, {text}")

    def _note_columns(self, layout: Layout, found: Findings) -> None:
        names = layout.columns.names
        found.header = layout.header
        found.columns = Struct(
            tuple(Field(n, STRING) for n in names if not UNNAMED.fullmatch(n) or self._reads(n))
        )
        found.unknown_fields.update(name for name in names if not self._is_wanted(name))

    def _reads(self, name: str) -> bool:
        return bool(self._schema and self._schema.reads(name))

    def _is_wanted(self, name: str) -> bool:
        """A column without a name is read to see whether it has values."""
        return self._keeps_unknown or self._reads(name) or bool(UNNAMED.fullmatch(name))


def _chunk(table: Table, conventions: Conventions, readings: Readings, ways: Ways) -> Chunk:
    batch, doubts = conventions.applied(table.batch, readings, ways)
    columns = cache(batch.to_pydict)

    def values(position: int) -> dict[str, Any]:
        texts = {name: column[position] for name, column in columns().items()}
        cells = {name: None if text is None else Cell(text) for name, text in texts.items()}
        return cells | doubts.get(position, {})

    return Chunk(batch.num_rows, None if doubts else batch, table.record, values, table.refused)
