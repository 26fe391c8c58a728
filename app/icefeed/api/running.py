"""The handle of a job that runs in a thread."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, Self, TypeVar

from icefeed.feed.report import Result
from icefeed.job.supervisor import Supervisor

_T = TypeVar("_T")
_WAKE_SECONDS = 0.2


class Running(Generic[_T]):
    """A job that `start` has started. Leaving its `with` block stops it and waits."""

    def __init__(
        self, supervisor: Supervisor, summarize: Callable[[dict[str, Result]], _T]
    ) -> None:
        """Starts the thread. `summarize` turns the feeds' results into what `result` gives."""
        self._supervisor = supervisor
        self._summarize = summarize
        self._ended: Future[_T] = Future()
        self._was_awaited = False
        threading.Thread(target=self._run, name="icefeed", daemon=True).start()

    @property
    def results(self) -> dict[str, Result]:
        """What each feed has done so far, by its name."""
        return self._supervisor.results()

    @property
    def result(self) -> _T:
        """What the job has done so far, in the form in which `wait` returns it."""
        return self._summarize(self.results)

    def progress(self) -> tuple[int, int]:
        """Estimates how many files of the batches in hand have been read, and how many are left."""
        each = [runner.progress() for runner in self._supervisor.runners.copy().values()]
        return sum(read for read, _ in each), sum(left for _, left in each)

    def stop(self) -> None:
        """Asks the job to stop, and returns at once. The batches in hand are finished first."""
        self._supervisor.stop.set()

    def wait(self, timeout: float | None = None) -> _T:
        """Waits for the job's end and returns its result. Raises its failure, or TimeoutError."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._ended.done():
            left = deadline - time.monotonic()
            if left <= 0:
                break
            # Briefly: a signal that another thread takes is handled only once this one wakes.
            wait([self._ended], min(left, _WAKE_SECONDS))
        self._was_awaited = self._ended.done()
        return self._ended.result(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if not self._was_awaited:
            self.wait()

    def _run(self) -> None:
        try:
            self._supervisor.run()
            self._ended.set_result(self.result)
        except BaseException as failure:  # noqa: BLE001
            self._ended.set_exception(failure)  # `wait` raises it.
