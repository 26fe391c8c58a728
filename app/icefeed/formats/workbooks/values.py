"""A cell's value, spelled the same way whichever kind of workbook holds it.

A value is None, text, a float or a boolean. Dates, times and errors are text, so that a row can be
stored as JSON when it is rejected.
"""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from enum import Enum, auto

from icefeed.schema.text import Code

Value = str | float | bool | None

NOT_COMPUTED = "#NOT COMPUTED!"
USUAL_DAY_ZERO = date(1899, 12, 30)
DAY_ZERO_OF_1904 = date(1904, 1, 1)

_KNOWN_ERROR = re.compile(
    r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|ERROR)!)|Err:\d+"
)
_OTHER_ERROR = re.compile(r"#ERROR \((.*)\)!", re.DOTALL)
_UNCLEAR_DAY = re.compile(r"#DAY (\S+)!")
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|general|e[+-]|\[(?!(?:h+|m+|s+)\])[^\]]*\]', re.IGNORECASE)
_NOT_OF_TIME = re.compile(r"[0#?cfijklnoqruvwx]")
_SURELY_OF_TIME = re.compile(r"yy|mmm|[hm]\W[ms]|s[.,]0|d\Wm|m\Wd")
_MILLIS_A_DAY = 86_400_000
_FIRST_OF_MARCH_1900 = 61
_FAR_DAYS = (date.max - DAY_ZERO_OF_1904).days
_MOST_DAYS = date.max.toordinal()
# With a format that shows only the clock, a larger number is taken for a date and time.
_LONGEST_CLOCK_DAYS = 3660


class Shows(Enum):
    """What a number format makes of a number."""

    DATE = auto()
    CLOCK = auto()
    DURATION = auto()


_BUILT_IN_DATES = (*range(14, 18), 22, *range(27, 32), 36, *range(50, 59), *range(71, 75), 77, 81)
_BUILT_IN_CLOCKS = (*range(18, 22), *range(32, 36), 45, 47, 75, 76, 78, 80)
_BUILT_IN = (
    dict.fromkeys(_BUILT_IN_DATES, Shows.DATE)
    | dict.fromkeys(_BUILT_IN_CLOCKS, Shows.CLOCK)
    | dict.fromkeys((46, 79), Shows.DURATION)
)


def shown_by(format_id: int, code: str | None) -> Shows | None:
    """What a number format shows, or None for a plain number. A built-in one has no code."""
    if not code:
        return _BUILT_IN.get(format_id)
    letters = _LITERALS.sub("", code).partition(";")[0].lower()
    if "[" in letters:
        return Shows.DURATION
    # Writers other than Excel leave words unquoted, as in `0.00 USD` or `Standard`.
    if _NOT_OF_TIME.search(letters) and not _SURELY_OF_TIME.search(letters):
        return None
    if "y" in letters or "d" in letters:
        return Shows.DATE
    if "h" in letters or "s" in letters:
        return Shows.CLOCK
    return Shows.DATE if "m" in letters else None


class EarlyDays(Enum):
    """How the program that wrote a workbook counts the days before March 1900."""

    LIBREOFFICE = auto()
    """Straight back: day 1 is 1899-12-31."""
    EXCEL = auto()
    """Day 1 is 1900-01-01 and none comes before it. Libraries that pose as Excel differ there."""
    MIXED = auto()
    """As Excel from day 1 on, and as LibreOffice below it. So openpyxl writes them."""


@dataclass(frozen=True)
class DateSystem:
    """A workbook's way to count days."""

    day_zero: date
    early_days: EarlyDays

    def value(self, days: float, shows: Shows) -> Value:
        """The date, time or duration that a number stands for. One that can be none stays."""
        if not abs(days) < _MOST_DAYS:
            return days
        if shows is Shows.DATE and days.is_integer() and _FIRST_OF_MARCH_1900 <= days < _FAR_DAYS:
            return date.fromordinal(self.day_zero.toordinal() + int(days)).isoformat()
        span = timedelta(milliseconds=round(days * _MILLIS_A_DAY))
        if shows == Shows.DURATION or (shows == Shows.CLOCK and days < _LONGEST_CLOCK_DAYS):
            return duration_text(span)
        if self.day_zero == USUAL_DAY_ZERO and span.days < _FIRST_OF_MARCH_1900:
            if span.days == 0 and days:  # It is a time without a day.
                return duration_text(span)
            if self._is_unclear(span.days):
                return f"#DAY {days:.15g}!"
            if span.days > 0 and self.early_days != EarlyDays.LIBREOFFICE:
                span += timedelta(days=1)
        try:
            moment = datetime.combine(self.day_zero, time()) + span
        except OverflowError:
            return days
        return moment.isoformat() if days % 1 else moment.date().isoformat()

    def _is_unclear(self, day: int) -> bool:
        if self.early_days == EarlyDays.LIBREOFFICE:
            return day == 0
        # Excel shows 60 as 29 February 1900, and 0 as 0 January. Apache POI writes -1 for any day
        # before 1900.
        return day in (60, 0, -1) or (day < 0 and self.early_days == EarlyDays.EXCEL)


def duration_text(span: timedelta) -> str:
    """A duration or a time of day as `08:30:00`, `36:00:00` or `-06:00:00`."""
    hours, rest = divmod(abs(span), timedelta(hours=1))
    sign = "-" if span < timedelta() else ""
    return f"{sign}{hours:02}{str(rest).removeprefix('0')}"


def error_value(text: str) -> str:
    """An error cell's value. Newer and translated errors are marked, so as not to pass for text."""
    return text if _KNOWN_ERROR.fullmatch(text) else f"#ERROR ({text})!"


def unmarked(value: str) -> str:
    """A value's text as the spreadsheet shows it."""
    error = _OTHER_ERROR.fullmatch(value)
    return error[1] if error else value


def fault_of(value: str) -> tuple[str, Code] | None:
    """Why a cell with this value cannot load, if it cannot. The reason follows the value."""
    if value == NOT_COMPUTED:
        return "is a formula without a result; open the workbook and save it", Code.ERROR_CELL
    if _KNOWN_ERROR.fullmatch(value) or _OTHER_ERROR.fullmatch(value):
        return "is an error; correct it, or add it to the field's `null_values`", Code.ERROR_CELL
    if value == "#DAY 0!":
        reason = "is no date, but often an empty one; add it to the field's `null_values`"
        return reason, Code.ERROR_CELL
    if _UNCLEAR_DAY.fullmatch(value):
        reason = (
            "is a date before March 1900, where programs count days differently; have it written "
            "as text, such as 1890-05-01"
        )
        return reason, Code.ERROR_CELL
    return None
