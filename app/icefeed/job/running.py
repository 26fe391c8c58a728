"""A load, from its start to its end."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

from icefeed.commands.survey import Survey
from icefeed.config.feeds import FeedsConfig
from icefeed.config.settings import Settings
from icefeed.discovery.paths.places import Places
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.queue import Queue
from icefeed.engines.catalogs import choose_catalog, own_places, table_places
from icefeed.engines.resources import Resources
from icefeed.errors import ConfigError
from icefeed.feed.after_load.landed import needed_by
from icefeed.feed.engine import Engine
from icefeed.feed.report import Result
from icefeed.formats.rows.transform import resolved
from icefeed.job.supervised import Supervised
from icefeed.job.supervisor import Supervisor
from icefeed.job.wiring import Wiring
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile

_T = TypeVar("_T")
_WAKES_SECONDS = 0.2


class Means:
    """Gives a roster and a supervisor their engines and clouds."""

    def __init__(self, spark: Any, shared: Resources) -> None:
        self._spark = spark
        self._shared = shared

    def folders(self, settings: Settings, url: str) -> list[str]:
        return list(self._wiring(settings).store(url).folders(url))

    def properties(self, settings: Settings) -> dict[str, str]:
        def find(engine: Engine | None) -> dict[str, str]:
            table = engine and engine.catalog.find(settings.destination.table)
            return table.properties() if table else {}

        return self._wiring(settings).asking(find)

    def note_places(self, settings: Settings, places: Places) -> None:
        Selection.of(settings, places)
        with suppress(ConfigError):  # The feed itself fails with it, and writes nothing.
            choice = choose_catalog(settings, conf := self._wiring(settings).conf)
            places.add_written(
                *own_places(settings, choice, conf), *table_places(settings, choice, conf)
            )

    def queue(self, settings: Settings) -> Queue:
        return self._wiring(settings).source().open_queue()

    def load(self, feed: Supervised) -> None:
        shared = self._shared
        wiring = Wiring(feed.settings, self._spark, feed.retry, True, feed.roster.places, shared)
        if function := feed.settings.transform.python:
            resolved(function)
        if not wiring.worker_modules:  # A mistyped path need not wait for an engine.
            feed.retry.call(wiring.source().check)

        def work(engine: Engine) -> None:
            engine.warm(*wiring.worker_modules)
            feed.work(engine, wiring.source(engine), shared, partial(self._needed_elsewhere, feed))

        wiring.with_engine("load" if feed.once else "keep_loading", work)

    def _needed_elsewhere(self, feed: Supervised, files: Sequence[SourceFile]) -> set[SourceFile]:
        """By the other feeds' ledgers, since they may be down or in another process."""
        needed, by_job = set(), dict[str, tuple[Settings, list[SourceFile]]]()
        deletes = feed.settings.source.after_load.action != "move"
        for file in files:
            readers = feed.roster.readers_of(file.url, but=feed.name)
            # Where one feed would keep a copy, it has its way.
            moves = (one.source.after_load.action == "move" for one in readers or ())
            if readers is None or (deletes and any(moves)):
                needed.add(file)
            for settings in readers or ():
                by_job.setdefault(settings.job, (settings, []))[1].append(file)

        def ask(wiring: Wiring, files: list[SourceFile], engine: Engine | None) -> set[SourceFile]:
            survey = Survey(wiring.settings, wiring.source(engine), engine, wiring.retry)
            if (records := survey.records) is None or survey.rollbacks:
                return set(files)
            return needed_by(survey.settings, survey.source, records.tables, records.ledger, files)

        for settings, shared in by_job.values():
            wiring = Wiring(
                settings, self._spark, Retry(0), False, feed.roster.places, self._shared
            )
            needed |= wiring.asking(partial(ask, wiring, shared))
        return needed

    def _wiring(self, settings: Settings) -> Wiring:
        return Wiring(settings, self._spark, Retry(0), shared=self._shared)


def shared_by(config: FeedsConfig) -> Resources:
    return Resources(None if config.is_single else config.all_settings)


class Running(Generic[_T]):
    """What `start` has started. Leaving its `with` block stops it and waits."""

    def __init__(
        self,
        config: FeedsConfig,
        chosen: Sequence[str],
        spark: Any,
        once: bool,
        on_batch: Callable[[Result], object] | None,
        answer: Callable[[dict[str, Result]], _T],
    ) -> None:
        """`answer` makes the result of those of the feeds."""
        self._config = config
        self._spark = spark
        self._answer = answer
        self._supervisor = Supervisor(config, chosen, once, on_batch)
        self._ended: Future[_T] = Future()
        self._is_awaited = False

    @property
    def results(self) -> dict[str, Result]:
        """So far, by the feeds' names."""
        return {name: feed.reporter.result for name, feed in self._supervisor.feeds.copy().items()}

    @property
    def result(self) -> _T:
        """So far."""
        return self._answer(self.results)

    def progress(self) -> tuple[int, int]:
        """About how many files of the batches in hand have been read, and how many are left."""
        each = [job.progress() for f in self._supervisor.feeds.copy().values() if (job := f.job)]
        return sum(read for read, _ in each), sum(left for _, left in each)

    def stop(self) -> None:
        """Returns at once. The batches in hand are finished first."""
        self._supervisor.stop.set()

    def wait(self, timeout: float | None = None) -> _T:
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

        threading.Thread(target=in_thread, name="icefeed", daemon=True).start()
        return self

    def run(self) -> _T:
        with shared_by(self._config) as shared:
            self._supervisor.run(Means(self._spark, shared))
        return self.result
