"""Spells a cell's value in one way, whichever kind of workbook holds it.

A value is None, text, a float or a boolean. Dates, times and errors are text, so that a row can be
stored as JSON when it is rejected.
"""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from enum import Enum, auto

from icefeed.schema.causes import RejectCode

Value = str | float | bool | None

NOT_COMPUTED = "#NOT COMPUTED!"
"""Our own error value, for a formula whose result was never stored."""
USUAL_DAY_ZERO = date(1899, 12, 30)
DAY_ZERO_OF_1904 = date(1904, 1, 1)

_KNOWN_ERROR = re.compile(
    r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|ERROR)!)|Err:\d+"
)
# Two more error values of our own, which `error_value` and `DateSystem.value` write.
_OTHER_ERROR = re.compile(r"#ERROR \((.*)\)!", re.DOTALL)
_UNCLEAR_DAY = re.compile(r"#DAY (\S+)!")
# The parts of a number format that say nothing about time, unlike `[h]`, `[m]` and `[s]`.
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|general|e[+-]|\[(?!(?:h+|m+|s+)\])[^\]]*\]', re.IGNORECASE)
_NON_TIME_LETTER = re.compile(r"[0#?cfijklnoqruvwx]")
_SURELY_A_TIME = re.compile(r"yy|mmm|[hm]\W[ms]|s[.,]0|d\Wm|m\Wd")
_MILLIS_A_DAY = 86_400_000
_FIRST_OF_MARCH_1900 = 61
_DAYS_VALID_IN_EITHER_SYSTEM = (date.max - DAY_ZERO_OF_1904).days
_MOST_DAYS = date.max.toordinal()
# With a format that shows only the clock, a larger number is taken for a date and time.
_LONGEST_CLOCK_DAYS = 3660


class TimeFormat(Enum):
    """What a cell's number format shows, where that is not a number."""

    DATE = auto()
    CLOCK = auto()
    DURATION = auto()


_BUILT_IN_DATES = (*range(14, 18), 22, *range(27, 32), 36, *range(50, 59), *range(71, 75), 77, 81)
_BUILT_IN_CLOCKS = (*range(18, 22), *range(32, 36), 45, 47, 75, 76, 78, 80)
_BUILT_IN = (
    dict.fromkeys(_BUILT_IN_DATES, TimeFormat.DATE)
    | dict.fromkeys(_BUILT_IN_CLOCKS, TimeFormat.CLOCK)
    | dict.fromkeys((46, 79), TimeFormat.DURATION)
)


def time_format_of(format_id: int, code: str | None) -> TimeFormat | None:
    """Returns what a number format shows, or None for a number. A built-in format has no code."""
    if not code:
        return _BUILT_IN.get(format_id)
    letters = _LITERALS.sub("", code).partition(";")[0].lower()
    if "[" in letters:
        return TimeFormat.DURATION
    # Writers other than Excel leave words unquoted, as in `0.00 USD` or `Standard`.
    if _NON_TIME_LETTER.search(letters) and not _SURELY_A_TIME.search(letters):
        return None
    if "y" in letters or "d" in letters:
        return TimeFormat.DATE
    if "h" in letters or "s" in letters:
        return TimeFormat.CLOCK
    return TimeFormat.DATE if "m" in letters else None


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
    """A workbook's way of counting days."""

    day_zero: date
    early_days: EarlyDays

    def value(self, days: float, time_format: TimeFormat) -> Value:
        """Returns the date, time or duration that a number stands for, or else the number."""
        if not abs(days) < _MOST_DAYS:
            return days
        if (  # A shortcut for the usual case.
            time_format is TimeFormat.DATE
            and days.is_integer()
            and _FIRST_OF_MARCH_1900 <= days < _DAYS_VALID_IN_EITHER_SYSTEM
        ):
            return date.fromordinal(self.day_zero.toordinal() + int(days)).isoformat()
        span = timedelta(milliseconds=round(days * _MILLIS_A_DAY))
        is_clock = time_format == TimeFormat.CLOCK and days < _LONGEST_CLOCK_DAYS
        if is_clock or time_format == TimeFormat.DURATION:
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
        """Whether the number of a day before March 1900 stands for no certain date."""
        if self.early_days == EarlyDays.LIBREOFFICE:
            return day == 0
        # Excel shows 60 as 29 February 1900, and 0 as 0 January. Apache POI writes -1 for any day
        # before 1900.
        return day in (60, 0, -1) or (day < 0 and self.early_days == EarlyDays.EXCEL)


def duration_text(span: timedelta) -> str:
    """Spells a duration or a time of day as `08:30:00`, `36:00:00` or `-06:00:00`."""
    hours, rest = divmod(abs(span), timedelta(hours=1))
    sign = "-" if span < timedelta() else ""
    return f"{sign}{hours:02}{str(rest).removeprefix('0')}"


def error_value(text: str) -> str:
    """Returns an error cell's value.

    Newer and translated errors get a mark, so that they do not pass for text.
    """
    return text if _KNOWN_ERROR.fullmatch(text) else f"#ERROR ({text})!"


def without_error_mark(value: str) -> str:
    """Returns a value as the spreadsheet shows it, without the mark that `error_value` adds."""
    error = _OTHER_ERROR.fullmatch(value)
    return error[1] if error else value


def cell_error(value: str) -> tuple[str, RejectCode] | None:
    """Returns why a cell with this value cannot load, or None if it can.

    The reason is worded to follow the value in a message.
    """
    if value == NOT_COMPUTED:
        return "is a formula without a result; open the workbook and save it", RejectCode.ERROR_CELL
    if _KNOWN_ERROR.fullmatch(value) or _OTHER_ERROR.fullmatch(value):
        return (
            "is an error; correct it, or add it to the field's `null_values`",
            RejectCode.ERROR_CELL,
        )
    if value == "#DAY 0!":
        reason = "is no date, but often an empty one; add it to the field's `null_values`"
        return reason, RejectCode.ERROR_CELL
    if _UNCLEAR_DAY.fullmatch(value):
        reason = (
            "is a date before March 1900, where programs count days differently; have it written "
            "as text, such as 1890-05-01"
        )
        return reason, RejectCode.ERROR_CELL
    return None
