"""What the feeds of one process use together: workers, catalog clients and Spark."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self, TypeVar, cast

from icefeed.config.feeds import FeedsConfig
from icefeed.config.settings import Settings
from icefeed.retry import Retry

_T = TypeVar("_T")
_SPARK_SLOTS = 4
_STOP_CHECK_SECONDS = 1


class Resources(ExitStack):
    """Holds what feeds share. The first feed that needs a thing opens it; closing this ends all."""

    def __init__(self, many_feeds: Sequence[Settings] = ()) -> None:
        super().__init__()
        self.many_feeds = many_feeds
        """The settings of all entries under `feeds`. Empty for a config without that key."""
        self.upkeep_lock = threading.Lock()
        """Allows one round of upkeep at a time, which leaves the other cores to the loading."""
        self._spark_slots = threading.Semaphore(_SPARK_SLOTS)
        self._opened: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    @classmethod
    def for_config(cls, config: FeedsConfig) -> Self:
        return cls(() if config.is_single else config.all_settings)

    def get(self, key: Hashable, open_: Callable[[], AbstractContextManager[_T]]) -> _T:
        """Returns the thing that is kept under `key`, and opens it if there is none yet."""
        with self._locks[key]:
            if key not in self._opened:
                self._opened[key] = self.enter_context(open_())
            return cast(_T, self._opened[key])

    @contextmanager
    def spark_slot(self, retry: Retry) -> Iterator[None]:
        """Waits until Spark has room for another batch, whose rows it holds until they land."""
        while not self._spark_slots.acquire(timeout=_STOP_CHECK_SECONDS):
            retry.rest(0)  # Raises if the job is to stop, and shows that it is not stuck.
        try:
            yield
        finally:
            self._spark_slots.release()
