"""Applies a commit to a table's metadata, for the catalogs that have no server to do so.

pyiceberg leaves out checks that Java makes whenever it reads the metadata, so it can write a table
that Spark cannot open.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import StagedTable, Table
from pyiceberg.table.metadata import SUPPORTED_TABLE_FORMAT_VERSION, TableMetadata
from pyiceberg.table.snapshots import MetadataLogEntry, SnapshotLogEntry
from pyiceberg.table.update import AddSnapshotUpdate, TableRequirement, TableUpdate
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
        if current_table:
            _check_still_applies(current_table.metadata, updates)
        staged = super()._update_and_stage_table(
            current_table, table_identifier, requirements, updates
        )
        staged.metadata = _with_rising_times(staged.metadata)
        return staged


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
