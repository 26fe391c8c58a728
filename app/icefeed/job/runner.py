"""Runs one feed: chooses its engine, opens its tables, and loads what its finder finds."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import cache, partial
from typing import TYPE_CHECKING

from icefeed.commands.survey import Survey
from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.finder import DeliveryFinder
from icefeed.discovery.finder import Backlog, Finder
from icefeed.discovery.listing import ListingFinder
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.discovery.queue.finder import QueueFinder, Subscription
from icefeed.errors import IcefeedError, JvmEnded, NeedsSpark, Stopped
from icefeed.feed.after_load.schedule import AfterLoad
from icefeed.feed.engine import Engine, batch_limit
from icefeed.feed.expectations import Expectations
from icefeed.feed.feed import OpenFeed
from icefeed.feed.report import Reporter, Result
from icefeed.feed.schema.opening import open_tables
from icefeed.feed.schema.sampling import NothingToInfer, Sampler
from icefeed.feed.source import Source
from icefeed.feed.upkeep import BackgroundUpkeep, Upkeep
from icefeed.formats.rows.transform import import_function
from icefeed.job.notify.notifier import Notifier
from icefeed.job.open_lineage.detection import start_reported_run
from icefeed.job.registry import FeedRegistry
from icefeed.ledger import runs
from icefeed.ledger.tables import find_tables
from icefeed.logs import log, redacted
from icefeed.retry import Retry
from icefeed.storage.scratch import remove_abandoned_folders
from icefeed.tables.table import Table

if TYPE_CHECKING:
    from icefeed.job.open_lineage.run import ReportedRun

_SHORTEST_INTERVAL_SECONDS = 0.1


class FeedRunner:
    """Runs one feed of a process, and keeps its totals and failures from one `run` to the next.

    Only the feed's own thread changes it. The metrics server and the progress bar read it.
    """

    # These are set by `open`.
    feed: OpenFeed
    expectations: Expectations
    _finder: Finder
    _after_load: AfterLoad
    _upkeep: BackgroundUpkeep

    def __init__(
        self,
        settings: Settings,
        registry: FeedRegistry,
        retry: Retry,
        *,
        once: bool,
        subscription: Subscription | None = None,
        on_batch: Callable[[Result], object] | None = None,
    ) -> None:
        """A feed with a queue needs a `subscription` to it."""
        self.settings = settings
        self.retry = retry
        self.subscription = subscription
        self.reporter = Reporter(settings.source.new_fields, retry.events, once, on_batch)
        self.engine: Engine | None = None
        self.is_open = False
        self.failures_in_a_row = 0
        self.failing_since: float | None = None
        self._registry = registry
        self._once = once
        self._interval_seconds = max(settings.processing_time.seconds, _SHORTEST_INTERVAL_SECONDS)
        self._started_at = None if once else datetime.now(UTC)
        self._batch_in_hand = Candidates()
        self._reported_run: ReportedRun | None = None
        self._notifier = Notifier(settings, settings.job)
        self._watched_events = {retry.events}
        """Those whose failing calls keep this feed from loading: its own, and its queue's."""
        if subscription:
            self._watched_events.add(subscription.inbox.retry.events)
        for events in self._watched_events:
            events.on_lasting_fault.append(self._notifier.failed)

    def run(self) -> None:
        """Loads until the feed fails, is stopped or, with `once`, has nothing left."""
        self._reported_run = start_reported_run(self.settings, self.reporter.result, self._once)
        try:
            self._choose_engine_and_run()
        except NothingToInfer as nothing:
            self._end_without_table(nothing)
        except Exception as failure:
            # A signal to the whole process group also ends the JVM.
            was_stopped = isinstance(failure, JvmEnded) and self.retry.stop.is_set()
            self._report_end(Stopped() if was_stopped else failure)
            raise
        else:
            self._report_end(None)

    def _choose_engine_and_run(self) -> None:
        wiring = self._registry.wiring(self.settings, self.retry)
        if function := self.settings.transform.python:
            import_function(
                function
            )  # A function that cannot be imported fails before any engine starts.
        if not self.settings.source.cloud:  # A folder is checked at once, as that is cheap.
            source = wiring.source()
            self.retry.call(source.check)
            self.retry.call(lambda: source.selection.follow_links_in(source.store))

        def run_on(engine: Engine) -> None:
            engine.warm(*wiring.worker_modules)
            self._run_on(engine, wiring.source(engine))

        try:
            wiring.with_engine("load" if self._once else "keep_loading", run_on)
        finally:
            self.reporter.note_time()

    def _end_without_table(self, nothing: NothingToInfer) -> None:
        log.info("No record to infer a schema from yet, so no table was created.")
        self.reporter.result.files_set_aside += nothing.unreadable_files
        if nothing.unreadable_files:
            self._report_end(nothing)
        else:
            self._notifier.worked()
            self._notifier.look(ledger=None, newest_micros=None)
            self._report_end(None)

    def _report_end(self, failure: Exception | None) -> None:
        """Tells the webhook if the run has failed, and OpenLineage how it has ended."""
        if failure and not isinstance(failure, Stopped):
            self._notifier.failed(failure)
        if self._reported_run:
            self._reported_run.end(failure)

    @contextmanager
    def open(self, engine: Engine, source: Source) -> Iterator[None]:
        """Opens the tables, or creates them, and starts the finder and upkeep."""
        settings, retry = self.settings, self.retry
        self.expectations = Expectations(settings, retry.events)
        self._batch_in_hand = Candidates()
        with ExitStack() as stack:
            self._finder = stack.enter_context(closing(self._make_finder(engine, source)))
            started = time.time()
            wait_for_sample = None if self._once else self._interval_seconds
            sampler = Sampler(source, self._finder.sample, retry, wait_for_sample)
            tables, columns = retry.call(lambda: open_tables(settings, engine, source, sampler))

            self.feed = feed = OpenFeed(engine, source, tables, columns, self.reporter, retry)
            self._after_load = AfterLoad(feed, partial(self._registry.needed_by_others, settings))
            preexisting = PreexistingFiles(settings, tables, feed.ledger, started)
            feed.recorder.first_state = preexisting.first_state
            upkeep = Upkeep(settings, engine, tables, source.selection.places)
            self._upkeep = BackgroundUpkeep(
                upkeep, retry.events, self._registry.resources.upkeep_lock
            )
            stack.callback(self._upkeep.close)

            log.info(
                "Job %r loads %s into %s.",
                settings.job,
                feed.ledger.source,
                tables.destination.name,
            )
            with tables.explaining_errors(settings.job):
                self._finder.begin(feed.ledger, preexisting)
            self._notifier.follow(feed)
            self._note_table()
            self.is_open = True
            try:
                yield
            finally:
                self.is_open = False

    def drain(self) -> None:
        """Loads all that is waiting, without a pause between batches."""
        with self.feed.tables.explaining_errors(self.settings.job):
            for found in self._finder.all_candidates():
                candidates = self._worth_a_batch(found)
                if candidates is not None:
                    self.load(candidates)
        if self.settings.notify.webhook:
            self._look_for_trouble()
        while self._after_load.step():
            continue
        self._upkeep.finish(self.retry.stop)
        if failure := self._after_load.failure:
            raise IcefeedError(
                f"All files have loaded, but source.after_load has failed. {failure}"
            )

    def next_candidates(self) -> Candidates | None:
        """Returns what the next trigger should load, if anything."""
        with self.feed.tables.explaining_errors(self.settings.job):
            return self._worth_a_batch(self._finder.next_candidates())

    def load(self, candidates: Candidates) -> None:
        """Loads one batch, and tells the finder and upkeep of it."""
        began = time.monotonic()
        first_batch = self.feed.ledger.last_batch + 1
        self._batch_in_hand = candidates
        self.feed.load(candidates, self._finder.backlog)
        self._batch_in_hand = Candidates()
        self._finder.recorded(candidates, time.monotonic() - began)
        self._upkeep.after_batches(first_batch, self.feed.ledger.last_batch)
        self._note_table()
        if candidates.bad_messages:
            self._notifier.messages_rejected(self.feed.tables.ledger)

    def backlog(self) -> Backlog:
        """Returns what is found and not loaded, the batch in hand included."""
        files = self._batch_in_hand.to_read
        return Backlog.of(
            [*self._finder.waiting_files(), *files], self._finder.backlog + len(files)
        )

    def progress(self) -> tuple[int, int]:
        """Estimates how many files of the batch in hand are read, and how many are left in all."""
        engine = self.engine
        if not (engine and self.is_open):
            return 0, 0
        ended_tasks, tasks = engine.progress()
        files = len(self._batch_in_hand.to_read)
        read = files * ended_tasks // (tasks or 1)
        return read, self._finder.backlog + files - read

    def record_failure(self, failure: Exception, again_in_seconds: float | None) -> None:
        """Logs and counts a failure that the process outlives, and puts it into the result."""
        if isinstance(failure, IcefeedError):
            cause = str(failure)
        else:
            log.error("An unexpected error.", exc_info=failure)
            cause = f"{type(failure).__name__}: {failure}."
        cause = redacted(cause).replace("\n  ", " ")
        self.reporter.result.error = cause
        self.failures_in_a_row += 1
        self.failing_since = self.failing_since or time.monotonic()
        self.retry.events.feed_failed(cause, again_in_seconds)

    def _run_on(self, engine: Engine, source: Source) -> None:
        self.engine = engine
        self.retry.events.health.beat()
        remove_abandoned_folders()
        try:
            with self._noting_why_it_stops(engine):
                if self.retry.call(source.is_missing):  # Before a mistyped path gets a table.
                    records = Survey(self.settings, source, engine, self.retry).stored
                    ledger = records.ledger if records else None
                    self.retry.call(partial(source.check_was_cleared, ledger))
                with self.open(engine, source):
                    if not self.failures_in_a_row:
                        self._note_run(lambda known: known.starting(self._started_at))
                    if self._once:
                        self.drain()
                        self._record_success()
                    else:
                        self._keep_loading(engine)
        finally:
            self.engine = None

    def _keep_loading(self, engine: Engine) -> None:
        """Runs a trigger at each interval. A request to stop lets the batch in hand finish."""
        if self.expectations.are_set:  # To tell the files of this run from earlier ones.
            with self.feed.tables.explaining_errors(self.settings.job):
                self.feed.ledger.catch_up()
            self._look_at_expectations()
        with engine.triggering(self.load, self.retry) as trigger:
            while True:
                began = time.monotonic()
                trigger(self.next_candidates())
                self._look_for_trouble()
                has_more_to_clear = self._after_load.step()
                self.retry.events.trigger_ended()
                self._record_success()
                if self._reported_run:
                    self._reported_run.after_trigger()
                is_busy = has_more_to_clear or self._finder.is_held_up
                interval = _SHORTEST_INTERVAL_SECONDS if is_busy else self._interval_seconds
                self.retry.rest(began + interval - time.monotonic())

    def _make_finder(self, engine: Engine, source: Source) -> Finder:
        settings, subscription, retry = self.settings, self.subscription, self.retry
        queue = subscription.inbox.open(source.open_queue) if subscription else None
        selection, store = source.selection, source.store
        if selection.layout:
            return DeliveryFinder(settings, selection.layout, store, subscription, retry)
        limit = partial(batch_limit, settings.source.file, engine)
        if selection.listed:
            return ListingFinder(selection.listed, store, settings.source.file, limit, retry)
        assert subscription
        assert queue
        return QueueFinder(
            settings, subscription, queue, selection, store, limit, retry, self._once
        )

    def _worth_a_batch(self, candidates: Candidates) -> Candidates | None:
        """Adds skipped parts that their writer has since committed. None if nothing is to do."""
        if not self.settings.has_deliveries:
            most = self.settings.source.file.max_files_per_trigger
            committed = self.retry.call(lambda: self.feed.file_filter.newly_committed(most))
            candidates.files[:0] = committed
        if candidates or self.feed.planner.must_record:
            return candidates
        return None

    def _look_for_trouble(self) -> None:
        """Holds the ledger against `expect`, and tells the webhook and the metrics of trouble."""
        self._look_at_expectations()
        self._notifier.look(self.feed.tables.ledger, self.expectations.newest_micros)
        if self.settings.metrics.port and not self._once:
            self.retry.call(self.feed.trouble.look)

    def _look_at_expectations(self) -> None:
        self.retry.call(lambda: self.expectations.look(self.feed.ledger.entries()))

    def _note_table(self) -> None:
        if self._reported_run:
            self._reported_run.note_table(self.feed.tables.destination)

    def _record_success(self) -> None:
        """Ends a run of failures, after a trigger that has ended well."""
        restarted_at = self._started_at if self.failures_in_a_row else None
        self._note_run(lambda known: known.starting(restarted_at).working())
        if self.failures_in_a_row:
            log.info("The feed works again.")
        self.failures_in_a_row = 0
        self.failing_since = None
        self.reporter.result.error = None
        if not any(events.health.is_failing for events in self._watched_events):
            self._notifier.worked(self.feed.tables.ledger)

    def _note_run(self, change: Callable[[runs.Runs], runs.Runs]) -> None:
        """Changes what the ledger says of the job's runs, which `status` shows."""
        runs.update_runs(lambda: self.feed.tables.ledger, self.settings.job, change)

    @contextmanager
    def _noting_why_it_stops(self, engine: Engine) -> Iterator[None]:
        """Keeps the cause of a stop in the ledger, though the tables may not have opened."""
        job = self.settings.job

        @cache
        def find_ledger() -> Table | None:
            return find_tables(engine.catalog, self.settings.destination, job).ledger

        def note_stop(error: str | None) -> None:
            runs.update_runs(
                find_ledger, job, lambda known: known.stopping(self._started_at, error)
            )

        try:
            yield
        except (NeedsSpark, JvmEnded):
            raise  # Spark takes over, or there is no engine left to write with.
        except NothingToInfer:
            raise  # `run` decides whether that is a failure.
        except Stopped:
            note_stop(None)
            raise
        except IcefeedError as error:
            note_stop(redacted(str(error)))
            self._notifier.failed(error, find_ledger)
            raise
        except Exception as error:
            # Its text may hold values that the config hides.
            note_stop(f"An unexpected {type(error).__name__}. The job's log has the trace.")
            self._notifier.failed(error, find_ledger)
            raise
