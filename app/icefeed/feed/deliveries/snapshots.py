"""Keeps a table from going back to an older snapshot, be it late, touched or copied."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.discovery.deliveries.grouping import rank
from icefeed.feed.deliveries.revision import Revisions
from icefeed.feed.originals import has_content_of
from icefeed.ledger.entries import READ, Entry
from icefeed.ledger.skips import EXISTING, LATE, ROLLED_BACK, SUPERSEDED, UNCHANGED
from icefeed.ledger.state import Newest
from icefeed.storage.files import SourceFile, is_local, storable
from icefeed.storage.store import Store
from icefeed.worker.receipts import FileResult, Outcome

# A first start may pass over years of exports, and must not read them all.
_MOST_CHECKSUMMED_BYTES = 1024**3
_PERHAPS_TOUCHED = (
    "it has the size of an export that was passed over at this path, so it may only have been "
    "touched. To load it, name it in `icefeed retry`"
)


class OldSnapshots:
    """Gives the ledger's rows for snapshots that are not to load."""

    def __init__(self, revisions: Revisions, store: Store) -> None:
        self._revisions = revisions
        self._store = store

    def superseded(self, deliveries: Sequence[Delivery]) -> list[FileResult]:
        """Gives the rows of those that wait while a newer one lands, each with its checksum."""
        rows, budget = [], _MOST_CHECKSUMMED_BYTES
        for one in reversed(deliveries):
            budget -= sum(part.size for part in one.parts)
            checksum = self._checksum(one) if budget >= 0 else None
            rows.append(FileResult(one.as_file, Outcome.SKIPPED, SUPERSEDED, checksum=checksum))
        return rows[::-1]

    def late(self, delivery: Delivery, error: str | None = None) -> FileResult:
        checksum = self._checksum(delivery)
        return FileResult(delivery.as_file, Outcome.SKIPPED, LATE, error, checksum=checksum)

    def as_known(self, delivery: Delivery, newest: Newest | None) -> FileResult | None:
        """The row for one whose content has had its turn. None if it is to be taken for new."""
        earlier = self._revisions.recorded_at(delivery.url)
        earlier = [entry for entry in earlier if entry.result.outcome != Outcome.GONE]
        if not earlier:
            return None
        if delivery.is_one_file:
            return self._as_known_file(delivery, earlier, newest)
        last = earlier[-1].result
        if last.reason == SUPERSEDED and last.checksum == self._checksum(delivery) is not None:
            return replace(last, file=delivery.as_file)
        revision = self._revisions.compare(delivery, delivery.parts)
        is_passed = newest is None or rank(delivery.name) != rank(newest.name)
        if is_passed and revision.has_landed and revision.is_unchanged:
            return FileResult(delivery.as_file, Outcome.SKIPPED, UNCHANGED)
        return None

    def _as_known_file(
        self, delivery: Delivery, earlier: list[Entry], newest: Newest | None
    ) -> FileResult | None:
        """A single file goes by its time, so a touch would make any old one the newest."""
        file, last = delivery.as_file, earlier[-1]
        if (same := self._with_content_of(file, earlier)) is None:
            was_unread = last.result.reason in (SUPERSEDED, EXISTING)
            is_unknown = was_unread or last.result.outcome == Outcome.ADOPTED
            if is_unknown and last.result.checksum is None and last.file.size == file.size:
                return self.late(delivery, _PERHAPS_TOUCHED)
            return None
        old = same.result
        if old.outcome == Outcome.FAILED:
            is_passed = newest and rank(str(old.file.modified_micros)) < rank(newest.name)
            if not is_passed:
                return None
        if old.reason == LATE and not (newest and newest.batch > same.batch):
            return replace(old, file=file)
        return FileResult(file, Outcome.SKIPPED, UNCHANGED, checksum=old.checksum)

    def _with_content_of(self, file: SourceFile, earlier: list[Entry]) -> Entry | None:
        """Content that returns after other content has loaded at its path is new again."""
        for entry in reversed(earlier):
            if entry.result.reason == ROLLED_BACK:
                continue
            if has_content_of(entry, file, self._store):
                return entry
            if entry.result.outcome in (*READ, Outcome.UNDONE):
                break
        return None

    def _checksum(self, delivery: Delivery) -> str | None:
        """Sums up the delivery's content. Only local files are read; objects have their ETags."""
        if delivery.is_one_file:
            return self._store.checksum(delivery.as_file) if is_local(delivery.url) else None
        parts = [
            (part.name, self._store.checksum(part) if is_local(part.url) else part.version)
            for part in delivery.parts
        ]
        return hashlib.sha256(storable(repr(parts)).encode()).hexdigest()[:32]
