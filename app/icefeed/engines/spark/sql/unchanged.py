"""SQL for the placeholder that Debezium sends for a large value which an update has not changed."""

from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.types import type_sql
from icefeed.formats.changes.placeholders import AS_UUID, PLACEHOLDER
from icefeed.schema.types import BIGINT, BINARY, INT, STRING, UUID, Array, Field, Map, Struct


def is_unchanged(row: str, field: Field) -> str | None:
    """Returns a condition that the field holds the placeholder, or None if its type cannot."""
    value = f"{row}.{quoted(field.name)}"
    text = f"'{PLACEHOLDER}'"
    type_ = field.type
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
    """Returns a condition that any of the row's columns holds the placeholder."""
    conditions = filter(None, (is_unchanged(row, field) for field in columns.fields))
    return f"({' OR '.join(conditions) or 'false'})"


def with_unchanged(old: str, new: str, columns: Struct, has_old: str) -> str:
    """Returns SQL for the struct `new`, with the values of `old` where it has the placeholder."""
    members = []
    for field in columns.fields:
        name = quoted(field.name)
        value = f"{new}.{name}"
        if unchanged := is_unchanged(new, field):
            value = f"IF({has_old} AND {unchanged}, {old}.{name}, {value})"
        members.append(f"{value} AS {name}")
    return f"struct({', '.join(members)})"
