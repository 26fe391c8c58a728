"""Columns that icefeed fills itself, when the config asks for them."""

from icefeed.schema.reserved import respelled
from icefeed.schema.types import BOOLEAN, STRING, TIMESTAMP, Field

SOURCE_FILE = Field("_source_file", STRING)
LOADED_AT = Field("_loaded_at", TIMESTAMP)
SOURCE_MODIFIED_AT = Field("_source_modified_at", TIMESTAMP)
CHANGE_ORDER = Field("_change_order", STRING)
CHANGE_OP = Field("_change_op", STRING)
"""I, U or D. It is read, and not stored."""
OF_CHANGES = (CHANGE_OP.name, CHANGE_ORDER.name)
VALID_FROM, VALID_TO = VALIDITY = "_valid_from", "_valid_to"
"""They have the type of `order_by`."""
STAMPS = (SOURCE_FILE, LOADED_AT, SOURCE_MODIFIED_AT)


def deleted_column(table_format: str) -> Field:
    return respelled(Field("_deleted", BOOLEAN), table_format)
