"""Columns that icefeed fills itself, when the config asks for them."""

from icefeed.schema.types import BOOLEAN, STRING, TIMESTAMP, Field

SOURCE_FILE = Field("_source_file", STRING)
LOADED_AT = Field("_loaded_at", TIMESTAMP)


def deleted_column(table_format: str) -> Field:
    """Iceberg has a metadata column `_deleted`, and Spark cannot read a table that has another.
    Spelled otherwise, the column still answers to `_deleted` in SQL."""
    return Field("_Deleted" if table_format == "iceberg" else "_deleted", BOOLEAN)
