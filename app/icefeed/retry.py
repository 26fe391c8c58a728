"""Waiting: back-off for passing faults, cut short when the job is asked to stop."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from icefeed.errors import IcefeedError, Stopped, TransientError
from icefeed.events import Events
from icefeed.logs import log

T = TypeVar("T")

GIVES_UP_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class Retry:
    """How long a feed rides out transient errors, and the signal that stops it."""

    give_up_after_seconds: float | None = None
    first_pause_seconds: float = 0.5
    stop: threading.Event = field(default_factory=threading.Event)
    events: Events = field(default_factory=Events)

    def pause(self, seconds: float) -> None:
        """Waits so long. Raises Stopped as soon as the job is asked to stop."""
        if self.stop.wait(max(seconds, 0)):
            raise Stopped

    def rest(self, seconds: float) -> None:
        """Pauses the job's own loop, which meanwhile counts as idle and not as stuck."""
        self.events.health.beat(idle_seconds=seconds)
        self.pause(seconds)

    def call(self, action: Callable[[], T]) -> T:
        """Calls `action` until it gets past its passing faults. It must be safe to repeat."""
        with self.events.health.attempt() as note_fault:
            return self._until_done(action, note_fault)

    def _until_done(self, action: Callable[[], T], note_fault: Callable[[str], None]) -> T:
        failing_since = None
        pause = self.first_pause_seconds
        while True:
            try:
                result = action()
            except TransientError as fault:
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                if self.give_up_after_seconds is not None and waited >= self.give_up_after_seconds:
                    raise IcefeedError(
                        f"Gave up after {waited:.0f} s: {fault} Nothing is lost; run again when "
                        "it is back."
                    ) from fault
                note_fault(fault.kind)
                self.events.retrying(fault, pause)
                if waited >= GIVES_UP_SECONDS:
                    self.events.keeps_failing(fault)
            else:
                if failing_since is not None:
                    log.info("It works again, after %.0f s.", time.monotonic() - failing_since)
                return result
            self.pause(pause * random.uniform(0.8, 1.2))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
