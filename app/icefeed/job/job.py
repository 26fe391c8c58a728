"""The job: offers what its finder finds to the loader."""

import time
from collections.abc import Callable

from icefeed.config.settings import Settings
from icefeed.discovery.offer import Offer
from icefeed.discovery.selection import Selection
from icefeed.job.batch import Loader
from icefeed.job.by_listing import ByListing
from icefeed.job.denials import Denials
from icefeed.job.existing import Existing
from icefeed.job.finder import Finder
from icefeed.job.opening import Sampler, open_tables, own_places
from icefeed.job.partitioning import PartitionWatch
from icefeed.job.recording import Recorder
from icefeed.job.report import Reporter, Totals
from icefeed.job.screening import Screening
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.job.stager import Stager
from icefeed.job.upkeep import Background
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.logs import log
from icefeed.retry import Patience

_SHORTEST_POLL_SECONDS = 0.1


class Job:
    """To be closed, since it may hold a queue's messages."""

    def __init__(
        self, settings: Settings, session: Session, patience: Patience, once: bool
    ) -> None:
        self.settings = settings
        self.session = session
        self.patience = patience
        self.interval_seconds = max(settings.processing_time.seconds, _SHORTEST_POLL_SECONDS)
        self.source = Source(settings, session.conf)
        self.source.selection.leave_out(*own_places(settings, session))
        self._in_hand = Offer()
        self._upkeep: Background | None = None
        self._finder = self._new_finder(once)
        try:
            self._open(once)
        except BaseException:
            self.close()
            raise

    @property
    def totals(self) -> Totals:
        return self._loader.reporter.totals

    @property
    def backlog(self) -> int:
        return self._finder.backlog

    def unloaded(self) -> tuple[int, int]:
        """The files and bytes of the backlog and the batch in hand, for any thread to ask."""
        files, finder = self._in_hand.files, self._finder
        return finder.backlog + len(files), finder.backlog_bytes + sum(f.size for f in files)

    def next_offer(self) -> Offer | None:
        """What one trigger should load, if anything."""
        with self._tables.explaining(self.settings.job):
            offer = self._with_committed_parts(self._finder.next_offer())
        return offer if offer or self._loader.owes_record else None

    def load(self, offer: Offer) -> None:
        began, before = time.monotonic(), self._ledger.last_batch
        self._in_hand = offer
        with self._tables.explaining(self.settings.job):
            self._loader.load(offer, self.backlog)
        self._in_hand = Offer()
        self._finder.recorded(offer, time.monotonic() - began)
        if self._upkeep:
            self._upkeep.after_batches(before + 1, self._ledger.last_batch)

    def drain(self, on_offer: Callable[[Offer], None] = lambda _offer: None) -> None:
        """Load all that is waiting, without a pause between batches."""
        with self._tables.explaining(self.settings.job):
            for offer in map(self._with_committed_parts, self._finder.offers()):
                if offer or self._loader.owes_record:
                    on_offer(offer)
                    self.load(offer)
        if self._upkeep:
            self._upkeep.finish(self.patience.stop)

    def close(self) -> None:
        self._finder.close()
        if self._upkeep:
            self._upkeep.close()

    def _with_committed_parts(self, offer: Offer) -> Offer:
        most = self.settings.source.file.max_files_per_trigger
        offer.files[:0] = self.patience.retry(lambda: self._loader.screening.committed_since(most))
        return offer

    def _new_finder(self, once: bool) -> Finder:
        source, selection = self.source, self.source.selection
        if isinstance(selection, Selection):
            return ByListing(selection, source.store, self.settings.source.file, self.patience)
        from icefeed.job.by_queue import ByQueue  # boto3 takes half a second to import.

        return ByQueue(self.settings, source, selection, self.patience, once)

    def _open(self, once: bool) -> None:
        settings, source, patience = self.settings, self.source, self.patience
        started = time.time()
        poll_seconds = None if once else self.interval_seconds
        sampler = Sampler(source, self._finder.sample, patience, poll_seconds)
        self._tables = tables = patience.retry(
            lambda: open_tables(settings, self.session.catalog(settings), source, sampler)
        )
        source.selection.leave_out(*tables.folders())
        name, index = source.selection.source, Index.of(settings)
        stager = Stager(settings, self.session, source, tables)
        ledger = Ledger(tables, settings.job, name, index, patience, stager.ledger_access)
        self._ledger = ledger
        existing = Existing(settings, tables, ledger, started)
        self._upkeep = Background(settings, self.session, tables, patience.metrics)
        recorder = Recorder(ledger, stager, existing.first_state)
        self._loader = Loader(
            ledger,
            stager,
            recorder,
            Screening(source, ledger, recorder),
            Denials(source.store, ledger),
            Reporter(settings.source.new_fields, patience.metrics),
            PartitionWatch(tables.destination),
            patience,
        )
        log.info("Job %r loads %s into %s.", settings.job, name, tables.destination.name)
        with tables.explaining(settings.job):
            self._finder.begin(ledger, existing)
