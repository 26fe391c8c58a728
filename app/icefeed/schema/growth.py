"""How a table's schema may change: by new fields, and by the widenings that Iceberg allows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from icefeed.schema.causes import BadRow
from icefeed.schema.infer import decided_struct, observed_struct
from icefeed.schema.names import match_members
from icefeed.schema.records import as_container
from icefeed.schema.types import (
    BIGINT,
    DOUBLE,
    FLOAT,
    INT,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    Type,
    as_exact,
    children,
    dotted_name,
    fold_name,
    walk,
    with_children,
)
from icefeed.schema.values import fits

MOST_ADDED_COLUMNS = 1000
"""`new_fields = add` stops when the table has this many, nested ones included."""


def can_widen(old: Type, new: Type) -> bool:
    match old, new:
        case Scalar("decimal"), Scalar("decimal"):
            return old.scale == new.scale and old.precision < new.precision
    return (old, new) in ((INT, BIGINT), (FLOAT, DOUBLE))


def wanted_by_records(
    records: Iterable[dict[str, Any]], struct: Struct, with_new: bool, names_zone: bool
) -> Struct:
    """Returns the fields and wider types with which these records would fit the struct.

    Only `with_new` does the result have fields that the struct lacks.
    """
    columns = defaultdict(list)
    rests = []
    for record in records:
        try:
            values, rest = match_members(record, struct, "")
        except BadRow:
            continue  # It is rejected, and no column would help.
        rests.append(rest)
        for name, value in values.items():
            columns[name].append(value)
    known = [
        Field(name, _wanted_type(values, struct.by_name[name], with_new, names_zone))
        for name, values in columns.items()
    ]
    new = observed_struct(rests, names_zone).fields if with_new else ()
    return Struct((*known, *(field for field in new if not struct.find(field.name))))


def wanted_by_types(stated: Type, type_: Type) -> Type:
    """Returns the fields and wider types that a typed file's `stated` schema asks of `type_`.

    The members that a field's `from` reads are left out.
    """
    if not (isinstance(stated, Struct) and isinstance(type_, Struct)):
        if isinstance(type_, Scalar) or type(stated) is not type(type_):
            return stated if can_widen(type_, stated) else type_
        inner = [
            replace(stated_child, type=wanted_by_types(stated_child.type, child.type))
            for stated_child, child in zip(children(stated), children(type_), strict=True)
        ]
        return with_children(stated, inner)
    fields = []
    for field in stated.fields:
        if known := type_.without_sources.find(field.name):
            fields.append(replace(field, type=wanted_by_types(field.type, known.type)))
        elif not type_.reads(field.name):
            fields.append(field)
    return Struct(tuple(fields))


def grown(
    table: Struct,
    wanted: Struct,
    most_columns: float = float("inf"),
    widens: bool = True,
    exact: bool = False,
) -> Struct:
    """Returns the table's schema with as much of `wanted` as it can take.

    New fields are optional, and are added only while the table stays within `most_columns`. With
    `exact`, their types are ones that icefeed chose. Without `widens`, no type changes.
    """
    room = most_columns - _count_columns(table)

    def grow(old: Type, new: Type) -> Type:
        if isinstance(old, Struct) and isinstance(new, Struct):
            return grow_struct(old, new)
        if isinstance(old, Scalar) or type(old) is not type(new):
            return new if widens and can_widen(old, new) else old
        *keys, last = children(old)  # Only a map has a key, and it never changes.
        last = replace(last, type=grow(last.type, children(new)[-1].type))
        return with_children(old, [*keys, last])

    def grow_struct(old: Struct, new: Struct) -> Struct:
        nonlocal room
        fields = {fold_name(field.name): field for field in old.fields}
        if len(fields) < len(old.fields):  # Spark could not tell its columns apart either.
            return old
        for field in new.fields:
            if known := fields.get(fold_name(field.name)):
                fields[fold_name(field.name)] = replace(known, type=grow(known.type, field.type))
                continue
            addition = decided_struct(Struct((field,)), unless_seen=None)
            size = _count_columns(addition)
            if addition.fields and size <= room:
                room -= size
                (added,) = addition.fields
                column = Field(added.name, added.type, exact=added.exact)
                fields[fold_name(added.name)] = as_exact(column) if exact else column
        return Struct(tuple(fields.values()))

    return grow_struct(table, wanted)


def without_clashes(
    wanted: Struct, table: Struct | None = None, taken: Iterable[str] = ()
) -> Struct:
    """Leaves out each wanted field whose dotted name is another field's, or is `taken`.

    Iceberg knows a field by its dotted name, so a key `a.b` cannot stand beside a member `b` of
    `a`. The table's fields stay, and of the others the first.
    """

    def steps(path: Sequence[Field]) -> tuple[str, ...]:
        return tuple(fold_name(field.name) for field in path)

    # For each dotted name, the path of the one field that may have it.
    owners: dict[str, tuple[str, ...]] = dict.fromkeys(map(fold_name, taken), ())
    owners |= {".".join(steps(path)): steps(path) for path in walk(table or Struct(()))}

    def kept(fields: Sequence[Field], parents: tuple[Field, ...]) -> list[Field]:
        result = []
        for field in fields:
            path = (*parents, field)
            owner = owners.setdefault(".".join(steps(path)), steps(path))
            if owner != steps(path):
                continue
            inner = kept(children(field.type), path)
            # A struct needs one member. An array or a map needs all of its parts.
            needed = 1 if isinstance(field.type, Struct) else len(children(field.type))
            if len(inner) >= needed:
                result.append(replace(field, type=with_children(field.type, inner)))
        return result

    return Struct(tuple(kept(wanted.fields, ())))


@dataclass(frozen=True)
class Difference:
    """A field that was added, or whose type was widened."""

    path: tuple[str, ...]
    """The names that lead to it, with `element` for an array's item and `value` for a map's."""
    name: str
    """Its dotted name, which lacks those two."""
    old: Type | None
    """None if it was added."""
    new: Type


def differences(
    old: Type, new: Type, path: tuple[str, ...] = (), name: str = ""
) -> Iterator[Difference]:
    """Yields what was added or widened as `old` grew into `new`."""
    if isinstance(old, Scalar) and old != new:
        yield Difference(path, name, old, new)
    before = {field.name: field for field in children(old)}
    for field in children(new):
        field_path = (*path, field.name)
        field_name = dotted_name(name, field.name) if isinstance(new, Struct) else name
        if field.name in before:
            yield from differences(before[field.name].type, field.type, field_path, field_name)
        else:
            yield Difference(field_path, field_name, None, field.type)


def describe_changes(old: Type, new: Type) -> Iterator[str]:
    """Yields the differences between two schemas in words, for the log."""
    for change in differences(old, new):
        if change.old is None:
            yield f"add {change.name!r} ({change.new})"
        else:
            yield f"widen {change.name!r} from {change.old} to {change.new}"


def _count_columns(type_: Type) -> int:
    return sum(isinstance(path[-1].type, Scalar) for path in walk(type_))


def _wanted_type(values: Sequence[Any], field: Field, with_new: bool, names_zone: bool) -> Type:
    """Returns the type with which these values would fit the field."""
    type_ = field.type
    if isinstance(type_, Scalar):
        return _widened_to_fit(values, type_, field.exact)
    containers = []
    for value in values:
        try:
            containers.append(as_container(value, type_, ""))
        except BadRow:
            continue  # Null, or of a kind that no change would help.
    match type_:
        case Struct():
            return wanted_by_records(containers, type_, with_new, names_zone)
        case Array(item):
            items = [element for array in containers for element in array]
            return Array(replace(item, type=_wanted_type(items, item, with_new, names_zone)))
        case Map(key, item):
            items = [element for map_ in containers for element in map_.values()]
            return Map(key, replace(item, type=_wanted_type(items, item, with_new, names_zone)))


def _widened_to_fit(values: Sequence[Any], type_: Scalar, exact: bool) -> Scalar:
    """Returns the narrowest widening of the type that holds each value which any widening holds."""
    wider = {INT: [BIGINT], FLOAT: [DOUBLE]}.get(type_, [])
    if type_.name == "decimal":
        wider = [replace(type_, precision=digits) for digits in range(type_.precision + 1, 39)]
    if not wider:
        return type_
    for text in {value for value in values if isinstance(value, str)}:
        if not fits(text, type_, exact=exact) and fits(text, wider[-1], exact=exact):
            type_ = next(candidate for candidate in wider if fits(text, candidate, exact=exact))
    return type_
