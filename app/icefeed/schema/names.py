"""Decides which of a record's members fills which field: by name, or by the field's `from`."""

from collections.abc import Mapping, Sequence
from typing import Any

from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.json_text import holds_json, parse_json, unwrap_json_blob
from icefeed.schema.text import UnionBranch, XmlElement
from icefeed.schema.types import Field, Struct, dotted_name, fold_name

_Members = dict[str, Any]
_Found = tuple[list[str], Any]
"""The keys that lead to a value in a record, and that value."""


class _PathEndsEarly(Exception):
    """A dotted path has reached a value that is no object, and so cannot go on."""

    def __init__(self, keys: list[str], value: Any) -> None:
        self.keys = keys
        self.value = value


def match_members(
    record: Mapping[str, Any], struct: Struct, path: str
) -> tuple[_Members, _Members]:
    """Returns the record's values by their fields' names, and the members that no field takes.

    Names match in any case, but an exact match wins. Raises BadRow if two spellings of a name hold
    different values. `path` is the struct's dotted name, for that cause.
    """
    values: _Members = {}
    rest: _Members = {}
    by_own_name = struct.without_sources
    if isinstance(record, UnionBranch) and struct.reads(record.name):
        record = record.wrapped()
    for name, value in record.items():
        field = by_own_name.find(name)
        if field is None or (name != field.name and field.name in record):
            rest[name] = value
        elif values.get(field.name) is None:
            values[field.name] = value
        elif value is not None and values[field.name] != value:
            raise _two_spellings_cause(dotted_name(path, field.name))
    for field in struct.with_sources:
        for keys, value in _find_sources(record, field, dotted_name(path, field.name)):
            values[field.name] = value
            rest = _without_member(rest, keys)
    return values, rest


def _find_sources(record: Mapping[str, Any], field: Field, path: str) -> list[_Found]:
    """Returns the members that a field with a `from` uses up. The last one gives its value.

    A path that ends early does not count as found, so the next spelling is tried. If it ends at a
    null, that null is used up. If it ends at another value, and nothing is found, this raises.
    """
    nulls: list[_Found] = []
    first_cause = None
    for spelling in field.spellings:
        try:
            member = _look_up(record, spelling, path)
        except _PathEndsEarly as early:
            if early.value is None:
                nulls.append((early.keys, None))
            elif first_cause is None:
                reason = f"{early.keys[-1]} is not an object, so it has no {spelling}"
                first_cause = BadRow(path, reason, RejectCode.BAD_VALUE)
        else:
            if member:
                return [*nulls, member]
    if first_cause:
        raise first_cause
    return nulls


def _look_up(record: Mapping[str, Any], source: str, path: str, *outer_keys: str) -> _Found | None:
    """Follows a dotted path into a record, to which `outer_keys` have led.

    A key may itself hold a dot, so the whole path is tried as a key before its parts are.
    """
    head, dot, tail = source.partition(".")
    if outer_keys and isinstance(record, UnionBranch) and fold_name(record.name) == fold_name(head):
        if dot:
            return _look_up(dict(record), tail, path, *outer_keys)
        return list(outer_keys), dict(record)
    key = _find_key(record, source, path)
    if key is not None:
        return [*outer_keys, key], record[key]
    key = _find_key(record, head, path) if dot else None
    if key is None:
        return None
    inner = _as_nested(record[key], path)
    if not isinstance(inner, dict):
        raise _PathEndsEarly([*outer_keys, key], inner)
    return _look_up(inner, tail, path, *outer_keys, key)


def _as_nested(value: Any, path: str | None) -> Any:
    """Parses text or bytes that hold JSON, and wraps XML text, so that a path can go into them."""
    text = unwrap_json_blob(value)
    return parse_json(text, path) if holds_json(text) else XmlElement.wrap_text(value)


def _find_key(record: Mapping[str, Any], name: str, path: str) -> str | None:
    """Returns the record's spelling of a name: an exact match, else one in another case."""
    if name in record:
        return name
    keys = [key for key in record if fold_name(key) == fold_name(name)]
    if any(record[key] != record[keys[0]] for key in keys[1:]):
        raise _two_spellings_cause(path)
    return keys[0] if keys else None


def _without_member(record: _Members, keys: Sequence[str]) -> _Members:
    """Returns a copy without the value that the keys lead to, or any object that this empties."""
    rest = dict(record)
    inner = rest.pop(keys[0], None)
    if len(keys) > 1 and inner is not None:
        remainder = _without_member(_as_nested(inner, None), keys[1:])
        if remainder:
            rest[keys[0]] = remainder
    return rest


def _two_spellings_cause(path: str) -> BadRow:
    reason = "two spellings of this name hold different values"
    return BadRow(path, reason, RejectCode.DUPLICATE_KEY)
