"""Background threads that stop together, and whose failures reach the job's own thread."""

import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace

from icefeed.errors import Stopped
from icefeed.retry import Retry


class Threads:
    """A group of background threads. `check` raises the first failure of any of them."""

    def __init__(self, retry: Retry) -> None:
        # A stop of its own, since it goes on working while the batch in hand finishes.
        self.retry = replace(retry, stop=threading.Event())
        self._started: list[threading.Thread] = []
        self._failure: Exception | None = None

    def start(self, name: str, work: Callable[[], None]) -> None:
        """Runs `work` in a new thread. It must pause through `self.retry`, which can stop it."""

        def run() -> None:
            try:
                work()
            except Stopped:
                return
            except Exception as failure:  # noqa: BLE001
                self._failure = self._failure or failure  # `check` raises it.

        thread = threading.Thread(
            target=copy_context().run, args=(run,), name=f"icefeed-{name}", daemon=True
        )
        self._started.append(thread)
        thread.start()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def stop(self, seconds: float) -> None:
        """Stops the threads, and waits so long. One that hangs in a call ends when that does."""
        self.retry.stop.set()
        deadline = time.monotonic() + seconds
        for thread in self._started:
            thread.join(max(deadline - time.monotonic(), 0))
