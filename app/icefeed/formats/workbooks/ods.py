"""Reads OpenDocument spreadsheets, whose sheets all lie in one part."""

import re
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from functools import partial
from itertools import groupby
from operator import itemgetter
from xml.etree.ElementTree import Element

from icefeed.errors import BrokenFile
from icefeed.formats.workbooks.book import (
    LAST_COLUMN,
    MOST_CELLS,
    MOST_ROW_CHARACTERS,
    NeedsPassword,
    Row,
    Sheet,
    row_too_long,
    too_many_cells,
    trimmed_row,
)
from icefeed.formats.workbooks.package import Package, local_name
from icefeed.formats.workbooks.values import (
    NOT_COMPUTED,
    USUAL_DAY_ZERO,
    Value,
    duration_text,
    error_value,
)

MANIFEST = "META-INF/manifest.xml"
_CONTENT = "content.xml"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_TYPE = f"{_OFFICE}value-type"
_NUMBER = f"{_OFFICE}value"
_DATE = f"{_OFFICE}date-value"
_ROW_REPEATS = f"{_TABLE}number-rows-repeated"
_STRING = f"{_OFFICE}string-value"
_FORMULA = f"{_TABLE}formula"
_COLUMN_REPEATS = f"{_TABLE}number-columns-repeated"
_LIBREOFFICE_TYPE = (
    "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
)
_PARAGRAPHS = (f"{_TEXT}p", f"{_TEXT}h")
_CHARACTERS = {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_TABLE_END = re.compile(rb"table\s*>")
_LONGEST_END_TAG = 1024
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?")


class OdsBook:
    """A `Book` in an .ods file."""

    def __init__(self, package: Package) -> None:
        if any(b"encryption-data" in block for block in package.blocks(MANIFEST)):
            raise NeedsPassword
        self._package = package
        self.day_zero = USUAL_DAY_ZERO

    def has_one_sheet(self) -> bool:
        """Whether the bytes have one end tag of a table. Searching is far faster than parsing."""
        ends = 0
        rest = b""
        for block in self._package.blocks(_CONTENT):
            text, _, rest = (rest[-_LONGEST_END_TAG:] + block).rpartition(b"<")
            ends += len(_TABLE_END.findall(text))
        return ends == 1

    def sheets(self) -> Iterator[Sheet]:
        hidden_styles: set[str | None] = set()
        for _, group in groupby(self._sheet_elements(hidden_styles), key=itemgetter(0)):
            elements = map(itemgetter(1), group)
            table = next(elements)
            is_hidden = table.get(f"{_TABLE}style-name") in hidden_styles
            yield Sheet(table.get(f"{_TABLE}name", ""), is_hidden, partial(_rows, elements))

    def _sheet_elements(self, hidden_styles: set[str | None]) -> Iterator[tuple[int, Element]]:
        """Yields each sheet's start tag and then its rows, each with the number of its sheet.

        On the way it sets `day_zero` and fills `hidden_styles`, which are declared before them.
        """
        number = 0
        is_spreadsheet = False
        # The last two are taken whole in order to skip them: they hold tables that are no sheets.
        whole = ("table-row", "style", "null-date", "shapes", "dde-link")
        for element in self._package.elements(_CONTENT, whole, starts=("spreadsheet", "table")):
            name = local_name(element)
            if name == "spreadsheet":
                is_spreadsheet = True
            elif name == "null-date":
                self.day_zero = date.fromisoformat(
                    element.get(f"{_TABLE}date-value", str(USUAL_DAY_ZERO))[:10]
                )
            elif name == "style":
                if any(child.get(f"{_TABLE}display") == "false" for child in element):
                    hidden_styles.add(element.get(f"{_STYLE}name", ""))
            elif name == "table" and is_spreadsheet:
                number += 1
                yield number, element
            elif name == "table-row" and number:
                yield number, element
        if not is_spreadsheet:
            raise BrokenFile("it is another kind of document than a workbook; exclude it")


def _rows(elements: Iterator[Element]) -> Iterator[Row]:
    line = 1
    for element in elements:
        repeats = _repeat_count(element.get(_ROW_REPEATS))
        if row := _row(line, element):
            if repeats * len(row.cells) > MOST_CELLS:
                raise too_many_cells(line + repeats - 1)
            yield row
            for later in range(line + 1, line + repeats):
                yield row._replace(line=later)
        line += repeats


def _row(line: int, element: Element) -> Row | None:
    cells: list[Value] = []
    formulas: dict[int, str] = {}
    characters = 0
    column = 0
    for cell in element:
        repeats = _repeat_count(cell.get(_COLUMN_REPEATS))
        value = _value(cell, line)
        if value is not None:
            if column + repeats > LAST_COLUMN:
                raise ValueError(f"row {line:,} has more cells than a sheet has columns")
            if type(value) is str:
                characters += len(value) * repeats
                if characters > MOST_ROW_CHARACTERS:
                    raise row_too_long(line)
            if formula := cell.get(_FORMULA):
                formulas[column] = formula
            if column > len(cells):
                cells += [None] * (column - len(cells))
            cells += [value] * repeats
        column += repeats
    return trimmed_row(line, cells, characters, formulas)


def _repeat_count(attribute: str | None) -> int:
    return 1 if attribute is None else max(int(attribute), 1)


def _value(cell: Element, line: int) -> Value:
    kind = cell.get(_TYPE)
    if kind in ("float", "percentage", "currency") and (number := cell.get(_NUMBER)):
        return float(number)
    if kind == "date" and (day := cell.get(_DATE)):
        return _date_text(day)
    if kind == "time" and (span := cell.get(f"{_OFFICE}time-value")):
        return _duration(span)
    if kind == "boolean" and (truth := cell.get(f"{_OFFICE}boolean-value")):
        return truth.lower() in ("true", "1")
    if cell.get(_LIBREOFFICE_TYPE) == "error":
        return error_value(_text(cell, line) or "#VALUE!")
    text = cell.get(_STRING) or _text(cell, line)
    if text is None and _FORMULA in cell.attrib and _STRING not in cell.attrib:
        return NOT_COMPUTED
    return text or None


def _text(cell: Element, line: int) -> str | None:
    """Returns a cell's paragraphs as lines, without its comment, or None if it has none."""
    if len(cell) == 1 and cell[0].tag in _PARAGRAPHS and not len(cell[0]):
        return cell[0].text or ""
    lines = []
    length = 0
    for paragraph in (child for child in cell if child.tag in _PARAGRAPHS):
        pieces = []
        for piece in _text_pieces(paragraph):
            pieces.append(piece)
            length += len(piece)
            if length > MOST_ROW_CHARACTERS:
                raise row_too_long(line)
        lines.append("".join(pieces))
    return "\n".join(lines) if lines else None


def _text_pieces(element: Element) -> Iterator[str]:
    """Yields the text in an element, with the white space that its children stand for."""
    yield element.text or ""
    for child in element:
        if child.tag == f"{_TEXT}s":
            yield " " * min(_repeat_count(child.get(f"{_TEXT}c")), MOST_ROW_CHARACTERS + 1)
        elif child.tag in _CHARACTERS:
            yield _CHARACTERS[child.tag]
        elif child.tag.startswith(_TEXT):
            yield from _text_pieces(child)
        yield child.tail or ""


def _date_text(text: str) -> str:
    """Returns a date, or a date and time, spelled as in the other kinds of workbook."""
    if "T" not in text:
        return text
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:  # A field for dates will say what is wrong with it.
        return text


def _duration(text: str) -> str:
    """Respells an ISO duration, such as `PT08H30M`, as `08:30:00`. Other text stays."""
    match = _DURATION.fullmatch(text)
    if not match:
        return text
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups()[1:])
    span = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    return duration_text(-span if match[1] else span)
