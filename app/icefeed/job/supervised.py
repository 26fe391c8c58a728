"""One feed of a running process, across its restarts."""

import time
from collections.abc import Callable
from contextlib import closing

from icefeed.discovery.by_queue import Share
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.feed.engine import Engine
from icefeed.feed.report import Reporter, Result
from icefeed.feed.source import Source
from icefeed.job.after_load import NeededElsewhere
from icefeed.job.job import Job
from icefeed.job.roster import Member, Roster
from icefeed.job.shared import Shared
from icefeed.ledger import failures
from icefeed.logs import log, redacted
from icefeed.retry import Retry


class Supervised:
    """Its thread writes it, and any other may read it."""

    def __init__(
        self,
        member: Member,
        retry: Retry,
        roster: Roster,
        share: Share | None,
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

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._again_at

    def work(
        self, engine: Engine, source: Source, shared: Shared, needed_elsewhere: NeededElsewhere
    ) -> None:
        self.engine = engine
        self.retry.events.health.beat()
        try:
            with closing(
                Job(
                    self.settings,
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
                job.drain() if self.once else job.run(self._works)
                self._works()
        except IcefeedError as error:
            if shared.feeds and not isinstance(error, NeedsSpark):
                failures.note(lambda: engine.catalog, self.settings, redacted(str(error)))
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
        assert self.job
        failures.clear(self.job.feed.tables.ledger, self.settings.job, self.retry)
        if self.failures:
            log.info("The feed works again.")
        self.failures, self.failing_since, self.reporter.result.error = 0, None, None
