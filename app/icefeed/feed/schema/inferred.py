"""A table's record of the columns whose types icefeed chose, and of those that have none yet.

Both are table properties that hold a JSON list. A column is listed by its path, a list of names.
Once it exists, a name that survives a rename takes the place of the path: its field id on Iceberg,
and its path in the data files on Delta.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from icefeed.errors import IcefeedError
from icefeed.schema.awaited import awaited_names
from icefeed.schema.types import (
    Field,
    Struct,
    children,
    fold_name,
    named_fields,
    walk,
    with_children,
)
from icefeed.tables.table import Table

INFERRED_KEY = "icefeed.inferred-columns"
AWAITED_KEY = "icefeed.awaited-columns"

Path = tuple[str, ...]
_ColumnName = Path | int
"""How a property lists a column: by a path, or by its field id."""


def inferred_properties(schema: Struct, records: Struct | None = None) -> dict[str, str]:
    """Returns the properties that a table with this schema starts with.

    `records` is the schema that the sample gave, which alone has the fields without a value.
    """
    awaited = [(name,) for name in awaited_names(records or schema)]
    properties = {INFERRED_KEY: _encoded(_exact_paths(schema))}
    if awaited:
        properties[AWAITED_KEY] = _encoded(awaited)
    return properties


def awaited_columns(table: Table) -> frozenset[str]:
    """Returns the names of the fields that still wait for a value, as readers know them."""
    listed = frozenset(name for (name,) in listed_columns(table.properties(), AWAITED_KEY))
    if not listed:
        return listed
    return listed.difference(fold_name(path) for path, _ in named_fields(table.info().schema))


def with_exact_marks(
    schema: Struct, columns: Sequence[_ColumnName], table: Table | None = None
) -> Struct:
    """Returns the schema with `exact` on these columns. `table` is the one that has the schema."""
    lasting = lasting_names(table) if table and columns else {}
    listed = set(_as_lasting_names(columns, lasting))

    def mark(field: Field, above: Path) -> Field:
        path = (*above, field.name)
        if inner := children(field.type):
            type_ = with_children(field.type, [mark(child, path) for child in inner])
            return replace(field, type=type_)
        return replace(field, exact=True) if lasting.get(path, path) in listed else field

    return Struct(tuple(mark(field, ()) for field in schema.fields))


def listed_columns(properties: Mapping[str, str], key: str) -> list[Any]:
    """Returns the columns that one of the two properties lists."""
    try:
        listed = json.loads(properties.get(key, "[]"))
        return [entry if isinstance(entry, int) else tuple(entry) for entry in listed]
    except (ValueError, TypeError) as error:
        raise IcefeedError(
            f"The table property {key} was edited and cannot be read. Restore it from the "
            "table's previous metadata file, or remove it."
        ) from error


def record_inferred(table: Table, schema: Struct) -> None:
    """Adds the exact columns of `schema` to the table's record. They need not exist yet."""
    properties = table.properties()
    listed = listed_columns(properties, INFERRED_KEY)
    if not listed and not _exact_paths(schema):
        return
    lasting = lasting_names(table)
    columns = _as_lasting_names(listed, lasting)
    columns += [lasting.get(path, path) for path in _exact_paths(schema)]
    if set(columns) != set(listed):
        table.set_properties({INFERRED_KEY: _encoded(columns)})


def lasting_names(table: Table) -> dict[Path, _ColumnName]:
    """Maps each column's path to what the column is known by even after a rename."""
    info = table.info()
    if info.physical_names is not None:
        return dict(info.physical_names)
    return {_names(path): path[-1].id or 0 for path in walk(info.schema)}


def _as_lasting_names(
    columns: Iterable[_ColumnName], lasting: Mapping[Path, _ColumnName]
) -> list[_ColumnName]:
    """Puts the lasting name in place of each path that has one. A lasting name stays as it is."""
    names = set(lasting.values())
    return [
        column if isinstance(column, int) or column in names else lasting.get(column, column)
        for column in columns
    ]


def _exact_paths(schema: Struct) -> list[Path]:
    return [_names(path) for path in walk(schema) if path[-1].exact]


def _names(path: Iterable[Field]) -> Path:
    return tuple(field.name for field in path)


def _encoded(columns: Iterable[_ColumnName]) -> str:
    return json.dumps(list(dict.fromkeys(columns)), separators=(",", ":"))
