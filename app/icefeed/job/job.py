"""The job: offers what the listing finds to the loader."""

from collections.abc import Callable, Sequence

from icefeed.config.settings import Settings
from icefeed.discovery.listing import WAITS_FOR_YOUNG_FILES, Listing, Sieve
from icefeed.discovery.offer import EXISTING, Offer
from icefeed.errors import ConfigError
from icefeed.job.batch import NEWEST_KEY, Loader
from icefeed.job.checkpoint import checkpoint_location
from icefeed.job.opening import Sampler, open_tables
from icefeed.job.report import Totals
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.job.stager import Stager
from icefeed.ledger.index import Index
from icefeed.ledger.keys import FileKeys
from icefeed.ledger.keyset import KeySet
from icefeed.ledger.ledger import Ledger
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.storage.files import SourceFile

_SHORTEST_POLL_SECONDS = 0.1


class Job:
    def __init__(
        self, settings: Settings, session: Session, patience: Patience, once: bool
    ) -> None:
        self.settings = settings
        self.session = session
        self.patience = patience
        self.interval_seconds = max(settings.processing_time.seconds, _SHORTEST_POLL_SECONDS)
        source = Source(settings, session.conf)
        selection, file = source.selection, settings.source.file
        selection.leave_out(checkpoint_location(settings, session))
        if database := session.choice.embedded_database:
            selection.leave_out(str(database.parent), str(database), f"{database}-journal")
        self.source = source
        self._listing = Listing(selection, source.store, file)

        sampler = Sampler(source, self._listing, patience, None if once else self.interval_seconds)
        self._tables = tables = patience.retry(
            lambda: open_tables(settings, session.catalog(settings), source, sampler)
        )
        self._first_files = sampler.first_files
        for table in (tables.destination, tables.ledger, tables.rejects):
            selection.leave_out(*table.folders())
        index = Index(file.filename_only, append_overwrites=file.on_overwrite == "append")
        self._ledger = Ledger(tables, settings.job, selection.source, index, patience)
        stager = Stager(settings, session, source, tables)
        self._loader = Loader(settings.job, selection.source, self._ledger, stager, patience)
        # Read before the ledger, so that another driver's first batch is not taken for old rows.
        self._table_had_rows = tables.destination.has_rows()
        log.info(
            "Job %r loads %s into %s.", settings.job, selection.source, tables.destination.name
        )

    @property
    def totals(self) -> Totals:
        return self._loader.reporter.totals

    @property
    def backlog(self) -> int:
        return len(self._listing.backlog)

    def next_offer(self) -> Offer | None:
        """What one trigger should load, if anything."""
        # Newest first means that a fresh file overtakes the backlog.
        if not self.backlog or self.settings.source.file.latest_first:
            self._refresh()
        offer = self._listing.take()
        return offer if offer or self._loader.owes_record else None

    def load(self, offer: Offer) -> None:
        with self._tables.explaining(self.settings.job):
            self._loader.load(offer, self.backlog)

    def drain(self, on_offer: Callable[[Offer], None] = lambda _offer: None) -> None:
        """Load all that is waiting, without a pause between batches."""
        awaited: set[str] | None = None
        for _ in range(WAITS_FOR_YOUNG_FILES + 1):
            self.patience.pause(self._listing.seconds_until_ripe())
            self._refresh()
            while (offer := self._listing.take()) or self._loader.owes_record:
                on_offer(offer)
                self.load(offer)
            young = {file.url for file in self._listing.young}
            awaited = young if awaited is None else awaited & young
            if not awaited:
                return
        log.warning("Left for the next run, as they keep changing: %s.", ", ".join(sorted(young)))

    def _refresh(self) -> None:
        with self._tables.explaining(self.settings.job):
            self.patience.retry(self._list)

    def _list(self) -> None:
        ledger, listing = self._ledger, self._listing
        ledger.catch_up()
        include_existing = self.settings.source.file.include_existing
        is_first = ledger.job_state is None
        listing.refresh(
            ledger.index.unrecorded,
            (ledger.job_state or {}).get(NEWEST_KEY),
            self._existing() if is_first and include_existing is False else None,
        )
        waiting = len(listing.backlog) + len(listing.young)
        if is_first and not waiting:
            log.info("%s has no file to load yet.", self.source.selection.source)
        if ledger.last_batch == 0 and include_existing is None and self._table_had_rows and waiting:
            raise ConfigError(
                f"{self._tables.destination.name} already has rows, and the job "
                f"{self.settings.job!r} is new to it. If the {counted(waiting, 'file')} in the "
                "source were loaded by an earlier job, they would load twice. Set "
                "source.file.include_existing to false to skip them, or to true to load them."
            )

    def _existing(self) -> Sieve:
        """The files that were there at the very first start, even if that start got no further."""
        if self._ledger.last_batch:
            existing = self._ledger.skipped_at_first(EXISTING)
        elif self._first_files is not None:
            existing = KeySet()
            existing.add(FileKeys.of(self._first_files).file)
        else:
            return list

        def among_them(files: Sequence[SourceFile]) -> list[SourceFile]:
            answers = existing.contains(FileKeys.of(files).file)
            return [file for file, found in zip(files, answers, strict=True) if found]

        return among_them
