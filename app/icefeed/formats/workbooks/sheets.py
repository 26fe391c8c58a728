"""The cells of a workbook's one sheet that is to load.

calamine reads an error, and a formula that was never computed, as an empty cell. So they are
first made text in a copy of the file; and .xls, where that cannot be done, is left to xlrd.
"""

import io
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import xlrd
from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

from icefeed.errors import BrokenFile
from icefeed.formats.encodings import OLD_OFFICE
from icefeed.formats.plan import Findings
from icefeed.formats.typed_files import unreadable_as
from icefeed.schema.text import shown
from icefeed.schema.types import folded

NOT_COMPUTED = "#NOT COMPUTED!"
MOST_BYTES = 256 * 1024**2
MOST_CELLS = 10_000_000
_Rows = Callable[[], Iterator[list[Any]]]
_Sheet = tuple[str, bool, int, _Rows]
"""Its name, whether it is shown, and its number of cells."""

_CELL = rb"<((?:\w+:)?)c\b"
_ERROR = re.compile(rb"""(%s[^>]*?\bt=["'])e(?=["'])""" % _CELL)
_FORMULA_ALONE = re.compile(
    rb"%s([^>]*)>\s*<\1f\b[^>]*?(?:/>|>[^<]*</\1f>)\s*(<\1v\s*/>|<\1v></\1v>)?\s*</\1c>" % _CELL
)
_TYPE = re.compile(rb"""\bt=["'](\w+)["']""")
_FILLED_AT = re.compile(rb"""<(?:\w+:)?c\b[^>]*?\br=["']([A-Z]+)(\d+)["'][^>/]*>""")
_ODS_NO_TEXT = re.compile(rb'office:string-value=""|calcext:value-type="error"')
_ODS_ERROR = re.compile(rb'<table:table-cell [^>]*calcext:value-type="error"[^>]*>')


class SeveralSheets(BrokenFile):
    """Its arguments are their names, the largest first."""

    def __str__(self) -> str:
        names = ", ".join(map(shown, self.args[:10]))
        return f"several sheets have cells ({names}); set source.file.xlsx.sheet"


def sheet_rows(file: Any, wanted: str | None, found: Findings) -> Iterator[list[Any]]:
    """From the first row and the first column. An empty cell is "" or None."""
    is_old, size = file.read(4) == OLD_OFFICE, file.seek(0, io.SEEK_END)
    file.seek(0)
    _check_size(size)
    with unreadable_as("a workbook"), (_old_sheets if is_old else _sheets)(file, wanted) as sheets:
        filled = sorted((sheet for sheet in sheets if sheet[2]), key=lambda sheet: -sheet[2])
        chosen = filled if wanted else [sheet for sheet in filled if sheet[1]] or filled
        if len(chosen) > 1:
            raise SeveralSheets(*(sheet[0] for sheet in chosen))
        for name in (sheet[0] for sheet in filled if sheet not in chosen):
            found.note("hidden sheet, not loaded", shown(name))
        for *_, rows in chosen:
            yield from rows()


def _picked(names: list[str], wanted: str | None) -> list[str]:
    picked = [name for name in names if wanted is None or folded(name) == folded(wanted)]
    if wanted and not picked:
        there = ", ".join(map(shown, names[:10]))
        raise BrokenFile(f"it has no sheet {wanted}, but {there}; check source.file.xlsx.sheet")
    return picked


@contextmanager
def _sheets(file: Any, wanted: str | None) -> Iterator[list[_Sheet]]:
    def sheet(name: str) -> _Sheet:
        cells = book.get_sheet_by_name(name)
        left = [None] * (cells.start or (0, 0))[1]
        is_shown = about[name].visible == SheetVisibleEnum.Visible
        return (
            name,
            is_shown,
            cells.height * cells.width,
            lambda: (left + r for r in cells.iter_rows()),
        )

    with tempfile.NamedTemporaryFile() as copy:
        _with_errors_as_text(file, copy)
        try:
            book = CalamineWorkbook.from_path(copy.name)
        except PasswordError as error:
            raise BrokenFile("it needs a password; save it without one") from error
        with book:
            about = {
                one.name: one for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet
            }
            yield list(map(sheet, _picked(list(about), wanted)))


def _with_errors_as_text(file: Any, copy: Any) -> None:
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        if "xl/workbook.bin" in source.namelist():
            raise BrokenFile("it is an .xlsb workbook; save it as .xlsx")
        parts = [
            p for p in source.infolist() if re.search(r"(?i)\.(xml|rels)$|^mimetype$", p.filename)
        ]
        _check_size(sum(part.file_size for part in parts))
        for part in parts:
            content = source.read(part)
            if b"sheetData" in content:
                _check_extent(content)
                content = _FORMULA_ALONE.sub(_not_computed, _ERROR.sub(rb"\1str", content))
            if b'value-type="error"' in content:
                content = _ODS_ERROR.sub(lambda cell: _ODS_NO_TEXT.sub(b"", cell[0]), content)
            target.writestr(part.filename, content)
    copy.flush()


def _not_computed(cell: re.Match[bytes]) -> bytes:
    prefix, attributes, value = cell.groups()
    if value and _TYPE.findall(attributes) == [b"str"]:  # Its result is empty text.
        return cell[0]
    shape = b'<%sc%s t="str"><%sv>%s</%sv></%sc>'
    return shape % (
        prefix,
        _TYPE.sub(b"", attributes),
        prefix,
        NOT_COMPUTED.encode(),
        prefix,
        prefix,
    )


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BrokenFile(f"it has over {MOST_BYTES // 1024**2} MB, unpacked; save the sheet as CSV")


def _check_extent(sheet: bytes) -> None:
    """calamine takes memory for every cell between the first and the last."""
    letters, row = set(), b"0"
    for cell in _FILLED_AT.finditer(sheet):
        letters.add(cell[1])
        row = cell[2]
    last = max(letters, key=lambda one: (len(one), one), default=b"")
    width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(last)))
    if width * int(row) > MOST_CELLS:
        raise BrokenFile(
            f"a sheet reaches to {(last + row).decode()}, which is over {MOST_CELLS:,} cells; "
            "delete any stray cell there, or save the sheet as CSV"
        )


@contextmanager
def _old_sheets(file: Any, wanted: str | None) -> Iterator[list[_Sheet]]:
    def value(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_DATE:
            moment = xlrd.xldate_as_datetime(cell.value, book.datemode)
            return (
                moment.time()
                if 0 <= cell.value < 1
                else moment
                if cell.value % 1
                else moment.date()
            )
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code.get(cell.value, "#N/A")
        return bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value

    def sheet(name: str) -> _Sheet:
        cells = book.sheet_by_name(name)
        rows = (list(map(value, row)) for row in cells.get_rows())
        return name, not cells.visibility, cells.nrows * cells.ncols, lambda: rows

    content = file.read()
    if "EncryptedPackage".encode("utf-16-le") in content:
        raise BrokenFile("it needs a password; save it without one")
    with xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), ragged_rows=True) as book:
        yield list(map(sheet, _picked(book.sheet_names(), wanted)))
