"""The field list under `source.schema`."""

import re
from typing import Any

from icefeed.config import values
from icefeed.schema import types
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, folded

_SCALARS = {
    "string": types.STRING,
    "int": types.INT,
    "integer": types.INT,
    "bigint": types.BIGINT,
    "long": types.BIGINT,
    "float": types.FLOAT,
    "double": types.DOUBLE,
    "boolean": types.BOOLEAN,
    "date": types.DATE,
    "timestamp": types.TIMESTAMP,
    "date-time": types.TIMESTAMP,
    "time": types.TIMESTAMP,
    "timestamp_ntz": types.TIMESTAMP_NTZ,
    "binary": types.BINARY,
}
_CHILD_KEYS = {"struct": "properties", "array": "items", "list": "items", "map": "values"}
_KEYS = ("name", "type", "required", "properties", "items", "values")
_LATER_KEYS = ("from", "format", "lowercase_keys")
_DECIMAL = re.compile(r"decimal\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\)")


def parse_fields(raw: Any, key: str, problems: list[str]) -> Struct:
    """Every mistake is added to `problems`; the result counts only when there is none."""
    if not (isinstance(raw, list) and raw):
        problems.append(f"{key}: must list at least one field: [{{ name: id, type: int }}].")
        return Struct(())
    fields: dict[str, Field] = {}
    for index, entry in enumerate(raw):
        name = entry.get("name") if isinstance(entry, dict) else None
        if not (isinstance(name, str) and name.strip()):
            problems.append(
                f"{key}[{index}]: needs a name and a type: {{ name: id, type: int }}. "
                'A field called null needs quotes: "null".'
            )
            continue
        if folded(name) in fields:
            problems.append(f"{key}: {name!r} is listed twice (case is ignored). Remove one.")
        fields[folded(name)] = _field(name, entry, f"{key}[{name}]", problems)
    return Struct(tuple(fields.values()))


def _field(name: str, raw: Any, key: str, problems: list[str]) -> Field:
    entry = raw if isinstance(raw, dict) else {"type": raw}
    for extra in (option for option in entry if option not in _KEYS):
        if extra in _LATER_KEYS:
            problems.append(f"{key}.{extra}: is not supported by this version. Remove it.")
        else:
            problems.append(f"{key}.{extra}: unknown key. {_hint(extra, _KEYS)}")
    required = False
    try:
        required = values.flag(entry.get("required", "false"))
    except ValueError as error:
        problems.append(f"{key}.required: {error}")
    return Field(name, _type(entry, key, problems), required)


def _type(entry: dict[str, Any], key: str, problems: list[str]) -> Type:
    name = entry.get("type")
    if not isinstance(name, str):
        problems.append(f"{key}.type: is missing. Add one, such as type: string.")
        return types.STRING
    name = name.strip().lower()
    child_key = _CHILD_KEYS.get(name)
    for misplaced in sorted(entry.keys() & set(_CHILD_KEYS.values()) - {child_key}):
        remedy = f"Use {child_key}." if child_key else "Remove it, or change the type."
        problems.append(f"{key}.{misplaced}: does not go with type {name}. {remedy}")
    child = f"{key}.{child_key}"
    match child_key:
        case "properties":
            return parse_fields(entry.get("properties"), child, problems)
        case "items":
            return Array(_field("element", entry.get("items", "string"), child, problems))
        case "values":
            value = _field("value", entry.get("values", "string"), child, problems)
            return Map(Field("key", types.STRING, required=True), value)
    try:
        return _scalar(name)
    except ValueError as error:
        problems.append(f"{key}.type: {error}")
        return types.STRING


def _scalar(name: str) -> Scalar:
    if name in _SCALARS:
        return _SCALARS[name]
    if decimal := _DECIMAL.fullmatch(name):
        precision, scale = int(decimal[1]), int(decimal[2] or 0)
        if 1 <= precision <= 38 and scale <= precision:
            return Scalar("decimal", precision, scale)
    if name.startswith("decimal"):
        raise ValueError("write decimal(p,s), with p from 1 to 38 and s at most p: decimal(12,2).")
    if name == "json":
        raise ValueError("json is not supported by this version. A string field keeps JSON text.")
    known = (*_SCALARS, "decimal(p,s)", *_CHILD_KEYS)
    raise ValueError(f"{name!r} is not a type. {_hint(name, known)}")


def _hint(word: str, known: tuple[str, ...]) -> str:
    close = values.nearest(word, known)
    return f"Did you mean {close}?" if close else f"Use one of: {', '.join(known)}."
