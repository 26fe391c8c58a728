"""Learns how a file spells the schema's names, so that Arrow can be asked for those."""

from dataclasses import replace

import pyarrow as pa

from icefeed.schema.types import Array, Field, Struct, Type, children, fold_name, only_fed


def has_distinct_spellings(type_: Type) -> bool:
    """Whether a key fills one field at most, and directly. A `from` may break either."""
    type_ = only_fed(type_)
    if isinstance(type_, Struct) and type_.with_sources:
        names = [name for field in type_.fields for name in set(map(fold_name, field.spellings))]
        has_path = any("." in source for field in type_.fields for source in field.sources)
        if has_path or len(set(names)) < len(names):
            return False
    return all(has_distinct_spellings(child.type) for child in children(type_))


def field_for_key(name: str, struct: Struct) -> Field | None:
    """Returns the field of the struct that a key of this name fills, if any."""
    return struct.without_sources.find(name) or struct.by_source.get(fold_name(name))


def as_spelled_in(column: pa.Array, field: Field) -> Field:
    """Returns the field with its members, at any depth, named as the parsed column spells them.

    A member is renamed if it has no value under its own name, but a column under another.
    """
    if isinstance(field.type, Array) and pa.types.is_list(column.type):
        return replace(field, type=Array(as_spelled_in(column.values, field.type.item)))
    if not (isinstance(field.type, Struct) and pa.types.is_struct(column.type)):
        return field
    respelled: dict[str, Field] = {}
    for key, child in zip(column.type.names, column.flatten(), strict=True):
        member = field_for_key(key, field.type)
        if member is None or member.name in respelled:
            continue
        if key == member.name and child.null_count == len(child):
            continue  # Arrow gives each declared field a column, even if no line has its key.
        sources = member.sources
        if sources and key != member.name:
            sources = tuple(dict.fromkeys(member.spellings))
        respelled[member.name] = replace(as_spelled_in(child, member), name=key, sources=sources)
    members = (respelled.get(member.name, member) for member in field.type.fields)
    return replace(field, type=Struct(tuple(members)))
