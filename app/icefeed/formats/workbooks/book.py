"""What the readers of .xlsx, .ods and .xls hand over, and the limits that they share."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import NamedTuple, Protocol

from icefeed.errors import BrokenFile
from icefeed.formats.workbooks.values import Value

MOST_BYTES = 256 * 1024**2
"""The largest unpacked size of one part of a workbook's archive."""
MOST_CELLS = 20_000_000
MOST_CHARACTERS = 500_000_000
MOST_ROW_CHARACTERS = 8_000_000
LAST_COLUMN = 16_384

# Matches a formula that sums a range within one column, perhaps rounded. It leaves out a SUBTOTAL
# that counts (functions 2, 3, 102 and 103), because that is how rows are numbered.
_SUM = re.compile(
    r"(?:of:)?=?\+?(?P<rounded>ROUND(?:UP|DOWN)?\()?"
    r"(?:SUM\(|SUBTOTAL\((?!(?:10)?[23]\D)\d+[,;] ?)"
    r"\[?\.?\$?(?P<column>[A-Z]+)\$?\d+:\.?\$?(?P=column)\$?(?P<last>\d+)\]?\)"
    r"(?(rounded)[,;] ?-?\d+\))",
    re.IGNORECASE,
)


class NeedsPassword(BrokenFile):
    def __str__(self) -> str:
        return "it needs a password; save it without one"


class Row(NamedTuple):
    """A row that has a value."""

    line: int
    cells: list[Value]
    """The cells from column A to the last value."""
    characters: int = 0
    """The total length of its text cells."""
    seems_a_total: bool = False
    """Whether one of its formulas sums the rows above."""
    trailing_blanks: Sequence[Value] = ()
    """The cells after the last value, up to the last that has only white space."""
    refusal: str | None = None
    """Why the row is to be rejected, whatever its cells hold."""


@dataclass(frozen=True)
class DeclaredTable:
    """A range that was formatted as a table in Excel."""

    name: str
    lines: range
    columns: range
    has_header: bool
    totals: range
    """The lines of its totals row."""


@dataclass(frozen=True)
class Sheet:
    name: str
    is_hidden: bool
    rows: Callable[[], Iterator[Row]]
    """Reads the rows. It works once, and only until the book's next sheet is asked for."""
    tables: Callable[[], Sequence[DeclaredTable]] = tuple


class Book(Protocol):
    """An open workbook of any kind."""

    @property
    def day_zero(self) -> date:
        """The day that its dates count from. It is known once `sheets` has yielded one."""

    def sheets(self) -> Iterator[Sheet]:
        """Yields the worksheets in the order of their tabs. Each call starts from the first."""

    def has_one_sheet(self) -> bool:
        """Whether it is certain, without reading any sheet, that no two of them have cells."""


def trimmed_row(
    line: int, cells: list[Value], characters: int, formulas: Mapping[int, str]
) -> Row | None:
    """Returns a row with the blank cells at its end set apart, or None if all are blank.

    `formulas` has the formula of each cell that has one, by its column.
    """
    while cells and cells[-1] is None:
        cells.pop()
    blanks = []
    while cells and (cells[-1] is None or (type(cells[-1]) is str and cells[-1].isspace())):
        blanks.append(cells.pop())
    if not cells:
        return None
    seems_a_total = bool(formulas) and _sums_rows_above(line, cells, formulas)
    return Row(line, cells, characters, seems_a_total, blanks[::-1] if blanks else ())


def _sums_rows_above(line: int, cells: list[Value], formulas: Mapping[int, str]) -> bool:
    """Whether a formula of the row sums the cells above it, and no number was typed into it."""
    for column, formula in formulas.items():
        match = _SUM.fullmatch(formula)
        if match and column_position(match["column"]) == column and int(match["last"]) < line:
            numbers = (position for position, cell in enumerate(cells) if type(cell) is float)
            return all(position in formulas for position in numbers)
    return False


@lru_cache(maxsize=LAST_COLUMN)
def column_position(letters: str) -> int:
    """Converts a column's letters to its position, which is 0 for A."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    if not (letters.isalpha() and 0 < number <= LAST_COLUMN):
        raise ValueError(f"no sheet has a column {letters[:20]}")
    return number - 1


def too_large(what: str) -> BrokenFile:
    return BrokenFile(f"{what}; save the sheet as CSV")


def too_many_cells(line: int) -> BrokenFile:
    return BrokenFile(
        f"it has over {MOST_CELLS:,} cells by row {line:,}, with the empty ones among them; delete "
        "any stray cells far to the right, or save the sheet as CSV"
    )


def row_too_long(line: int) -> BrokenFile:
    return too_large(f"row {line:,} has over {MOST_ROW_CHARACTERS:,} characters")
