"""The order of commits that makes a batch land once or not at all.

    1. choose files by the ledger at N-1, and stage them    (the caller)
    2. append N to the ledger,    only if its marker is N-1
    3. append N's rejects,        only if that marker is below N    (its deletes likewise)
    4. commit N's rows,           only if that marker is below N

Step 4 decides. Only the ledger's last batch can be in doubt, and the next writer settles it by
committing "N void" under step 4's own condition, which shuts out a driver that was only asleep.
docs/guarantees.md says what each rule guards against.
"""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from icefeed import hooks
from icefeed.errors import IcefeedError
from icefeed.ledger import rejects
from icefeed.ledger.reader import LedgerReader
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.tables.marker import Marker
from icefeed.tables.merge_counts import MergeCounts
from icefeed.tables.staged import Staged, StaleStaging
from icefeed.tables.table import Table
from icefeed.worker.receipts import FileResult

# Without this wait, two live drivers would mostly void each other's batches.
GRACE_SECONDS = 5.0
_MOST_DOUBLINGS = 8
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class StagedRows:
    """A batch's rows and rejects, written but not committed."""

    results: list[FileResult]
    rows: Staged
    side_tables: Mapping[Table, Staged]
    """The rejects and the remembered deletes, if there are any, by their tables."""
    merge_counts: MergeCounts | None = None


@dataclass(frozen=True)
class StagedBatch:
    """What one attempt has staged for each table."""

    number: int
    attempt: str
    record: Staged
    """The rows for the ledger."""
    side_tables: Mapping[Table, Staged]
    """The rejects and the remembered deletes, if there are any, by their tables."""
    rows: Staged
    """The rows for the destination."""


class Committer:
    """Takes steps 2 to 4 for one job, and settles a batch that is in doubt."""

    def __init__(self, tables: Tables, job: str, retry: Retry) -> None:
        self._tables = tables
        self._job = job
        self._retry = retry
        self._reader = LedgerReader(tables.ledger, job)
        self._cleared = 0
        """The last void batch whose rejects this object has deleted."""
        self._voids_in_a_row = 0

    def commit(self, batch: StagedBatch) -> bool:
        """Takes steps 2 to 4, and returns whether the batch has landed.

        If it has not, what was staged cannot be used again. The caller must settle, choose
        the files and stage them anew.
        """
        tables = self._tables
        marker = Marker(batch.number, attempt=batch.attempt)
        if not self._record(batch, marker):
            for table, staged in batch.side_tables.items():
                table.discard(staged)
            tables.destination.discard(batch.rows)
            return False
        try:
            for table, staged in batch.side_tables.items():
                # Refused only once the batch is void, which the next step then finds out.
                self._commit(table, marker, staged)
            if self._commit(tables.destination, marker, batch.rows):
                return True
        except StaleStaging as stale:
            self._void(batch.number, f"is staged again, because {stale}")
        if self._retry.call(lambda: self._landed(batch.number)):
            return True
        tables.destination.discard(batch.rows)
        return False

    def settle(self) -> Marker:
        """Decides the ledger's last batch if it is in doubt, and returns the destination's marker.

        It waits a while for the batch's own driver, and then voids the batch. Whoever has voided
        it, its rejects are gone when this returns.
        """
        while True:
            last, decided = self.markers()
            if decided.batch == last:
                break
            if not self._is_decided_soon(last):
                self._void(last, "was left unfinished. Its files will load anew")
        if decided.void and self._cleared < last:
            self._clear_rejects(last)
        return decided

    def markers(self) -> tuple[int, Marker]:
        """Returns the ledger's last batch and the destination's marker. This only reads.

        The ledger is at most one batch ahead, and that batch is in doubt. Anything else raises.
        """
        tables = self._tables
        job = self._job
        # The ledger is read last, so only damage can put another table ahead of it.
        decided = tables.destination.marker(job)
        side_markers = [(table, table.marker(job)) for table in tables.side_tables]
        last = tables.ledger.marker(job).batch
        tables.check_format()
        for table, marker in ((tables.destination, decided), *side_markers):
            if marker.batch > last:
                raise IcefeedError(
                    f"{table.name} holds batch {marker.batch} of job {job!r}, but the ledger "
                    f"{tables.ledger.name} ends at batch {last}, so files would load twice. "
                    "Restore the ledger's latest metadata, or give the job a new `name` with "
                    "source.file.include_existing = false."
                )
        if decided.batch >= last - 1:
            return last, decided
        if tables.destination.marker(job).batch < last - 1:
            raise IcefeedError(
                f"The ledger has reached batch {last} of job {job!r}, but "
                f"{tables.destination.name} knows only of batch {decided.batch}: it was restored "
                "from older metadata, or its marker was removed. Restore its latest metadata, or "
                "give the job a new `name` and set source.file.include_existing."
            )
        return self.markers()  # Another driver moved on between the two reads.

    def _record(self, batch: StagedBatch, marker: Marker) -> bool:
        """Takes step 2, and returns whether the ledger has accepted the batch."""
        try:
            return self._commit(
                self._tables.ledger, marker, batch.record, only_after=batch.number - 1
            )
        except StaleStaging as stale:
            log.warning("Batch %d is staged again, because %s.", batch.number, stale)
            return False

    def _landed(self, number: int) -> bool:
        """Whether a decided batch has landed. Once the marker has moved on, the ledger tells."""
        marker = self._tables.destination.marker(self._job)
        if marker.batch == number:
            return not marker.void
        return not self._reader.record(number + 1)["previous_void"]

    def _is_decided_soon(self, number: int) -> bool:
        """Waits for the batch's own driver, and returns whether the batch was decided in time."""
        # A merge may well outlast the grace, and two drivers would then never land one. So the
        # wait doubles with each void in a row.
        doublings = min(self._voids_in_a_row, _MOST_DOUBLINGS) if self._cleared == number - 1 else 0
        deadline = time.monotonic() + GRACE_SECONDS * 2**doublings
        while self._tables.destination.marker(self._job).batch < number:
            if time.monotonic() >= deadline:
                return False
            self._retry.pause(_POLL_SECONDS)
        return True

    def _void(self, number: int, why: str) -> None:
        """Calls the batch off, unless it has landed meanwhile."""
        self._retry.events.batch_voided(number, why)
        self._commit(self._tables.destination, _void_marker(number), staged=None)

    def _clear_rejects(self, number: int) -> None:
        """Deletes a void batch's rows from the side tables.

        Their markers move first, or the batch's own driver could add rejects after the delete.
        """
        for table in self._tables.side_tables:
            self._commit(table, _void_marker(number), staged=None)
        self._retry.call(lambda: rejects.delete_void(self._tables, self._job, number))
        hooks.reach("after_delete")
        self._voids_in_a_row = self._voids_in_a_row + 1 if self._cleared == number - 1 else 1
        self._cleared = number

    def _commit(
        self, table: Table, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        return self._retry.call(lambda: table.commit(self._job, marker, staged, only_after))


def _void_marker(batch: int) -> Marker:
    return Marker(batch, void=True, attempt=uuid.uuid4().hex)
