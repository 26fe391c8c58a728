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
MOST_CELLS = 20_000_000
MOST_CHARACTERS = 500_000_000
MOST_ROW_CHARACTERS = 8_000_000
LAST_COLUMN = 16_384

# A SUBTOTAL that counts, with 2, 3, 102 or 103, is how rows are numbered.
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
    """From column A to the last value."""
    characters: int = 0
    """Of its text."""
    seems_a_total: bool = False
    blanks: Sequence[Value] = ()
    """The cells after the last value, up to the last that has only white space."""
    refusal: str | None = None
    """Why it is to be rejected, whatever its cells hold."""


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
    """Reads them. They can be had once, and only until the book's next sheet is asked for."""
    tables: Callable[[], Sequence[DeclaredTable]] = tuple


class Book(Protocol):
    @property
    def day_zero(self) -> date:
        """The day that its serial numbers count from. It is known once a sheet was handed over."""

    def sheets(self) -> Iterator[Sheet]:
        """Its worksheets, in the order of their tabs. Each call starts anew."""

    def has_one_sheet(self) -> bool:
        """Whether it is sure, without reading any, that no two sheets have cells."""


def row_of(
    line: int, cells: list[Value], characters: int, formulas: Mapping[int, str]
) -> Row | None:
    """Returns a row with the blank cells at its end set apart, or None if all are blank."""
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
        if match and column_of(match["column"]) == column and int(match["last"]) < line:
            return all(at in formulas for at, cell in enumerate(cells) if type(cell) is float)
    return False


@lru_cache(maxsize=LAST_COLUMN)
def column_of(letters: str) -> int:
    """The position of a column, from 0 for A."""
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


def too_long(line: int) -> BrokenFile:
    return too_large(f"row {line:,} has over {MOST_ROW_CHARACTERS:,} characters")
