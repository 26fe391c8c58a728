"""Values as Kafka Connect encodes them: days for a date, and bytes for a decimal."""

import base64
import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from icefeed.schema import types
from icefeed.schema.text import BadRow, BadValue, Blob, Code, Number
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, array_of

Kinds = dict[str, str]
"""By column: the last word of the name that its type has, and a decimal's scale."""

_DECIMAL, _VARIABLE, _BYTES = "Decimal", "VariableScaleDecimal", "Bytes"
_MOMENTS = {"Date": "D", "Timestamp": "ms", "MicroTimestamp": "us", "NanoTimestamp": "ns"}
_PLACES = {"Time": 3, "MicroTime": 6, "NanoTime": 9}
_TYPES = {
    **dict.fromkeys(_MOMENTS, types.TIMESTAMP_NTZ),
    **dict.fromkeys([*_PLACES, _VARIABLE], types.STRING),
    "Date": types.DATE,
    "ZonedTimestamp": types.TIMESTAMP,
}
_PLAIN = {
    **dict.fromkeys(("int8", "int16", "int32"), types.INT),
    **dict.fromkeys(("float", "float32"), types.FLOAT),
    **dict.fromkeys(("double", "float64"), types.DOUBLE),
    "int64": types.BIGINT,
    "boolean": types.BOOLEAN,
    "bytes": types.BINARY,
}
_KNOWN = re.compile(r"(?:io\.debezium\.(?:time|data)|org\.apache\.kafka\.connect\.data)\.(\w+)")
_WHOLE = re.compile(r"-?\d{1,19}")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/][A-Za-z0-9+/=]|==)")


def type_of(kind: str | None, plain: Type) -> Type:
    if isinstance(plain, Array):
        return array_of(type_of(kind, plain.item.type))
    return _TYPES.get(kind or "", plain)


def of_json_schema(schema: Any) -> tuple[Struct, Kinds]:
    """The columns of an event's row. May raise BadRow."""
    try:
        members = {member["field"]: member for member in schema["fields"]} if schema else {}
        if "op" in members and "after" in members:
            members = {member["field"]: member for member in members["after"]["fields"]}
        columns = Struct(tuple(Field(name, _type(member)) for name, member in members.items()))
        return columns, {name: kind for name, one in members.items() if (kind := _kind(one))}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadRow(None, "its `schema` is not one of Kafka Connect", Code.BAD_VALUE) from error


def kinds_in_avro(text: str) -> Kinds:
    """Only those that Avro has no type for. The row's record is spelled out at its first use."""

    def meant(type_: Any) -> Any:
        type_ = next((t for t in type_ if t != "null"), "") if isinstance(type_, list) else type_
        if isinstance(type_, dict) and "items" in type_:
            return meant(type_["items"])
        return type_ if isinstance(type_, dict) else {"connect.name": str(type_)}

    def members(record: Any) -> dict[str, Any]:
        return {field["name"]: meant(field["type"]) for field in record.get("fields", ())}

    row = members(json.loads(text))
    row = members(row["value"]) if "op" in members(row.get("value", {})) else row
    if "op" in row and "after" in row:
        row = members(row.get("before", {})) | members(row["after"])
    names = {name: one.get("connect.name") for name, one in row.items() if "logicalType" not in one}
    return {name: found[1] for name, one in names.items() if (found := _KNOWN.fullmatch(one or ""))}


def decoded(value: Any, kind: str | None, field: Field | None, name: str) -> Any:
    """As the text that a field takes. Without a `kind`, the field's own type must tell."""
    if isinstance(value, list):
        item = field.type.item if field and isinstance(field.type, Array) else None
        return [decoded(one, kind, item, name) for one in value]
    kind = kind or (_implied(value, field, name) if field else None)
    if value is None or not kind:
        return value
    kind, _, scale = kind.partition(" ")
    if kind == _VARIABLE and isinstance(value, dict):
        return _decimal(value.get("value"), value.get("scale"), name)
    if kind == _DECIMAL and not isinstance(value, Number):  # JSON may be told to write numbers.
        return _decimal(value, scale, name)
    if kind == _BYTES and isinstance(value, str):
        return Blob(base64.b64encode(_bytes(value, name)).decode())
    if not (isinstance(value, str) and _WHOLE.fullmatch(value) and abs(int(value)) < 2**63):
        return value
    if kind in _MOMENTS:
        return str(np.array(int(value)).astype(f"datetime64[{_MOMENTS[kind]}]"))
    if kind in _PLACES:  # MySQL's go beyond a day, and below 0.
        seconds, fraction = divmod(abs(int(value)), 10 ** _PLACES[kind])
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return "-" * (int(value) < 0) + clock + f".{fraction:0{_PLACES[kind]}}" * bool(fraction)
    return value


def _implied(value: Any, field: Field, name: str) -> str | None:
    type_ = field.type
    if field.format or not isinstance(type_, Scalar):
        return None
    if isinstance(value, dict):
        return _VARIABLE if value.keys() == {"scale", "value"} and not field.as_json else None
    if type_ in (types.DATE, types.BINARY):
        return "Date" if type_ == types.DATE else _BYTES
    if type_.name != "decimal" or type(value) is not str or not _BASE64.fullmatch(value):
        return None
    # With decimal.handling.mode = string it would have a point, unless its scale is 0.
    if not type_.scale and value.isdigit():
        why = "may be a number or base64; have the connector write its schema"
        raise BadValue(why, Code.AMBIGUOUS).of(value, name)
    return f"{_DECIMAL} {type_.scale}"


def _decimal(value: Any, scale: Any, name: str) -> Number:
    if not re.fullmatch(r"-?\d{1,4}", str(scale)) or len(data := _bytes(value, name)) > 1000:
        raise BadRow(name, "it is no decimal of Kafka Connect", Code.BAD_VALUE)
    return Number(f"{Decimal(f'{int.from_bytes(data, signed=True)}e{-int(scale)}'):f}")


def _bytes(value: Any, name: str) -> bytes:
    if not (isinstance(value, str) and (not value or _BASE64.fullmatch(value))):
        raise BadValue("is not base64").of(str(value), name)
    return base64.b64decode(value)


def _kind(schema: Any) -> str | None:
    if schema["type"] == "array":
        return _kind(schema["items"])
    kind = found[1] if (found := _KNOWN.fullmatch(schema.get("name") or "")) else None
    if kind == _DECIMAL:
        return f"{kind} {schema['parameters']['scale']}"
    return _BYTES if schema["type"] == "bytes" else kind


def _type(schema: Any) -> Type:
    if schema["type"] == "array":
        return array_of(_type(schema["items"]))
    kind, _, scale = (_kind(schema) or "").partition(" ")
    if kind == _DECIMAL:
        digits = int(schema["parameters"].get("connect.decimal.precision", 38))
        fits = 0 <= int(scale) <= digits <= 38 and digits
        return Scalar("decimal", digits, int(scale)) if fits else types.STRING
    if kind in _TYPES:
        return _TYPES[kind]
    if schema["type"] == "struct":
        return Struct(tuple(Field(one["field"], _type(one)) for one in schema["fields"]))
    if schema["type"] == "map":
        key = Field("key", types.STRING, required=True)
        return Map(key, replace(key, name="value", type=_type(schema["values"]), required=False))
    return _PLAIN.get(schema["type"], types.STRING)
