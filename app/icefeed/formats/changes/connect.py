"""Values as Kafka Connect encodes them: days for a date, and bytes for a decimal."""

import base64
import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from icefeed.schema import types
from icefeed.schema.text import BadRow, BadValue, Blob, Cell, Code, Number
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, array_of

Kind = str | dict[str, Any]
"""The last word of the name of a column's type, with a decimal's scale; or its members' kinds."""
Kinds = dict[str, Kind]

UNSTATED = "Unstated"
"""The kind of a value without a schema, so that its field's type must tell how to decode it."""
TYPED = "Typed"
"""The same in a file that can hold bytes, so that its text is no base64."""

_PLAIN_KIND = "Plain"
_DECIMAL = "Decimal"
_VARIABLE = "VariableScaleDecimal"
_BYTES = "Bytes"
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
_NUMBER = re.compile(r"\+?\d+(?:[eE]\+?\d+)?|Infinity")
"""The numbers that have only characters of base64."""
_INFINITIES = {
    **dict.fromkeys(("9223372036825200000", "9223372036825200", str(2**63 - 1)), "infinity"),
    **dict.fromkeys(("-9223372036832400000", "-9223372036832400", str(-(2**63))), "-infinity"),
    "infinity": "infinity",
    "-infinity": "-infinity",
}
"""PostgreSQL's endless times, in microseconds, milliseconds and nanoseconds, and with a zone."""
_ENDLESS_DAYS = {"-2147472692": "infinity", "-2147472691": "-infinity"}
_TIMES = (types.DATE, types.TIMESTAMP, types.TIMESTAMP_NTZ)
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/][A-Za-z0-9+/=]|==)")


def type_of(kind: Kind | None, plain: Type) -> Type:
    if isinstance(plain, Array):
        return array_of(type_of(kind, plain.item.type))
    return _TYPES.get(kind, plain) if isinstance(kind, str) else plain


def of_json_schema(schema: Any) -> tuple[Struct, Kinds]:
    """The columns of an event's row. May raise BadRow."""
    try:
        members = {member["field"]: member for member in schema["fields"]} if schema else {}
        if "op" in members and "after" in members:
            members = {member["field"]: member for member in members["after"]["fields"]}
        columns = Struct(tuple(Field(name, _type(member)) for name, member in members.items()))
        return columns, {name: _kind(member) for name, member in members.items()}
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


def decoded(value: Any, kind: Kind, field: Field | None, name: str) -> Any:
    """Returns the value as the text that a field takes. May raise BadRow."""
    if value is None or kind == _PLAIN_KIND:
        return value
    if isinstance(value, list):
        item = field.type.item if field and isinstance(field.type, Array) else None
        return [decoded(one, kind, item, name) for one in value]
    if isinstance(kind, dict):
        return _members(value, kind, field, name)
    if kind in (UNSTATED, TYPED):
        kind = _implied(value, field, name, kind == TYPED) if field else _PLAIN_KIND
    kind, _, scale = kind.partition(" ")
    if kind == _VARIABLE and isinstance(value, dict):
        return _decimal(value.get("value"), value.get("scale"), name)
    if kind == _DECIMAL and not isinstance(value, Number):  # JSON may be told to write numbers.
        return _decimal(value, scale, name)
    if not isinstance(value, str):
        return value
    if kind == _BYTES:
        return Blob(base64.b64encode(_bytes(value, name)).decode())
    if kind in _MOMENTS or kind == "ZonedTimestamp":
        return _moment(value, kind, field, name)
    if kind in _PLACES and _is_long(value):
        return _time_of_day(int(value), _PLACES[kind])
    return value


def _members(value: Any, kinds: Kinds, field: Field | None, name: str) -> Any:
    if not isinstance(value, dict):
        return value
    struct = field.type if field and isinstance(field.type, Struct) else Struct(())
    return {
        key: decoded(member, kinds.get(key, _PLAIN_KIND), struct.find(key), f"{name}.{key}")
        for key, member in value.items()
    }


def _moment(value: str, kind: str, field: Field | None, name: str) -> str | None:
    text = value
    if kind in _MOMENTS and _is_long(value):
        text = str(np.array(int(value)).astype(f"datetime64[{_MOMENTS[kind]}]"))
    word = (_ENDLESS_DAYS if kind == "Date" else _INFINITIES).get(value)
    if field and field.null_values and {value, text, word} & {*field.null_values}:
        return None
    if word and field and field.type in _TIMES:
        why = f'is a time that no column can hold; null_values: ["{word}"] on the field loads null'
        raise BadValue(why, Code.OUT_OF_RANGE).of(word, name)
    return word or text


def _time_of_day(count: int, places: int) -> str:
    """Returns a time such as 13:05:00. MySQL's go beyond a day, and below 0."""
    seconds, fraction = divmod(abs(count), 10**places)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    if fraction:
        clock += f".{fraction:0{places}}"
    return f"-{clock}" if count < 0 else clock


def _is_long(text: str) -> bool:
    return bool(_WHOLE.fullmatch(text)) and abs(int(text)) < 2**63


def _implied(value: Any, field: Field, name: str, is_typed: bool) -> str:
    """Returns the kind that the field's type and format tell. Raises if it could be two."""
    type_ = field.type
    if not isinstance(type_, Scalar):
        return _PLAIN_KIND
    if isinstance(value, dict):
        is_number = value.keys() == {"scale", "value"} and not field.as_json
        return _VARIABLE if is_number else _PLAIN_KIND
    if type_.name == "decimal":
        return _of_decimal(value, field, type_, name, is_typed)
    if type_ == types.DATE and not field.format and isinstance(value, Number | Cell):
        return "Date"
    if type_ in _TIMES and isinstance(value, str) and value in _INFINITIES:
        return "ZonedTimestamp"
    return _PLAIN_KIND


def _of_decimal(value: Any, field: Field, type_: Scalar, name: str, is_typed: bool) -> str:
    if type(value) not in (str, Cell) or value in field.null_values:
        return _PLAIN_KIND
    if field.format == "base64":
        return f"{_DECIMAL} {type_.scale}"
    if field.format or is_typed or type(value) is Cell or not _BASE64.fullmatch(value):
        return _PLAIN_KIND
    if _NUMBER.fullmatch(value):
        why = (
            "may be a number or base64; give the field `format: digits` if the connector's "
            "decimal.handling.mode is string, and otherwise `format: base64`"
        )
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


def _kind(schema: Any) -> Kind:
    if schema["type"] == "array":
        return _kind(schema["items"])
    kind = _named_kind(schema)
    if schema["type"] == "struct" and kind != _VARIABLE:
        return {member["field"]: _kind(member) for member in schema["fields"]}
    return kind


def _named_kind(schema: Any) -> str:
    kind = found[1] if (found := _KNOWN.fullmatch(schema.get("name") or "")) else _PLAIN_KIND
    if kind == _DECIMAL:
        return f"{kind} {schema['parameters']['scale']}"
    return _BYTES if schema["type"] == "bytes" else kind


def _type(schema: Any) -> Type:
    if schema["type"] == "array":
        return array_of(_type(schema["items"]))
    kind, _, scale = _named_kind(schema).partition(" ")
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
