"""Columns of Parquet and ORC files: their types as a table's, and their values as a record's."""

import base64
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema import types
from icefeed.schema.json_text import json_text
from icefeed.schema.text import Blob, Number
from icefeed.schema.types import NULL, STRING, Array, Field, Map, Scalar, Struct, Type

_is = pa.types
# From here up a double's shortest spelling is not the integer that it is.
_EXACT_BELOW = 2.0**53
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
    if _is_list(kind) and not _is.is_list(kind):
        return column.cast(pa.list_(kind.value_field))
    if _is.is_string(kind):
        try:
            column.validate(full=True)  # Neither format's reader checks it.
        except pa.ArrowInvalid:
            return column.view(pa.binary())
    return column.cast(pa.float32()) if _is.is_float16(kind) else column


def as_text(column: pa.Array) -> pa.Array:
    """For a simplified column that is neither nested nor binary."""
    kind = column.type
    if _is.is_timestamp(kind):
        text = column.cast(pa.timestamp(kind.unit)).cast(pa.string())
        text = pc.replace_substring_regex(
            text, r"^(\S+) ([^.]+)(?:\.0+)?$|^(\S+) (.+)$", r"\1\3T\2\4"
        )
        return pc.binary_join_element_wise(text, "Z", "") if kind.tz else text
    if _is.is_duration(kind):
        return pc.binary_join_element_wise(column.cast(pa.int64()).cast(pa.string()), kind.unit, "")
    if not _is.is_floating(kind):
        return column.cast(pa.string())
    doubles = column.cast(pa.float64())
    size = pc.abs(doubles)
    is_large = pc.and_(pc.greater_equal(size, _EXACT_BELOW), pc.less(size, 10.0**_WIDEST_DECIMAL))
    if not is_large.true_count:
        return doubles.cast(pa.string())
    exact = pa.array([str(int(value)) for value in doubles.filter(is_large).to_pylist()])
    return pc.replace_with_mask(doubles.cast(pa.string()), is_large.fill_null(False), exact)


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
    return any(check(kind) for check in checks)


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
