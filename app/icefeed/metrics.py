"""What a running job counts, and how it tells being stuck from being idle."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field

from icefeed.errors import PassingFault

BATCH_BOUNDS_SECONDS = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, float("inf"))


@dataclass
class Counts:
    files: Counter[str] = field(default_factory=Counter)
    rows: Counter[str] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    batches: Counter[int] = field(default_factory=Counter)
    """By the position of their bound in BATCH_BOUNDS_SECONDS."""
    batch_seconds: float = 0
    loaded_bytes: int = 0
    newest_event: float = 0
    last_success: float = 0


class Metrics:
    """For any thread. It needs no library, so a job without a port pays nothing at its start."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._counts = Counts()
        self._alive_until = clock()
        self._failing: dict[object, tuple[float, PassingFault]] = {}

    def counts(self) -> Counts:
        with self._lock:
            return deepcopy(self._counts)

    def count_batch(
        self,
        files: Mapping[str, int],
        rows: Mapping[str, int],
        loaded_bytes: int,
        newest_event: float,
        seconds: float,
    ) -> None:
        with self._lock:
            counts = self._counts
            counts.files.update(files)
            counts.rows.update(rows)
            counts.loaded_bytes += loaded_bytes
            # One file dated in the future must not hide that no others come.
            counts.newest_event = max(counts.newest_event, min(newest_event, time.time()))
            counts.batches[bisect_left(BATCH_BOUNDS_SECONDS, seconds)] += 1
            counts.batch_seconds += seconds
        self.beat()

    def count_error(self, kind: str, number: int = 1) -> None:
        with self._lock:
            self._counts.errors[kind] += number

    def succeeded(self) -> None:
        """A trigger has ended, with or without a batch. The queue's threads may be failing."""
        with self._lock:
            if not self._failing:
                self._counts.last_success = time.time()

    def beat(self, idle_seconds: float = 0) -> None:
        with self._lock:
            self._alive_until = max(self._alive_until, self._clock() + max(idle_seconds, 0))

    @contextmanager
    def attempt(self) -> Iterator[Callable[[PassingFault], None]]:
        """Gives the function to call with each fault. The exit ends the failing."""
        key = object()

        def note(fault: PassingFault) -> None:
            with self._lock:
                self._counts.retries[fault.kind] += 1
                since, _ = self._failing.get(key, (self._clock(), fault))
                self._failing[key] = since, fault

        try:
            yield note
        finally:
            with self._lock:
                self._failing.pop(key, None)

    def stuck_on(self, limit_seconds: float) -> str | None:
        """Anyone may ask for it, so it names no path or value."""
        with self._lock:
            now, failing = self._clock(), list(self._failing.values())
        for since, fault in failing:
            if now - since > limit_seconds:
                return f"Failing for {now - since:.0f} s: {fault.kind}. The log has the cause."
        silence = now - self._alive_until
        return f"No progress for {silence:.0f} s." if silence > limit_seconds else None
