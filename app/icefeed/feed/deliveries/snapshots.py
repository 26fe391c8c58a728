"""Keeps a table from going back to an older snapshot, be it late, touched or copied."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from icefeed.config.schemes import cloud_of
from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.discovery.deliveries.grouping import natural_order
from icefeed.feed.deliveries.revision import Revisions
from icefeed.feed.originals import has_content_of
from icefeed.ledger.entries import READ, Entry
from icefeed.ledger.skips import EXISTING, LATE, ROLLED_BACK, SUPERSEDED, UNCHANGED
from icefeed.ledger.state import NewestDelivery
from icefeed.storage.files import SourceFile, escape_surrogates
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

    def superseded_rows(self, deliveries: Sequence[Delivery]) -> list[FileResult]:
        """Returns the rows of those that wait while a newer one lands. The newest get checksums."""
        rows = []
        budget = _MOST_CHECKSUMMED_BYTES
        for delivery in reversed(deliveries):
            budget -= sum(part.size for part in delivery.parts)
            checksum = self._checksum(delivery) if budget >= 0 else None
            rows.append(
                FileResult(delivery.as_file, Outcome.SKIPPED, SUPERSEDED, checksum=checksum)
            )
        return rows[::-1]

    def late_row(self, delivery: Delivery, error: str | None = None) -> FileResult:
        """Returns the row of a delivery that has come after a newer one landed."""
        checksum = self._checksum(delivery)
        return FileResult(delivery.as_file, Outcome.SKIPPED, LATE, error, checksum=checksum)

    def row_if_known(self, delivery: Delivery, newest: NewestDelivery | None) -> FileResult | None:
        """Returns the row of a snapshot whose content has had its turn, or None if it is new."""
        earlier = self._revisions.recorded_at(delivery.url)
        earlier = [entry for entry in earlier if entry.result.outcome != Outcome.GONE]
        if not earlier:
            return None
        if delivery.is_one_file:
            return self._row_if_known_file(delivery, earlier, newest)
        last = earlier[-1].result
        if last.reason == SUPERSEDED:
            checksum = self._checksum(delivery)
            if checksum is not None and checksum == last.checksum:
                return replace(last, file=delivery.as_file)
        revision = self._revisions.compare(delivery, delivery.parts)
        is_newest = newest is not None and natural_order(delivery.name) == natural_order(
            newest.name
        )
        if not is_newest and revision.has_landed and revision.is_unchanged:
            return FileResult(delivery.as_file, Outcome.SKIPPED, UNCHANGED)
        return None

    def _row_if_known_file(
        self, delivery: Delivery, earlier: list[Entry], newest: NewestDelivery | None
    ) -> FileResult | None:
        """Does what `row_if_known` does, for a delivery that is a single file.

        A single file goes by its time, so a touch would make any old one the newest.
        """
        file = delivery.as_file
        same = self._entry_with_content(file, earlier)
        if same is None:
            if _may_have_content_of(earlier[-1], file):
                return self.late_row(delivery, _PERHAPS_TOUCHED)
            return None
        if same.result.outcome == Outcome.FAILED or same.result.reason == ROLLED_BACK:
            is_overtaken = newest and natural_order(str(same.file.modified_micros)) < natural_order(
                newest.name
            )
            if not is_overtaken:
                return None
        if same.result.reason == LATE and not (newest and newest.batch > same.batch):
            return replace(same.result, file=file)
        return FileResult(file, Outcome.SKIPPED, UNCHANGED, checksum=same.result.checksum)

    def _entry_with_content(self, file: SourceFile, earlier: list[Entry]) -> Entry | None:
        """Returns the last entry that has the file's content, if any.

        Content that returns after other content has loaded at its path is new again.
        """
        for entry in reversed(earlier):
            if has_content_of(entry, file, self._store):
                return entry
            result = entry.result
            if result.outcome in (*READ, Outcome.UNDONE) and result.reason != ROLLED_BACK:
                break
        return None

    def _checksum(self, delivery: Delivery) -> str | None:
        """Returns a checksum of the content. Objects are not read, since they have ETags."""
        if delivery.is_one_file:
            return None if cloud_of(delivery.url) else self._store.checksum(delivery.as_file)
        parts = [
            (part.name, part.version if cloud_of(part.url) else self._store.checksum(part))
            for part in delivery.parts
        ]
        return hashlib.sha256(escape_surrogates(repr(parts)).encode()).hexdigest()[:32]


def _may_have_content_of(entry: Entry, file: SourceFile) -> bool:
    """Whether the entry's file was never read, has no checksum, and has the size of this one."""
    result = entry.result
    was_never_read = result.reason in (SUPERSEDED, EXISTING) or result.outcome == Outcome.ADOPTED
    return was_never_read and result.checksum is None and entry.file.size == file.size
