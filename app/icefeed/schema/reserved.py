"""The names of Iceberg's and icefeed's hidden columns, which a table's own must keep clear of."""

from dataclasses import replace

from icefeed.schema.types import Field, fold_name

# A merge finds its rows by these. Spark would take a column of the table for one, in any case of
# letters, and then change the wrong rows or none.
_ICEBERG_HIDDEN_COLUMNS = {
    "_file",
    "_pos",
    "_spec_id",
    "_partition",
    "_row_id",
    "_last_updated_sequence_number",
}
_ICEFEED_PREFIX = "_icefeed_"


def is_reserved(field: Field, table_format: str) -> bool:
    """Whether a table of this format must not have a column of the field's name."""
    name = fold_name(field.name)
    if name.startswith(_ICEFEED_PREFIX):
        return True
    return table_format == "iceberg" and name in _ICEBERG_HIDDEN_COLUMNS


def reserved_by(field: Field) -> str:
    """Returns who has reserved the field's name, for a message."""
    return "icefeed" if fold_name(field.name).startswith(_ICEFEED_PREFIX) else "Iceberg"


def with_readable_name(field: Field, table_format: str) -> Field:
    """Renames `_deleted` to `_Deleted` for an Iceberg table, which Spark could not read otherwise.

    No merge uses that name, so another case will do, and the column still answers to it in SQL
    and in files.
    """
    is_taken = table_format == "iceberg" and field.name == "_deleted"
    return replace(field, name="_Deleted") if is_taken else field
