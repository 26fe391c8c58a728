"""The field list under `source.schema` and `source.fields`."""

import difflib
import re
from collections.abc import Callable
from datetime import UTC
from functools import partial
from typing import Any, TypeVar

from icefeed.config import values
from icefeed.errors import Problem
from icefeed.schema import types
from icefeed.schema.rules import RULES, rule_problems
from icefeed.schema.times import NUMBERED, compiled
from icefeed.schema.types import Array, Field, Map, Rule, Scalar, Struct, Type, folded
from icefeed.schema.values import BINARY_FORMATS, DECIMAL_FORMATS, ROUND

_T = TypeVar("_T")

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
    "json": types.STRING,
    "text": types.STRING,
    "smallint": types.INT,
    "bool": types.BOOLEAN,
    "timestamptz": types.TIMESTAMP,
}
_MAIN_TYPES = (
    "string",
    "int",
    "bigint",
    "float",
    "double",
    "decimal(p,s)",
    "boolean",
    "date",
    "timestamp",
    "timestamp_ntz",
    "binary",
    "json",
    "struct",
    "array",
    "map",
)
_OF_OTHER_SYSTEMS = {
    r"(n?var)?char(acter)?2?( varying)?|str|uuid|interval|enum|timetz|time with.*": "string",
    r"tinyint|mediumint|int(2|4|16|32)|serial|short|byte": "int",
    r"int(8|64)|bigserial": "bigint",
    r"real|float(4|32)": "float",
    r"double precision|float(8|64)": "double",
    r"number|money|dec": "decimal(p,s)",
    r"timestamp with( local)? time zone|timestamp_l?tz|datetimeoffset": "timestamp",
    r"timestamp without time zone|datetime2?": "timestamp_ntz",
    r"bytea|bytes|blob|varbinary": "binary",
    r"variant|jsonb|object": "json",
}
"""For their names of types, the type that holds such values."""
_CHILD_KEYS = {"struct": "properties", "array": "items", "list": "items", "map": "values"}
_KEYS = (
    "name",
    "type",
    "required",
    "optional",
    "properties",
    "items",
    "values",
    "from",
    "format",
    "lowercase_keys",
    "null_values",
    "round",
    "exact",
    *RULES,
)
_TIMES = (types.DATE, types.TIMESTAMP, types.TIMESTAMP_NTZ, types.NULL)
_DECIMAL = re.compile(r"(?:decimal|numeric)\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\)")


def parse_fields(raw: Any, key: str, problems: list[Problem], needs_types: bool = True) -> Struct:
    """Every mistake is added to `problems`; the result counts only when there is none."""
    if not (isinstance(raw, list) and raw):
        problems.append(Problem(key, "must list at least one field: [{ name: id, type: int }]."))
        return Struct(())
    fields: dict[str, Field] = {}
    for index, entry in enumerate(raw):
        name = entry.get("name") if isinstance(entry, dict) else None
        if not (isinstance(name, str) and name.strip()):
            problems.append(
                Problem(
                    f"{key}[{index}]",
                    "needs a name and a type: { name: id, type: int }. "
                    'A field called null needs quotes: "null".',
                )
            )
            continue
        if folded(name) in fields:
            problems.append(
                Problem(key, f"{name!r} is listed twice (case is ignored). Remove one.")
            )
        fields[folded(name)] = _field(name, entry, f"{key}[{name}]", problems, needs_types)
    return Struct(tuple(fields.values()))


def _field(
    name: str, raw: Any, key: str, problems: list[Problem], needs_types: bool = True
) -> Field:
    entry = raw if isinstance(raw, dict) else {"type": raw}
    for extra in (option for option in entry if option not in _KEYS):
        problems.append(Problem(f"{key}.{extra}", f"unknown key. {_hint(extra, _KEYS)}"))
    type_ = _type(entry, key, problems, needs_types)
    as_json = str(entry.get("type")).strip().lower() == "json"

    def option(option: str, read: Callable[[Any], _T], default: _T) -> _T:
        try:
            return read(entry[option]) if option in entry else default
        except ValueError as error:
            problems.append(Problem(f"{key}.{option}", str(error)))
            return default

    if "lowercase_keys" in entry and not as_json:
        problems.append(
            Problem(f"{key}.lowercase_keys", "only goes with type json. Names match in any case.")
        )
    rounds = option("round", values.flag, False)
    if rounds and not (type_ == types.NULL or str(type_).startswith("decimal")):
        problems.append(
            Problem(f"{key}.round", "only goes with a decimal. Remove it, or change the type.")
        )
    found = (option(rule, partial(_rule, rule), None) for rule in RULES)
    rules = tuple(filter(None, found))
    if type_ != types.NULL:
        problems += (
            Problem(f"{key}.{rule}", why) for rule, why in rule_problems(rules, type_, UTC)
        )
    exact = option("exact", values.flag, False)
    if "exact" in entry and not exact and type_ == types.NULL:
        problems.append(
            Problem(f"{key}.exact", "false needs a type. A declared type is not exact.")
        )
    field = Field(
        name,
        type_,
        option("required", values.flag, False),
        sources=option("from", _sources, ()),
        format=option("format", lambda value: _format(value, type_), ROUND if rounds else None),
        null_values=option("null_values", _texts, ()),
        as_json=as_json,
        lowercase_keys=option("lowercase_keys", values.flag, False),
        optional=option("optional", values.flag, False),
        rules=rules,
    )
    return types.as_exact(field) if exact else field


def _rule(name: str, value: Any) -> Rule:
    return Rule(name, _texts(value) if name == "one_of" else (values.text(value),))


def _texts(value: Any) -> tuple[str, ...]:
    if not (isinstance(listed := values.listed(value), list) and listed):
        raise ValueError("must list the values: [a, b].")
    return tuple(map(values.text, listed))


def _sources(value: Any) -> tuple[str, ...]:
    names = values.listed(value)
    if not isinstance(names, list):
        raise ValueError("must be a name, a dotted path or a list of them.")
    return tuple(map(values.name, names))


def _format(value: Any, type_: Type) -> str | None:
    if str(type_).startswith("decimal") or (type_ == types.NULL and value == "digits"):
        return values.one_of(*DECIMAL_FORMATS)(value)
    if type_ == types.BINARY or (type_ == types.NULL and value in BINARY_FORMATS):
        return values.one_of(*BINARY_FORMATS)(value)
    if type_ not in _TIMES:
        raise ValueError(
            "only goes with a date, a timestamp, a decimal or binary. Remove it, or change the "
            "type."
        )
    if values.name(value) not in NUMBERED:
        compiled(value)
    return values.text(value)


def _type(entry: dict[str, Any], key: str, problems: list[Problem], needs_types: bool) -> Type:
    name = entry.get("type")
    if name is None and not needs_types:
        name = "struct" if "properties" in entry else None
        if name is None:
            return types.NULL
    if not isinstance(name, str):
        problems.append(Problem(f"{key}.type", "is missing. Add one, such as type: string."))
        return types.STRING
    name = name.strip().lower()
    child_key = _CHILD_KEYS.get(name)
    for misplaced in sorted(entry.keys() & set(_CHILD_KEYS.values()) - {child_key}):
        remedy = f"Use {child_key}." if child_key else "Remove it, or change the type."
        problems.append(Problem(f"{key}.{misplaced}", f"does not go with type {name}. {remedy}"))
    child = f"{key}.{child_key}"
    match child_key:
        case "properties":
            return parse_fields(entry.get("properties"), child, problems, needs_types)
        case "items":
            return Array(_field("element", entry.get("items", "string"), child, problems))
        case "values":
            value = _field("value", entry.get("values", "string"), child, problems)
            return Map(Field("key", types.STRING, required=True), value)
    try:
        return _scalar(name)
    except ValueError as error:
        problems.append(Problem(f"{key}.type", str(error)))
        return types.STRING


def _scalar(name: str) -> Scalar:
    if name in _SCALARS:
        return _SCALARS[name]
    if decimal := _DECIMAL.fullmatch(name):
        precision, scale = int(decimal[1]), int(decimal[2] or 0)
        if 1 <= precision <= 38 and scale <= precision:
            return Scalar("decimal", precision, scale)
    if name.startswith(("decimal", "numeric")):
        raise ValueError("write decimal(p,s), with p from 1 to 38 and s at most p: decimal(12,2).")
    raise ValueError(f"{name!r} is not a type. {_type_hint(name)}")


def _type_hint(name: str) -> str:
    bare = re.sub(r"\s*\(.*?\)", "", name)
    meant = [ours for theirs, ours in _OF_OTHER_SYSTEMS.items() if re.fullmatch(theirs, bare)]
    meant += difflib.get_close_matches(bare, [*_SCALARS, "decimal", *_CHILD_KEYS], 1, cutoff=0.65)
    return f"Did you mean {meant[0]}?" if meant else f"Use one of: {', '.join(_MAIN_TYPES)}."


def _hint(word: str, known: tuple[str, ...]) -> str:
    close = values.nearest(word, known)
    return f"Did you mean {close}?" if close else f"Use one of: {', '.join(known)}."
