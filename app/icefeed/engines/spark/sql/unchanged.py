"""Debezium's placeholder for a large value that an update has left as it was."""

from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.types import type_sql
from icefeed.formats.changes.placeholders import AS_UUID, PLACEHOLDER
from icefeed.schema.types import BIGINT, BINARY, INT, STRING, UUID, Array, Field, Map, Struct


def is_unchanged(row: str, field: Field) -> str | None:
    """A condition, if a column of this type can hold the placeholder."""
    value, text, type_ = f"{row}.{quoted(field.name)}", f"'{PLACEHOLDER}'", field.type
    spellings = []
    if type_ == STRING:  # As JSON too, for a `json` field and an hstore.
        quotes = f'"{PLACEHOLDER}"'
        spellings = [text, f"'{quotes}'", f"'[{quotes}]'", f"'{{{quotes}:{quotes}}}'"]
    elif type_ == BINARY:
        spellings = [f"X'{PLACEHOLDER.encode().hex()}'"]
    elif isinstance(type_, Array) and type_.item.type in (STRING, BINARY):
        spellings = [f"CAST(array({text}) AS {type_sql(type_)})"]
    elif isinstance(type_, Array) and type_.item.type == UUID:
        spellings = [f"array('{AS_UUID}')"]
    elif isinstance(type_, Array) and type_.item.type in (INT, BIGINT):
        spellings = [f"CAST(array{tuple(PLACEHOLDER.encode())} AS {type_sql(type_)})"]
    elif isinstance(type_, Map) and type_.key.type == STRING:
        return f"coalesce(map_contains_key({value}, {text}), false)"
    return f"coalesce({value} IN ({', '.join(spellings)}), false)" if spellings else None


def has_unchanged(row: str, columns: Struct) -> str:
    found = filter(None, (is_unchanged(row, field) for field in columns.fields))
    return f"({' OR '.join(found) or 'false'})"


def with_unchanged(old: str, new: str, columns: Struct, has_old: str) -> str:
    """The struct `new`, with the values of `old` where it has the placeholder."""
    members = []
    for field in columns.fields:
        name, when = quoted(field.name), is_unchanged(new, field)
        value = f"IF({has_old} AND {when}, {old}.{name}, {new}.{name})" if when else f"{new}.{name}"
        members.append(f"{value} AS {name}")
    return f"struct({', '.join(members)})"
