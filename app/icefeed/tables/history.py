"""Notices a rollback. A marker is a property, so it survives one."""

from typing import Any

from icefeed.tables.marker import Marker


def was_rolled_back(metadata: Any, marker: Marker) -> bool:
    """Walk the parents of `main` down to the marker's commit. Expired history is no alarm."""
    if marker.snapshot_id is None:
        return False
    snapshot = metadata.currentSnapshot()
    if snapshot is None:
        return True
    while snapshot.snapshotId() != marker.snapshot_id:
        parent_id = snapshot.parentId()
        if parent_id is None or snapshot.sequenceNumber() < marker.sequence_number:
            return True
        snapshot = metadata.snapshot(parent_id)
        if snapshot is None:
            return False
    return False
