"""Applies a commit to a table's metadata, for the catalogs that have no server to do so.

pyiceberg leaves out checks that Java makes whenever it reads the metadata, so it can write a table
that Spark cannot open.
"""

import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import StagedTable, Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import SUPPORTED_TABLE_FORMAT_VERSION, TableMetadata
from pyiceberg.table.snapshots import MetadataLogEntry, SnapshotLogEntry
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    TableRequirement,
    TableUpdate,
    _apply_table_update,
    _TableMetadataUpdateContext,
    _update_table_metadata_log,
)
from pyiceberg.typedef import Identifier
from typing_extensions import override

TOLERATED_SKEW_MILLIS = 60_000
"""Java refuses metadata whose times go back by more than this."""

_Entry = TypeVar("_Entry", MetadataLogEntry, SnapshotLogEntry)


class ApplyingCatalog(MetastoreCatalog):
    """A catalog whose commits leave metadata that Java accepts, whatever the clock says."""

    @override
    def _update_and_stage_table(
        self,
        current_table: Table | None,
        table_identifier: Identifier,
        requirements: tuple[TableRequirement, ...],
        updates: tuple[TableUpdate, ...],
    ) -> StagedTable:
        if current_table is None:
            return super()._update_and_stage_table(None, table_identifier, requirements, updates)
        for requirement in requirements:
            requirement.validate(current_table.metadata)
        _check_still_applies(current_table.metadata, updates)
        metadata = _with_rising_times(_updated_metadata(current_table, updates))
        version = self._parse_metadata_version(current_table.metadata_location) + 1
        locations = load_location_provider(metadata.location, metadata.properties)
        location = locations.new_table_metadata_file_location(version)
        file_io = self._load_file_io(metadata.properties, location)
        return StagedTable(table_identifier, metadata, location, file_io, self)


def latest_millis(metadata: TableMetadata) -> int:
    """Returns the latest time that the table records, which a new commit must not come before."""
    return max(
        [
            metadata.last_updated_ms,
            *(entry.timestamp_ms for entry in metadata.snapshot_log),
            *(entry.timestamp_ms for entry in metadata.metadata_log),
        ]
    )


def _check_still_applies(metadata: TableMetadata, updates: Sequence[TableUpdate]) -> None:
    """Refuses a commit that another has overtaken in a way which no requirement can express."""
    if metadata.format_version > SUPPORTED_TABLE_FORMAT_VERSION:
        raise CommitFailedException("The table's format version was raised.")
    for update in updates:
        if (
            isinstance(update, AddSnapshotUpdate)
            and update.snapshot.sequence_number != metadata.next_sequence_number()
        ):
            raise CommitFailedException("A commit to another branch took the sequence number.")


def _updated_metadata(table: Table, updates: Sequence[TableUpdate]) -> TableMetadata:
    """Returns the table's next metadata, which shares with the present all that has not changed.

    pyiceberg's `update_table_metadata` copies every snapshot, so each commit would take longer.
    """
    context = _TableMetadataUpdateContext()
    metadata = table.metadata
    last_millis = metadata.last_updated_ms
    for update in updates:
        metadata = _apply_table_update(update, metadata, context)
    if context.has_changes():
        metadata = _update_table_metadata_log(metadata, table.metadata_location, last_millis)
        if metadata.last_updated_ms == last_millis:
            metadata = metadata.model_copy(update={"last_updated_ms": time.time_ns() // 10**6})
    metadata.spec().check_compatible(metadata.schema())
    metadata.sort_order().check_compatible(metadata.schema())
    return metadata


def _with_rising_times(metadata: TableMetadata) -> TableMetadata:
    return metadata.model_copy(
        update={
            "snapshot_log": _in_order(metadata.snapshot_log),
            "metadata_log": _in_order(metadata.metadata_log),
            "last_updated_ms": latest_millis(metadata),
        }
    )


def _in_order(log: list[_Entry]) -> list[_Entry]:
    """Returns the log as it is if Java accepts it, and else with times that never go back."""
    times = [entry.timestamp_ms for entry in log]
    if all(earlier - later <= TOLERATED_SKEW_MILLIS for earlier, later in pairwise(times)):
        return log
    return [
        entry.model_copy(update={"timestamp_ms": millis})
        for entry, millis in zip(log, accumulate(times, max), strict=True)
    ]
