"""How a table's schema may change: by new fields, and by the widenings that Iceberg allows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from icefeed.schema.causes import BadRow
from icefeed.schema.infer import decided_struct, observed_struct
from icefeed.schema.names import matched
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
    folded,
    joined,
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
    """The fields and wider types with which these records would fit."""
    columns, rests = defaultdict(list), []
    for record in records:
        try:
            values, rest = matched(record, struct, "")
        except BadRow:
            continue  # It is rejected, and no column would help.
        rests.append(rest)
        for name, value in values.items():
            columns[name].append(value)
    known = [
        Field(name, _wanted(seen, struct.by_name[name], with_new, names_zone))
        for name, seen in columns.items()
    ]
    new = observed_struct(rests, names_zone).fields if with_new else ()
    return Struct((*known, *(field for field in new if not struct.find(field.name))))


def wanted_by_types(of_file: Type, type_: Type) -> Type:
    """A typed file's schema, less the members that a `from` reads."""
    if not (isinstance(of_file, Struct) and isinstance(type_, Struct)):
        if isinstance(type_, Scalar) or type(of_file) is not type(type_):
            return of_file if can_widen(type_, of_file) else type_
        pairs = zip(children(of_file), children(type_), strict=True)
        return with_children(
            of_file, [replace(a, type=wanted_by_types(a.type, b.type)) for a, b in pairs]
        )
    fields = []
    for field in of_file.fields:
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
    """The table's schema with as much of `wanted` as it can take.

    New fields are optional. With `exact`, their types are ones that icefeed chose.
    """
    room = most_columns - _columns(table)

    def grow(old: Type, new: Type) -> Type:
        nonlocal room
        if not (isinstance(old, Struct) and isinstance(new, Struct)):
            if isinstance(old, Scalar) or type(old) is not type(new):
                return new if widens and can_widen(old, new) else old
            *keys, last = children(old)
            return with_children(
                old, [*keys, replace(last, type=grow(last.type, children(new)[-1].type))]
            )
        fields = {folded(field.name): field for field in old.fields}
        if len(fields) < len(old.fields):  # Spark could not tell its columns apart either.
            return old
        for field in new.fields:
            if known := fields.get(folded(field.name)):
                fields[folded(field.name)] = replace(known, type=grow(known.type, field.type))
                continue
            for added in decided_struct(Struct((field,)), unless_seen=None).fields:
                if (size := _columns(Struct((added,)))) <= room:
                    room -= size
                    column = Field(added.name, added.type, exact=added.exact)
                    fields[folded(added.name)] = as_exact(column) if exact else column
        return Struct(tuple(fields.values()))

    result = grow(table, wanted)
    assert isinstance(result, Struct)
    return result


def without_clashes(
    wanted: Struct, table: Struct | None = None, taken: Iterable[str] = ()
) -> Struct:
    """Iceberg knows a field by its dotted path, so a key `a.b` cannot stand beside a member `b`
    of `a`. The table's fields stay, and of the others the first."""

    def steps(path: Sequence[Field]) -> tuple[str, ...]:
        return tuple(folded(field.name) for field in path)

    owners: dict[str, tuple[str, ...]] = dict.fromkeys(map(folded, taken), ())
    owners |= {".".join(steps(path)): steps(path) for path in walk(table or Struct(()))}

    def kept(field: Field, above: tuple[Field, ...]) -> Field | None:
        path = (*above, field)
        if owners.setdefault(".".join(steps(path)), steps(path)) != steps(path):
            return None
        inner = [one for child in children(field.type) if (one := kept(child, path))]
        needed = 1 if isinstance(field.type, Struct) else len(children(field.type))
        return (
            replace(field, type=with_children(field.type, inner)) if len(inner) >= needed else None
        )

    return Struct(tuple(one for field in wanted.fields if (one := kept(field, ()))))


@dataclass(frozen=True)
class Difference:
    path: tuple[str, ...]
    """Through arrays and maps by `element` and `value`."""
    name: str
    old: Type | None
    new: Type


def differences(
    old: Type, new: Type, path: tuple[str, ...] = (), name: str = ""
) -> Iterator[Difference]:
    """`new` has grown from `old`."""
    if isinstance(old, Scalar) and old != new:
        yield Difference(path, name, old, new)
    before = {field.name: field for field in children(old)}
    for field in children(new):
        where = (*path, field.name), joined(name, field.name) if isinstance(new, Struct) else name
        if field.name in before:
            yield from differences(before[field.name].type, field.type, *where)
        else:
            yield Difference(*where, None, field.type)


def changes(old: Type, new: Type) -> Iterator[str]:
    """In words, for the log."""
    for change in differences(old, new):
        if change.old is None:
            yield f"add {change.name!r} ({change.new})"
        else:
            yield f"widen {change.name!r} from {change.old} to {change.new}"


def _columns(type_: Type) -> int:
    return sum(isinstance(path[-1].type, Scalar) for path in walk(type_))


def _wanted(values: Sequence[Any], field: Field, with_new: bool, names_zone: bool) -> Type:
    type_ = field.type
    if isinstance(type_, Scalar):
        return _widened(values, type_, field.exact)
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
            return Array(replace(item, type=_wanted(items, item, with_new, names_zone)))
        case Map(key, item):
            items = [element for map_ in containers for element in map_.values()]
            return Map(key, replace(item, type=_wanted(items, item, with_new, names_zone)))


def _widened(values: Sequence[Any], type_: Scalar, exact: bool) -> Scalar:
    wider = {INT: [BIGINT], FLOAT: [DOUBLE]}.get(type_, [])
    if type_.name == "decimal":
        wider = [replace(type_, precision=digits) for digits in range(type_.precision + 1, 39)]
    for text in {value for value in values if isinstance(value, str)} if wider else ():
        if not fits(text, type_, exact=exact) and fits(text, wider[-1], exact=exact):
            type_ = next(candidate for candidate in wider if fits(text, candidate, exact=exact))
    return type_
