"""Columns that icefeed fills itself, when the config asks for them."""

from icefeed.schema.reserved import with_readable_name
from icefeed.schema.types import BOOLEAN, STRING, TIMESTAMP, Field

SOURCE_FILE = Field("_source_file", STRING)
LOADED_AT = Field("_loaded_at", TIMESTAMP)
SOURCE_MODIFIED_AT = Field("_source_modified_at", TIMESTAMP)
CHANGE_ORDER = Field("_change_order", STRING)
CHANGE_OP = Field("_change_op", STRING)
"""What a change does to its row: I, U or D. It is read, and not stored."""
CHANGE_COLUMN_NAMES = (CHANGE_OP.name, CHANGE_ORDER.name)
"""The names of the columns that a change file's reader adds to each row."""
VALID_FROM = "_valid_from"
VALID_TO = "_valid_to"
VALIDITY = (VALID_FROM, VALID_TO)
"""The names of a history's two columns, which have the type of `order_by`."""
STAMPS = (SOURCE_FILE, LOADED_AT, SOURCE_MODIFIED_AT)
"""The columns that say where a row came from, and when."""


def deleted_column(table_format: str) -> Field:
    """Returns the column that marks a row as deleted, as a table of this format spells it."""
    return with_readable_name(Field("_deleted", BOOLEAN), table_format)
