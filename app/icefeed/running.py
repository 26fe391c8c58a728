"""A load, from the choice of its engine to its end."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, JvmEnded, Stopped
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.feed.report import Reporter, Result
from icefeed.feed.sampling import NothingToInfer
from icefeed.formats.transform import resolved
from icefeed.job.job import Job
from icefeed.job.monitor import Monitor
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.wiring import Wiring

GIVES_UP_SECONDS = 120
_WAKES_SECONDS = 0.2


class Running:
    """A job that `Feed.start` has started. Leaving its `with` block stops it and waits."""

    def __init__(
        self,
        settings: Settings,
        spark: Any,
        once: bool,
        on_batch: Callable[[Result], object] | None,
    ) -> None:
        self._settings = settings
        self._once = once
        self._retry = retry = Retry(GIVES_UP_SECONDS if once else None, events=Events(settings.job))
        self._wiring = Wiring(settings, spark, retry)
        self._reporter = Reporter(settings.source.new_fields, retry.events, once, on_batch)
        self._job: Job | None = None
        self._ended: Future[Result] = Future()
        self._is_awaited = False

    @property
    def result(self) -> Result:
        """So far."""
        return self._reporter.result

    def progress(self) -> tuple[int, int]:
        """About how many files of the batch in hand have been read, and how many are left."""
        return self._job.progress() if self._job else (0, 0)

    def stop(self) -> None:
        """Returns at once. The batch in hand is finished first."""
        self._retry.stop.set()

    def wait(self, timeout: float | None = None) -> Result:
        """Until the job has ended. Raises what has ended it, or TimeoutError."""
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._ended.done() and (left := end - time.monotonic()) > 0:
            # Briefly: a signal that another thread takes is handled only once this one wakes.
            wait([self._ended], min(left, _WAKES_SECONDS))
        self._is_awaited = self._ended.done()
        return self._ended.result(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if not self._is_awaited:
            self.wait()

    def start(self) -> Self:
        def in_thread() -> None:
            try:
                self._ended.set_result(self.run())
            except BaseException as failure:  # noqa: BLE001
                self._ended.set_exception(failure)  # `wait` raises it.

        threading.Thread(
            target=in_thread, name=f"icefeed-{self._settings.job}", daemon=True
        ).start()
        return self

    def run(self) -> Result:
        settings, retry = self._settings, self._retry
        if function := settings.transform.python:
            resolved(function)
        try:
            with ExitStack() as stack:
                # Not for one run, which may be beside the job that has the port.
                serves = settings.metrics.port and not self._once
                monitor = (
                    stack.enter_context(closing(Monitor(settings, retry.events)))
                    if serves
                    else None
                )
                if not self._wiring.worker_modules:  # A mistyped path need not wait for an engine.
                    retry.call(self._wiring.source().check)
                self._wiring.with_engine(
                    "load" if self._once else "keep_loading", partial(self._load, monitor)
                )
        except NothingToInfer as nothing:
            log.info("No record to infer a schema from yet, so no table was created.")
            self.result.files_set_aside += nothing.unreadable_files
        except (Stopped, JvmEnded):
            if not retry.stop.is_set():  # A signal to the whole process group also ends the JVM.
                raise
            if self._once:
                raise IcefeedError(
                    "Stopped before all files were loaded. Run again to go on."
                ) from None
            log.info("Stopped.")
        return self.result

    def _load(self, monitor: Monitor | None, engine: Engine) -> None:
        engine.warm(*self._wiring.worker_modules)
        if monitor:
            monitor.watch_tasks(engine)
        source = self._wiring.source(engine)
        with closing(
            Job(self._settings, engine, source, self._reporter, self._retry, self._once)
        ) as job:
            self._job = job
            if monitor:
                monitor.watch(job)
            (job.drain if self._once else job.run)()
