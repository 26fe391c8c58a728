"""A column of text to a column of a type.

Arrow's casts take spellings that we must not (0xFFFFFFFF becomes -1), so each is given only the
values that a pattern has shown to be safe. `values` decides the rest, one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue
from icefeed.schema.times import EPOCH_NANOS
from icefeed.schema.typed import bytes_of
from icefeed.schema.types import INSTANTS, Scalar, scalar_to_arrow
from icefeed.schema.values import DIGITS_OF_A_DOUBLE, TRUE_WORDS, CutMicros, parse_value

_Shortcut = tuple[str, Callable[[pa.Array], pa.Array]]

_DATE = r"[1-8]\d{3}-\d\d-\d\d"
_LOCAL_TIME = _DATE + r"[T ]\d\d:\d\d:\d\d(\.\d{1,6})?"
_NANOS = r"(:\d\d[.,]\d{6})\d{1,3}($|\D)"
_IDLE_NANOS = r"(:\d\d[.,]\d{6})0{1,3}($|\D)"
_PLAIN_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,2})?"
_SAFE_DIGITS = {"int": 9, "bigint": 18}
_DAY_MICROS = 86_400_000_000


@dataclass(frozen=True)
class Converted:
    array: pa.Array
    causes: dict[int, BadRow]
    """By position. The array is null there."""
    cut: pa.Array | None = None
    """Which values lost their nanoseconds, if any did."""


def convert_column(
    text: pa.Array,
    type_: Scalar,
    zone: tzinfo,
    format_: str | None = None,
    path: str = "",
    exact: bool = False,
) -> Converted:
    arrow_type = scalar_to_arrow(type_)
    if not format_ and _are_digits(text, _SAFE_DIGITS.get(type_.name, 0), exact):
        return Converted(text.cast(arrow_type), {})
    result = pa.nulls(len(text), arrow_type)
    is_spelled = format_ and type_.name != "decimal"
    shortcuts = _exact_shortcuts if exact else _shortcuts
    for pattern, convert in _with_format(type_, format_) if is_spelled else shortcuts(type_, zone):
        safe = _matching(text, pattern)
        if safe.null_count == len(text):
            continue
        try:
            part = convert(safe)
        except pa.ArrowInvalid:
            continue  # February 30th, say: the loop below finds it.
        result = part if result.null_count == len(text) else pc.coalesce(result, part)
        if result.null_count == text.null_count:
            return Converted(result, {})
    left = pc.and_(text.is_valid(), result.is_null())
    nanos = _IDLE_NANOS if exact else _NANOS
    if type_.name in INSTANTS and not format_ and pc.match_substring_regex(text, nanos).true_count:
        shorter = pc.replace_substring_regex(text, nanos, r"\1\2")
        micros = convert_column(shorter, type_, zone, None, path, exact)
        if exact:
            return micros
        cut = pc.match_substring_regex(text, r":\d\d[.,]\d{6}0{0,2}[1-9]")
        return replace(micros, cut=cut if cut.true_count else None)
    distinct = text.filter(left).dictionary_encode()
    values: list[object] = []
    bad_value = {}
    for index, value in enumerate(distinct.dictionary.to_pylist()):
        try:
            values.append(parse_value(value, type_, zone, format_, exact))
        except BadValue as error:
            values.append(None)
            bad_value[index] = error.of(value, path)
    parsed = pa.array(values, arrow_type).take(distinct.indices)
    is_unfit = parsed.is_null()
    positions = pc.indices_nonzero(left).filter(is_unfit).to_pylist()
    causes = [bad_value[index] for index in distinct.indices.filter(is_unfit).to_pylist()]
    is_cut = pa.array([type(value) is CutMicros for value in values], pa.bool_()).take(
        distinct.indices
    )
    return Converted(
        pc.replace_with_mask(result, left, parsed),
        dict(zip(positions, causes, strict=True)),
        pc.replace_with_mask(left, left, is_cut) if is_cut.true_count else None,
    )


def _are_digits(text: pa.Array, most: int, exact: bool) -> bool:
    if not most:
        return False
    data, offsets = bytes_of(text)
    lengths = np.diff(offsets)
    if exact and (data[offsets[:-1][lengths > 1]] == ord("0")).any():
        return False
    lengths = lengths[text.is_valid().to_numpy(False)] if text.null_count else lengths
    fit = lengths.all() and lengths.max(initial=0) <= most
    return bool(fit and (data - np.uint8(ord("0"))).max(initial=0) < 10)


def _matching(text: pa.Array, pattern: str) -> pa.Array:
    """Null where a value does not match. One match over all of them costs a third as much."""
    values = text.drop_null()
    lines = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "\n")
    if pc.match_substring_regex(lines, f"^(?:{pattern})(?:\n(?:{pattern}))*$").true_count:
        joints = np.count_nonzero(np.frombuffer(lines[0].as_buffer(), np.uint8) == ord("\n"))
        if joints == len(values) - 1:  # No value holds a line feed of its own.
            return text
    return pc.if_else(pc.match_substring_regex(text, f"^(?:{pattern})$"), text, None)


def _with_format(type_: Scalar, format_: str | None) -> list[_Shortcut]:
    if not (unit := EPOCH_NANOS.get(format_ or "", 0) // 1000) or type_.name == "date":
        return []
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
            return [(r"-?\d{1,15}(\.\d+)?([eE]-\d{1,2})?|-?\d(\.\d{1,14})?[eE]\+?\d{1,2}", cast)]
        case "float":
            return [(r"-?\d{1,7}(\.\d{1,30})?", lambda text: cast(text.cast(pa.float64())))]
        case "decimal":
            digits = type_.precision - type_.scale
            whole = rf"\d{{1,{digits}}}" if digits else "0"
            return [("-?" + whole + (rf"(\.\d{{1,{type_.scale}}})?" if type_.scale else ""), cast)]
        case "boolean":
            return [("[Tt]rue|TRUE|[Ff]alse|FALSE|[01tf]", _booleans)]
        case "date":
            return [(_DATE, cast)]
        case "timestamp_ntz":
            return [(_LOCAL_TIME, cast)]
        case "timestamp":
            return [
                (_LOCAL_TIME + r"(Z|[+-][01]\d(:[0-5]\d)?)", cast),
                (f"{_LOCAL_TIME}|{_DATE}", partial(_in_zone, zone=zone)),
            ]
    return []


def _exact_shortcuts(type_: Scalar, zone: tzinfo) -> list[_Shortcut]:
    """The shortcuts for values that are sure to read back the same."""
    cast = partial(pc.cast, target_type=scalar_to_arrow(type_))
    match type_.name:
        case "int":
            return [(r"-?(0|[1-9]\d{0,8}|1\d{9})", cast)]
        case "bigint":
            return [(r"-?(0|[1-9]\d{0,17}|[1-8]\d{18})", cast)]
        case "double":
            return [(_PLAIN_NUMBER, exact_doubles)]
        case "float":
            return [(_PLAIN_NUMBER, _exact_floats)]
        case "decimal":
            digits = type_.precision - type_.scale
            whole = rf"(0|[1-9]\d{{0,{digits - 1}}})" if digits else "0"
            return [("-?" + whole + (rf"(\.\d{{1,{type_.scale}}})?" if type_.scale else ""), cast)]
        case "boolean":
            return [("[Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|[Nn]o|t|f", _booleans)]
    return _shortcuts(type_, zone)


def exact_doubles(text: pa.Array) -> pa.Array:
    """Converts plain numbers, with null for each whose double is printed with other digits."""
    doubles = text.cast(pa.float64())
    is_long = pc.greater(pc.binary_length(text), DIGITS_OF_A_DOUBLE).fill_null(False)
    if not is_long.true_count:
        return doubles
    written = text.filter(is_long)
    printed = doubles.filter(is_long).cast(pa.string())
    differs = pc.not_equal(written, printed)
    if not differs.true_count:
        return doubles
    digits = [_significant(column.filter(differs)) for column in (written, printed)]
    differs = pc.replace_with_mask(differs, differs, pc.not_equal(*digits))
    return pc.if_else(pc.replace_with_mask(is_long, is_long, differs), None, doubles)


def _significant(numbers: pa.Array) -> pa.Array:
    """The digits of each number, without its sign, point, exponent and outer zeros."""
    mantissas = pc.list_element(pc.split_pattern(pc.ascii_lower(numbers), "e"), 0)
    return pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")


def _exact_floats(text: pa.Array) -> pa.Array:
    doubles = exact_doubles(text)
    floats = doubles.cast(pa.float32())
    return pc.if_else(pc.equal(floats.cast(pa.float64()), doubles), floats, None)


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
