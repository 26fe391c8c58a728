"""Works on Arrow columns of any type, as Parquet and ORC files have them.

It gives their types as a table's types, and their values as text or as a record's values.
"""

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
from icefeed.schema.json_text import UNPARSED_JSON, json_text, parsed_or_text
from icefeed.schema.text import Blob, JsonText, Number
from icefeed.schema.types import NULL, STRING, Array, Field, Map, Scalar, Struct, Type

PER_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
"""How many of each unit a day has. "D" is the unit of dates."""
_FIRST_DAY = -719_162  # 1 January of the year 1, counted from 1970.
_END_DAY = 2_932_897  # 1 January 10000.
_TRAILING_ZEROS = r"(\.\d*[1-9])0+$|\.0+$"
_WIDEST_DECIMAL = 38
# By a word in the name of an Arrow type, which covers `date32` and `large_binary` too.
_TYPES_BY_WORD = {"bool": types.BOOLEAN, "date": types.DATE, "binary": types.BINARY, "null": NULL}


def simplified(column: pa.Array) -> pa.Array:
    """Returns the column in the one Arrow type that is used here for its kind of value.

    Dictionaries, views, extensions and the large types are gone, but only at the top level.
    """
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
        return simplified(column.storage)
    if pa.types.is_dictionary(kind):
        return simplified(column.dictionary_decode())
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return simplified(column.cast(pa.string()))
    if (
        pa.types.is_large_binary(kind)
        or pa.types.is_binary_view(kind)
        or pa.types.is_fixed_size_binary(kind)
    ):
        return column.cast(pa.binary())
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        # Arrow's cast breaks their nulls.
        ends = pc.cumulative_sum(column.value_lengths().fill_null(0)).cast(pa.int32())
        offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
        return pa.ListArray.from_arrays(offsets, column.flatten(), mask=column.is_null())
    if _is_list(kind) and not pa.types.is_list(kind):
        return column.cast(pa.list_(kind.value_field))
    return column.cast(pa.float32()) if pa.types.is_float16(kind) else column


def text_buffers(text: pa.Array) -> tuple[Any, Any]:
    """Returns the bytes of all of a text column's values, and the offsets between the values.

    Both are NumPy arrays. A null may have bytes too.
    """
    _, offsets, data = text.buffers()
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    start = int(ends[0])
    return np.frombuffer(data or b"", np.uint8)[start : ends[-1]], ends - start if start else ends


def is_bytes(column: pa.Array) -> bool:
    """Whether the column is binary, or is text that is not all UTF-8.

    Neither Parquet's reader nor ORC's checks the text that it gives.
    """
    if pa.types.is_string(column.type) and text_buffers(column)[0].max(initial=0) >= 0x80:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return True
    return bool(pa.types.is_binary(column.type))


def as_text(column: pa.Array) -> pa.Array:
    """Returns the text of each value of a simplified column that is neither nested nor bytes."""
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date32(kind):
        return _times_as_text(column)
    if pa.types.is_duration(kind):
        return pc.binary_join_element_wise(column.cast(pa.int64()).cast(pa.string()), kind.unit, "")
    if pa.types.is_time(kind):
        return pc.replace_substring_regex(column.cast(pa.string()), _TRAILING_ZEROS, r"\1")
    if pa.types.is_floating(kind):
        doubles = column.cast(pa.float64())
        text = doubles.cast(pa.string())
        # Only exponents, `inf` and `nan` are spelled otherwise than Arrow does.
        return _respelled_where(text, pc.match_substring_regex(text, "[en]"), doubles, float_text)
    text = column.cast(pa.string())
    if pa.types.is_decimal(kind):
        return _respelled_where(
            text, pc.match_substring(text, "E"), text, lambda t: f"{Decimal(t):f}"
        )
    return text


def nulling_words(column: pa.Array, words: Sequence[str]) -> pa.Array:
    """Returns the column with null for each value that is written as one of these, spaces aside."""
    if isinstance(column.type, pa.JsonType):
        return pa.json_().wrap_array(nulling_words(column.storage, words))
    column = simplified(column)
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type) or is_bytes(column):
        return column
    is_word = pc.is_in(pc.utf8_trim(as_text(column), " "), pa.array([w.strip(" ") for w in words]))
    return pc.if_else(is_word, None, column)


def float_text(value: float) -> str:
    """Spells a float without an exponent, if a decimal could hold it.

    A whole number is spelled digit for digit.
    """
    if not (value and 1e-7 <= abs(value) < 10.0**_WIDEST_DECIMAL):
        return json.dumps(value).removesuffix(".0")
    return str(int(value)) if value.is_integer() else f"{Decimal(repr(value)):f}"


def time_text(since_1970: int, unit: str, suffix: str = "") -> str:
    """Spells a date or time of any year in ISO 8601.

    The largest numbers are spelled `infinity` and `-infinity`, which databases mean by them.
    """
    if abs(since_1970) >= (2**31 if unit == "D" else 2**63) - 1:
        return "infinity" if since_1970 > 0 else "-infinity"
    text = str(np.datetime64(since_1970, unit))  # type: ignore[call-overload]
    return re.sub(_TRAILING_ZEROS, r"\1", text) + suffix


def since_1970(column: pa.Array) -> tuple[pa.Array, str]:
    """Returns a column of dates or times as numbers, and their unit, a key of PER_DAY."""
    if pa.types.is_date32(column.type):
        return column.view(pa.int32()).cast(pa.int64()), "D"
    return column.view(pa.int64()), column.type.unit


def outside_storable_years(column: pa.Array) -> pa.Array | None:
    """Returns for each date or time whether it lies outside the years 1 to 9999, in every zone.

    Returns None if no value does.
    """
    numbers, unit = since_1970(column)
    if unit == "ns":
        return None
    margin_days = 0 if unit == "D" else 1
    first = (_FIRST_DAY - margin_days) * PER_DAY[unit]
    end = (_END_DAY + margin_days) * PER_DAY[unit]
    is_far = pc.or_(pc.less(numbers, first), pc.greater_equal(numbers, end))
    return is_far.fill_null(False) if is_far.true_count else None


def _times_as_text(column: pa.Array) -> pa.Array:
    numbers, unit = since_1970(column)
    suffix = "Z" if unit != "D" and column.type.tz else ""
    if unit == "D":
        text = column.cast(pa.string())
    else:
        text = pc.replace_substring(numbers.view(pa.timestamp(unit)).cast(pa.string()), " ", "T")
        text = pc.replace_substring_regex(text, _TRAILING_ZEROS, r"\1")
        text = pc.binary_join_element_wise(text, suffix, "")
    return _respelled_where(
        text, outside_storable_years(column), numbers, lambda n: time_text(n, unit, suffix)
    )


def _respelled_where(
    text: pa.Array, where: pa.Array | None, values: pa.Array, spell: Callable[[Any], str]
) -> pa.Array:
    """Replaces the marked texts by what `spell` makes of the values in those places."""
    if where is None or not where.true_count:
        return text
    spelled = pa.array(map(spell, values.filter(where).to_pylist()), pa.string())
    return pc.replace_with_mask(text, where.fill_null(False), spelled)


def plain_values(column: pa.Array) -> list[Any]:
    """Returns the column's values as a parsed JSON record would hold them."""
    if isinstance(column.type, pa.JsonType):
        return [text and JsonText(text) for text in plain_values(column.storage)]
    column = simplified(column)
    kind = column.type
    if kind == UNPARSED_JSON:
        return _map_values(column.flatten()[0], parsed_or_text)
    if pa.types.is_union(kind):
        return [plain_values(pa.repeat(scalar.value, 1))[0] for scalar in column]
    if pa.types.is_struct(kind):
        children = [plain_values(child) for child in column.flatten()]
        rows = zip(*children, strict=True) if children else [()] * len(column)
        return _with_nulls_of(column, [dict(zip(kind.names, row, strict=True)) for row in rows])
    if pa.types.is_nested(kind):
        return _with_nulls_of(column, _repeated_values(column))
    if pa.types.is_binary(kind):
        return _map_values(column, lambda data: Blob(base64.b64encode(data).decode()))
    if is_bytes(column):
        return _map_values(
            column.view(pa.binary()), lambda data: data.decode(errors="surrogateescape")
        )
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return _map_values(as_text(column), Number)
    return list((column if pa.types.is_boolean(kind) else as_text(column)).to_pylist())


def table_type(kind: pa.DataType) -> Type:
    """Returns the narrowest table type that holds every value of an Arrow type, or else string."""
    if isinstance(kind, pa.BaseExtensionType):
        return STRING if kind.extension_name == "arrow.uuid" else table_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return table_type(kind.value_type)
    if pa.types.is_struct(kind) and kind != UNPARSED_JSON:
        return Struct(tuple(Field(child.name, table_type(child.type)) for child in kind))
    if pa.types.is_map(kind):
        return Map(Field("key", STRING, required=True), Field("value", table_type(kind.item_type)))
    if _is_list(kind):
        return Array(Field("element", table_type(kind.value_type)))
    if pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _WIDEST_DECIMAL:
        return Scalar("decimal", kind.precision, kind.scale)
    if pa.types.is_integer(kind):
        return _integer_type(kind)
    if pa.types.is_floating(kind):
        return types.DOUBLE if kind.bit_width == 64 else types.FLOAT
    if pa.types.is_timestamp(kind):
        return types.TIMESTAMP if kind.tz else types.TIMESTAMP_NTZ
    name = str(kind).partition("<")[0]
    for word, type_ in _TYPES_BY_WORD.items():
        if word in name:
            return type_
    return STRING


def _integer_type(kind: pa.DataType) -> Scalar:
    bits = kind.bit_width
    if pa.types.is_unsigned_integer(kind):
        bits += 1  # For the sign that a table's integers have.
    if bits <= 32:
        return types.INT
    return types.BIGINT if bits <= 64 else Scalar("decimal", 20)


def _is_list(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(kind)
        or pa.types.is_large_list(kind)
        or pa.types.is_fixed_size_list(kind)
        or pa.types.is_list_view(kind)
        or pa.types.is_large_list_view(kind)
    )


def _repeated_values(column: pa.Array) -> list[Any]:
    """Returns the plain values of a column of lists or maps, without regard to its nulls."""
    offsets = column.offsets.to_pylist()
    items = plain_values(column.values[offsets[0] : offsets[-1]])
    lists = [items[start - offsets[0] : end - offsets[0]] for start, end in pairwise(offsets)]
    return list(map(_map_as_object, lists)) if pa.types.is_map(column.type) else lists


def _map_as_object(entries: list[dict[str, Any]]) -> Any:
    """Turns a map's entries into an object. If a key is repeated, they stay a list."""
    pairs = [tuple(entry.values()) for entry in entries]
    members = {str(key) if isinstance(key, str) else json_text(key): value for key, value in pairs}
    return members if len(members) == len(pairs) else entries


def _with_nulls_of(column: pa.Array, values: list[Any]) -> list[Any]:
    """Returns the values, with None wherever the column is null."""
    if not column.null_count:
        return values
    return [
        v if is_valid else None
        for v, is_valid in zip(values, column.is_valid().to_pylist(), strict=True)
    ]


def _map_values(column: pa.Array, convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in column.to_pylist()]
