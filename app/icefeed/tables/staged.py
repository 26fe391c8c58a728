"""Rows that are written but not yet part of their table."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from icefeed.errors import ConfigError, IcefeedError
from icefeed.schema.types import Struct
from icefeed.worker.layout import PartitionField
from icefeed.worker.parquet import DataFile

ORPHAN_AGE_SECONDS = 24 * 3600
"""Every clean-up of unused files spares those that are younger than this."""
OLDEST_STAGING_SECONDS = 12 * 3600
"""Staged files that are older than this are not committed, as a clean-up may soon take them."""


class StaleStaging(Exception):
    """The staged rows may no longer be committed; the message says why."""


@dataclass(frozen=True)
class TableInfo:
    """A table's definition when staging began. Staged rows fit only as long as it holds."""

    schema: Struct
    partitions: tuple[PartitionField, ...]
    schema_id: int
    spec_id: int
    foreign: Mapping[str, str] = field(default_factory=dict)
    """The types of the optional columns that icefeed cannot write, which `schema` leaves out."""
    physical_names: Mapping[tuple[str, ...], tuple[str, ...]] | None = field(
        default=None, compare=False, kw_only=True
    )
    """On Delta, each column's path in the data files, which a rename keeps."""
    read_at: float = field(default_factory=time.time, compare=False)

    def check_no_foreign_column(self, loaded: Struct | None) -> None:
        """Raises if a column that icefeed cannot write is among the `loaded` ones.

        None stands for all the table's columns.
        """
        for name, kind in self.foreign.items():
            if loaded is None or loaded.find(name):
                raise ConfigError(
                    f"The table's column {name!r} has the type {kind}, which icefeed cannot write. "
                    "List the other fields in source.schema, without source.new_fields = add."
                )

    def check_fresh(self, schema_id: int, spec_id: int) -> None:
        """Raises StaleStaging unless rows staged for this definition may still be committed.

        The ids are those of the table's present schema and partitioning.
        """
        if (schema_id, spec_id) != (self.schema_id, self.spec_id):
            raise StaleStaging("the table's schema or partitioning changed meanwhile")
        if time.time() - self.read_at > OLDEST_STAGING_SECONDS:
            raise StaleStaging("its files are over 12 hours old, so a clean-up may have taken them")


@dataclass
class Staged:
    """Rows that are ready to commit.

    Each way of writing has its own kind, which its table knows how to commit.
    """

    info: TableInfo
    replaces_all: bool = field(default=False, kw_only=True)
    """Its commit removes every row that the table then has."""


@dataclass
class StagedFiles(Staged):
    """Data files that Python has written."""

    files: list[DataFile]


def unwritable_column_error(name: str, kind: str) -> IcefeedError:
    """Returns the error for a column that icefeed can neither write nor leave null."""
    return IcefeedError(
        f"The table's column {name!r} has the type {kind}, which icefeed cannot write, and is NOT "
        "NULL or has a default. Load a table without that column."
    )
