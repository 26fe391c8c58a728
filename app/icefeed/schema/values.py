"""One value from its text. This is the definition of what fits a type.

`columns` has shortcuts for common spellings, and a property test holds them to these answers.
"""

import base64
import math
import re
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Context, Decimal, InvalidOperation

import numpy as np

from icefeed.schema.text import EPOCH, Unfit
from icefeed.schema.times import EPOCH_MICROS, parse_moment
from icefeed.schema.types import DOUBLE, INT, TIMESTAMP_NTZ, Scalar

TRUE_WORDS = ("true", "t", "yes", "y", "1")
FALSE_WORDS = ("false", "f", "no", "n", "0")

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?\d[\d.,]*,[\d.,]+", re.ASCII)
_WIDEST_DECIMAL = Context(prec=80)


def parse_value(text: str, type_: Scalar, zone: tzinfo, format_: str | None = None) -> object:
    """Dates come back as days, and times as microseconds, since 1970."""
    if type_.name in _TIMES:
        expected, convert = _TIMES[type_.name]
        moment = parse_moment(text.strip(), format_, expected)
        if format_ in EPOCH_MICROS and type_ == TIMESTAMP_NTZ:
            moment = moment.replace(tzinfo=None)
        return convert(moment, zone)
    return _PARSERS[type_.name](text.strip(), type_, zone)


def fits(text: str, type_: Scalar, format_: str | None = None) -> bool:
    try:
        parse_value(text, type_, UTC, format_)
    except Unfit:
        return False
    return True


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        hint = "; a comma is only read in CSV, as source.file.csv.decimal says"
        raise Unfit("is not a number" + hint * bool(_GROUPED.fullmatch(text)))
    try:
        return Decimal(text)
    except InvalidOperation as error:
        raise Unfit("has an exponent that is out of range") from error


def _integer(text: str, type_: Scalar, _zone: tzinfo) -> int:
    number = _number(text)
    limit = 2**31 if type_ == INT else 2**63
    if not -limit <= number < limit:
        raise Unfit(f"is out of range for {type_}")
    if number != number.to_integral_value():
        raise Unfit(f"has a fraction, which {type_} cannot hold")
    return int(number)


def _floating(text: str, type_: Scalar, _zone: tzinfo) -> float:
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    number = _number(text)
    with np.errstate(over="ignore"):
        nearest = np.float64(text) if type_ == DOUBLE else np.float32(float(text))
    if math.isinf(nearest):
        raise Unfit(f"is out of range for {type_}")
    # Fractions are rounded by nature, but a long id that lost its last digits is another id.
    if _INTEGER.fullmatch(text) and number not in (Decimal(float(nearest)), Decimal(str(nearest))):
        raise Unfit(f"has more digits than {type_} can hold")
    return float(nearest)


def _decimal(text: str, type_: Scalar, _zone: tzinfo) -> Decimal:
    number = _number(text)
    if number.copy_abs() >= 10 ** (type_.precision - type_.scale):
        raise Unfit(f"is out of range for {type_}")
    scaled = number.quantize(Decimal(1).scaleb(-type_.scale), context=_WIDEST_DECIMAL)
    if scaled != number:
        raise Unfit(f"has more decimal places than {type_} can hold")
    return scaled


def _boolean(text: str, _type: Scalar, _zone: tzinfo) -> bool:
    if text.lower() not in TRUE_WORDS + FALSE_WORDS:
        raise Unfit("is neither true nor false")
    return text.lower() in TRUE_WORDS


def _date(moment: datetime, _zone: tzinfo) -> int:
    if moment.time() != time() or moment.utcoffset():
        raise Unfit("has a time of day or a zone, which a date cannot hold")
    return (moment.date() - date(1970, 1, 1)).days


def _timestamp(moment: datetime, zone: tzinfo) -> int:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if _micros(moment) > _micros(moment.replace(fold=1)):
            raise Unfit(f"does not exist in {zone}, where clocks went forward (source.timezone)")
    return _micros(moment)


def _local_timestamp(moment: datetime, _zone: tzinfo) -> int:
    if moment.tzinfo is not None:
        raise Unfit("has a zone, which timestamp_ntz cannot hold")
    return _micros(moment.replace(tzinfo=UTC))


def _micros(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(microseconds=1)


def _binary(text: str, _type: Scalar, _zone: tzinfo) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise Unfit("is not base64") from error


def _uuid(text: str, _type: Scalar, _zone: tzinfo) -> str:
    try:
        return str(uuid.UUID(text))
    except ValueError as error:
        raise Unfit("is not a UUID") from error


_PARSERS: dict[str, Callable[[str, Scalar, tzinfo], object]] = {
    "int": _integer,
    "bigint": _integer,
    "float": _floating,
    "double": _floating,
    "decimal": _decimal,
    "boolean": _boolean,
    "binary": _binary,
    "uuid": _uuid,
}
_TIMES = {
    "date": ("a date such as 2026-01-31", _date),
    "timestamp": ("a time such as 2026-01-31T12:00:00Z", _timestamp),
    "timestamp_ntz": ("a time such as 2026-01-31T12:00:00", _local_timestamp),
}
