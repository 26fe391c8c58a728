"""Which of a record's members fills which field."""

from collections.abc import Mapping, Sequence
from typing import Any

from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.json_text import holds_json, parse_json, unwrap_json_blob
from icefeed.schema.text import Element, UnionBranch
from icefeed.schema.types import Field, Struct, folded, joined

_Members = dict[str, Any]
_Found = tuple[list[str], Any]
"""The keys that lead to a value, and the value."""


def matched(record: Mapping[str, Any], struct: Struct, path: str) -> tuple[_Members, _Members]:
    """The values by their fields' names, and the members that no field takes."""
    values: _Members = {}
    rest: _Members = {}
    plain = struct.without_sources
    if isinstance(record, UnionBranch) and struct.reads(record.name):
        record = record.wrapped()
    for name, value in record.items():
        field = plain.find(name)
        if field is None or (name != field.name and field.name in record):
            rest[name] = value
        elif values.get(field.name) is None:
            values[field.name] = value
        elif value is not None and values[field.name] != value:
            raise _two_spellings(joined(path, field.name))
    for field in struct.with_sources:
        for keys, value in _sought(record, field, joined(path, field.name)):
            values[field.name], rest = value, _without(rest, keys)
    return values, rest


def _sought(record: Mapping[str, Any], field: Field, path: str) -> list[_Found]:
    """The last gives the value. A path that ends early, at a null or a scalar, is not there."""
    nulls, fault = [], None
    for spelling in field.spellings:
        try:
            found = _at(record, spelling, path)
        except _EndsEarly as early:
            if early.value is None:
                nulls.append((early.keys, None))
            else:
                reason = f"{early.keys[-1]} is not an object, so it has no {spelling}"
                fault = fault or BadRow(path, reason, RejectCode.BAD_VALUE)
        else:
            if found:
                return [*nulls, found]
    if fault:
        raise fault
    return list(nulls)


class _EndsEarly(Exception):
    def __init__(self, keys: list[str], value: Any) -> None:
        self.keys = keys
        self.value = value


def _at(record: Mapping[str, Any], source: str, path: str, *above: str) -> _Found | None:
    """A key may itself hold a dot, so the whole is tried before its parts."""
    head, dot, tail = source.partition(".")
    if above and isinstance(record, UnionBranch) and folded(record.name) == folded(head):
        return _at(dict(record), tail, path, *above) if dot else (list(above), dict(record))
    if (key := _key(record, source, path)) is not None:
        return [*above, key], record[key]
    if not dot or (key := _key(record, head, path)) is None:
        return None
    if not isinstance(inner := _opened(record[key], path), dict):
        raise _EndsEarly([*above, key], inner)
    return _at(inner, tail, path, *above, key)


def _opened(value: Any, path: str | None) -> Any:
    return (
        parse_json(text, path) if holds_json(text := unwrap_json_blob(value)) else Element.of(value)
    )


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
        remainder = _without(_opened(inner, None), keys[1:])
        rest |= {keys[0]: remainder} if remainder else {}
    return rest


def _two_spellings(path: str) -> BadRow:
    return BadRow(
        path, "two spellings of this name hold different values", RejectCode.DUPLICATE_KEY
    )
