"""A column of text to a column of a type.

Arrow's casts take spellings that we must not (0xFFFFFFFF becomes -1), so each is given only the
values that a pattern has shown to be safe. `values` decides the rest, one at a time.
"""

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.text import Unfit, shown
from icefeed.schema.times import EPOCH_MICROS
from icefeed.schema.types import Scalar, scalar_to_arrow
from icefeed.schema.values import TRUE_WORDS, parse_value

_Shortcut = tuple[str, Callable[[pa.Array], pa.Array]]

_DATE = r"[1-8]\d{3}-\d\d-\d\d"
_LOCAL_TIME = _DATE + r"[T ]\d\d:\d\d:\d\d(\.\d{1,6})?"
_DAY_MICROS = 86_400_000_000


def from_text(
    text: pa.Array, type_: Scalar, zone: tzinfo, format_: str | None = None
) -> tuple[pa.Array, dict[int, str]]:
    """The converted column, and the reason for each position that does not fit (null there)."""
    arrow_type = scalar_to_arrow(type_)
    result = pa.nulls(len(text), arrow_type)
    for pattern, convert in _with_format(type_, format_) if format_ else _shortcuts(type_, zone):
        safe = _matching(text, pattern)
        if safe.null_count == len(text):
            continue
        try:
            part = convert(safe)
        except pa.ArrowInvalid:
            continue  # February 30th, say: the loop below finds it.
        result = part if result.null_count == len(text) else pc.coalesce(result, part)
        if result.null_count == text.null_count:
            return result, {}

    left = pc.and_(text.is_valid(), result.is_null())
    distinct = text.filter(left).dictionary_encode()
    values: list[object] = []
    unfit = {}
    for index, value in enumerate(distinct.dictionary.to_pylist()):
        try:
            values.append(parse_value(value, type_, zone, format_))
        except Unfit as error:
            values.append(None)
            unfit[index] = f"{shown(value)} {error}"
    parsed = pa.array(values, arrow_type).take(distinct.indices)
    is_unfit = parsed.is_null()
    positions = pc.indices_nonzero(left).filter(is_unfit).to_pylist()
    reasons = [unfit[index] for index in distinct.indices.filter(is_unfit).to_pylist()]
    return pc.replace_with_mask(result, left, parsed), dict(zip(positions, reasons, strict=True))


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    """Null where a value does not match. One match over all of them costs a third as much."""
    values = text.drop_null()
    lines = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "\n")
    if pc.match_substring_regex(lines, f"^(?:{pattern})(?:\n(?:{pattern}))*$").true_count:
        joints = np.count_nonzero(np.frombuffer(lines[0].as_buffer(), np.uint8) == ord("\n"))
        if joints == len(values) - 1:  # No value holds a line feed of its own.
            return text
    return pc.if_else(pc.match_substring_regex(text, f"^(?:{pattern})$"), text, None)


def _with_format(type_: Scalar, format_: str) -> list[_Shortcut]:
    if format_ not in EPOCH_MICROS or type_.name == "date":
        return []
    unit = EPOCH_MICROS[format_]
    digits = 18 - len(str(unit))  # Short of the year 5138.

    def convert(text: pa.Array) -> pa.Array:
        return pc.multiply(text.cast(pa.int64()), unit).cast(scalar_to_arrow(type_))

    return [(rf"\d{{1,{digits}}}", convert)]


def _shortcuts(type_: Scalar, zone: tzinfo) -> list[_Shortcut]:
    cast = partial(pc.cast, target_type=scalar_to_arrow(type_))
    match type_.name:
        case "int":
            return [(r"-?1?\d{1,9}", cast)]
        case "bigint":
            return [(r"-?[1-8]?\d{1,18}", cast)]
        case "double":
            return [(r"-?\d{1,15}(\.\d+)?([eE][+-]?\d{1,2})?", cast)]
        case "float":
            return [(r"-?\d{1,7}(\.\d+)?", lambda text: cast(text.cast(pa.float64())))]
        case "decimal":
            digits = type_.precision - type_.scale
            whole = rf"\d{{1,{digits}}}" if digits else "0"
            return [("-?" + whole + (rf"(\.\d{{1,{type_.scale}}})?" if type_.scale else ""), cast)]
        case "boolean":
            return [("[Tt]rue|TRUE|[Ff]alse|FALSE|[01]", _booleans)]
        case "date":
            return [(_DATE, cast)]
        case "timestamp_ntz":
            return [(_LOCAL_TIME, cast)]
        case "timestamp":
            return [
                (_LOCAL_TIME + r"(Z|[+-][01]\d:[0-5]\d)", cast),
                (f"{_LOCAL_TIME}|{_DATE}", partial(_in_zone, zone=zone)),
            ]
    return []


def _booleans(text: pa.Array) -> pa.Array:
    return pc.if_else(text.is_valid(), pc.is_in(pc.ascii_lower(text), pa.array(TRUE_WORDS)), None)


def _in_zone(text: pa.Array, zone: tzinfo) -> pa.Array:
    """Null on days when the clocks change. Offsets are Python's, so both paths use one tzdata."""
    micros = text.cast(pa.timestamp("us")).cast(pa.int64())
    days, day_of_row = np.unique(micros.fill_null(0).to_numpy() // _DAY_MICROS, return_inverse=True)
    offsets = pa.array([_steady_offset(int(day), zone) for day in days], pa.int64())
    return pc.subtract(micros, offsets.take(day_of_row)).cast(pa.timestamp("us", "UTC"))


def _steady_offset(day: int, zone: tzinfo) -> int | None:
    midnight = datetime(1970, 1, 1, tzinfo=zone) + timedelta(days=day)
    offset = midnight.utcoffset()
    if offset is None or offset != (midnight + timedelta(days=1)).replace(fold=1).utcoffset():
        return None
    return offset // timedelta(microseconds=1)
