"""Notices a rollback. A marker is a property, so it survives one."""

from typing import Any

from icefeed.tables.jvm import as_dict
from icefeed.tables.marker import Marker

SUMMARY_PREFIX = "icefeed."
# On the snapshot that Spark writes, which comes before the marker's and may be rolled back to.
ROWS_OF_JOB, ROWS_OF_BATCH = f"{SUMMARY_PREFIX}rows-of-job", f"{SUMMARY_PREFIX}rows-of-batch"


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


def last_surviving_batch(metadata: Any, job: str) -> int | None:
    snapshot = metadata.currentSnapshot()
    while snapshot is not None:
        summary = as_dict(snapshot.summary())
        if picked_from := summary.get("source-snapshot-id"):
            source = metadata.snapshot(int(picked_from))
            if source is None:
                return None
            summary = as_dict(source.summary())
        if summary.get(ROWS_OF_JOB) == job:
            return int(summary[ROWS_OF_BATCH])
        if (summary.get(f"{SUMMARY_PREFIX}job"), summary.get(f"{SUMMARY_PREFIX}void")) == (
            job,
            "false",
        ):
            return int(summary[f"{SUMMARY_PREFIX}batch"])
        if (parent_id := snapshot.parentId()) is None:
            break
        if (snapshot := metadata.snapshot(parent_id)) is None:
            return None
    return 0
