"""Reads a workbook's sheets as chunks.

A record's line is the number of its row, and its text is a JSON array of its cells.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.encodings import OLD_OFFICE
from icefeed.formats.csv.conventions import Conventions
from icefeed.formats.csv.header import (
    HeaderColumns,
    SchemaNames,
    columns_by_name,
    columns_by_position,
    note_unused_header,
)
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record
from icefeed.formats.rows.cells import (
    named_columns,
    settled_chunks,
    table_to_chunk,
)
from icefeed.formats.workbooks.book import (
    MOST_CELLS,
    MOST_CHARACTERS,
    DeclaredTable,
    Row,
    too_large,
    too_many_cells,
)
from icefeed.formats.workbooks.layout import (
    data_rows,
    header_cells,
    sheet_layout,
    top_rows,
    without_trailer,
)
from icefeed.formats.workbooks.sheets import choose_sheets, chosen_sheets, open_book
from icefeed.formats.workbooks.table import SheetTabulator, row_record
from icefeed.formats.workbooks.values import USUAL_DAY_ZERO
from icefeed.schema.text import DoubtfulCell
from icefeed.schema.types import Struct

_CELLS_AT_ONCE = 200_000
_CHARACTERS_AT_ONCE = 4_000_000


class WorkbookReader:
    """Reads `format: xlsx`, which covers .ods and .xls files too."""

    def __init__(self, options: FormatOptions, schema: Struct | None) -> None:
        self._options = options
        self._schema = schema

    def chunks(
        self, member: FileMember, from_path: Collection[str], findings: Findings
    ) -> Iterator[Chunk]:
        """Reads the chosen sheets of a workbook.

        A sheet that a glob or a position chose counts as a member, so that rejects name it.
        """
        if not member.source.head:
            return
        if not member.source.head.startswith((b"PK", OLD_OFFICE)):
            raise BrokenFile(
                "it is no workbook, whatever its name; check source.file.format, or exclude it"
            )
        with streams.seekable(member.source, member.is_whole_file) as file, open_book(file) as book:
            choice = choose_sheets(
                book, self._options.sheet, self._schema_names(from_path), findings
            )
            detected_for_book = dict(findings.detected.get(findings.member or "", {}))
            limit = _SizeLimit()
            for sheet in chosen_sheets(book, choice):
                if choice.is_by_pattern:
                    findings.begin_member(
                        f"{member.name}/{sheet.name}" if member.name else sheet.name
                    )
                    findings.detect(**detected_for_book, within=member.name)
                if book.day_zero != USUAL_DAY_ZERO:
                    findings.detect(days_later=(book.day_zero - USUAL_DAY_ZERO).days)
                rows = limit.counted(sheet.rows())
                first_row = next(rows, None)
                if first_row is not None:
                    rows = chain([first_row], rows)
                elif choice.is_by_pattern:
                    continue  # An empty sheet among several needs no trailer.
                yield from self._sheet_chunks(rows, sheet.tables(), limit, from_path, findings)

    def parse_rejects(
        self,
        records: list[Record],
        detected: Detected,
        from_path: Collection[str],
        findings: Findings,
    ) -> Chunk:
        """Reads rejects again, as their file was read. `findings` has the sheet's header."""
        findings.detect(**detected)
        columns = self._name_columns(detected, from_path, findings)
        rows = [Row(record.line, json.loads(record.text)) for record in records]
        table = SheetTabulator(columns, self._schema, self._options, findings).table(rows)
        chunk = table_to_chunk(table, self._conventions(columns), detected.get("ways", {}))
        return self._with_text_cells(chunk, columns, detected["left"])

    def _sheet_chunks(
        self,
        rows: Iterator[Row],
        tables: Sequence[DeclaredTable],
        limit: "_SizeLimit",
        from_path: Collection[str],
        findings: Findings,
    ) -> Iterator[Chunk]:
        options = self._options
        if skipped := options.skip_rows:
            rows = (row for row in rows if row.line > skipped)
        if options.trailer:
            rows = without_trailer(rows, options.trailer, findings)
        top = top_rows(rows)
        layout = sheet_layout(top, tables, options, self._schema_names(from_path), findings)
        if layout is None:
            return
        findings.header = row_record(layout.header).text if layout.header else None
        findings.settings["header"] = layout.header is not None
        if layout.header and options.by_position:
            names = header_cells(layout.header.cells[layout.left :])
            note_unused_header(names, self._schema_names(from_path), findings)
        findings.detect(width=layout.width, left=layout.left)
        columns = self._name_columns(findings.detected[findings.member or ""], from_path, findings)
        limit.least_row_width = len(columns.names)
        rows = data_rows(chain(top[layout.start :], rows), layout, tables, options, findings)
        tabulator = SheetTabulator(columns, self._schema, options, findings)
        blocks = _blocks(rows, len(columns.names))
        for chunk in settled_chunks(blocks, tabulator.table, self._conventions(columns), findings):
            yield self._with_text_cells(chunk, columns, layout.left)

    def _schema_names(self, from_path: Collection[str]) -> SchemaNames | None:
        return SchemaNames(self._schema, from_path) if self._schema else None

    def _name_columns(
        self, detected: Detected, from_path: Collection[str], findings: Findings
    ) -> HeaderColumns:
        """Returns the sheet's columns, and records them in `findings`."""
        names = self._schema_names(from_path)
        if findings.header and not (names and self._options.by_position):
            header = json.loads(findings.header)[detected["left"] :]
            columns = columns_by_name(header_cells(header), names)
        else:
            columns = columns_by_position(detected["width"], names)
        findings.columns = named_columns(columns.names, self._schema)
        return columns

    def _conventions(self, columns: HeaderColumns) -> Conventions:
        return Conventions(columns.fields(self._schema), self._options, has_commas=False)

    def _with_text_cells(self, chunk: Chunk, columns: HeaderColumns, left: int) -> Chunk:
        """Hands text cells to inference as plain strings, which it never takes for numbers."""
        fields = columns.fields(self._schema)
        untyped_columns = {
            name: column for column, name in enumerate(columns.names, left) if name not in fields
        }
        if not untyped_columns:
            return chunk

        def values(position: int) -> dict[str, Any]:
            row = chunk.values(position)
            cells = json.loads(chunk.record(position).text)
            for name, column in untyped_columns.items():
                text = row.get(name)
                is_readable = text and text.strip() and type(text) is not DoubtfulCell
                if is_readable and type(cells[column]) is str:
                    row[name] = str(text)
            return row

        # Without a schema, the rows are a sample. An empty one still has its columns' names.
        is_sample = self._schema is None and chunk.length
        return replace(chunk, values=values, batch=None if is_sample else chunk.batch)


class _SizeLimit:
    """Counts what a workbook's sheets expand to, since a few bytes can stand for very much."""

    def __init__(self) -> None:
        self._cells = 0
        self._characters = 0
        self.least_row_width = 0
        """How many cells a row counts for at least, once its sheet's columns are known."""

    def counted(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Passes one sheet's rows on, and raises once the workbook is too large."""
        self.least_row_width = 0
        for row in rows:
            self._cells += max(len(row.cells), self.least_row_width)
            self._characters += row.characters
            if self._cells > MOST_CELLS:
                raise too_many_cells(row.line)
            if self._characters > MOST_CHARACTERS:
                raise too_large(f"its cells have over {MOST_CHARACTERS:,} characters")
            yield row


def _blocks(rows: Iterable[Row], width: int) -> Iterator[list[Row]]:
    """Cuts rows into blocks of a bounded size. Without rows, there is one empty block."""
    block: list[Row] = []
    widest = width
    characters = 0
    for row in rows:
        widest = max(widest, len(row.cells))
        is_full = len(block) * widest > _CELLS_AT_ONCE or characters > _CHARACTERS_AT_ONCE
        if is_full or len(block) == streams.MOST_ROWS:
            yield block
            block = []
            widest = max(width, len(row.cells))
            characters = 0
        block.append(row)
        characters += row.characters
    yield block
