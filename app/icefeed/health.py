"""Tells a job that is stuck from one that is idle."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Health:
    """When a feed last made progress, and which of its calls are failing. For any thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._alive_until = clock()
        self._failing: dict[object, tuple[float, str]] = {}

    @property
    def is_failing(self) -> bool:
        return bool(self._failing)

    @property
    def is_resting(self) -> bool:
        return self._alive_until > self._clock()

    def beat(self, idle_seconds: float = 0) -> None:
        """Notes progress now, and that the feed means to be idle for so long."""
        with self._lock:
            self._alive_until = max(self._alive_until, self._clock() + max(idle_seconds, 0))

    @contextmanager
    def attempt(self) -> Iterator[Callable[[str], None]]:
        """Tracks one call with its retries. Yields the function to call with each fault's kind."""
        key = object()

        def note(kind: str) -> None:
            with self._lock:
                since, _ = self._failing.get(key, (self._clock(), kind))
                self._failing[key] = since, kind

        try:
            yield note
        finally:
            with self._lock:
                self._failing.pop(key, None)

    def stuck_on(self, limit_seconds: float) -> str | None:
        """Returns why the feed is stuck, if it is. Anyone may ask, so it names no path or value."""
        with self._lock:
            now = self._clock()
            failing = list(self._failing.values())
        for since, kind in failing:
            if now - since > limit_seconds:
                return f"Failing for {now - since:.0f} s: {kind}. The log has the cause."
        silence = now - self._alive_until
        return f"No progress for {silence:.0f} s." if silence > limit_seconds else None
