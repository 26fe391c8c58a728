"""Turns a workbook's rows into chunks. A record's line is its row, and its text a JSON array."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.encodings import OLD_OFFICE
from icefeed.formats.csv.conventions import Conventions, Doubts, with_nulls
from icefeed.formats.csv.header import (
    HeaderColumns,
    Names,
    by_name,
    by_position,
    note_unused_header,
    unnamed,
)
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.formats.rows.cells import (
    TextTable,
    chunk_of,
    named_columns,
    settled_chunks,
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
from icefeed.formats.workbooks.sheets import choose, chosen_sheets, opened
from icefeed.formats.workbooks.values import USUAL_DAY_ZERO, Value, fault_of, unmarked
from icefeed.logs import counted
from icefeed.schema.text import BadRow, Code, Doubtful, shown
from icefeed.schema.times import EXCEL
from icefeed.schema.typed import float_text
from icefeed.schema.types import DOUBLE, FLOAT, Field, Struct

_CELLS_AT_ONCE = 200_000
_CHARACTERS_AT_ONCE = 4_000_000
_NUMBERS = (float, int)
_TEXT_OR_EMPTY = {str, type(None)}
_MAY_BE_FAULT = "^(#|Err:)"


class WorkbookReader:
    def __init__(self, options: FormatOptions, schema: Struct | None) -> None:
        self._options = options
        self._schema = schema

    def chunks(
        self, member: FileMember, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        """A sheet that a glob or a position chose counts as a member, so that rejects name it."""
        if not member.source.head:
            return
        if not member.source.head.startswith((b"PK", OLD_OFFICE)):
            raise BrokenFile(
                "it is no workbook, whatever its name; check source.file.format, or exclude it"
            )
        with streams.seekable(member.source, member.is_whole_file) as file, opened(file) as book:
            choice = choose(book, self._options.sheet, self._known(from_path), found)
            of_book = dict(found.detected.get(found.member or "", {}))
            budget = _Budget()
            for sheet in chosen_sheets(book, choice):
                if choice.is_by_pattern:
                    found.begin(f"{member.name}/{sheet.name}" if member.name else sheet.name)
                    found.detect(**of_book, within=member.name)
                if book.day_zero != USUAL_DAY_ZERO:
                    found.detect(days_later=(book.day_zero - USUAL_DAY_ZERO).days)
                rows = budget.counted(sheet.rows())
                first = list(islice(rows, 1))
                if first or not choice.is_by_pattern:  # An empty one needs no trailer.
                    rows = chain(first, rows)
                    yield from self._of_sheet(rows, sheet.tables(), budget, from_path, found)

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        found.detect(**detected)
        columns = self._columns(detected, from_path, found)
        rows = [Row(record.line, json.loads(record.text)) for record in records]
        table = _Tabulator(columns, self._schema, self._options, found).table(rows)
        chunk = chunk_of(table, self._conventions(columns), detected.get("ways", {}))
        return self._with_text_cells(chunk, columns, detected["left"])

    def _of_sheet(
        self,
        rows: Iterator[Row],
        tables: Sequence[DeclaredTable],
        budget: "_Budget",
        from_path: Collection[str],
        found: Findings,
    ) -> Iterator[Chunk]:
        options = self._options
        if skipped := options.skip_rows:
            rows = (row for row in rows if row.line > skipped)
        if options.trailer:
            rows = without_trailer(rows, options.trailer, found)
        top = top_rows(rows)
        layout = sheet_layout(top, tables, options, self._known(from_path), found)
        if layout is None:
            return
        found.header = _record(layout.header).text if layout.header else None
        found.settings["header"] = layout.header is not None
        if layout.header and options.by_position:
            names = header_cells(layout.header.cells[layout.left :])
            note_unused_header(names, self._known(from_path), found)
        found.detect(width=layout.width, left=layout.left)
        columns = self._columns(found.detected[found.member or ""], from_path, found)
        budget.width = len(columns.names)
        rows = data_rows(chain(top[layout.start :], rows), layout, tables, options, found)
        tabulator = _Tabulator(columns, self._schema, options, found)
        blocks = _blocks(rows, len(columns.names))
        for chunk in settled_chunks(blocks, tabulator.table, self._conventions(columns), found):
            yield self._with_text_cells(chunk, columns, layout.left)

    def _known(self, from_path: Collection[str]) -> Names | None:
        return Names(self._schema, from_path) if self._schema else None

    def _columns(
        self, detected: Detected, from_path: Collection[str], found: Findings
    ) -> HeaderColumns:
        known = self._known(from_path)
        if found.header and not (known and self._options.by_position):
            columns = by_name(header_cells(json.loads(found.header)[detected["left"] :]), known)
        else:
            columns = by_position(detected["width"], known)
        found.columns = named_columns(columns.names, self._schema)
        return columns

    def _conventions(self, columns: HeaderColumns) -> Conventions:
        return Conventions(columns.fields(self._schema), self._options, has_commas=False)

    def _with_text_cells(self, chunk: Chunk, columns: HeaderColumns, left: int) -> Chunk:
        """Hands text cells to inference as plain strings, which it never takes for numbers."""
        fields = columns.fields(self._schema)
        untyped = {name: at for at, name in enumerate(columns.names, left) if name not in fields}

        def values(position: int) -> dict[str, Any]:
            row = chunk.values(position)
            cells = json.loads(chunk.record(position).text)
            for name, at in untyped.items():
                text = row.get(name)
                if text and text.strip() and type(text) is not Doubtful and type(cells[at]) is str:
                    row[name] = str(text)
            return row

        if not untyped:
            return chunk
        # Without a schema, the rows are a sample. An empty one still has its columns' names.
        is_sample = self._schema is None and chunk.length
        return replace(chunk, values=values, batch=None if is_sample else chunk.batch)


class _Budget:
    """Counts what a workbook's sheets expand to, since a few bytes can stand for very much."""

    def __init__(self) -> None:
        self._cells = 0
        self._characters = 0
        self.width = 0
        """How many cells a row counts for at least."""

    def counted(self, rows: Iterator[Row]) -> Iterator[Row]:
        self.width = 0
        for row in rows:
            self._cells += max(len(row.cells), self.width)
            self._characters += row.characters
            if self._cells > MOST_CELLS:
                raise too_many_cells(row.line)
            if self._characters > MOST_CHARACTERS:
                raise too_large(f"its cells have over {MOST_CHARACTERS:,} characters")
            yield row


def _blocks(rows: Iterable[Row], width: int) -> Iterator[list[Row]]:
    """Cuts rows into blocks of a bounded size. There is always one, though it be empty."""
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


class _Tabulator:
    """Turns blocks of one sheet's rows into columns of text."""

    def __init__(
        self, columns: HeaderColumns, schema: Struct | None, options: FormatOptions, found: Findings
    ) -> None:
        detected = found.detected[found.member or ""]
        self._names = columns.names
        self._fields = columns.fields(schema)
        self._options = options
        self._header = json.loads(found.header) if found.header else None
        self._left: int = detected["left"]
        self._days_later: int = detected.get("days_later", 0)
        is_by_name = found.header is not None and not options.by_position
        self._may_be_wider = is_by_name or options.is_ragged

    def table(self, block: Sequence[Row]) -> TextTable:
        rows = []
        refused = []
        passed_over = []
        for row in block:
            if row.cells == self._header:
                passed_over.append((NoteKind.REPEATED_HEADERS, row.line))
            elif cause := self._misfit(row):
                refused.append(Reject(_record(row), cause))
            else:
                rows.append(row)
        texts = {}
        exact = {}
        faults: Doubts = defaultdict(dict)
        for name, cells in self._cells_by_column(rows):
            field = self._fields.get(name)
            texts[name] = pa.array([c if type(c) is str else None for c in cells], pa.string())
            if field and field.format == EXCEL and self._days_later:
                cells = [self._usual_serial(cell, field) for cell in cells]
            if set(map(type, cells)) <= _TEXT_OR_EMPTY:
                continue
            numbers = _numbers(cells, field)
            exact[name] = pa.array(numbers, pa.string())
            if Doubtful in set(map(type, numbers)):
                for position, number in enumerate(numbers):
                    if type(number) is Doubtful:
                        faults[position][name] = number
        batch = with_nulls(pa.record_batch(texts), self._fields, self._options)
        batch = self._checked_for_errors(batch, faults)
        record = partial(_record_at, rows)
        return TextTable(batch, record, refused, passed_over, exact=exact, faults=faults)

    def _misfit(self, row: Row) -> BadRow | None:
        if row.refusal:
            return BadRow(None, row.refusal, Code.NOT_A_ROW)
        width = len(self._names)
        end = self._left + width
        # Cells to the right of a header are remarks, but they make no row by themselves.
        is_too_wide = len(row.cells) > end and not (self._may_be_wider and _any(row.cells[:end]))
        if is_too_wide or (self._left and _any(row.cells[: self._left])):
            reason = f"it has a cell outside its {counted(width, 'column')}"
            return BadRow(None, reason, Code.CELL_COUNT)
        return None

    def _cells_by_column(self, rows: list[Row]) -> Iterator[tuple[str, Sequence[Value]]]:
        """Each column's name and cells, but for those that have neither."""
        columns = list(zip_longest(*(row.cells for row in rows)))[self._left :]
        columns += [(None,) * len(rows)] * (len(self._names) - len(columns))
        for at, cells in enumerate(columns):
            name = self._names[at] if at < len(self._names) else unnamed(at)
            is_nameless = at and name == unnamed(at) and name not in self._fields
            if not is_nameless or cells.count(None) < len(cells):
                yield name, cells

    def _usual_serial(self, cell: Value, field: Field) -> Value:
        """A day's number in a workbook of 1904, as `format: excel` counts it."""
        if type(cell) is float:
            return cell + self._days_later
        words = (*field.null_values, *(self._options.null_values or ()))
        if type(cell) is str and cell not in words and cell.strip().replace(".", "").isdecimal():
            why = "is text, so it could count days from 1900 or, as its workbook does, from 1904"
            return _fault(cell, f"{why}; have the cell typed as a number", Code.AMBIGUOUS)
        return cell

    def _checked_for_errors(self, batch: pa.RecordBatch, faults: Doubts) -> pa.RecordBatch:
        """Adds the errors to `faults`, or makes them null where `null_values` lists them."""
        for at, name in enumerate(batch.schema.names):
            if not pc.match_substring_regex(batch[name], _MAY_BE_FAULT).true_count:
                continue
            field = self._fields.get(name)
            words = (*(field.null_values if field else ()), *(self._options.null_values or ()))
            texts = batch[name].to_pylist()
            for position, text in enumerate(texts):
                if text and (fault := fault_of(text)):
                    if unmarked(text) in words:
                        texts[position] = None
                    else:
                        faults[position][name] = _fault(unmarked(text), *fault)
            batch = batch.set_column(at, name, pa.array(texts, pa.string()))
        return batch


def _any(cells: list[Value]) -> bool:
    """Whether any cell has a value, be it 0 or false."""
    return cells.count(None) < len(cells)


def _record(row: Row) -> Record:
    text = json.dumps(row.cells, ensure_ascii=False)
    return Record(row.line, text.encode(errors="backslashreplace"))


def _record_at(rows: list[Row], position: int) -> Record:
    return _record(rows[position])


def _numbers(cells: Sequence[Value], field: Field | None) -> list[str | None]:
    """The text of each number and boolean, and None for the other cells."""
    if field and field.type in (DOUBLE, FLOAT):
        return [_all_digits(c) if type(c) in _NUMBERS else _other(c) for c in cells]
    return [_shown_digits(c, field) if type(c) in _NUMBERS else _other(c) for c in cells]


def _other(cell: Value) -> str | None:
    if type(cell) is bool:
        return "true" if cell else "false"
    return cell if type(cell) is Doubtful else None


def _all_digits(number: Any) -> str:
    text = repr(number)
    return text.removesuffix(".0") if 1e-4 <= abs(number) < 1e15 else float_text(float(number))


def _shown_digits(number: Any, field: Field | None) -> str:
    """A spreadsheet shows 15 digits. Those beyond are noise, which only a double keeps."""
    size = abs(number)
    if 1e-4 <= size < 1e14:
        return f"{number:.15g}"
    if size < 1e15:
        return float_text(float(f"{number:.15g}"))
    if field and (size >= 2**53 or not number % 10):
        why = "may have lost its last digits; have the cell typed as text, or use a double"
        return _fault(f"{number:.15G}", why, Code.INEXACT)
    return float_text(float(number))


def _fault(text: str, why: str, code: Code) -> Doubtful:
    cell = Doubtful(text)
    cell.reason = f"{shown(text)} {why}"
    cell.code = code
    return cell
