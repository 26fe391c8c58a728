"""The names of Iceberg's and icefeed's hidden columns, which a table's own must keep clear of."""

from dataclasses import replace

from icefeed.schema.types import Field, folded

# A merge finds its rows by these. Spark would take a column of the table for one, in any case of
# letters, and then change the wrong rows or none.
_OF_MERGES = {"_file", "_pos", "_spec_id", "_partition", "_row_id", "_last_updated_sequence_number"}


def is_reserved(field: Field, table_format: str) -> bool:
    return keeper_of(field) == "icefeed" or (
        table_format == "iceberg" and folded(field.name) in _OF_MERGES
    )


def keeper_of(field: Field) -> str:
    """Of a name that is reserved."""
    return "icefeed" if folded(field.name).startswith("_icefeed_") else "Iceberg"


def respelled(field: Field, table_format: str) -> Field:
    """Spark cannot read an Iceberg table with a column `_deleted`. No merge uses that name, so
    another case will do, and the column still answers to it in SQL and in files."""
    is_taken = table_format == "iceberg" and field.name == "_deleted"
    return replace(field, name="_Deleted") if is_taken else field
