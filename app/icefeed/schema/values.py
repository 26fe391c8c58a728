"""Converts one value from its text. This is the definition of what fits a type.

`columns` has shortcuts for common spellings, and a property test holds them to these answers.
"""

import base64
import math
import re
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time, tzinfo
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation

import numpy as np

from icefeed.schema.causes import BadValue, RejectCode
from icefeed.schema.times import EPOCH_NANOS, CutDatetime, datetime_to_micros, parse_datetime
from icefeed.schema.types import (
    BINARY,
    BOOLEAN,
    DATE,
    DOUBLE,
    INT,
    NUMBERS,
    TIMESTAMP_NTZ,
    Scalar,
    Type,
)

TRUE_WORDS = ("true", "t", "yes", "y", "1")
FALSE_WORDS = ("false", "f", "no", "n", "0")
PLAIN_TRUTH = "(?i:true|false|yes|no)|t|f"
"""A pattern for the words that say true or false and nothing else, unlike `1` and `N`."""
BINARY_FORMATS = ("base64", "hex", "utf8")
DIGITS_OF_A_DOUBLE = 15
"""Any number with so many digits or fewer reads back from a double as it was written."""
REBUILD_ADVICE_START = "; icefeed chose"
"""How the remedy begins in the reason of a value that an exact field refuses."""
HAS_NANOSECONDS = "has nanoseconds, which a table cannot hold"
DECIMAL_FORMATS = ("base64", "digits")
"""The formats that say how Debezium has written a decimal, where its events do not."""
ROUND = "round"
"""The format of a decimal that is to be rounded."""

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_NUMBER_WITH_COMMA = re.compile(r"[+-]?\d[\d.,]*,[\d.,]+", re.ASCII)
_HEX = re.compile(r"(?:0x|\\x)?([0-9a-f]*)", re.ASCII | re.IGNORECASE)
_LOOKS_LIKE_A_CODE = re.compile(r"\+|-?0\d", re.ASCII)
_DAY_IN_A_ZONE = re.compile(r"\d{4}-\d\d-\d\d(Z|[+-]\d\d:\d\d)", re.IGNORECASE)
_WIDEST_DECIMAL = Context(prec=80)
# From 12 digits on, a spreadsheet saves 1234567890123456 as 1.23457E+15.
_ROUNDED_FROM_EXPONENT = 11


class CutMicros(int):
    """The microseconds since 1970 of a time whose nanoseconds were dropped."""


def parse_value(
    text: str, type_: Scalar, zone: tzinfo, format_: str | None = None, exact: bool = False
) -> object:
    """Returns the value that is stored: for a date days, and for a time microseconds, since 1970.

    Raises BadValue if the text does not fit. With `exact`, it fits only if that value reads back as
    the same number or time.
    """
    if not exact:
        return _parse(text, type_, zone, format_)
    try:
        value = _parse(text, type_, zone, format_)
        _check_reads_back(text.strip(), value, type_, format_)
    except BadValue as error:
        if error.code == RejectCode.AMBIGUOUS:
            raise
        raise with_rebuild_advice(error, type_) from error
    return value


def with_rebuild_advice(error: BadValue, type_: Type) -> BadValue:
    """Adds the remedy for a value that does not fit a type that icefeed chose."""
    remedy = "run `icefeed rebuild`, after changing the type in the config if it is written there"
    return BadValue(
        f"{error}{REBUILD_ADVICE_START} {type_} for this field, so {remedy}", error.code
    )


def _check_reads_back(text: str, value: object, type_: Scalar, format_: str | None) -> None:
    """Raises if `value`, which `text` converts to, says less than the text did."""
    if isinstance(value, CutMicros):
        raise BadValue(HAS_NANOSECONDS, RejectCode.INEXACT)
    if type_.name in _TIME_TYPES and format_ is None and text.isdigit():
        raise BadValue("could be a number as well as a date", RejectCode.INEXACT)
    if type_ == DATE and format_ is None and _has_zone(text):
        raise BadValue("has a zone, which a date cannot hold", RejectCode.INEXACT)
    if type_ == BOOLEAN and not re.fullmatch(PLAIN_TRUTH, text):
        raise BadValue(f"would read back as {str(value).lower()}", RejectCode.INEXACT)
    if type_.name in NUMBERS and _NUMBER.fullmatch(text):
        if _LOOKS_LIKE_A_CODE.match(text):
            lost = "plus sign" if text[0] == "+" else "leading zeros"
            raise BadValue(f"would lose its {lost}", RejectCode.INEXACT)
        if isinstance(value, float) and Decimal(text) not in (Decimal(repr(value)), Decimal(value)):
            raise BadValue(f"has more digits than {type_} can hold", RejectCode.INEXACT)


def _has_zone(day: str) -> bool:
    """Whether a text that is read as a date names a zone, as XML's `2026-01-31+01:00` does."""
    return bool(_DAY_IN_A_ZONE.fullmatch(day) or parse_datetime(day, None, "a date").tzinfo)


def _parse(text: str, type_: Scalar, zone: tzinfo, format_: str | None) -> object:
    if type_.name in _TIME_TYPES:
        expected, convert = _TIME_TYPES[type_.name]
        moment = parse_datetime(text.strip(), format_, expected, is_day=type_ == DATE)
        is_cut = isinstance(moment, CutDatetime)
        if format_ in EPOCH_NANOS and type_ == TIMESTAMP_NTZ:
            moment = moment.replace(tzinfo=None)
        since_1970 = convert(moment, zone)
        return CutMicros(since_1970) if is_cut else since_1970
    if type_ == BINARY:
        return parse_bytes(text, format_)
    if format_ == ROUND:
        return _parse_decimal(text.strip(), type_, zone, rounds=True)
    return _PARSERS[type_.name](text.strip(), type_, zone)


def parse_bytes(text: str, format_: str | None) -> bytes:
    """Decodes text in one of BINARY_FORMATS. Without a format, the text must show which it is."""
    digits = _HEX.fullmatch(text.strip())
    if format_ is None and text.lstrip().startswith("\\x"):  # Base64 has no backslash.
        format_ = "hex"
    if format_ is None and digits and digits[0]:
        raise BadValue("could be hex or base64; give the field a `format`", RejectCode.AMBIGUOUS)
    try:
        if format_ == "utf8":
            return text.encode(errors="surrogateescape")
        if format_ == "hex":
            return bytes.fromhex(digits[1] if digits else text)
        return base64.b64decode(text.strip(), validate=True)
    except ValueError as error:
        raise BadValue(f"is not {format_ or 'base64; give the field a `format`'}") from error


def fits(text: str, type_: Scalar, format_: str | None = None, exact: bool = False) -> bool:
    """Whether a field of this type takes the text."""
    try:
        parse_value(text, type_, UTC, format_, exact)
    except BadValue:
        return False
    return True


def _parse_number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        reason = "is not a number"
        if _NUMBER_WITH_COMMA.fullmatch(text):
            reason += "; a comma is only read in CSV, as source.file.csv.decimal says"
        raise BadValue(reason)
    try:
        return Decimal(text)
    except InvalidOperation as error:
        raise BadValue("has an exponent that is out of range", RejectCode.OUT_OF_RANGE) from error


def _parse_unrounded_number(text: str) -> Decimal:
    """Parses a number, and refuses one that a spreadsheet seems to have rounded."""
    number = _parse_number(text)
    if "e+" not in text.lower():
        return number
    if number.adjusted() >= max(_ROUNDED_FROM_EXPONENT, len(number.as_tuple().digits)):
        raise BadValue(
            "has lost its last digits, as in a spreadsheet; export it as text, or use a double",
            RejectCode.INEXACT,
        )
    return number


def _parse_integer(text: str, type_: Scalar, _zone: tzinfo) -> int:
    number = _parse_unrounded_number(text)
    limit = 2**31 if type_ == INT else 2**63
    if not -limit <= number < limit:
        raise BadValue(f"is out of range for {type_}", RejectCode.OUT_OF_RANGE)
    if number != number.to_integral_value():
        raise BadValue(f"has a fraction, which {type_} cannot hold", RejectCode.INEXACT)
    return int(number)


def _parse_float(text: str, type_: Scalar, _zone: tzinfo) -> float:
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    number = _parse_number(text)
    with np.errstate(over="ignore"):
        nearest = np.float64(text) if type_ == DOUBLE else np.float32(float(text))
    if math.isinf(nearest) or (float(text) and not nearest):
        raise BadValue(f"is out of range for {type_}", RejectCode.OUT_OF_RANGE)
    # Fractions are rounded by nature, but a long id that lost its last digits is another id.
    is_whole = number == number.to_integral_value() and number.adjusted() < 38
    if is_whole or _INTEGER.fullmatch(text):
        as_written = Context(prec=len(number.as_tuple().digits)).create_decimal(float(nearest))
        if number not in (as_written, Decimal(str(nearest))):
            raise BadValue(f"has more digits than {type_} can hold", RejectCode.INEXACT)
    return float(nearest)


def _parse_decimal(text: str, type_: Scalar, _zone: tzinfo, rounds: bool = False) -> Decimal:
    scaled = number = _parse_unrounded_number(text)
    limit = 10 ** (type_.precision - type_.scale)
    if number.copy_abs() < limit:
        scaled = number.quantize(Decimal(1).scaleb(-type_.scale), ROUND_HALF_UP, _WIDEST_DECIMAL)
    if (scaled if rounds else number).copy_abs() >= limit:
        raise BadValue(f"is out of range for {type_}", RejectCode.OUT_OF_RANGE)
    if scaled != number and not rounds:
        reason = f"has more decimal places than {type_} can hold; `round: true` rounds it"
        raise BadValue(reason, RejectCode.INEXACT)
    return scaled


def _parse_boolean(text: str, _type: Scalar, _zone: tzinfo) -> bool:
    if text.lower() not in TRUE_WORDS + FALSE_WORDS:
        raise BadValue("is neither true nor false")
    return text.lower() in TRUE_WORDS


def _to_days(moment: datetime, _zone: tzinfo) -> int:
    if moment.time() != time() or moment.utcoffset() or isinstance(moment, CutDatetime):
        raise BadValue("has a time of day or a zone, which a date cannot hold", RejectCode.INEXACT)
    return (moment.date() - date(1970, 1, 1)).days


def _to_micros(moment: datetime, zone: tzinfo) -> int:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        # Only in the hour that the clocks skip is the second reading of a time the earlier one.
        if datetime_to_micros(moment) > datetime_to_micros(moment.replace(fold=1)):
            raise BadValue(f"does not exist in {zone}, where clocks went forward (source.timezone)")
    return datetime_to_micros(moment)


def _to_local_micros(moment: datetime, _zone: tzinfo) -> int:
    if moment.tzinfo is not None:
        raise BadValue("has a zone, which timestamp_ntz cannot hold", RejectCode.INEXACT)
    return datetime_to_micros(moment.replace(tzinfo=UTC))


def _parse_uuid(text: str, _type: Scalar, _zone: tzinfo) -> str:
    try:
        return str(uuid.UUID(text))
    except ValueError as error:
        raise BadValue("is not a UUID") from error


_PARSERS: dict[str, Callable[[str, Scalar, tzinfo], object]] = {
    "int": _parse_integer,
    "bigint": _parse_integer,
    "float": _parse_float,
    "double": _parse_float,
    "decimal": _parse_decimal,
    "boolean": _parse_boolean,
    "uuid": _parse_uuid,
}
# For each type: what a reason says was expected, and the conversion to the stored number.
_TIME_TYPES = {
    "date": ("a date such as 2026-01-31", _to_days),
    "timestamp": ("a time such as 2026-01-31T12:00:00Z", _to_micros),
    "timestamp_ntz": ("a time such as 2026-01-31T12:00:00", _to_local_micros),
}
