"""Decodes the values that Kafka Connect encodes, such as days for a date and bytes for a decimal.

How a column is encoded is called its kind. An event's schema states it. Without one, the type of
the column's field must imply it.
"""

import base64
import json
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from icefeed.schema import types
from icefeed.schema.causes import BadRow, BadValue, RejectCode
from icefeed.schema.text import Blob, Cell, JsonText, Number
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, array_of

Kind = str | dict[str, Any]
"""The last word of the name of a column's type, such as `MicroTimestamp`. A decimal's has its scale
too, as in `Decimal 2`. A struct has the kinds of its members, and an array that of its items."""
Kinds = dict[str, Kind]
"""The kind of each column, by name."""

UNSTATED = "Unstated"
"""The kind of a value without a schema, so that its field's type must tell how to decode it."""
UNSTATED_IN_TYPED_FILE = "Typed"
"""Like UNSTATED, but in a file that can hold bytes, so that its text is never base64."""

_PLAIN_KIND = "Plain"
"""The kind of a value that needs no decoding."""
_DECIMAL = "Decimal"
VARIABLE_DECIMAL = "VariableScaleDecimal"
BYTES = "Bytes"
JSON = "Json"
ZONED_TIMESTAMP = "ZonedTimestamp"
EPOCH_UNITS = {"Date": "D", "Timestamp": "ms", "MicroTimestamp": "us", "NanoTimestamp": "ns"}
_TIME_OF_DAY_PLACES = {"Time": 3, "MicroTime": 6, "NanoTime": 9}
_TYPES_BY_KIND = {
    **dict.fromkeys(EPOCH_UNITS, types.TIMESTAMP_NTZ),
    **dict.fromkeys([*_TIME_OF_DAY_PLACES, VARIABLE_DECIMAL], types.STRING),
    "Date": types.DATE,
    ZONED_TIMESTAMP: types.TIMESTAMP,
}
_PRIMITIVE_TYPES = {
    **dict.fromkeys(("int8", "int16", "int32"), types.INT),
    **dict.fromkeys(("float", "float32"), types.FLOAT),
    **dict.fromkeys(("double", "float64"), types.DOUBLE),
    "int64": types.BIGINT,
    "boolean": types.BOOLEAN,
    "bytes": types.BINARY,
}
_LOGICAL_TYPE_NAME = re.compile(
    r"(?:io\.debezium\.(?:time|data)|org\.apache\.kafka\.connect\.data)\.(\w+)"
)
_INTEGER = re.compile(r"-?\d{1,19}")
_NUMBER_LIKE_BASE64 = re.compile(r"\+?\d+(?:[eE]\+?\d+)?|Infinity")
"""Matches the numbers that have only characters of base64."""
_INFINITIES = {
    **dict.fromkeys(("9223372036825200000", "9223372036825200", str(2**63 - 1)), "infinity"),
    **dict.fromkeys(("-9223372036832400000", "-9223372036832400", str(-(2**63))), "-infinity"),
    "infinity": "infinity",
    "-infinity": "-infinity",
}
"""PostgreSQL's infinite times, in microseconds, milliseconds and nanoseconds, and with a zone."""
_INFINITE_DAYS = {"-2147472692": "infinity", "-2147472691": "-infinity"}
INFINITE_TEXTS = (*_INFINITIES, *_INFINITE_DAYS)
_TIMES = (types.DATE, types.TIMESTAMP, types.TIMESTAMP_NTZ)
_LONGEST_DECIMAL_BYTES = 1000
BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/][A-Za-z0-9+/=]|==)")


def column_type(kind: Kind | None, encoded: Type) -> Type:
    """Returns the type that a column has once it is decoded, given the type in its file."""
    if isinstance(encoded, Array):
        return array_of(column_type(kind, encoded.item.type))
    return _TYPES_BY_KIND.get(kind, encoded) if isinstance(kind, str) else encoded


def is_encoded(kind: Kind) -> bool:
    """Whether `decoded` may change a value of this stated kind."""
    return isinstance(kind, dict) or kind.partition(" ")[0] in (*_TYPES_BY_KIND, _DECIMAL, BYTES)


def parse_json_schema(schema: Any) -> tuple[Struct, Kinds]:
    """Returns the columns of the row in an event's `schema`, and their kinds. May raise BadRow."""
    try:
        members = {member["field"]: member for member in schema["fields"]} if schema else {}
        if "op" in members and "after" in members:
            members = {member["field"]: member for member in members["after"]["fields"]}
        columns = Struct(
            tuple(Field(name, _stated_type(member)) for name, member in members.items())
        )
        return columns, {name: stated_kind(member) for name, member in members.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadRow(
            None, "its `schema` is not one of Kafka Connect", RejectCode.BAD_VALUE
        ) from error


def kinds_in_avro(text: str) -> Kinds:
    """Returns the kinds that a file's Avro schema states, where Avro has no logical type."""
    columns = _avro_members(json.loads(text))
    kafka_value = _avro_members(columns.get("value", {}))
    if "op" in kafka_value:
        columns = kafka_value
    if "op" in columns and "after" in columns:
        # The row's record is spelled out only at its first use, which may be either of these.
        columns = _avro_members(columns.get("before", {})) | _avro_members(columns["after"])
    kinds: Kinds = {}
    for name, avro_type in columns.items():
        if "logicalType" in avro_type:
            continue
        if match := _LOGICAL_TYPE_NAME.fullmatch(avro_type.get("connect.name") or ""):
            kinds[name] = match[1]
    return kinds


def _avro_members(record: Any) -> dict[str, Any]:
    return {field["name"]: _avro_value_type(field["type"]) for field in record.get("fields", ())}


def _avro_value_type(avro_type: Any) -> Any:
    """Returns an Avro type as a dict, without any union with null or array around it."""
    if isinstance(avro_type, list):
        avro_type = next((branch for branch in avro_type if branch != "null"), "")
    if not isinstance(avro_type, dict):
        return {"connect.name": str(avro_type)}
    return _avro_value_type(avro_type["items"]) if "items" in avro_type else avro_type


def decoded(value: Any, kind: Kind, field: Field | None, name: str) -> Any:
    """Returns a value as the text that its field takes. May raise BadRow for the column `name`."""
    if value is None or kind == _PLAIN_KIND:
        return value
    if isinstance(value, list):
        item_field = field.type.item if field and isinstance(field.type, Array) else None
        return [decoded(item, kind, item_field, name) for item in value]
    if isinstance(kind, dict):
        return _decoded_members(value, kind, field, name)
    if kind in (UNSTATED, UNSTATED_IN_TYPED_FILE):
        if field is None:
            return value
        kind = _implied_kind(value, field, name, is_typed=kind == UNSTATED_IN_TYPED_FILE)
    kind, _, scale = kind.partition(" ")
    if kind == VARIABLE_DECIMAL and isinstance(value, dict):
        return _decoded_decimal(value.get("value"), value.get("scale"), name)
    if kind == _DECIMAL and not isinstance(value, Number):  # JSON may be told to write numbers.
        return _decoded_decimal(value, scale, name)
    if not isinstance(value, str):
        return value
    if kind == JSON:
        return JsonText(value)
    if kind == BYTES:
        return Blob(base64.b64encode(_decoded_bytes(value, name)).decode())
    if kind in EPOCH_UNITS or kind == ZONED_TIMESTAMP:
        return _decoded_moment(value, kind, field, name)
    if kind in _TIME_OF_DAY_PLACES and _is_long(value):
        return _time_of_day(int(value), _TIME_OF_DAY_PLACES[kind])
    return value


def _decoded_members(value: Any, kinds: Kinds, field: Field | None, name: str) -> Any:
    if not isinstance(value, dict):
        return value
    struct = field.type if field and isinstance(field.type, Struct) else Struct(())
    return {
        key: decoded(member, kinds.get(key, _PLAIN_KIND), struct.find(key), f"{name}.{key}")
        for key, member in value.items()
    }


def _decoded_moment(value: str, kind: str, field: Field | None, name: str) -> str | None:
    """Returns a date or a timestamp as ISO text, or None if the field's `null_values` list it."""
    text = value
    if kind in EPOCH_UNITS and _is_long(value):
        text = str(np.array(int(value)).astype(f"datetime64[{EPOCH_UNITS[kind]}]"))
    infinity = (_INFINITE_DAYS if kind == "Date" else _INFINITIES).get(value)
    if field and field.null_values and not {value, text, infinity}.isdisjoint(field.null_values):
        return None
    if infinity and field and field.type in _TIMES:
        why = (
            f'is a time that no column can hold; null_values: ["{infinity}"] on the field loads '
            "null"
        )
        raise BadValue(why, RejectCode.OUT_OF_RANGE).as_bad_row(infinity, name)
    return infinity or text


def _time_of_day(count: int, places: int) -> str:
    """Returns a time such as 13:05:00. MySQL's go beyond a day, and below 0."""
    seconds, fraction = divmod(abs(count), 10**places)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    if fraction:
        clock += f".{fraction:0{places}}"
    return f"-{clock}" if count < 0 else clock


def _is_long(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and abs(int(text)) < 2**63


def _implied_kind(value: Any, field: Field, name: str, is_typed: bool) -> str:
    """Returns the kind that the field's type and format imply. Raises if it could be two."""
    type_ = field.type
    if not isinstance(type_, Scalar):
        return _PLAIN_KIND
    if isinstance(value, dict):
        is_number = value.keys() == {"scale", "value"} and not field.as_json
        return VARIABLE_DECIMAL if is_number else _PLAIN_KIND
    if type_.name == "decimal":
        return _implied_decimal_kind(value, field, type_, name, is_typed)
    if type_ == types.DATE and not field.format and isinstance(value, Number | Cell):
        return "Date"
    if type_ in _TIMES and isinstance(value, str) and value in _INFINITIES:
        return ZONED_TIMESTAMP
    return _PLAIN_KIND


def _implied_decimal_kind(
    value: Any, field: Field, type_: Scalar, name: str, is_typed: bool
) -> str:
    """Tells a decimal in base64 from one in digits. Raises if the text could be either."""
    if type(value) not in (str, Cell) or value in field.null_values:
        return _PLAIN_KIND
    if field.format == "base64":
        return f"{_DECIMAL} {type_.scale}"
    if field.format or is_typed or type(value) is Cell or not BASE64.fullmatch(value):
        return _PLAIN_KIND
    if _NUMBER_LIKE_BASE64.fullmatch(value):
        why = (
            "may be a number or base64; give the field `format: digits` if the connector's "
            "decimal.handling.mode is string, and otherwise `format: base64`"
        )
        raise BadValue(why, RejectCode.AMBIGUOUS).as_bad_row(value, name)
    return f"{_DECIMAL} {type_.scale}"


def _decoded_decimal(value: Any, scale: Any, name: str) -> Number:
    """Decodes a decimal from the base64 of its unscaled integer."""
    if re.fullmatch(r"-?\d{1,4}", str(scale)):
        data = _decoded_bytes(value, name)
        if len(data) <= _LONGEST_DECIMAL_BYTES:
            unscaled = int.from_bytes(data, signed=True)
            number = Decimal(f"{unscaled}e{-int(scale)}")
            return Number(f"{number:f}")
    raise BadRow(name, "it is no decimal of Kafka Connect", RejectCode.BAD_VALUE)


def _decoded_bytes(value: Any, name: str) -> bytes:
    if not (isinstance(value, str) and (not value or BASE64.fullmatch(value))):
        raise BadValue("is not base64").as_bad_row(str(value), name)
    return base64.b64decode(value)


def stated_kind(schema: Any) -> Kind:
    """Returns the kind of a member of an event's `schema`."""
    if schema["type"] == "array":
        return stated_kind(schema["items"])
    kind = _kind_by_name(schema)
    if schema["type"] == "struct" and kind != VARIABLE_DECIMAL:
        return {member["field"]: stated_kind(member) for member in schema["fields"]}
    return kind


def _kind_by_name(schema: Any) -> str:
    match = _LOGICAL_TYPE_NAME.fullmatch(schema.get("name") or "")
    kind = match[1] if match else _PLAIN_KIND
    if kind == _DECIMAL:
        return f"{kind} {schema['parameters']['scale']}"
    return BYTES if schema["type"] == "bytes" else kind


def _stated_type(schema: Any) -> Type:
    if schema["type"] == "array":
        return array_of(_stated_type(schema["items"]))
    kind, _, scale = _kind_by_name(schema).partition(" ")
    if kind == _DECIMAL:
        digits = int(schema["parameters"].get("connect.decimal.precision", 38))
        fits = 0 <= int(scale) <= digits <= 38 and digits > 0
        return Scalar("decimal", digits, int(scale)) if fits else types.STRING
    if kind in _TYPES_BY_KIND:
        return _TYPES_BY_KIND[kind]
    if schema["type"] == "struct":
        members = schema["fields"]
        return Struct(tuple(Field(member["field"], _stated_type(member)) for member in members))
    if schema["type"] == "map":
        key = Field("key", types.STRING, required=True)
        return Map(
            key, replace(key, name="value", type=_stated_type(schema["values"]), required=False)
        )
    return _PRIMITIVE_TYPES.get(schema["type"], types.STRING)
