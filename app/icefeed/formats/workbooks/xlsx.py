"""Reads .xlsx and .xlsm files."""

import posixpath
import re
from array import array
from collections.abc import Callable, Iterator
from datetime import datetime, time
from functools import cache, cached_property, partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

from icefeed.errors import BrokenFile
from icefeed.formats.workbooks.book import (
    LAST_COLUMN,
    MOST_ROW_CHARACTERS,
    DeclaredTable,
    Row,
    Sheet,
    column_position,
    row_too_long,
    trimmed_row,
)
from icefeed.formats.workbooks.package import Package, local_name
from icefeed.formats.workbooks.values import (
    DAY_ZERO_OF_1904,
    NOT_COMPUTED,
    USUAL_DAY_ZERO,
    DateSystem,
    EarlyDays,
    TimeFormat,
    Value,
    error_value,
    time_format_of,
)

_DIGITS = "0123456789"
_TRUE = ("1", "true")
_XML_SPACE = "{http://www.w3.org/XML/1998/namespace}space"
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_RANGE = re.compile(r"\$?([A-Za-z]+)\$?(\d+)(?::\$?([A-Za-z]+)\$?(\d+))?")
_EARLY_DAYS = {"xl": EarlyDays.EXCEL, "Calc": EarlyDays.LIBREOFFICE}
_RELATED_KINDS = ("officeDocument", "worksheet", "sharedStrings", "styles", "table")


class _RelatedPart(NamedTuple):
    """A part of the archive that another refers to."""

    kind: str
    part: str


class _Tab(NamedTuple):
    name: str
    is_hidden: bool
    part: str


class _CellRange(NamedTuple):
    lines: range
    columns: range


class XlsxBook:
    """A `Book` in an .xlsx or .xlsm file."""

    def __init__(self, package: Package) -> None:
        self._package = package
        main_parts = self._parts_of_kind("", "officeDocument")
        self._main = main_parts[0] if main_parts else "xl/workbook.xml"
        if self._main.endswith(".bin"):
            raise BrokenFile("it is an .xlsb workbook; save it as .xlsx")
        self._tabs, settings = self._read_main_part()
        if "workbook" not in settings:
            raise BrokenFile("it is another kind of document than a workbook; exclude it")
        if not self._tabs:
            raise BrokenFile("it has no worksheet; exclude it, or write and upload it again")
        is_1904 = settings.get("workbookPr", {}).get("date1904") in _TRUE
        self.day_zero = DAY_ZERO_OF_1904 if is_1904 else USUAL_DAY_ZERO
        program = settings.get("fileVersion", {}).get("appName", "")
        self._date_system = DateSystem(self.day_zero, _EARLY_DAYS.get(program, EarlyDays.MIXED))
        calculation = settings.get("calcPr", {})
        self._awaits_calculation = (
            calculation.get("fullCalcOnLoad") in _TRUE
            or calculation.get("calcOnSave", "1") not in _TRUE
        )

    def has_one_sheet(self) -> bool:
        return len(self._tabs) == 1

    def sheets(self) -> Iterator[Sheet]:
        for name, is_hidden, part in self._tabs:
            yield Sheet(name, is_hidden, partial(self._rows, part), partial(self._tables, part))

    def _read_main_part(self) -> tuple[list[_Tab], dict[str, dict[str, str]]]:
        """Returns the worksheets' tabs, and the attributes of the elements that hold settings."""
        tabs = []
        settings: dict[str, dict[str, str]] = {}
        related = self._related_parts(self._main)
        wanted = ("sheet", "fileVersion", "workbookPr", "calcPr")
        for element in self._package.elements(self._main, wanted, starts=("workbook",)):
            if local_name(element) != "sheet":
                # The first counts, since an extension at the end has a `workbookPr` of its own.
                settings.setdefault(local_name(element), element.attrib)
                continue
            link = next((value for key, value in element.items() if key.endswith("}id")), "")
            if link in related:  # A chart has a tab too, but is not among the related parts.
                is_hidden = element.get("state", "visible") != "visible"
                name = _unescaped(element.get("name", ""))
                tabs.append(_Tab(name, is_hidden, related[link].part))
        return tabs, settings

    def _related_parts(self, part: str) -> dict[str, _RelatedPart]:
        """Returns the parts that a part refers to, by the ids that it uses for them."""
        folder, name = posixpath.split(part)
        links = posixpath.join(folder, "_rels", f"{name}.rels")
        if not self._package.has(links):
            return {}
        related = {}
        for link in self._package.elements(links, ("Relationship",)):
            kind = link.get("Type", "").rpartition("/")[2]
            if kind in _RELATED_KINDS:
                target = posixpath.join(folder, link.get("Target", "").replace("\\", "/"))
                related[link.get("Id", "")] = _RelatedPart(kind, posixpath.normpath(target))
        return related

    def _parts_of_kind(self, part: str, kind: str) -> list[str]:
        """Returns the parts of this kind that a part refers to, and that exist."""
        return [
            related.part
            for related in self._related_parts(part).values()
            if related.kind == kind and self._package.has(related.part)
        ]

    def _shared_elements(
        self, kind: str, whole: tuple[str, ...], starts: tuple[str, ...] = ()
    ) -> Iterator[Element]:
        """Yields the elements of the part with the strings or the styles, if there is one."""
        usual = posixpath.join(posixpath.dirname(self._main), f"{kind}.xml")
        part = next(iter(self._parts_of_kind(self._main, kind)), usual)
        if self._package.has(part):
            yield from self._package.elements(part, whole, starts)

    @cached_property
    def _shared_strings(self) -> tuple[bytearray, "array[int]"]:
        """All shared strings in one buffer, and their bounds. A list would take thrice as much."""
        text = bytearray()
        bounds = array("I", [0])
        for item in self._shared_elements("sharedStrings", ("si",)):
            text += _rich_text(item).encode()
            bounds.append(len(text))
        return text, bounds

    @cached_property
    def _time_formats(self) -> dict[str | None, TimeFormat]:
        """What each style that is for dates or times shows, by its cells' attribute `s`."""
        codes: dict[int, str | None] = {}
        styles: dict[str | None, TimeFormat] = {}
        section = ""
        count = 0
        sections = ("numFmts", "cellStyleXfs", "cellXfs", "dxfs")
        for element in self._shared_elements("styles", ("numFmt", "xf"), sections):
            format_id = int(element.get("numFmtId") or 0)
            if local_name(element) in sections:
                section = local_name(element)
            elif section == "numFmts":
                codes[format_id] = element.get("formatCode")
            elif section == "cellXfs":
                if time_format := time_format_of(format_id, codes.get(format_id)):
                    styles[str(count)] = time_format
                count += 1
        return styles

    def _tables(self, part: str) -> list[DeclaredTable]:
        tables = []
        for table_part in self._parts_of_kind(part, "table"):
            table = next(self._package.elements(table_part, (), starts=("table",)))
            lines, columns = _parse_range(table.get("ref", ""))
            totals = range(lines.stop - int(table.get("totalsRowCount", 0)), lines.stop)
            has_header = table.get("headerRowCount") != "0"
            name = table.get("displayName", "")
            tables.append(DeclaredTable(name, lines, columns, has_header, totals))
        return sorted(tables, key=lambda table: table.lines.start)

    def _rows(self, part: str) -> Iterator[Row]:
        results = _MissingResults(
            self._awaits_calculation, partial(self._columns_with_results, part)
        )
        line = 0
        for element in self._package.elements(part, ("row",)):
            line = int(element.get("r") or line + 1)
            if row := self._row(line, element, results):
                yield row

    def _row(self, line: int, element: Element, results: "_MissingResults") -> Row | None:
        namespace = element.tag.removesuffix("row")
        value_tag = f"{namespace}v"
        formula_tag = f"{namespace}f"
        time_formats = self._time_formats
        cells: list[Value] = []
        formulas: dict[int, str] = {}
        characters = 0
        for column, cell in _cells_with_columns(element):
            kind = cell.get("t", "n")
            text = cell.findtext(value_tag)
            value: Value
            if kind == "n" and text:
                value = _number(text)
                time_format = time_formats.get(cell.get("s"))
                if time_format and type(value) is float:
                    value = self._date_system.value(value, time_format)
            elif kind == "s" and text:
                value = self._shared_string(int(text))
            else:
                value = self._other_value(kind, text, cell.find(f"{namespace}is"))
            formula = cell.find(formula_tag)
            if formula is not None:
                formulas[column] = formula.text or ""
                is_missing = results.check_formula(column, kind, text, formula)
                if is_missing and kind != "inlineStr":
                    value = NOT_COMPUTED
            elif results.array_ranges and results.covers(line, column):
                value = NOT_COMPUTED
            if value is None:
                continue
            if type(value) is str:
                characters += len(value)
                if characters > MOST_ROW_CHARACTERS:
                    raise row_too_long(line)
            if column == len(cells):
                cells.append(value)
            else:
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        return trimmed_row(line, cells, characters, formulas)

    def _shared_string(self, index: int) -> str | None:
        strings, bounds = self._shared_strings
        if not 0 <= index < len(bounds) - 1:
            raise ValueError(f"a cell refers to text number {index}, which is missing")
        return strings[bounds[index] : bounds[index + 1]].decode() or None

    def _other_value(self, kind: str, text: str | None, inline: Element | None) -> Value:
        """Returns the value of a cell that holds neither a number nor a shared string."""
        if inline is not None:
            return _rich_text(inline) or None
        if not text:
            return error_value("#VALUE!") if kind == "e" else None
        if kind == "b":
            return text.strip().lower() in _TRUE
        if kind == "e":
            return error_value(text)
        if kind == "d":
            return _iso_value(text)
        return _unescaped(text)

    def _columns_with_results(self, part: str) -> set[int]:
        """Returns the columns of a sheet in which some formula has a result other than 0."""
        columns = set()
        for row in self._package.elements(part, ("row",)):
            namespace = row.tag.removesuffix("row")
            for column, cell in _cells_with_columns(row):
                has_formula = cell.find(f"{namespace}f") is not None
                if has_formula and cell.findtext(f"{namespace}v") not in (None, "", "0"):
                    columns.add(column)
        return columns


class _MissingResults:
    """Recognises the formulas of a sheet that were never computed.

    openpyxl stores no result. XlsxWriter stores 0, unless it is given one, and marks the workbook
    to be calculated when it is opened. There a 0 is believed only in a column with other results.
    """

    def __init__(
        self, awaits_calculation: bool, columns_with_results: Callable[[], set[int]]
    ) -> None:
        self._awaits_calculation = awaits_calculation
        self._columns_with_results = cache(columns_with_results)
        self.array_ranges: list[_CellRange] = []
        """The cells that array formulas without a result would fill."""

    def check_formula(self, column: int, kind: str, text: str | None, formula: Element) -> bool:
        """Returns whether a formula lacks its result. If an array's does, remembers its range."""
        if text == "0" and kind == "n":
            is_missing = self._awaits_calculation and column not in self._columns_with_results()
        else:
            is_missing = text is None or (not text and kind != "str")
        if is_missing and formula.get("t") == "array" and ":" in formula.get("ref", ""):
            self.array_ranges.append(_parse_range(formula.get("ref", "")))
        return is_missing

    def covers(self, line: int, column: int) -> bool:
        """Whether such an array formula would fill this cell. Forgets the ranges above the line."""
        self.array_ranges = [cells for cells in self.array_ranges if line < cells.lines.stop]
        return any(line in cells.lines and column in cells.columns for cells in self.array_ranges)


def _cells_with_columns(row: Element) -> Iterator[tuple[int, Element]]:
    """Yields a row's cells with their columns. One that names none follows the one before it."""
    column = -1
    for cell in row:
        place = cell.get("r")
        column = column_position(place.rstrip(_DIGITS)) if place else column + 1
        if column > LAST_COLUMN:
            raise ValueError("a row has more cells than a sheet has columns")
        yield column, cell


def _number(text: str) -> Value:
    """Returns a cell's number, or its text where a writer has left out that it is text."""
    try:
        return float(text)
    except ValueError:
        return text


def _iso_value(text: str) -> str:
    """Spells a date or time that is stored as text like one that is stored as a number."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return text
    is_day = moment.time() == time() and moment.tzinfo is None
    return moment.date().isoformat() if is_day else moment.isoformat()


def _rich_text(item: Element) -> str:
    """Returns the text of a string and its runs, without the phonetic guide."""
    text = ""
    for child in item:
        name = local_name(child)
        if name == "t":
            text += _trimmed_text(child)
        elif name == "r":
            text += "".join(_trimmed_text(part) for part in child if local_name(part) == "t")
    return _unescaped(text)


def _trimmed_text(element: Element) -> str:
    """Returns an element's text. As in Excel, space around it counts only if that is declared."""
    text = element.text or ""
    return text if element.get(_XML_SPACE) == "preserve" else text.strip(" \t\r\n")


def _unescaped(text: str) -> str:
    """Turns `_x000D_` and its like into the characters that they stand for."""
    if "_x" not in text:
        return text
    halves = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
    try:
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:  # Half of a character is none, so this was no escape.
        return text


def _parse_range(reference: str) -> _CellRange:
    """Parses a reference such as A1:B4, or A1."""
    match = _RANGE.fullmatch(reference)
    if not match:
        raise ValueError(f"{reference[:40]} is no range of cells")
    left, top, right, bottom = match.groups()
    lines = range(int(top), int(bottom or top) + 1)
    columns = range(column_position(left), column_position(right or left) + 1)
    return _CellRange(lines, columns)
