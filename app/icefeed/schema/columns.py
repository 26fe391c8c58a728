"""Converts a column of text to a column of a type.

Arrow's casts take spellings that we must not (0xFFFFFFFF becomes -1), so each cast is given only
the values that a pattern has shown to be safe. Such a pattern and its cast are a "shortcut".
`values.parse_value` decides the other values, one at a time.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue
from icefeed.schema.glances import (
    are_short_and_numeric,
    differ_only_in_digits,
    first_bytes,
    has_leading_zero,
)
from icefeed.schema.times import EPOCH_NANOS
from icefeed.schema.types import INSTANTS, TIMES, Scalar, scalar_to_arrow
from icefeed.schema.values import DIGITS_OF_A_DOUBLE, TRUE_WORDS, CutMicros, parse_value

_Shortcut = tuple[str, Callable[[pa.Array], pa.Array]]
"""A pattern, and the conversion of the values that match it whole."""

_DATE = r"[1-8]\d{3}-\d\d-\d\d"
_LOCAL_TIME = _DATE + r"[T ]\d\d:\d\d:\d\d(\.\d{1,6})?"
_NANOS = r"(:\d\d[.,]\d{6})\d{1,3}($|\D)"
_ZERO_NANOS = r"(:\d\d[.,]\d{6})0{1,3}($|\D)"
_NONZERO_NANOS = r":\d\d[.,]\d{6}0{0,2}[1-9]"
_PLAIN_NUMBER = r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,2})?"
# No number of so many digits is out of its type's range, or reads back as another.
_SAFE_DIGITS = {"int": 9, "bigint": 18, "double": DIGITS_OF_A_DOUBLE}
_DAY_MICROS = 86_400_000_000


@dataclass(frozen=True)
class Converted:
    array: pa.Array
    causes: dict[int, BadRow]
    """Why values did not fit, by their position. The array is null there."""
    is_cut: pa.Array | None = None
    """For each value, whether it lost its nanoseconds. None if no value did."""


def convert_column(
    text: pa.Array,
    type_: Scalar,
    zone: tzinfo,
    format_: str | None = None,
    path: str = "",
    exact: bool = False,
) -> Converted:
    """Converts each text as `parse_value` would. `path` names the field in the causes."""
    arrow_type = scalar_to_arrow(type_)
    if not format_ and _is_safe_to_cast(text, type_, exact):
        with suppress(pa.ArrowInvalid):  # 1-2, say. Parsing each value finds it.
            return Converted(text.cast(arrow_type), {})

    result = pa.nulls(len(text), arrow_type)
    only_matching = _only_matching_times if type_.name in TIMES and not format_ else _only_matching
    for pattern, convert in _choose_shortcuts(type_, zone, format_, exact):
        safe = only_matching(text, pattern)
        if safe.null_count == len(text):
            continue
        try:
            part = convert(safe)
        except pa.ArrowInvalid:
            continue  # February 30th, say. Parsing each value finds it.
        result = part if result.null_count == len(text) else pc.coalesce(result, part)
        if result.null_count == text.null_count:
            return Converted(result, {})

    # Times with nanoseconds can take the shortcuts too, once those digits are dropped.
    nanos = _ZERO_NANOS if exact else _NANOS
    if type_.name in INSTANTS and not format_ and pc.match_substring_regex(text, nanos).true_count:
        shorter = pc.replace_substring_regex(text, nanos, r"\1\2")
        converted = convert_column(shorter, type_, zone, path=path, exact=exact)
        if exact:
            return converted
        is_cut = pc.match_substring_regex(text, _NONZERO_NANOS)
        return replace(converted, is_cut=is_cut if is_cut.true_count else None)

    return _parse_the_rest(
        text, result, lambda t: parse_value(t, type_, zone, format_, exact), path
    )


def _parse_the_rest(
    text: pa.Array, result: pa.Array, parse: Callable[[str], object], path: str
) -> Converted:
    """Fills in the values that `result` still lacks. Each distinct text is parsed once."""
    is_missing = pc.and_(text.is_valid(), result.is_null())
    distinct = text.filter(is_missing).dictionary_encode()
    values: list[object] = []
    cause_by_index = {}
    for index, value in enumerate(distinct.dictionary.to_pylist()):
        try:
            values.append(parse(value))
        except BadValue as error:
            values.append(None)
            cause_by_index[index] = error.as_bad_row(value, path)
    parsed = pa.array(values, result.type).take(distinct.indices)
    is_bad = parsed.is_null()
    positions = pc.indices_nonzero(is_missing).filter(is_bad).to_pylist()
    causes = [cause_by_index[index] for index in distinct.indices.filter(is_bad).to_pylist()]
    is_cut = pa.array([type(v) is CutMicros for v in values], pa.bool_()).take(distinct.indices)
    return Converted(
        pc.replace_with_mask(result, is_missing, parsed),
        dict(zip(positions, causes, strict=True)),
        pc.replace_with_mask(is_missing, is_missing, is_cut) if is_cut.true_count else None,
    )


def _is_safe_to_cast(text: pa.Array, type_: Scalar, exact: bool) -> bool:
    """Whether the values are so plain and short that Arrow's cast is right, or refuses."""
    if type_.name == "boolean":  # It takes only 1, 0, and `true` and `false` in any letter case.
        return not exact
    if type_.name == "decimal":
        longest = type_.precision - type_.scale
    elif type_.name in _SAFE_DIGITS:
        longest = _SAFE_DIGITS[type_.name]
    else:
        return False
    return are_short_and_numeric(text, longest) and not (exact and has_leading_zero(text))


def _only_matching(text: pa.Array, pattern: str) -> pa.Array:
    """Returns the column with null for each value that does not match the pattern whole."""
    # One match over all the values, joined as lines, costs a third as much as one for each.
    values = text.drop_null()
    lines = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "\n")
    if pc.match_substring_regex(lines, f"^(?:{pattern})(?:\n(?:{pattern}))*$").true_count:
        line_feeds = np.count_nonzero(np.frombuffer(lines[0].as_buffer(), np.uint8) == ord("\n"))
        if line_feeds == len(values) - 1:  # No value holds a line feed of its own.
            return text
    return pc.if_else(pc.match_substring_regex(text, f"^(?:{pattern})$"), text, None)


def _only_matching_times(text: pa.Array, pattern: str) -> pa.Array:
    """Does what `_only_matching` does, by the first value alone if the others are written like it.

    A pattern for times takes any digit for any other, but for the year's first.
    """
    values = text.drop_null()
    if not differ_only_in_digits(values) or first_bytes(values).strip(b"12345678"):
        return _only_matching(text, pattern)
    matches = re.fullmatch(pattern, values[0].as_py(), re.ASCII)
    return text if matches else pa.nulls(len(text), text.type)


def _choose_shortcuts(
    type_: Scalar, zone: tzinfo, format_: str | None, exact: bool
) -> list[_Shortcut]:
    # A decimal's format changes nothing for the values that a shortcut takes.
    if format_ and type_.name != "decimal":
        return _epoch_shortcuts(type_, format_)
    return _exact_shortcuts(type_, zone) if exact else _shortcuts(type_, zone)


def _epoch_shortcuts(type_: Scalar, format_: str) -> list[_Shortcut]:
    """Returns the shortcut for a time that counts units since 1970. Other formats have none."""
    unit_micros = EPOCH_NANOS.get(format_, 0) // 1000
    if not unit_micros or type_.name == "date":
        return []
    digits = 18 - len(str(unit_micros))  # Short of the year 5138.

    def convert(text: pa.Array) -> pa.Array:
        return pc.multiply(text.cast(pa.int64()), unit_micros).cast(scalar_to_arrow(type_))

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
            return [("-?" + whole + _fraction_pattern(type_.scale), cast)]
        case "boolean":
            return [("[Tt]rue|TRUE|[Ff]alse|FALSE|[01tf]", _to_booleans)]
        case "date":
            return [(_DATE, cast)]
        case "timestamp_ntz":
            return [(_LOCAL_TIME, cast)]
        case "timestamp":
            return [
                (_LOCAL_TIME + r"(Z|[+-]\d\d(:\d\d)?)", cast),
                (f"{_LOCAL_TIME}|{_DATE}", partial(_local_to_utc, zone=zone)),
            ]
    return []


def _exact_shortcuts(type_: Scalar, zone: tzinfo) -> list[_Shortcut]:
    """Returns the shortcuts for values that are sure to read back the same."""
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
            return [("-?" + whole + _fraction_pattern(type_.scale), cast)]
        case "boolean":
            return [("[Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|[Nn]o|t|f", _to_booleans)]
    return _shortcuts(type_, zone)


def _fraction_pattern(most_places: int) -> str:
    return rf"(\.\d{{1,{most_places}}})?" if most_places else ""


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
    digits = [_significant_digits(column.filter(differs)) for column in (written, printed)]
    differs = pc.replace_with_mask(differs, differs, pc.not_equal(*digits))
    return pc.if_else(pc.replace_with_mask(is_long, is_long, differs), None, doubles)


def _significant_digits(numbers: pa.Array) -> pa.Array:
    """Returns the digits of each number, without its sign, point, exponent and outer zeros."""
    mantissas = pc.list_element(pc.split_pattern(pc.ascii_lower(numbers), "e"), 0)
    return pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")


def _exact_floats(text: pa.Array) -> pa.Array:
    """Converts plain numbers, with null for each that a float does not hold exactly."""
    doubles = exact_doubles(text)
    floats = doubles.cast(pa.float32())
    return pc.if_else(pc.equal(floats.cast(pa.float64()), doubles), floats, None)


def _to_booleans(text: pa.Array) -> pa.Array:
    return pc.if_else(text.is_valid(), pc.is_in(pc.ascii_lower(text), pa.array(TRUE_WORDS)), None)


def _local_to_utc(text: pa.Array, zone: tzinfo) -> pa.Array:
    """Converts times that are local to `zone`, with null on days when its clocks change.

    The offsets are Python's and not Arrow's, so that `parse_value` uses the same tzdata.
    """
    micros = text.cast(pa.timestamp("us")).cast(pa.int64())
    days, day_of_row = np.unique(micros.fill_null(0).to_numpy() // _DAY_MICROS, return_inverse=True)
    offsets = pa.array([_steady_offset(int(day), zone) for day in days], pa.int64())
    return pc.subtract(micros, offsets.take(day_of_row)).cast(pa.timestamp("us", "UTC"))


def _steady_offset(day: int, zone: tzinfo) -> int | None:
    """Returns the zone's offset on this day in microseconds, or None if it changes that day."""
    midnight = datetime(1970, 1, 1, tzinfo=zone) + timedelta(days=day)
    offset = midnight.utcoffset()
    if offset is None or offset != (midnight + timedelta(days=1)).replace(fold=1).utcoffset():
        return None
    return offset // timedelta(microseconds=1)
