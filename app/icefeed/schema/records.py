"""JSON records, one at a time, into the schema's shape with text at the leaves.

Numbers keep their spelling, so `conform` alone decides what fits.
"""

import json
import re
from typing import Any

import pyarrow as pa

from icefeed.schema.types import Array, Map, Struct, Type, joined, only_fed, plain_arrow
from icefeed.schema.values import shown

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class Number(str):
    """A JSON number as it was written."""


class Misfit(Exception):
    """Why a row is rejected. `field` is None when the fault is the whole row's."""

    def __init__(self, field: str | None, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason


def parse_json(text: str, field: str | None = None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise Misfit(field, f"not valid JSON: {error.msg} (character {error.pos + 1})") from error
    except RecursionError as error:
        raise Misfit(field, "the JSON is nested too deeply") from error


def text_type(type_: Type) -> pa.DataType:
    """The Arrow type of what `shaped` returns."""
    return plain_arrow(only_fed(type_), lambda _scalar: pa.string())


def shaped(value: Any, type_: Type, path: str, unknown: set[str]) -> Any:
    """Names of fields outside the schema are added to `unknown`."""
    if value is None:
        return None
    if not isinstance(type_, Struct | Array | Map):
        return _storable(value if isinstance(value, str) else _json_text(value, path), path)
    if type(value) is str and value.lstrip().startswith(("{", "[")):
        value = parse_json(value, path)
    match type_, value:
        case Struct(), dict():
            return _shaped_struct(value, type_, path, unknown)
        case Array(item), list():
            return [shaped(element, item.type, path, unknown) for element in value]
        case Map(_, item), dict():
            return [
                (_storable(k, path), shaped(v, item.type, path, unknown)) for k, v in value.items()
            ]
    expected = "an array" if isinstance(type_, Array) else "an object"
    text = value if isinstance(value, str) else _json_text(value, path)
    raise Misfit(path, f"{shown(text)} is not {expected}")


def _shaped_struct(
    record: dict[str, Any], struct: Struct, path: str, unknown: set[str]
) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in record.items():
        field = struct.find(name)
        if field is None or (name != field.name and field.name in record):
            unknown.add(joined(path, name))
            continue
        child_path = joined(path, field.name)
        child = shaped(value, field.type, child_path, unknown)
        if row.setdefault(field.name, child) != child:
            raise Misfit(child_path, "two spellings of this name hold different values")
    return row


def _storable(text: str, path: str) -> str:
    if not text.isascii() and _HALF_A_CHARACTER.search(text):
        raise Misfit(path, "the text holds half of a surrogate pair, which is not a character")
    return text


def _json_text(value: Any, path: str) -> str:
    try:
        return _dump(value)
    except RecursionError as error:
        raise Misfit(path, "the JSON is nested too deeply") from error


def _dump(value: Any) -> str:
    match value:
        case Number():
            return value
        case dict():
            return "{" + ",".join([f"{_dump(k)}:{_dump(v)}" for k, v in value.items()]) + "}"
        case list():
            return "[" + ",".join([_dump(item) for item in value]) + "]"
    return json.dumps(value, ensure_ascii=False)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for name, value in pairs:
            if record[name] != value:
                raise Misfit(None, f"the key {shown(name)} appears twice, with different values")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=Number, parse_float=Number, parse_constant=Number
)
