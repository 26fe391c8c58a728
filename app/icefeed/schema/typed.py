"""Columns of Parquet and ORC files: their types as a table's, and their values as a record's."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema import types
from icefeed.schema.json_text import json_text
from icefeed.schema.text import Blob, Number
from icefeed.schema.types import NULL, STRING, Array, Field, Map, Scalar, Struct, Type

_is = pa.types
PER_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_FIRST_DAY, _END_DAY = -719_162, 2_932_897
_IDLE_ZEROS = r"(\.\d*[1-9])0+$|\.0+$"
_WIDEST_DECIMAL = 38


def simplified(column: pa.Array) -> pa.Array:
    """One Arrow type for each kind of value, at the top level."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        return simplified(column.storage)
    if _is.is_dictionary(kind):
        return simplified(column.dictionary_decode())
    if _is.is_large_string(kind) or _is.is_string_view(kind):
        return simplified(column.cast(pa.string()))
    if _is.is_large_binary(kind) or _is.is_binary_view(kind) or _is.is_fixed_size_binary(kind):
        return column.cast(pa.binary())
    if _is.is_list_view(kind) or _is.is_large_list_view(kind):  # Arrow's cast breaks their nulls.
        ends = pc.cumulative_sum(column.value_lengths().fill_null(0)).cast(pa.int32())
        offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
        return pa.ListArray.from_arrays(offsets, column.flatten(), mask=column.is_null())
    if _is_list(kind) and not _is.is_list(kind):
        return column.cast(pa.list_(kind.value_field))
    return column.cast(pa.float32()) if _is.is_float16(kind) else column


def bytes_of(text: pa.Array) -> tuple[Any, Any]:
    """Those of all the values, and where each begins. A null may have some too."""
    _, offsets, data = text.buffers()
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0]


def is_bytes(column: pa.Array) -> bool:
    """Also of text that is not all UTF-8, which neither format's reader checks."""
    if _is.is_string(column.type) and bytes_of(column)[0].max(initial=0) >= 0x80:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return True
    return bool(_is.is_binary(column.type))


def as_text(column: pa.Array) -> pa.Array:
    """For a simplified column that is neither nested nor bytes."""
    kind = column.type
    if _is.is_timestamp(kind) or _is.is_date32(kind):
        return _moments(column)
    if _is.is_duration(kind):
        return pc.binary_join_element_wise(column.cast(pa.int64()).cast(pa.string()), kind.unit, "")
    if _is.is_time(kind):
        return pc.replace_substring_regex(column.cast(pa.string()), _IDLE_ZEROS, r"\1")
    if _is.is_floating(kind):
        text = (doubles := column.cast(pa.float64())).cast(pa.string())
        return _respelled(text, pc.match_substring_regex(text, "[en]"), doubles, float_text)
    text = column.cast(pa.string())
    if _is.is_decimal(kind):
        return _respelled(text, pc.match_substring(text, "E"), text, lambda t: f"{Decimal(t):f}")
    return text


def without(column: pa.Array, words: Sequence[str]) -> pa.Array:
    """With null for each value that is written as one of these, spaces aside."""
    column = simplified(column)
    if _is.is_nested(column.type) or _is.is_null(column.type) or is_bytes(column):
        return column
    is_word = pc.is_in(pc.utf8_trim(as_text(column), " "), pa.array([w.strip(" ") for w in words]))
    return pc.if_else(is_word, None, column)


def float_text(value: float) -> str:
    """Without an exponent where a decimal could hold it, and a whole number digit for digit."""
    if not (value and 1e-7 <= abs(value) < 10.0**_WIDEST_DECIMAL):
        return json.dumps(value).removesuffix(".0")
    return str(int(value)) if value.is_integer() else f"{Decimal(repr(value)):f}"


def time_text(since_1970: int, unit: str, suffix: str = "") -> str:
    """In any year. Databases write the largest number for infinity."""
    if abs(since_1970) >= (2**31 if unit == "D" else 2**63) - 1:
        return "infinity" if since_1970 > 0 else "-infinity"
    text = str(np.datetime64(since_1970, unit))  # type: ignore[call-overload]
    return re.sub(_IDLE_ZEROS, r"\1", text) + suffix


def since_1970(column: pa.Array) -> tuple[pa.Array, str]:
    """A column of dates or times as numbers, and their unit."""
    if _is.is_date32(column.type):
        return column.view(pa.int32()).cast(pa.int64()), "D"
    return column.view(pa.int64()), column.type.unit


def outside_storable_years(column: pa.Array) -> pa.Array | None:
    """Which lie outside the years 1 to 9999, in every zone; None if none does."""
    numbers, unit = since_1970(column)
    if unit == "ns":
        return None
    margin = unit != "D"
    first, end = (day * PER_DAY[unit] for day in (_FIRST_DAY - margin, _END_DAY + margin))
    is_far = pc.or_(pc.less(numbers, first), pc.greater_equal(numbers, end))
    return is_far.fill_null(False) if is_far.true_count else None


def _moments(column: pa.Array) -> pa.Array:
    numbers, unit = since_1970(column)
    suffix = "Z" if unit != "D" and column.type.tz else ""
    if unit == "D":
        text = column.cast(pa.string())
    else:
        text = pc.replace_substring(numbers.view(pa.timestamp(unit)).cast(pa.string()), " ", "T")
        text = pc.replace_substring_regex(text, _IDLE_ZEROS, r"\1")
        text = pc.binary_join_element_wise(text, suffix, "")
    return _respelled(
        text, outside_storable_years(column), numbers, lambda n: time_text(n, unit, suffix)
    )


def _respelled(
    text: pa.Array, where: pa.Array | None, values: pa.Array, spell: Callable[[Any], str]
) -> pa.Array:
    if where is None or not where.true_count:
        return text
    spelled = pa.array(map(spell, values.filter(where).to_pylist()), pa.string())
    return pc.replace_with_mask(text, where.fill_null(False), spelled)


def plain_values(column: pa.Array) -> list[Any]:
    """As a JSON record would hold them."""
    column = simplified(column)
    kind = column.type
    if _is.is_union(kind):
        return [plain_values(pa.repeat(scalar.value, 1))[0] for scalar in column]
    if _is.is_struct(kind):
        children = [plain_values(child) for child in column.flatten()]
        rows = zip(*children, strict=True) if children else [()] * len(column)
        return _masked(column, [dict(zip(kind.names, row, strict=True)) for row in rows])
    if _is.is_nested(kind):
        return _masked(column, _repeated(column))
    if _is.is_binary(kind):
        return _marked(column, lambda data: Blob(base64.b64encode(data).decode()))
    if is_bytes(column):
        return _marked(column.view(pa.binary()), lambda data: data.decode(errors="surrogateescape"))
    if _is.is_integer(kind) or _is.is_floating(kind) or _is.is_decimal(kind):
        return _marked(as_text(column), Number)
    return list((column if _is.is_boolean(kind) else as_text(column)).to_pylist())


def table_type(kind: pa.DataType) -> Type:
    """The narrowest that holds every value of this type; a string where a table has none."""
    if isinstance(kind, pa.BaseExtensionType):
        return STRING if kind.extension_name == "arrow.uuid" else table_type(kind.storage_type)
    if _is.is_dictionary(kind):
        return table_type(kind.value_type)
    if _is.is_struct(kind):
        return Struct(tuple(Field(child.name, table_type(child.type)) for child in kind))
    if _is.is_map(kind):
        return Map(Field("key", STRING, required=True), Field("value", table_type(kind.item_type)))
    if _is_list(kind):
        return Array(Field("element", table_type(kind.value_type)))
    if _is.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _WIDEST_DECIMAL:
        return Scalar("decimal", kind.precision, kind.scale)
    if _is.is_integer(kind):
        bits = kind.bit_width + _is.is_unsigned_integer(kind)
        return types.INT if bits <= 32 else types.BIGINT if bits <= 64 else Scalar("decimal", 20)
    if _is.is_floating(kind):
        return types.DOUBLE if kind.bit_width == 64 else types.FLOAT
    if _is.is_timestamp(kind):
        return types.TIMESTAMP if kind.tz else types.TIMESTAMP_NTZ
    simple = {"bool": types.BOOLEAN, "date": types.DATE, "binary": types.BINARY, "null": NULL}
    return next(
        (type_ for word, type_ in simple.items() if word in str(kind).partition("<")[0]), STRING
    )


def _is_list(kind: pa.DataType) -> bool:
    checks = (_is.is_list, _is.is_large_list, _is.is_fixed_size_list, _is.is_list_view)
    return any(check(kind) for check in (*checks, _is.is_large_list_view))


def _repeated(column: pa.Array) -> list[Any]:
    offsets = column.offsets.to_pylist()
    items = plain_values(column.values[offsets[0] : offsets[-1]])
    lists = [items[start - offsets[0] : end - offsets[0]] for start, end in pairwise(offsets)]
    return list(map(_object, lists)) if _is.is_map(column.type) else lists


def _object(entries: list[dict[str, Any]]) -> Any:
    """A map that repeats a key is no object, and stays a list of its entries."""
    pairs = [tuple(entry.values()) for entry in entries]
    found = {str(key) if isinstance(key, str) else json_text(key): value for key, value in pairs}
    return found if len(found) == len(pairs) else entries


def _masked(column: pa.Array, values: list[Any]) -> list[Any]:
    if not column.null_count:
        return values
    return [
        v if is_valid else None
        for v, is_valid in zip(values, column.is_valid().to_pylist(), strict=True)
    ]


def _marked(column: pa.Array, mark: Callable[[Any], str]) -> list[str | None]:
    return [None if value is None else mark(value) for value in column.to_pylist()]
