"""Reads a table's snapshots: who wrote them, and whether a rollback has undone a marker's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from icefeed.tables.commits import Commit, Effect
from icefeed.tables.marker import Marker

SUMMARY_PREFIX = "icefeed."
# In format 1, Spark's rows have a snapshot before the marker's, which may be rolled back to.
ROWS_OF_JOB, ROWS_OF_BATCH = f"{SUMMARY_PREFIX}rows-of-job", f"{SUMMARY_PREFIX}rows-of-batch"


@dataclass(frozen=True)
class Snapshot:
    """What the rules here need of one."""

    id: int
    parent_id: int | None
    sequence_number: int
    summary: Mapping[str, str]
    millis: int

    @property
    def is_first(self) -> bool:
        """No parent does not prove it: pyiceberg's expiry removes the id with the parent."""
        count = {k: self.summary.get(f"{k}-data-files", "0") for k in ("total", "added", "deleted")}
        is_all_new = count["total"] == count["added"] and count["deleted"] == "0"
        return self.parent_id is None and is_all_new


Snapshots = Callable[[int | None], Snapshot | None]
"""By its id; for None, the head of `main`."""


def commits(snapshots: Snapshots) -> Iterator[Commit]:
    """Yields the head of `main` and its ancestors."""
    snapshot = snapshots(None)
    while snapshot:
        summary = snapshot.summary
        job = summary.get(f"{SUMMARY_PREFIX}job") or summary.get(ROWS_OF_JOB)
        batch = summary.get(f"{SUMMARY_PREFIX}batch") or summary.get(ROWS_OF_BATCH)
        # Once the parent has expired, a compaction of all files looks like a first commit.
        is_first = snapshot.is_first and summary.get("operation") != "replace"
        yield Commit(
            snapshot.id,
            snapshot.millis,
            _effect(summary),
            job,
            int(batch) if batch else None,
            is_first,
        )
        snapshot = snapshots(snapshot.parent_id) if snapshot.parent_id else None


def _effect(summary: Mapping[str, str]) -> Effect:
    operation = summary.get("operation")
    if operation == "replace":
        return Effect.NONE
    if "total-records" not in summary:  # Its writer has left out the counts, which are optional.
        return Effect.DELETES if operation == "delete" else Effect.WRITES
    added = int(summary.get("added-records", 0))
    if not added:
        return Effect.NONE if operation == "append" else Effect.DELETES
    return Effect.SHRINKS if added < int(summary.get("deleted-records", 0)) else Effect.WRITES


def was_rolled_back(snapshots: Snapshots, marker: Marker) -> bool:
    """Walk the parents of `main` down to the marker's commit. Expired history is no alarm."""
    if marker.snapshot_id is None:
        return False
    if (snapshot := snapshots(None)) is None:
        return True
    while snapshot and snapshot.id != marker.snapshot_id:
        if snapshot.sequence_number < marker.sequence_number:
            return True
        if snapshot.parent_id is None:
            return snapshot.is_first and snapshots(marker.snapshot_id) is not None
        snapshot = snapshots(snapshot.parent_id)
    return False


def last_surviving_batch(snapshots: Snapshots, job: str, marker: Marker) -> int | None:
    """The job's last batch whose rows `main` still holds, or None if its history does not tell."""
    if (snapshot := snapshots(None)) is None:
        return 0
    while snapshot:
        picked_from = snapshot.summary.get("source-snapshot-id")
        if (source := snapshots(int(picked_from)) if picked_from else snapshot) is None:
            break
        summary = source.summary
        if summary.get(ROWS_OF_JOB) == job:
            return int(summary[ROWS_OF_BATCH])
        if [summary.get(SUMMARY_PREFIX + key) for key in ("job", "void")] == [job, "false"]:
            return int(summary[f"{SUMMARY_PREFIX}batch"])
        if snapshot.parent_id is None:
            is_known = snapshot.is_first and not _may_hold_copies(snapshots, snapshot, marker)
            return 0 if is_known else None
        snapshot = snapshots(snapshot.parent_id)
    return None


def _may_hold_copies(snapshots: Snapshots, first: Snapshot, marker: Marker) -> bool:
    """Whether the table was replaced after the marker's commit, and has been given rows since.

    `REPLACE TABLE ... AS SELECT` starts a new history, often with the rows of the old one.
    """
    marked = snapshots(marker.snapshot_id) if marker.snapshot_id else None
    # Format version 1 has no sequence numbers.
    is_later = first.sequence_number > marker.sequence_number or (
        first.sequence_number == 0 and marked is not None and first.millis > marked.millis
    )
    head = snapshots(None)
    return is_later and head is not None and head.summary.get("total-records") != "0"
