"""Dates and times: counting them from 1970, and reading them from text.

Text is read by its field's `format`, or else in any spelling that has only one reading.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache

from icefeed.schema.causes import BadValue, RejectCode
from icefeed.schema.zones import parse_zone

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EPOCH_NANOS = {
    "epoch_days": 86_400 * 10**9,
    "epoch_seconds": 10**9,
    "epoch_millis": 10**6,
    "epoch_micros": 10**3,
    "epoch_nanos": 1,
}
"""The formats that count from 1970, with the nanoseconds in each one's unit."""
EXCEL = "excel"
NUMERIC_TIME_FORMATS = (*EPOCH_NANOS, EXCEL)
"""The formats in which a time is a number."""

_MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTHS = {
    name.lower(): number
    for number, full in enumerate(_MONTH_NAMES, start=1)
    for name in (full, full[:3], full[:4])
}
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>\d{4})"
_NAMED_MONTH = r"(?P<month>[a-z]{3,9})"
_ZONE = r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d(?::\d\d)?)?)"
_TIME_OF_DAY = (
    r"(?:(?:t|,?\s+|:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    rf"(?:\s?(?P<half>[ap]m))?\s?{_ZONE}?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s)?"
# The spellings that need no format. The first is ISO 8601, and others that start with the year.
_SPELLINGS = [
    re.compile(spelling.replace(r"\d", "[0-9]"), re.IGNORECASE)
    for spelling in (
        rf"{_YEAR}(?P<mark>[-/.]){_MONTH}(?P=mark){_DAY}{_TIME_OF_DAY}",
        rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)(?P=mark){_YEAR}{_TIME_OF_DAY}",
        rf"{_WEEKDAY}{_DAY}(?:st|nd|rd|th|\.)?[-/\s]{_NAMED_MONTH}[.,]?[-/\s]{_YEAR}{_TIME_OF_DAY}",
        rf"{_WEEKDAY}{_NAMED_MONTH}\.?\s{_DAY}(?:st|nd|rd|th)?,?\s{_YEAR}{_TIME_OF_DAY}",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
        rf"(?:t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?{_ZONE}?)?",
    )
]
_YEAR_FIRST = _SPELLINGS[0]
_ZONED_DAY = re.compile(r"(\d{4}-\d\d-\d\d)(?:Z|[+-](?:0\d|1[0-4]):[0-5]\d)", re.ASCII)
# What each token of a format matches, in Spark's letters and in strftime's.
_PATTERN_LETTERS = {
    **dict.fromkeys(("yyyy", "uuuu", "y", "%Y"), _YEAR),
    **dict.fromkeys(("yy", "uu", "%y"), r"(?P<short_year>\d\d)"),
    **dict.fromkeys(("M", "MM", "%m"), _MONTH),
    **dict.fromkeys(("MMM", "MMMM", "%b", "%B"), _NAMED_MONTH),
    **dict.fromkeys(("d", "dd", "%d", "%e"), _DAY),
    **dict.fromkeys(("H", "HH", "h", "hh", "%H", "%I"), r"(?P<hour>\d\d?)"),
    **dict.fromkeys(("m", "mm", "%M"), r"(?P<minute>\d\d?)"),
    **dict.fromkeys(("s", "ss", "%S"), r"(?P<second>\d\d?)"),
    **dict.fromkeys(("%f", *("S" * count for count in range(1, 10))), r"(?P<part>\d+)"),
    **dict.fromkeys(("a", "%p"), r"(?P<half>[ap]m)"),
    **dict.fromkeys(("X", "XX", "XXX", "x", "xx", "xxx", "Z", "z", "%z", "%Z"), _ZONE),
    **dict.fromkeys(("E", "EEE", "EEEE", "%a", "%A"), r"[a-z]{3,9}"),
    "[": "(?:",
    "]": ")?",
    "%%": "%",
}
_SPARK_TOKEN = re.compile(r"'[^']*'|([A-Za-z])\1*|.", re.DOTALL)
_STRFTIME_TOKEN = re.compile(r"%.|.", re.DOTALL)
_EPOCH_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d{0,20})?([eE][+-]?\d\d?)?", re.ASCII)
_OUTSIDE_THE_YEARS_SPELLING = re.compile(
    r"[+-]?infinity|(-\d+|\+?\d{5,})-\d\d-\d\d([T ].*)?|\d+-\d\d-\d\d.* BC", re.IGNORECASE
)
_FORMAT_HINT = f'Write it as "dd/MM/yyyy HH:mm:ss", or use {", ".join(NUMERIC_TIME_FORMATS)}.'
_TOO_FINE = "is finer than a nanosecond; a string field keeps it"
_NO_YEAR = "has no year, which is taken from the file's time only in text and CSV"
# A line may be ahead of its file's time by the writer's zone, and by a clock that is off.
_AHEAD_OF_ITS_FILE = timedelta(days=2)
_FIRST_SHORT_YEAR = 69  # As in POSIX.
# A spreadsheet counts days from the end of 1899.
_SHEET_DAY_OF_MARCH_1900 = 61
_SHEET_DAY_OF_1970 = 25_569
_SHEET_DAY_OF_10000 = 2_958_466
OUTSIDE_THE_YEARS = "is outside the years 1 to 9999"


class CutDatetime(datetime):
    """A time whose nanoseconds were dropped, since a table does not store them."""


def datetime_to_micros(time: datetime) -> int:
    """Returns the microseconds from 1970 to this time, which must have a zone."""
    return (time - EPOCH) // timedelta(microseconds=1)


def micros_to_datetime(micros: int) -> datetime:
    """Returns the time in UTC that is so many microseconds after the start of 1970."""
    return datetime.fromtimestamp(micros / 1e6, UTC)


def parse_datetime(text: str, format_: str | None, expected: str, is_day: bool = False) -> datetime:
    """Reads a time. If it cannot, raises BadValue, which may say that it `expected` another text.

    ISO 8601 is read whatever the format, as typed files give their times that way. With `is_day`,
    XML Schema's `2026-01-05+01:00` is that day, wherever it was.
    """
    if is_day and (zoned := _ZONED_DAY.fullmatch(text)):
        text = zoned[1]
    if format_ in NUMERIC_TIME_FORMATS and _EPOCH_NUMBER.fullmatch(text):
        if format_ == EXCEL:
            return _from_spreadsheet_day(text)
        return _from_epoch(text, EPOCH_NANOS[format_])
    if format_ is None:
        spellings = _SPELLINGS
    elif format_ in NUMERIC_TIME_FORMATS:
        spellings = [_YEAR_FIRST]
    else:
        spellings = [compile_time_format(format_), _YEAR_FIRST]
    for spelling in spellings:
        if match := spelling.fullmatch(text):
            return _build_datetime(_matched_parts(match))
    if _OUTSIDE_THE_YEARS_SPELLING.fullmatch(text):
        raise BadValue(OUTSIDE_THE_YEARS, RejectCode.OUT_OF_RANGE)
    if format_:
        raise BadValue(f"does not match the field's format, {format_}")
    raise BadValue(
        f"is not {expected}; for another spelling or an epoch, give the field a `format`"
    )


def lacks_year(format_: str | None) -> bool:
    """Whether the format is a pattern without a year, as syslog's is."""
    if not format_ or not ("%" in format_ or "M" in format_):
        return False
    return not compile_time_format(format_).groupindex.keys() & {"year", "short_year"}


def with_likely_year(text: str, format_: str, written: datetime) -> str:
    """Spells a time without a year in ISO 8601, as the last such time before `written`.

    Text that is no such time comes back as it is.
    """
    if not (match := compile_time_format(format_).fullmatch(text.strip())):
        return text
    latest = (written + _AHEAD_OF_ITS_FILE).date()
    for year in (latest.year, latest.year - 1):
        try:
            moment = _build_datetime(_matched_parts(match) | {"year": str(year)})
        except BadValue:
            continue  # February 29th is in one of the two years at most.
        if moment.date() <= latest:
            return moment.isoformat()
    return text


def _matched_parts(match: re.Match[str]) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None}


@lru_cache(maxsize=256)
def compile_time_format(format_: str) -> re.Pattern[str]:
    """Turns a format of Spark's pattern letters, or of strftime's, into a regular expression.

    Raises ValueError with the remedy.
    """
    is_strftime = "%" in format_
    tokenizer = _STRFTIME_TOKEN if is_strftime else _SPARK_TOKEN
    tokens = [match[0] for match in tokenizer.finditer(format_)]
    expression = _translate_tokens(tokens, is_strftime)
    try:
        pattern = re.compile(expression, re.IGNORECASE | re.ASCII)
    except re.error as error:
        raise ValueError(f"repeats a letter or leaves a bracket open. {_FORMAT_HINT}") from error
    groups = pattern.groupindex.keys()
    if not {"month", "day"} <= groups:
        raise ValueError(f"needs a month (MM; mm is minutes) and a day. {_FORMAT_HINT}")
    if not groups & {"year", "short_year", "hour"}:
        raise ValueError(f"needs a year, unless it is the time of a line in a log. {_FORMAT_HINT}")
    if {"h", "hh", "%I"} & set(tokens) and "half" not in groups:
        raise ValueError("has a 12-hour clock without AM or PM. Use HH, or add a.")
    return pattern


def _translate_tokens(tokens: list[str], is_strftime: bool) -> str:
    """Returns the regular expression for a format's tokens."""
    parts: list[str] = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token in _PATTERN_LETTERS and not (is_strftime and len(token) == 1):
            part = _PATTERN_LETTERS[token]
            follows_digits = bool(parts) and r"\d" in parts[-1]
            precedes_digits = r"\d" in _PATTERN_LETTERS.get(following, "")
            if follows_digits or precedes_digits:
                # Without a separator, 2026111 could be either of two days.
                part = part.replace(r"\d\d?", r"\d\d")
            elif part == _DAY:
                part = " ?" + part  # C pads a day with a space.
            parts.append(part)
        elif token[0] == "%" or (token[0].isalpha() and not is_strftime and token != "T"):
            raise ValueError(f"{token!r} is not a pattern letter. {_FORMAT_HINT}")
        elif token[0] == "'":  # Quoted text. Two quotes with nothing between them stand for one.
            parts.append(re.escape(token[1:-1] or "'"))
        else:
            parts.append(re.escape(token))
    return "".join(parts)


def _from_epoch(text: str, unit_nanos: int) -> datetime:
    numerator, denominator = Decimal(text).as_integer_ratio()
    nanos, rest = divmod(numerator * unit_nanos, denominator)
    if rest:
        raise BadValue(_TOO_FINE, RejectCode.INEXACT)
    try:
        moment = EPOCH + timedelta(microseconds=nanos // 1000)
    except OverflowError as error:
        raise BadValue(
            f"{OUTSIDE_THE_YEARS}; check the unit of the field's format", RejectCode.OUT_OF_RANGE
        ) from error
    return CutDatetime.combine(moment.date(), moment.timetz()) if nanos % 1000 else moment


def _from_spreadsheet_day(text: str) -> datetime:
    """Reads a spreadsheet's count of days as a local time, exact to the millisecond.

    Days before March 1900 are refused, since spreadsheets disagree on them.
    """
    days = Decimal(text)
    if not _SHEET_DAY_OF_MARCH_1900 <= days < _SHEET_DAY_OF_10000:
        raise BadValue(
            "is not a spreadsheet's day from March 1900 to 9999", RejectCode.OUT_OF_RANGE
        )
    millis = round((days - _SHEET_DAY_OF_1970) * 86_400_000)
    return _from_epoch(str(millis), EPOCH_NANOS["epoch_millis"]).replace(tzinfo=None)


def _build_datetime(parts: Mapping[str, str]) -> datetime:
    """Builds a time from the named groups that a spelling has matched."""
    fraction = parts.get("part", "")
    if fraction[9:].strip("0"):
        raise BadValue(_TOO_FINE, RejectCode.INEXACT)
    month, day = _month_and_day(parts)
    if not parts.keys() & {"year", "short_year"}:
        raise BadValue(_NO_YEAR)
    year = int(parts.get("year") or parts["short_year"])
    if "year" not in parts:
        year += 2000 if year < _FIRST_SHORT_YEAR else 1900
    hour, minute, second = (int(parts.get(name, 0)) for name in ("hour", "minute", "second"))
    try:
        if half := parts.get("half"):
            hour = _hour_of_day(hour, half)
        zone = _parse_offset(parts["zone"].upper()) if "zone" in parts else None
        micros = int(fraction[:6].ljust(6, "0"))
        kind = CutDatetime if fraction[6:].strip("0") else datetime
        return kind(year, month, day, hour, minute, second, micros, zone)
    except ValueError as error:
        raise BadValue("is not a real date or time") from error


def _hour_of_day(hour: int, am_or_pm: str) -> int:
    """Converts an hour of the 12-hour clock."""
    if not 1 <= hour <= 12:
        raise ValueError("the hour is not one of the 12-hour clock")
    return hour % 12 + 12 if am_or_pm.lower() == "pm" else hour % 12


def _parse_offset(name: str) -> tzinfo:
    # Postgres gives a time from before the standard zones an offset with seconds.
    if name.count(":") == 2:
        return datetime.strptime(name[-9:], "%z").tzinfo or UTC
    return parse_zone(name)


def _month_and_day(parts: Mapping[str, str]) -> tuple[int, int]:
    if "first" not in parts:
        month = parts.get("month", "")
        month_number = int(month) if month.isdigit() else _MONTHS.get(month.lower(), 0)
        return month_number, int(parts.get("day", 0))
    # Either may be first, so the month is the smaller one.
    low, high = sorted((int(parts["first"]), int(parts["other"])))
    if 0 < low < high <= 12:
        mark = parts["mark"]
        raise BadValue(
            "could have its day or its month first; give the field a `format`, "
            f"dd{mark}MM{mark}yyyy or MM{mark}dd{mark}yyyy",
            RejectCode.AMBIGUOUS,
        )
    return low, high
