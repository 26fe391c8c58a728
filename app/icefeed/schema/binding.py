"""Lays the declared fields over an existing table, by name."""

from dataclasses import replace

from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, joined

# Within a family the table's type is used, and each value is checked against it.
_FAMILIES = (
    {"int", "bigint", "float", "double", "decimal"},
    {"timestamp", "timestamp_ntz"},
    {"string", "uuid"},
)


def bind(declared: Struct, table: Struct, problems: list[str], path: str = "") -> Struct:
    """The table's schema, with only the declared fields fed. Mismatches go to `problems`."""
    wanted: dict[str, Field] = {}
    for field in declared.fields:
        if column := table.find(field.name):
            wanted[column.name] = field
        else:
            problems.append(
                f"The table has no column {joined(path, field.name)!r}. Add it with ALTER TABLE, "
                "or remove it from source.schema."
            )
    fields = []
    for column in table.fields:
        name = joined(path, column.name)
        if column.name in wanted:
            fields.append(_bind_field(wanted[column.name], column, problems, name))
            continue
        if column.required:
            problems.append(f"The table's column {name!r} is NOT NULL. Add it to source.schema.")
        fields.append(replace(column, fed=False))
    return Struct(tuple(fields))


def _bind_field(declared: Field, column: Field, problems: list[str], path: str) -> Field:
    type_: Type = column.type
    match declared.type, column.type:
        case Struct() as ours, Struct() as theirs:
            type_ = bind(ours, theirs, problems, path)
        case Array(our_item), Array(their_item):
            type_ = Array(_bind_field(our_item, their_item, problems, path))
        case Map(_, our_value), Map(key, their_value):
            type_ = Map(key, _bind_field(our_value, their_value, problems, path))
        case Scalar(a), Scalar(b) if a == b or any({a, b} <= family for family in _FAMILIES):
            pass
        case _:
            problems.append(
                f"{path!r} is {declared.type} in source.schema but {column.type} in the table. "
                "Declare the table's type, or set source.schema = table."
            )
    return replace(column, type=type_, demanded=declared.required)
