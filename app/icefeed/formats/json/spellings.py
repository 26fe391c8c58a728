"""Learns how a file spells the schema's names, so that Arrow can be asked for those."""

from dataclasses import replace

import pyarrow as pa

from icefeed.schema.types import Array, Field, Struct, Type, children, folded, only_fed


def has_distinct_spellings(type_: Type) -> bool:
    """Whether a key fills one field at most, and directly. A `from` may break either."""
    type_ = only_fed(type_)
    if isinstance(type_, Struct) and type_.with_sources:
        names = [name for field in type_.fields for name in set(map(folded, field.spellings))]
        has_path = any("." in source for field in type_.fields for source in field.sources)
        if has_path or len(set(names)) < len(names):
            return False
    return all(has_distinct_spellings(child.type) for child in children(type_))


def reader_of(name: str, struct: Struct) -> Field | None:
    return struct.without_sources.find(name) or struct.by_source.get(folded(name))


def as_spelled_in(column: pa.Array, field: Field) -> Field:
    """With each field renamed that has no value under its name, but a column under another."""
    if isinstance(field.type, Array) and pa.types.is_list(column.type):
        return replace(field, type=Array(as_spelled_in(column.values, field.type.item)))
    if not (isinstance(field.type, Struct) and pa.types.is_struct(column.type)):
        return field
    found: dict[str, Field] = {}
    for name, child in zip(column.type.names, column.flatten(), strict=True):
        inner = reader_of(name, field.type)
        is_absent = inner and name == inner.name and child.null_count == len(child)
        if inner and not is_absent and inner.name not in found:
            is_renamed = inner.sources and name != inner.name
            sources = tuple(dict.fromkeys(inner.spellings)) if is_renamed else inner.sources
            found[inner.name] = replace(as_spelled_in(child, inner), name=name, sources=sources)
    return replace(field, type=Struct(tuple(found.get(f.name, f) for f in field.type.fields)))
