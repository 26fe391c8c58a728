"""One feed of a running process, across its restarts."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime

from icefeed.commands.survey import Survey
from icefeed.discovery.queue.finder import Subscription
from icefeed.engines.resources import Resources
from icefeed.errors import IcefeedError, JvmEnded, NeedsSpark, Stopped
from icefeed.feed.after_load.clearing import NeededElsewhere
from icefeed.feed.engine import Engine
from icefeed.feed.report import Reporter, Result
from icefeed.feed.source import Source
from icefeed.job.job import Job
from icefeed.job.registry import FeedRegistry, FeedSpec
from icefeed.ledger import runs
from icefeed.ledger.tables import find_tables
from icefeed.logs import log, redacted
from icefeed.retry import Retry
from icefeed.tables.table import Table


class Supervised:
    """Its thread writes it, and any other may read it."""

    def __init__(
        self,
        member: FeedSpec,
        retry: Retry,
        roster: FeedRegistry,
        share: Subscription | None,
        once: bool,
        on_batch: Callable[[Result], object] | None,
    ) -> None:
        self.name = member.name
        self.settings = member.settings
        self.retry = retry
        self.roster = roster
        self.share = share
        self.once = once
        self.reporter = Reporter(member.settings.source.new_fields, retry.events, once, on_batch)
        self.engine: Engine | None = None
        self.job: Job | None = None
        self.failures = 0
        """In a row."""
        self.failing_since: float | None = None
        self._again_at = 0.0
        self._start = None if once else datetime.now(UTC)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._again_at

    def work(
        self, engine: Engine, source: Source, shared: Resources, needed_elsewhere: NeededElsewhere
    ) -> None:
        self.engine, settings = engine, self.settings
        self.retry.events.health.beat()

        def note_stop(error: str | None) -> None:
            def ledger() -> Table | None:
                return find_tables(engine.catalog, settings.destination, settings.job).ledger

            runs.note(ledger, settings.job, lambda known: known.stopping(self._start, error))

        try:
            if source.is_missing:  # Before any table is made for a mistyped path.
                records = Survey(settings, source, engine, self.retry).records
                source.check_was_cleared(records.ledger if records else None)
            with closing(
                Job(
                    settings,
                    engine,
                    source,
                    self.reporter,
                    self.retry,
                    self.once,
                    self.share,
                    shared.upkeep,
                    needed_elsewhere,
                )
            ) as job:
                self.job = job
                if not self.failures:
                    self._note(lambda known: known.starting(self._start))
                job.drain() if self.once else job.run(self._works)
                self._works()
        except (NeedsSpark, JvmEnded):
            raise
        except Stopped:
            note_stop(None)
            raise
        except IcefeedError as error:
            note_stop(redacted(str(error)))
            raise
        except Exception as error:
            # Its text may hold values that the config hides.
            note_stop(f"An unexpected {type(error).__name__}. The job's log has the trace.")
            raise
        finally:
            self.engine = self.job = None

    def fail(self, failure: Exception, again_in_seconds: float | None) -> None:
        is_expected = isinstance(failure, IcefeedError)
        if not is_expected:
            log.error("An unexpected error.", exc_info=failure)
        cause = redacted(str(failure) if is_expected else f"{type(failure).__name__}: {failure}.")
        self.reporter.result.error = cause = cause.replace("\n  ", " ")
        self.failures += 1
        self.failing_since = self.failing_since or time.monotonic()
        self._again_at = time.monotonic() + (again_in_seconds or 0)
        self.retry.events.feed_failed(cause, again_in_seconds)

    def _works(self) -> None:
        """After each trigger that ends well."""
        start = self._start if self.failures else None
        self._note(lambda known: known.starting(start).working())
        if self.failures:
            log.info("The feed works again.")
        self.failures, self.failing_since, self.reporter.result.error = 0, None, None

    def _note(self, change: Callable[[runs.Runs], runs.Runs]) -> None:
        assert self.job
        ledger = self.job.feed.tables.ledger
        runs.note(lambda: ledger, self.settings.job, change)
