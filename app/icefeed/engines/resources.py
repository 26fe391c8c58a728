"""What the feeds of one process use together: workers, clients, Spark."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

from icefeed.config.settings import Settings
from icefeed.retry import Retry

_T = TypeVar("_T")
_BATCHES_IN_SPARK = 4
_WATCH_SECONDS = 1


class Resources(ExitStack):
    """Each thing is opened by the first feed that needs it, and closed with this."""

    def __init__(self, feeds: list[Settings] | None = None) -> None:
        """`feeds` are given only if there may be several."""
        super().__init__()
        self.feeds = feeds or []
        self.upkeep = threading.Lock()
        """One round at a time, which leaves the other cores to the loading."""
        self._turns = threading.Semaphore(_BATCHES_IN_SPARK)
        self._things: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def get(self, key: Hashable, open_: Callable[[], AbstractContextManager[_T]]) -> _T:
        with self._locks[key]:
            if key not in self._things:
                self._things[key] = self.enter_context(open_())
            return cast(_T, self._things[key])

    @contextmanager
    def turn(self, retry: Retry) -> Iterator[None]:
        """For a batch whose rows Spark holds until it lands. Only a few fit at a time."""
        while not self._turns.acquire(timeout=_WATCH_SECONDS):
            retry.rest(0)
        try:
            yield
        finally:
            self._turns.release()
