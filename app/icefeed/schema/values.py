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

from icefeed.schema.types import DOUBLE, INT, Scalar
from icefeed.schema.zones import parse_zone

TRUE_WORDS = ("true", "t", "yes", "y", "1")
FALSE_WORDS = ("false", "f", "no", "n", "0")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_MOMENT = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)"
    r"(?:[Tt ](\d\d):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([Zz]|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_WIDEST_DECIMAL = Context(prec=80)
_LONGEST_SHOWN = 60


class Unfit(ValueError):
    """The value cannot be stored without loss. The message completes "<value> ..."."""


def shown(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…")


def parse_value(text: str, type_: Scalar, zone: tzinfo) -> object:
    """Dates come back as days, and times as microseconds, since 1970."""
    return _PARSERS[type_.name](text.strip(), type_, zone)


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise Unfit("is not a number")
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


def _moment(text: str, expected: str) -> datetime:
    match = _MOMENT.fullmatch(text)
    if not match:
        raise Unfit(f"is not {expected}")
    *parts, fraction, offset = match.groups(default="")
    if fraction[6:].strip("0"):
        raise Unfit("is finer than the microsecond that a table stores; a string field keeps it")
    year, month, day, hour, minute, second = (int(part or 0) for part in parts)
    try:
        zone = parse_zone(offset) if offset else None
        micros = int(fraction[:6].ljust(6, "0"))
        return datetime(year, month, day, hour, minute, second, micros, zone)
    except ValueError as error:
        raise Unfit("is not a real date or time") from error


def _date(text: str, _type: Scalar, _zone: tzinfo) -> int:
    moment = _moment(text, "a date such as 2026-01-31")
    if moment.time() != time() or moment.utcoffset():
        raise Unfit("has a time of day or a zone, which a date cannot hold")
    return (moment.date() - date(1970, 1, 1)).days


def _timestamp(text: str, _type: Scalar, zone: tzinfo) -> int:
    moment = _moment(text, "a time such as 2026-01-31T12:00:00Z")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if _micros(moment) > _micros(moment.replace(fold=1)):
            raise Unfit(f"does not exist in {zone}, where clocks went forward (source.timezone)")
    return _micros(moment)


def _local_timestamp(text: str, _type: Scalar, _zone: tzinfo) -> int:
    moment = _moment(text, "a time such as 2026-01-31T12:00:00")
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
    "date": _date,
    "timestamp": _timestamp,
    "timestamp_ntz": _local_timestamp,
    "binary": _binary,
    "uuid": _uuid,
}
