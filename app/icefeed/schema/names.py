"""Which of a record's members fills which field."""

from collections.abc import Mapping, Sequence
from typing import Any

from icefeed.schema.json_text import holds_json, parse_json
from icefeed.schema.text import Misfit
from icefeed.schema.types import Struct, folded, joined

_Members = dict[str, Any]


def matched(record: Mapping[str, Any], struct: Struct, path: str) -> tuple[_Members, _Members]:
    """The values by their fields' names, and the members that no field takes."""
    values: _Members = {}
    rest: _Members = {}
    plain = struct.without_sources
    for name, value in record.items():
        field = plain.find(name)
        if field is None or (name != field.name and field.name in record):
            rest[name] = value
        elif values.get(field.name) is None:
            values[field.name] = value
        elif value is not None and values[field.name] != value:
            raise _two_spellings(joined(path, field.name))
    for field in struct.with_sources:
        for spelling in field.spellings:
            if found := _at(record, spelling, joined(path, field.name)):
                keys, values[field.name] = found
                rest = _without(rest, keys)
                break
    return values, rest


def _at(record: Mapping[str, Any], source: str, path: str) -> tuple[list[str], Any] | None:
    """A key may itself hold a dot, so the whole is tried before its parts."""
    if (key := _key(record, source, path)) is not None:
        return [key], record[key]
    head, dot, tail = source.partition(".")
    if not dot or (key := _key(record, head, path)) is None:
        return None
    inner = parse_json(record[key], path) if holds_json(record[key]) else record[key]
    if inner is None:
        return [key], None
    if not isinstance(inner, dict):
        raise Misfit(path, f"{key!r} is not an object, so it has no {tail!r}")
    found = _at(inner, tail, path)
    return found and ([key, *found[0]], found[1])


def _key(record: Mapping[str, Any], name: str, path: str) -> str | None:
    if name in record:
        return name
    keys = [key for key in record if folded(key) == folded(name)]
    if any(record[key] != record[keys[0]] for key in keys[1:]):
        raise _two_spellings(path)
    return keys[0] if keys else None


def _without(record: _Members, keys: Sequence[str]) -> _Members:
    rest = dict(record)
    inner = rest.pop(keys[0], None)
    if len(keys) > 1 and inner is not None:
        remainder = _without(parse_json(inner) if isinstance(inner, str) else inner, keys[1:])
        rest |= {keys[0]: remainder} if remainder else {}
    return rest


def _two_spellings(path: str) -> Misfit:
    return Misfit(path, "two spellings of this name hold different values")
