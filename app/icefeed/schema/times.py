"""Dates and times from text: by a field's `format`, or in any spelling that has one reading."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache

from icefeed.schema.text import EPOCH, BadValue, Code
from icefeed.schema.zones import parse_zone

EPOCH_NANOS = {
    "epoch_days": 86_400 * 10**9,
    "epoch_seconds": 10**9,
    "epoch_millis": 10**6,
    "epoch_micros": 10**3,
    "epoch_nanos": 1,
}
EXCEL = "excel"
NUMBERED = (*EPOCH_NANOS, EXCEL)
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
_ZONE = r"(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)"
_CLOCK = (
    r"(?:(?:t|,?\s+|:)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    rf"(?:\s?(?P<half>[ap]m))?\s?{_ZONE}?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s)?"
_SPELLINGS = [
    re.compile(spelling.replace(r"\d", "[0-9]"), re.IGNORECASE)
    for spelling in (
        rf"{_YEAR}(?P<mark>[-/.]){_MONTH}(?P=mark){_DAY}{_CLOCK}",
        rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)(?P=mark){_YEAR}{_CLOCK}",
        rf"{_WEEKDAY}{_DAY}(?:st|nd|rd|th|\.)?[-/\s]{_NAMED_MONTH}[.,]?[-/\s]{_YEAR}{_CLOCK}",
        rf"{_WEEKDAY}{_NAMED_MONTH}\.?\s{_DAY}(?:st|nd|rd|th)?,?\s{_YEAR}{_CLOCK}",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
        rf"(?:t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?{_ZONE}?)?",
    )
]
_LETTERS = {
    **dict.fromkeys(("yyyy", "uuuu", "y", "%Y"), _YEAR),
    **dict.fromkeys(("yy", "uu", "%y"), r"(?P<short_year>\d\d)"),
    **dict.fromkeys(("M", "MM", "%m"), _MONTH),
    **dict.fromkeys(("MMM", "MMMM", "%b", "%B"), _NAMED_MONTH),
    **dict.fromkeys(("d", "dd", "%d"), _DAY),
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
_C_TOKEN = re.compile(r"%.|.", re.DOTALL)
_EPOCH_NUMBER = re.compile(r"[+-]?\d{1,20}(\.\d{0,20})?([eE][+-]?\d\d?)?", re.ASCII)
_FAR = re.compile(r"[+-]?infinity|(-\d+|\+?\d{5,})-\d\d-\d\d(T.*)?", re.IGNORECASE)
_TOO_FINE = "is finer than a nanosecond; a string field keeps it"
_FIRST_SHORT_YEAR = 69  # As in POSIX.
OUTSIDE_THE_YEARS = "is outside the years 1 to 9999"


class CutMoment(datetime):
    """It had nanoseconds, which a table does not store."""


def parse_moment(text: str, format_: str | None, expected: str) -> datetime:
    """ISO 8601 is read whatever the format, since typed files give their times that way."""
    if format_ in NUMBERED and _EPOCH_NUMBER.fullmatch(text):
        return _from_epoch(text, EPOCH_NANOS[format_]) if format_ != EXCEL else _from_serial(text)
    if format_ is None:
        spellings = _SPELLINGS
    else:
        spellings = _SPELLINGS[:1] if format_ in NUMBERED else [compiled(format_), _SPELLINGS[0]]
    for spelling in spellings:
        if match := spelling.fullmatch(text):
            return _assembled({k: v for k, v in match.groupdict().items() if v is not None})
    if _FAR.fullmatch(text):
        raise BadValue(OUTSIDE_THE_YEARS, Code.OUT_OF_RANGE)
    if format_:
        raise BadValue(f"does not match the field's format, {format_}")
    raise BadValue(
        f"is not {expected}; for another spelling or an epoch, give the field a `format`"
    )


@lru_cache(maxsize=256)
def compiled(format_: str) -> re.Pattern[str]:
    """Spark's pattern letters, or strftime's. Raises ValueError with the remedy."""
    is_c = "%" in format_
    tokens = [match[0] for match in (_C_TOKEN if is_c else _SPARK_TOKEN).finditer(format_)]
    parts: list[str] = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token in _LETTERS and not (is_c and len(token) == 1):
            part = _LETTERS[token]
            # Without a separator, 2026111 could be either of two days.
            is_packed = r"\d" in _LETTERS.get(following, "") or (parts and r"\d" in parts[-1])
            parts.append(part.replace(r"\d\d?", r"\d\d") if is_packed else part)
        elif token[0] == "%" or (token[0].isalpha() and not is_c and token != "T"):
            raise ValueError(f"{token!r} is not a pattern letter. {_HINT}")
        else:
            parts.append(re.escape(token[1:-1] or "'") if token[0] == "'" else re.escape(token))
    try:
        pattern = re.compile("".join(parts), re.IGNORECASE | re.ASCII)
    except re.error as error:
        raise ValueError(f"repeats a letter or leaves a bracket open. {_HINT}") from error
    groups = pattern.groupindex.keys()
    if not ({"month", "day"} <= groups and groups & {"year", "short_year"}):
        raise ValueError(f"needs a year, a month (MM; mm is minutes) and a day. {_HINT}")
    if {"h", "hh", "%I"} & set(tokens) and "half" not in groups:
        raise ValueError("has a 12-hour clock without AM or PM. Use HH, or add a.")
    return pattern


_HINT = f'Write it as "dd/MM/yyyy HH:mm:ss", or use {", ".join(NUMBERED)}.'


def _from_epoch(text: str, unit_nanos: int) -> datetime:
    numerator, denominator = Decimal(text).as_integer_ratio()
    nanos, rest = divmod(numerator * unit_nanos, denominator)
    if rest:
        raise BadValue(_TOO_FINE, Code.INEXACT)
    try:
        moment = EPOCH + timedelta(microseconds=nanos // 1000)
    except OverflowError as error:
        raise BadValue(
            f"{OUTSIDE_THE_YEARS}; check the unit of the field's format", Code.OUT_OF_RANGE
        ) from error
    return CutMoment.combine(moment.date(), moment.timetz()) if nanos % 1000 else moment


def _from_serial(text: str) -> datetime:
    """Days in local time, exact to the millisecond. Before March 1900, spreadsheets disagree."""
    if not 61 <= (days := Decimal(text)) < 2_958_466:
        raise BadValue("is not a spreadsheet's day from March 1900 to 9999", Code.OUT_OF_RANGE)
    return _from_epoch(str(round((days - 25_569) * 86_400_000)), 10**6).replace(tzinfo=None)


def _assembled(parts: Mapping[str, str]) -> datetime:
    fraction = parts.get("part", "")
    if fraction[9:].strip("0"):
        raise BadValue(_TOO_FINE, Code.INEXACT)
    month, day = _month_and_day(parts)
    year = int(parts.get("year") or parts["short_year"])
    if "year" not in parts:
        year += 2000 if year < _FIRST_SHORT_YEAR else 1900
    hour, minute, second = (int(parts.get(name, 0)) for name in ("hour", "minute", "second"))
    if half := parts.get("half"):
        hour = hour % 12 + 12 * (half.lower() == "pm") if 1 <= hour <= 12 else -1
    try:
        zone = parse_zone(parts["zone"].upper()) if "zone" in parts else None
        micros = int(fraction[:6].ljust(6, "0"))
        kind = CutMoment if fraction[6:].strip("0") else datetime
        return kind(year, month, day, hour, minute, second, micros, zone)
    except ValueError as error:
        raise BadValue("is not a real date or time") from error


def _month_and_day(parts: Mapping[str, str]) -> tuple[int, int]:
    if "first" not in parts:
        month = parts.get("month", "")
        return int(month) if month.isdigit() else _MONTHS.get(month.lower(), 0), int(
            parts.get("day", 0)
        )
    low, high = sorted((int(parts["first"]), int(parts["other"])))
    if 0 < low < high <= 12:
        mark = parts["mark"]
        raise BadValue(
            "could have its day or its month first; give the field a `format`, "
            f"dd{mark}MM{mark}yyyy or MM{mark}dd{mark}yyyy",
            Code.AMBIGUOUS,
        )
    return low, high
