"""CSV, as columns of text under names that the schema knows."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.csv.conventions import Conventions, Ways, with_nulls
from icefeed.formats.csv.dialect import STAND_IN, Dialect, with_stand_in
from icefeed.formats.csv.exported_values import with_arrays
from icefeed.formats.csv.header import UNNAMED, Names, note_unused_header
from icefeed.formats.csv.layout import HEAD_BYTES, CsvLayout, configured, find_layout, is_shown_by
from icefeed.formats.csv.records import Block, record_blocks, without_trailer
from icefeed.formats.csv.table import Tabulator
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Findings, FormatOptions, Record
from icefeed.formats.rows.cells import TextTable, chunk_of, named_columns, settled_chunks
from icefeed.formats.rows.not_rows import may_have_a_total
from icefeed.formats.rows.years import with_years
from icefeed.logs import counted
from icefeed.schema.text import shown
from icefeed.schema.types import Struct

_LONGEST_TITLE = 2000
_DOUBLED_END = re.compile(rb"[^\r\n]*\r\r\n")


class CsvReader:
    def __init__(self, options: FormatOptions, schema: Struct | None, keeps_unknown: bool) -> None:
        self._long = options.long_delimiter
        self._options = replace(options, delimiter=STAND_IN) if self._long else options
        self._schema = schema
        self._keeps_unknown = keeps_unknown or schema is None
        self.names = lru_cache(lambda from_path: Names(schema, from_path) if schema else None)

    def chunks(
        self, blocks: Iterator[bytes], from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        if self._options.trailer:
            blocks = without_trailer(blocks, self._options.trailer, found)
        if self._long:
            blocks = (with_stand_in(lines, self._long) for lines in streams.whole_lines(blocks))
        head, blocks = streams.with_head(blocks, HEAD_BYTES)
        names = self.names(frozenset(from_path))
        if layout := find_layout(head, self._options, names):
            self._note(layout, found)
            if self._options.by_position:
                note_unused_header(layout.dialect.cells(layout.header or b""), names, found)
            first_line = 1 + streams.line_count(head[: layout.start])
            blocks = streams.after(blocks, layout.start)
            # Python on Windows may end each line with CR, CR and LF.
            has_blank_rows = layout.width == 1 and bool(
                self._options.dialect or not _DOUBLED_END.match(head)
            )
            records = record_blocks(blocks, layout.dialect, first_line, has_blank_rows)
            first = next(records, None) or Block(b"", 1, layout.dialect, [])
            table_of = partial(self._table, self._tabulator(layout), layout, found)
            chunks = settled_chunks(
                chain([first], records), table_of, self._conventions(layout), found
            )
            yield from (
                (one.with_records(self._restored) for one in chunks) if self._long else chunks
            )

    def chunk_as_before(
        self, layout: CsvLayout, block: Block, ways: Ways | None, found: Findings
    ) -> Chunk:
        """A few of a file's rows, which settle nothing. Without `ways`, nothing is presumed."""
        self._note_columns(layout, found)
        conventions = self._conventions(layout, is_unknown=ways is None)
        block = replace(block, has_blank_rows=layout.width == 1)
        table = self._table(self._tabulator(layout), layout, found, block)
        return chunk_of(table, conventions, ways or {})

    def exact_batch(
        self, text: bytes, from_path: Collection[str], found: Findings
    ) -> pa.RecordBatch | None:
        """The rows below a header, if that alone decides how each of them is read."""
        if self._options.dialect or may_have_a_total(text):
            return None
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
        batch = self._tabulator(layout).ordinary_batch(block)
        if batch is None or block.refused:
            return None
        self._note(layout, found)
        batch = with_nulls(batch, layout.columns.fields(self._schema), self._options)
        conventions = self._conventions(layout)
        return batch if conventions.are_plain(conventions.readings(batch)) else None

    def _tabulator(self, layout: CsvLayout) -> Tabulator:
        fields = layout.columns.fields(self._schema)
        return Tabulator(layout, self._is_wanted, self._options, fields)

    def _table(
        self, tabulator: Tabulator, layout: CsvLayout, found: Findings, block: Block
    ) -> TextTable:
        table, fields = tabulator.table(block), layout.columns.fields(self._schema)
        batch = table.batch
        if self._long:  # Inside quotes, it was text.
            texts = (
                pc.replace_substring(one, STAND_IN, self._long.decode()) for one in batch.columns
            )
            batch = pa.record_batch(list(texts), batch.schema)
        batch = with_arrays(with_nulls(batch, fields, self._options), fields)
        batch = with_years(batch, fields, found)
        if self._options.dialect:  # A database writes no column that its table lacks.
            return replace(table, batch=batch)
        idle = [
            name
            for position, name in enumerate(batch.schema.names)
            if name not in fields and UNNAMED.fullmatch(name) and (position or self._schema)
            if batch[name].null_count == batch.num_rows
        ]
        return replace(table, batch=batch.drop_columns(idle))

    def _restored(self, record: Record) -> Record:
        return Record(record.line, record.text.replace(STAND_IN.encode(), self._long))

    def _conventions(self, layout: CsvLayout, is_unknown: bool = False) -> Conventions:
        has_commas = is_unknown or layout.dialect.delimiter == ";"
        return Conventions(layout.columns.fields(self._schema), self._options, has_commas)

    def _note(self, layout: CsvLayout, found: Findings) -> None:
        self._note_columns(layout, found)
        dialect = layout.dialect
        usual = configured(self._options, Dialect(quote="")) if self._options.dialect else Dialect()
        dialect = replace(dialect, delimiter=self._long.decode()) if self._long else dialect
        found.settings |= {"header": layout.header is not None, "csv.delimiter": dialect.delimiter}
        for name in ("delimiter", "quote", "escape"):
            found.detect(**{name: (mark := getattr(dialect, name))})
            if mark != getattr(usual, name) and getattr(self._options, name) is None:
                found.settings[f"csv.{name}"] = mark
                found.note(NoteKind(name), json.dumps(mark))
        found.detect(is_padded=dialect.is_padded, width=layout.width)
        if dialect.is_padded:
            found.note(NoteKind.SPACES, "those around each cell")
        if layout.title:
            text = shown(b"\n".join(layout.title).decode(errors="replace"), _LONGEST_TITLE)
            found.note(NoteKind.TITLE, f"{counted(len(layout.title), 'row')}, {text}")

    def _note_columns(self, layout: CsvLayout, found: Findings) -> None:
        names = layout.columns.names
        found.header = layout.header
        if self._long and layout.header:
            found.header = self._restored(Record(0, layout.header)).text
        found.columns = named_columns(names, self._schema)
        found.unknown_fields.update(name for name in names if not self._is_wanted(name))

    def _reads(self, name: str) -> bool:
        return bool(self._schema and self._schema.reads(name))

    def _is_wanted(self, name: str) -> bool:
        """A column without a name is read to see whether it has values."""
        return self._keeps_unknown or self._reads(name) or bool(UNNAMED.fullmatch(name))
