"""Finds files by listing the source path."""

from collections.abc import Iterator, Sequence

from icefeed.config.settings import File
from icefeed.discovery.listing import WAITS_FOR_YOUNG_FILES, Listing
from icefeed.discovery.offer import NEWEST_KEY, Offer
from icefeed.discovery.selection import Selection
from icefeed.job.existing import Existing
from icefeed.ledger.ledger import Ledger
from icefeed.logs import log
from icefeed.retry import Patience
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store


class ByListing:
    def __init__(
        self, selection: Selection, store: Store, settings: File, patience: Patience
    ) -> None:
        self._listing = Listing(selection, store, settings)
        self._source = selection.source
        self._latest_first = settings.latest_first
        self._patience = patience
        # Those that were there before the wait for a sample; later ones are not `existing`.
        self._first_files: list[SourceFile] | None = None

    @property
    def backlog(self) -> int:
        return len(self._listing.backlog) + len(self._listing.skipped)

    @property
    def backlog_bytes(self) -> int:
        return sum(file.size for file in self._listing.backlog.copy())

    def sample(self) -> list[SourceFile]:
        """A sample is taken once, so it waits for files that are still being written."""
        listing = self._listing
        for _ in range(WAITS_FOR_YOUNG_FILES + 1):
            self._patience.pause(listing.seconds_until_ripe())
            listing.refresh(list)
            if self._first_files is None:
                self._first_files = [*listing.backlog, *listing.young]
            if not listing.young:
                break
        files = list(listing.backlog)
        listing.backlog.clear()
        return files

    def begin(self, ledger: Ledger, existing: Existing) -> None:
        self._ledger = ledger
        self._existing = existing

    def next_offer(self) -> Offer:
        # Newest first means that a fresh file overtakes the backlog.
        if not self.backlog or self._latest_first:
            self._patience.retry(self._list)
        return self._listing.take()

    def offers(self) -> Iterator[Offer]:
        awaited: set[str] | None = None
        for _ in range(WAITS_FOR_YOUNG_FILES + 1):
            self._patience.pause(self._listing.seconds_until_ripe())
            self._patience.retry(self._list)
            yield self._listing.take()
            while self.backlog:
                yield self._listing.take()
            young = {file.url for file in self._listing.young}
            awaited = young if awaited is None else awaited & young
            if not awaited:
                return
        log.warning("Left for the next run, as they keep changing: %s.", ", ".join(sorted(young)))

    def recorded(self, offer: Offer, seconds: float) -> None:
        """The next listing learns of it from the ledger."""

    def close(self) -> None:
        """A listing holds nothing."""

    def _unrecorded(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        self._patience.metrics.beat()  # A listing may take longer than a job may be silent.
        return self._ledger.index.unrecorded(files)

    def _list(self) -> None:
        ledger, listing = self._ledger, self._listing
        ledger.catch_up()
        listing.refresh(
            self._unrecorded,
            (ledger.job_state or {}).get(NEWEST_KEY),
            self._existing.to_skip(self._first_files),
        )
        waiting = len(listing.backlog) + len(listing.young)
        if ledger.job_state is None and not waiting:
            log.info("%s has no file to load yet.", self._source)
        self._existing.check_first_listing(waiting)
