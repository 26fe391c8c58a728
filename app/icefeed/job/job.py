"""A feed at work: hands what its finder finds to the feed, and keeps the tables tidy."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.finder import DeliveryFinder
from icefeed.discovery.finder import Backlog, Finder
from icefeed.discovery.listing import ListingFinder
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.discovery.queue.finder import QueueFinder, Subscription
from icefeed.errors import IcefeedError
from icefeed.feed.after_load.clearing import NeededElsewhere
from icefeed.feed.after_load.schedule import AfterLoad
from icefeed.feed.engine import Engine
from icefeed.feed.expectations import Expectations
from icefeed.feed.feed import OpenFeed
from icefeed.feed.report import Reporter
from icefeed.feed.schema.opening import open_tables
from icefeed.feed.schema.sampling import Sampler
from icefeed.feed.source import Source
from icefeed.feed.upkeep import Background, Upkeep
from icefeed.logs import log
from icefeed.retry import Retry

_SHORTEST_POLL_SECONDS = 0.1


class Job:
    """To be closed, since it may hold a queue's messages."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        source: Source,
        reporter: Reporter,
        retry: Retry,
        once: bool,
        share: Subscription | None = None,
        upkeep_lock: "threading.Lock | None" = None,
        needed_elsewhere: NeededElsewhere = lambda _files: set(),
    ) -> None:
        """A feed with a queue needs its `share`."""
        self.engine = engine
        self._interval_seconds = max(settings.processing_time.seconds, _SHORTEST_POLL_SECONDS)
        self.expectations = Expectations(settings, retry.events)
        self._in_hand = Candidates()
        with ExitStack() as stack:
            self._finder = finder = stack.enter_context(
                closing(_finder(settings, source, share, retry, once))
            )
            started = time.time()
            sampler = Sampler(
                source, finder.sample, retry, None if once else self._interval_seconds
            )
            tables, columns = retry.call(lambda: open_tables(settings, engine, source, sampler))
            self.feed = feed = OpenFeed(engine, source, tables, columns, reporter, retry)
            self._after_load = AfterLoad(feed, needed_elsewhere)
            existing = PreexistingFiles(settings, tables, feed.ledger, started)
            feed.recorder.first_state = existing.first_state
            self._upkeep = stack.enter_context(
                closing(
                    Background(
                        Upkeep(settings, engine, tables, source.selection.places),
                        retry.events,
                        upkeep_lock or threading.Lock(),
                    )
                )
            )
            log.info(
                "Job %r loads %s into %s.",
                settings.job,
                feed.ledger.source,
                tables.destination.name,
            )
            self._explaining = partial(tables.explaining, settings.job)
            with self._explaining():
                finder.begin(feed.ledger, existing)
            self.close = stack.pop_all().close

    def backlog(self) -> Backlog:
        """With the batch in hand. For any thread."""
        files, finder = self._in_hand.to_read, self._finder
        return Backlog.of([*finder.waiting_files(), *files], finder.backlog + len(files))

    def progress(self) -> tuple[int, int]:
        """Files read and left. One batch may be the whole run, so its ended tasks count."""
        (ended, tasks), files = self.engine.progress(), len(self._in_hand.to_read)
        read = files * ended // (tasks or 1)
        return read, self._finder.backlog + files - read

    def run(self, on_success: Callable[[], None]) -> None:
        """Until the job fails or is asked to stop; a batch in hand is finished first."""
        retry = self.feed.retry

        def look() -> None:
            retry.call(lambda: self.expectations.look(self.feed.ledger.entries()))
            if self.feed.settings.metrics.port:
                retry.call(self.feed.trouble.look)

        if self.expectations.are_set:  # To tell the files of this run from earlier ones.
            with self._explaining():
                self.feed.ledger.catch_up()
            look()
        with self.engine.repeating(self.load, retry) as trigger:
            while True:
                began = time.monotonic()
                trigger(self.next_candidates())
                look()
                has_more = self._after_load.step()
                retry.events.trigger_ended()
                on_success()
                is_busy = has_more or self._finder.is_held_up
                pace = _SHORTEST_POLL_SECONDS if is_busy else self._interval_seconds
                retry.rest(began + pace - time.monotonic())

    def drain(self) -> None:
        """Load all that is waiting, without a pause between batches."""
        with self._explaining():
            for candidates in map(self._worth_a_batch, self._finder.all_candidates()):
                if candidates is not None:
                    self.load(candidates)
        while self._after_load.step():
            continue
        self._upkeep.finish(self.feed.retry.stop)
        if failure := self._after_load.failure:
            raise IcefeedError(
                f"All files have loaded, but source.after_load has failed. {failure}"
            )

    def next_candidates(self) -> Candidates | None:
        """What one trigger should load, if anything."""
        with self._explaining():
            return self._worth_a_batch(self._finder.next_candidates())

    def load(self, candidates: Candidates) -> None:
        began, ledger = time.monotonic(), self.feed.ledger
        before, self._in_hand = ledger.last_batch, candidates
        self.feed.load(candidates, self._finder.backlog)
        self._in_hand = Candidates()
        self._finder.recorded(candidates, time.monotonic() - began)
        self._upkeep.after_batches(before + 1, ledger.last_batch)

    def _worth_a_batch(self, candidates: Candidates) -> Candidates | None:
        feed = self.feed
        most = feed.settings.source.file.max_files_per_trigger
        if not feed.settings.has_deliveries:
            candidates.files[:0] = feed.retry.call(lambda: feed.file_filter.committed_since(most))
        return candidates if candidates or feed.planner.owes_record else None


def _finder(
    settings: Settings, source: Source, share: Subscription | None, retry: Retry, once: bool
) -> Finder:
    queue = share and share.inbox.open(source.open_queue)
    if layout := source.selection.layout:
        return DeliveryFinder(settings, layout, source.store, share, retry)
    if folder := source.selection.listed:
        return ListingFinder(folder, source.store, settings.source.file, retry)
    assert share
    assert queue
    return QueueFinder(settings, share, queue, source.selection, source.store, retry, once)
