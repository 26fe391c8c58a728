"""Decodes whole columns of Debezium's JSON, to the same values as `connect.decoded` gives."""

import base64
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes import connect
from icefeed.formats.changes.placeholders import (
    AS_BASE64,
    PLACEHOLDER,
    PLACEHOLDER_TEXTS,
    PLACEHOLDER_WORDS,
)
from icefeed.schema import types
from icefeed.schema.causes import BadRow
from icefeed.schema.text import Number
from icefeed.schema.types import Array, Field, Scalar, Struct

_TYPES_AS_SENT = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), types.BIGINT),
    **dict.fromkeys(("float", "float32", "double", "float64"), types.DOUBLE),
    **dict.fromkeys(("string", "bytes"), types.STRING),
    "boolean": types.BOOLEAN,
}
_TAKERS = {
    types.BIGINT: ("int", "bigint", "decimal"),
    types.DOUBLE: ("float", "double"),
    types.BOOLEAN: ("boolean",),
}
"""The types of the fields to which it makes no difference how such a value was spelled."""


class InDoubt(Exception):
    """The careful path might read these events differently."""


def field_as_sent(stated: Any, field: Field | None) -> Field:
    """Returns the field as which Arrow is to read a member of an event's schema.

    `field` is the table's field for it, if there is one.
    """
    name = stated.get("field", "")
    if stated["type"] == "struct":
        return Field(name, Struct(tuple(field_as_sent(m, None) for m in stated["fields"])))
    if stated["type"] == "array":
        if field and not isinstance(field.type, Array):
            raise InDoubt
        item = field.type.item if field and isinstance(field.type, Array) else None
        return Field(name, Array(field_as_sent(stated["items"] | {"field": "element"}, item)))
    type_ = _TYPES_AS_SENT[stated["type"]]
    if field and type_ in _TAKERS and not connect.is_encoded(connect.stated_kind(stated)):
        if not (isinstance(field.type, Scalar) and field.type.name in _TAKERS[type_]):
            raise InDoubt
        if type_ == types.DOUBLE:  # The field's options say which numbers Arrow may round.
            return replace(field, name=name, sources=())
    return Field(name, type_)


def decoded_column(
    column: pa.Array, kind: connect.Kind, field: Field | None, name: str
) -> tuple[pa.Array, pa.Array | None]:
    """Returns a column as its field takes it and, if it has placeholders, a mask of them."""
    if kind == connect.JSON and not _has_only_containers(column):
        raise InDoubt
    is_placeholder = _placeholders_in(column)
    if is_placeholder is not None:
        column = pc.if_else(is_placeholder, _placeholder_for(column.type, kind, field), column)
    if not connect.is_encoded(kind):
        return column, is_placeholder
    if not isinstance(kind, str) or pa.types.is_list(column.type):
        raise InDoubt
    if field and (field.as_json or not isinstance(field.type, Scalar)):
        raise InDoubt
    return _decoded_values(column, kind, field, name), is_placeholder


def _has_only_containers(json_texts: pa.Array) -> bool:
    """Whether each value is an object, an array or the placeholder, which any text would be too.

    Only the careful path can say that `5` is JSON, and not a string.
    """
    if json_texts.type != pa.string():
        return False
    return not pc.match_substring_regex(json_texts, rf"^(\s*[\[{{]|{PLACEHOLDER}$)").false_count


def _placeholders_in(column: pa.Array) -> pa.Array | None:
    """Returns a mask of the placeholders, if the column has any."""
    if pa.types.is_list(column.type):
        lengths = pc.list_value_length(column)
        if pc.equal(lengths, len(PLACEHOLDER)).true_count:  # It may be a number for each byte.
            raise InDoubt
        if column.type.value_type != pa.string():
            return None
        only_items = pc.list_element(pc.if_else(pc.equal(lengths, 1), column, None), 0)
        is_placeholder = pc.is_in(only_items, pa.array(PLACEHOLDER_WORDS))
    elif column.type == pa.string():
        is_placeholder = pc.is_in(column, pa.array(PLACEHOLDER_TEXTS))
    else:
        return None
    return is_placeholder if is_placeholder.true_count else None


def _placeholder_for(sent_type: pa.DataType, kind: connect.Kind, field: Field | None) -> pa.Scalar:
    """Returns the spelling that decodes to the placeholder which the merge knows for the field."""
    if field and field.type == types.BINARY and kind == connect.BYTES:
        return pa.scalar(AS_BASE64)
    if field and not connect.is_encoded(kind):
        if field.type == types.STRING:
            return pa.scalar(PLACEHOLDER)
        is_of_texts = isinstance(field.type, Array) and field.type.item.type == types.STRING
        if is_of_texts and pa.types.is_list(sent_type):
            return pa.scalar([PLACEHOLDER], sent_type)
    raise InDoubt


def _decoded_values(column: pa.Array, kind: str, field: Field | None, name: str) -> pa.Array:
    if column.type not in (pa.int64(), pa.string()) and kind != connect.VARIABLE_DECIMAL:
        raise InDoubt
    if kind == connect.BYTES:
        if pc.match_substring_regex(column, f"^(?:{connect.BASE64.pattern})?$").false_count:
            raise InDoubt
        encoded = column.cast(pa.binary()).to_numpy(zero_copy_only=False)
        return pa.array([text and base64.b64decode(text) for text in encoded], pa.binary())
    if _are_ordinary_moments(column, kind, field):
        if kind == connect.ZONED_TIMESTAMP:
            return column.cast(pa.string())
        moments = column.fill_null(0).to_numpy().astype(f"datetime64[{connect.EPOCH_UNITS[kind]}]")
        texts = pa.array(moments.astype("S"), pa.binary()).cast(pa.string())
        return pc.if_else(column.is_valid(), texts, None)
    try:
        values = [connect.decoded(value, kind, field, name) for value in _as_parsed(column)]
    except BadRow as cause:
        raise InDoubt from cause
    return pa.array(values, pa.string())


def _are_ordinary_moments(column: pa.Array, kind: str, field: Field | None) -> bool:
    """Whether these are dates or timestamps, of which none is infinite or may stand for null."""
    is_count = kind in connect.EPOCH_UNITS and column.type == pa.int64()
    if not (is_count or kind == connect.ZONED_TIMESTAMP) or (field and field.null_values):
        return False
    return not pc.is_in(column.cast(pa.string()), pa.array(connect.INFINITE_TEXTS)).true_count


def _as_parsed(column: pa.Array) -> list[Any]:
    """Returns the values as the careful path parses them, with a `Number` for each number."""
    if column.type == pa.int64():
        return [text and Number(text) for text in column.cast(pa.string()).to_pylist()]
    if not pa.types.is_struct(column.type):
        return list(column.to_pylist())
    names = column.type.names
    rows = zip(*map(_as_parsed, column.flatten()), strict=True)
    is_valid = column.is_valid().to_numpy(zero_copy_only=False)
    return [
        dict(zip(names, row, strict=True)) if has_value else None
        for row, has_value in zip(rows, is_valid, strict=True)
    ]
