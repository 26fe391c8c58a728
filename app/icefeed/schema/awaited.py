"""Awaited fields: those for which the sample had no value, and so showed no type.

Each gets a column, and a type, with its first value.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from icefeed.schema.types import (
    NULL,
    Field,
    Struct,
    Type,
    children,
    dotted_name,
    fold_name,
    named_fields,
    with_children,
)


def mark_awaited(type_: Type) -> Type:
    """Marks the fields of unknown type as awaited, in each struct that also has a known one."""
    inner = [replace(child, type=mark_awaited(child.type)) for child in children(type_)]
    if isinstance(type_, Struct) and any(child.type != NULL for child in inner):
        inner = [replace(child, awaited=child.type == NULL) for child in inner]
    return with_children(type_, inner)


def awaited_names(schema: Struct) -> list[str]:
    """Returns the awaited fields, by the folded and dotted names that readers know them by."""
    return [fold_name(path) for path, field in named_fields(schema) if field.awaited]


def without_awaited(schema: Struct, is_needed: Callable[[Field], bool]) -> Struct:
    """Leaves out the awaited fields, but for those that must have a column from the start."""

    def pruned(type_: Type) -> Type:
        kept = [child for child in children(type_) if not child.awaited or is_needed(child)]
        if not kept:  # A struct cannot be empty.
            kept = list(children(type_))
        return with_children(type_, [replace(f, type=pruned(f.type), awaited=False) for f in kept])

    return Struct(children(pruned(schema)))


def only_awaited(wanted: Type, table: Type, names: Collection[str], path: str = "") -> Type:
    """Returns `wanted` without the fields that it would add to the table, but for those named."""
    if type(wanted) is not type(table) or not children(table):
        return table
    if not isinstance(table, Struct):
        *keys, last = children(table)  # Only a map has a key.
        inner = only_awaited(children(wanted)[-1].type, last.type, names, path)
        return with_children(table, [*keys, replace(last, type=inner)])
    fields = []
    for field in children(wanted):
        name = dotted_name(path, fold_name(field.name))
        if known := table.find(field.name):
            fields.append(replace(field, type=only_awaited(field.type, known.type, names, name)))
        elif name in names:
            fields.append(field)
    return Struct(tuple(fields))
