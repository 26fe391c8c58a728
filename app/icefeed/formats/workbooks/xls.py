"""Reads Excel's old binary files with xlrd, which holds the file and one sheet in memory."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import xlrd

from icefeed.formats.workbooks.book import NeedsPassword, Row, Sheet, too_large, trimmed_row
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

MOST_XLS_BYTES = 80 * 1024**2
"""The largest file to read. Even with a number in every six bytes, a worker stays well under
1 GB."""
# An .xlsx with a password is a file of the old kind, with this stream in it.
_ENCRYPTED_XLSX = "EncryptedPackage".encode("utf-16-le")
# The first record of a workbook, perhaps WRITEPROT, and then FILEPASS.
_ENCRYPTED_XLS = re.compile(
    rb"\x09\x08\x10\x00\x00\x06\x05\x00.{12}(\x86\x00\x00\x00)?\x2f\x00", re.DOTALL
)
# The user names that these writers put into each file. xlwt's record lacks the name's length.
_LIBREOFFICE = "Calc"
_XLWT = b"\x5c\x00\x70\x00None    "


class XlsBook:
    """A `Book` in an .xls file."""

    def __init__(self, file: Any) -> None:
        if file.seek(0, io.SEEK_END) > MOST_XLS_BYTES:
            raise too_large(f"it is an .xls or has a password, with over {MOST_XLS_BYTES >> 20} MB")
        file.seek(0)
        content = file.read()
        try:
            self._book = xlrd.open_workbook(
                file_contents=content,
                logfile=io.StringIO(),
                formatting_info=True,
                on_demand=True,
                ragged_rows=True,
            )
        except xlrd.XLRDError as error:
            if _ENCRYPTED_XLSX in content or _ENCRYPTED_XLS.search(content):
                raise NeedsPassword from error
            raise
        self.day_zero = DAY_ZERO_OF_1904 if self._book.datemode else USUAL_DAY_ZERO
        is_libreoffice = self._book.user_name == _LIBREOFFICE
        early_days = EarlyDays.LIBREOFFICE if is_libreoffice else EarlyDays.EXCEL
        self._date_system = DateSystem(self.day_zero, early_days)
        self._time_formats = [self._time_format(style.format_key) for style in self._book.xf_list]
        # Only a formula gives empty text, and xlwt stores that as the result of every formula.
        self._empty_text = NOT_COMPUTED if _XLWT in content else None

    def close(self) -> None:
        """Frees the memory now, as xlrd's objects refer to each other."""
        self._unload_all_but(None)
        self._book.release_resources()

    def has_one_sheet(self) -> bool:
        return bool(self._book.nsheets == 1)

    def sheets(self) -> Iterator[Sheet]:
        for index, name in enumerate(self._book.sheet_names()):
            # The public `visibility` would load the sheet.
            is_hidden = bool(self._book._sheet_visibility[index])
            yield Sheet(name, is_hidden, partial(self._rows, index))

    def _time_format(self, format_id: int) -> TimeFormat | None:
        declared = self._book.format_map.get(format_id)
        return time_format_of(format_id, declared.format_str if declared else None)

    def _unload_all_but(self, kept: int | None) -> None:
        for index in range(self._book.nsheets):
            if index != kept and self._book.sheet_loaded(index):
                vars(self._book.sheet_by_index(index)).clear()
                self._book.unload_sheet(index)

    def _rows(self, index: int) -> Iterator[Row]:
        self._unload_all_but(index)
        sheet = self._book.sheet_by_index(index)
        for row_index in range(sheet.nrows):
            cells: list[Value] = []
            characters = 0
            for column, kind in enumerate(sheet.row_types(row_index)):
                value = sheet.cell_value(row_index, column)
                if kind == xlrd.XL_CELL_TEXT:
                    characters += len(value)
                    value = value or self._empty_text
                elif kind in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    value = self._number(float(value), sheet.cell_xf_index(row_index, column))
                elif kind == xlrd.XL_CELL_BOOLEAN:
                    value = bool(value)
                elif kind == xlrd.XL_CELL_ERROR:
                    value = error_value(xlrd.error_text_from_code.get(value, "#N/A"))
                else:
                    value = None
                cells.append(value)
            if row := trimmed_row(row_index + 1, cells, characters, formulas={}):
                yield row

    def _number(self, number: float, style: int) -> Value:
        time_format = self._time_formats[style] if style < len(self._time_formats) else None
        return self._date_system.value(number, time_format) if time_format else number
