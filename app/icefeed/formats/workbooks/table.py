"""Turns a block of a sheet's rows into columns of text, which `schema.conform` reads."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.csv.conventions import Doubts
from icefeed.formats.csv.header import HeaderColumns, positional_name
from icefeed.formats.csv.nulls import with_nulls
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings, FormatOptions, Record, Reject
from icefeed.formats.rows.cells import TextTable
from icefeed.formats.workbooks.book import Row
from icefeed.formats.workbooks.values import Value, cell_error, without_error_mark
from icefeed.logs import counted
from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.text import DoubtfulCell
from icefeed.schema.times import EXCEL
from icefeed.schema.typed import float_text
from icefeed.schema.types import DOUBLE, FLOAT, Field, Struct

_NUMBERS = (float, int)
_TEXT_OR_EMPTY = {str, type(None)}
_MAY_BE_ERROR = "^(#|Err:)"


class SheetTabulator:
    """Turns the blocks of one sheet's rows into tables."""

    def __init__(
        self,
        columns: HeaderColumns,
        schema: Struct | None,
        options: FormatOptions,
        findings: Findings,
    ) -> None:
        detected = findings.detected[findings.member or ""]
        self._names = columns.names
        self._fields = columns.fields(schema)
        self._options = options
        self._header = json.loads(findings.header) if findings.header else None
        self._left: int = detected["left"]
        # How much later than usual the workbook's first day is: 0, unless it counts from 1904.
        self._days_later: int = detected.get("days_later", 0)
        is_by_name = findings.header is not None and not options.by_position
        self._may_be_wider = is_by_name or options.is_ragged

    def table(self, block: Sequence[Row]) -> TextTable:
        """Returns the rows as columns, with the numbers and booleans apart from the text cells."""
        rows = []
        refused = []
        passed_over = []
        for row in block:
            if row.cells == self._header:
                passed_over.append((NoteKind.REPEATED_HEADERS, row.line))
            elif cause := self._reject_cause(row):
                refused.append(Reject(row_record(row), cause))
            else:
                rows.append(row)
        texts = {}
        exact = {}
        faults: Doubts = defaultdict(dict)
        for name, cells in self._cells_by_column(rows):
            field = self._fields.get(name)
            texts[name] = pa.array(
                [cell if type(cell) is str else None for cell in cells], pa.string()
            )
            if field and field.format == EXCEL and self._days_later:
                cells = [self._counted_from_1900(cell, field) for cell in cells]
            if set(map(type, cells)) <= _TEXT_OR_EMPTY:
                continue
            typed_texts = _typed_cells_as_text(cells, field)
            exact[name] = pa.array(typed_texts, pa.string())
            if DoubtfulCell in set(map(type, typed_texts)):
                for position, text in enumerate(typed_texts):
                    if type(text) is DoubtfulCell:
                        faults[position][name] = text
        batch = with_nulls(pa.record_batch(texts), self._fields, self._options)
        batch = self._resolve_errors(batch, faults)

        def record(position: int) -> Record:
            return row_record(rows[position])

        return TextTable(batch, record, refused, passed_over, exact=exact, faults=faults)

    def _reject_cause(self, row: Row) -> BadRow | None:
        if row.refusal:
            return BadRow(None, row.refusal, RejectCode.NOT_A_ROW)
        width = len(self._names)
        end = self._left + width
        # Cells to the right of a header are remarks, but they make no row by themselves.
        is_too_wide = len(row.cells) > end and not (
            self._may_be_wider and _has_value(row.cells[:end])
        )
        if is_too_wide or (self._left and _has_value(row.cells[: self._left])):
            reason = f"it has a cell outside its {counted(width, 'column')}"
            return BadRow(None, reason, RejectCode.CELL_COUNT)
        return None

    def _cells_by_column(self, rows: list[Row]) -> Iterator[tuple[str, Sequence[Value]]]:
        """Yields each column's name and cells, unless it has neither and is not the first."""
        columns = list(zip_longest(*(row.cells for row in rows)))[self._left :]
        empty_column = (None,) * len(rows)
        columns += [empty_column] * (len(self._names) - len(columns))
        for position, cells in enumerate(columns):
            name = (
                self._names[position] if position < len(self._names) else positional_name(position)
            )
            is_nameless = name == positional_name(position) and name not in self._fields
            if position == 0 or not is_nameless or _has_value(cells):
                yield name, cells

    def _counted_from_1900(self, cell: Value, field: Field) -> Value:
        """Converts a day's number in a workbook of 1904 to the one that `format: excel` expects."""
        if type(cell) is float:
            return cell + self._days_later
        if (
            type(cell) is str
            and cell not in self._null_words(field)
            and cell.strip().replace(".", "").isdecimal()
        ):
            why = "is text, so it could count days from 1900 or, as its workbook does, from 1904"
            return _doubtful(cell, f"{why}; have the cell typed as a number", RejectCode.AMBIGUOUS)
        return cell

    def _resolve_errors(self, batch: pa.RecordBatch, faults: Doubts) -> pa.RecordBatch:
        """Makes the error cells that `null_values` lists null, and adds the others to `faults`."""
        for column, name in enumerate(batch.schema.names):
            if not pc.match_substring_regex(batch[name], _MAY_BE_ERROR).true_count:
                continue
            null_words = self._null_words(self._fields.get(name))
            texts = batch[name].to_pylist()
            for position, text in enumerate(texts):
                error = cell_error(text) if text else None
                if error is None:
                    continue
                displayed = without_error_mark(text)
                if displayed in null_words:
                    texts[position] = None
                else:
                    faults[position][name] = _doubtful(displayed, *error)
            batch = batch.set_column(column, name, pa.array(texts, pa.string()))
        return batch

    def _null_words(self, field: Field | None) -> tuple[str, ...]:
        return (*(field.null_values if field else ()), *(self._options.null_values or ()))


def row_record(row: Row) -> Record:
    """Returns a row as a reject stores it: its cells as a JSON array."""
    text = json.dumps(row.cells, ensure_ascii=False)
    return Record(row.line, text.encode(errors="backslashreplace"))


def _has_value(cells: Sequence[Value]) -> bool:
    """Whether any cell has a value, even if that is 0 or false."""
    return cells.count(None) < len(cells)


def _typed_cells_as_text(cells: Sequence[Value], field: Field | None) -> list[str | None]:
    """Returns the text of each number and boolean, and None for the other cells."""
    if field and field.type in (DOUBLE, FLOAT):
        return [
            _all_digits(cell) if type(cell) in _NUMBERS else _non_number_text(cell)
            for cell in cells
        ]
    return [
        _displayed_digits(cell, field) if type(cell) in _NUMBERS else _non_number_text(cell)
        for cell in cells
    ]


def _non_number_text(cell: Value) -> str | None:
    """Returns the text of a boolean, a doubtful cell as it is, and None for any other."""
    if type(cell) is bool:
        return "true" if cell else "false"
    return cell if type(cell) is DoubtfulCell else None


def _all_digits(number: Any) -> str:
    text = repr(number)
    return text.removesuffix(".0") if 1e-4 <= abs(number) < 1e15 else float_text(float(number))


def _displayed_digits(number: Any, field: Field | None) -> str:
    """Spells a number with the 15 digits that a spreadsheet shows.

    Those beyond are noise, which only a double keeps. A longer integer is doubtful if the
    spreadsheet may have rounded it.
    """
    size = abs(number)
    if 1e-4 <= size < 1e14:
        return f"{number:.15g}"
    if size < 1e15:
        return float_text(float(f"{number:.15g}"))
    if field and (size >= 2**53 or not number % 10):
        why = "may have lost its last digits; have the cell typed as text, or use a double"
        return _doubtful(f"{number:.15G}", why, RejectCode.INEXACT)
    return float_text(float(number))


def _doubtful(text: str, why: str, code: RejectCode) -> DoubtfulCell:
    cell = DoubtfulCell(text)
    cell.reason = f"{quote_content(text)} {why}"
    cell.code = code
    return cell
