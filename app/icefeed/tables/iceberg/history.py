"""Reads a table's snapshots: who wrote them, and whether a rollback has undone a marker's."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from icefeed.tables.commits import Commit, Effect
from icefeed.tables.marker import Marker

SUMMARY_PREFIX = "icefeed."
# In icefeed's format 1, the rows that Spark wrote have a snapshot of their own before the marker's.
# A table may be rolled back to that one, whose summary has these keys.
ROWS_OF_JOB = f"{SUMMARY_PREFIX}rows-of-job"
ROWS_OF_BATCH = f"{SUMMARY_PREFIX}rows-of-batch"


@dataclass(frozen=True)
class Snapshot:
    """An Iceberg snapshot, in a form that does not depend on the engine's library."""

    id: int
    parent_id: int | None
    sequence_number: int
    summary: Mapping[str, str]
    millis: int

    @property
    def is_first(self) -> bool:
        """Whether the snapshot begins a history: it has no parent, and added all its data files.

        That it has no parent is no proof: pyiceberg's expiry removes the id with the parent.
        """
        total = self.summary.get("total-data-files", "0")
        added = self.summary.get("added-data-files", "0")
        deleted = self.summary.get("deleted-data-files", "0")
        return self.parent_id is None and total == added and deleted == "0"


Snapshots = Callable[[int | None], Snapshot | None]
"""Looks up a snapshot by its id, or for None the head of `main`. An expired one is None."""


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
            version=snapshot.id,
            millis=snapshot.millis,
            effect=_effect(summary),
            job=job,
            batch=int(batch) if batch else None,
            is_first=is_first,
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
    """Whether the marker's commit is no longer among the ancestors of `main`.

    If the history has expired before it tells, the answer is no.
    """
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
    """Returns the job's last batch whose rows `main` holds, or None if history does not tell."""
    if (snapshot := snapshots(None)) is None:
        return 0
    while snapshot:
        # A cherry-picked snapshot has the rows of the one that it was picked from.
        picked_from = snapshot.summary.get("source-snapshot-id")
        source = snapshots(int(picked_from)) if picked_from else snapshot
        if source is None:
            break
        summary = source.summary
        if summary.get(ROWS_OF_JOB) == job:
            return int(summary[ROWS_OF_BATCH])
        is_of_job = summary.get(f"{SUMMARY_PREFIX}job") == job
        if is_of_job and summary.get(f"{SUMMARY_PREFIX}void") == "false":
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
    # Iceberg's format version 1 has no sequence numbers.
    is_later = first.sequence_number > marker.sequence_number or (
        first.sequence_number == 0 and marked is not None and first.millis > marked.millis
    )
    head = snapshots(None)
    return is_later and head is not None and head.summary.get("total-records") != "0"
