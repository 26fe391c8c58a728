"""Columns that icefeed fills itself, when the config asks for them."""

from icefeed.schema.reserved import respelled
from icefeed.schema.types import BOOLEAN, STRING, TIMESTAMP, Field

SOURCE_FILE = Field("_source_file", STRING)
LOADED_AT = Field("_loaded_at", TIMESTAMP)


def deleted_column(table_format: str) -> Field:
    return respelled(Field("_deleted", BOOLEAN), table_format)
