"""Commits an expiry with pyiceberg, and adds what Java does beside removing the snapshots.

A REST catalog applies the update itself. For the others pyiceberg does, by the code below.
"""

from typing import Any, Literal

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table as Handle
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.update import (
    AssertRefSnapshotId,
    AssertTableUUID,
    RemoveSnapshotRefUpdate,
    RemoveSnapshotsUpdate,
    UpdatesAndRequirements,
    ValidatableTableRequirement,
    _apply_table_update,
    _TableMetadataUpdateContext,
)
from typing_extensions import override

from icefeed.tables.iceberg.expiry import Expiry, Metadata
from icefeed.tables.iceberg.upkeep import what_keeps_snapshots


def as_json(metadata: TableMetadata) -> Metadata:
    return metadata.model_dump(mode="json")


def expiry_commit(handle: Handle, expiry: Expiry) -> UpdatesAndRequirements:
    """Returns the commit of an expiry. It holds only while refs and retention stay as they are."""
    metadata = handle.metadata
    updates: list[Any] = [RemoveSnapshotRefUpdate(ref_name=name) for name in expiry.refs]
    updates.append(_ExpireSnapshots(snapshot_ids=expiry.snapshot_ids))
    requirements: list[Any] = [AssertTableUUID(uuid=metadata.table_uuid)]
    for name, ref in metadata.refs.items():
        requirements.append(AssertRefSnapshotId(ref=name, snapshot_id=ref.snapshot_id))
    if isinstance(handle.catalog, MetastoreCatalog):
        requirements.append(_AssertSameRetention(expected=what_keeps_snapshots(as_json(metadata))))
    return tuple(updates), tuple(requirements)


class _AssertSameRetention(ValidatableTableRequirement):
    """Refuses the commit if a ref was made or changed, which no standard requirement can say."""

    type: Literal["assert-same-retention"] = "assert-same-retention"
    expected: Any

    @override
    def validate(self, base_metadata: TableMetadata | None) -> None:  # type: ignore[override]
        if base_metadata is None or what_keeps_snapshots(as_json(base_metadata)) != self.expected:
            raise CommitFailedException("The table's refs or retention have changed.")


class _ExpireSnapshots(RemoveSnapshotsUpdate):
    """Removes snapshots with their partition statistics, and leaves no gap in the snapshot log."""


@_apply_table_update.register(_ExpireSnapshots)
def _apply_expiry(
    update: _ExpireSnapshots, base: TableMetadata, context: _TableMetadataUpdateContext
) -> TableMetadata:
    metadata = _apply_table_update.dispatch(RemoveSnapshotsUpdate)(update, base, context)
    kept = {snapshot.snapshot_id for snapshot in metadata.snapshots}
    snapshot_log = []
    for entry in base.snapshot_log:
        if entry.snapshot_id in kept:
            snapshot_log.append(entry)
        else:  # Time travel into a gap would give the rows of the snapshot before it.
            snapshot_log.clear()
    statistics = [file for file in metadata.partition_statistics if file.snapshot_id in kept]
    return metadata.model_copy(
        update={"snapshot_log": snapshot_log, "partition_statistics": statistics}
    )
