"""Takes messages off the queue: with one call at a time while it is quiet, many while it is not."""

import threading
from collections.abc import Callable
from functools import partial

from icefeed.discovery.queue.leases import PARALLEL_CALLS, Leases
from icefeed.discovery.queue.queue import Message, Queue
from icefeed.discovery.queue.threads import Threads
from icefeed.errors import TransientError
from icefeed.logs import log
from icefeed.retry import Retry

_POLL_SECONDS = 0.05
_BRIEF_SECONDS = 1
_REPLY_SECONDS = 3


class Receivers:
    """Polls a queue in one thread, which helpers join while there is a backlog."""

    def __init__(
        self,
        queue: Queue,
        leases: Leases,
        accept: Callable[[Message], None],
        has_room: Callable[[int], bool],
        retry: Retry,
        wait_seconds: int,
        pause_seconds: float,
    ) -> None:
        """`has_room` is told how many messages are held or asked for."""
        self.empty_polls = 0
        self.is_idle = False
        """Whether the last poll found nothing."""
        self.is_failing = False
        self._queue = queue
        self._leases = leases
        self._accept = accept
        self._has_room = has_room
        self._wait_seconds = wait_seconds
        self._pause_seconds = max(pause_seconds, _POLL_SECONDS)
        self._lock = threading.Lock()
        self._asked_for = 0
        self._helpers = 0
        self._is_busy = threading.Event()
        self.threads = Threads(retry)
        self.threads.start("receive", self._lead)
        for number in range(1, PARALLEL_CALLS):
            self.threads.start(f"receive-{number}", partial(self._help, number))

    def close(self) -> None:
        """Stops, and waits out the open polls: SQS hands messages even to an abandoned one."""
        self.threads.retry.stop.set()
        self._is_busy.set()
        self.threads.stop(max(self._wait_seconds, _BRIEF_SECONDS) + _REPLY_SECONDS)

    def _lead(self) -> None:
        retry = self.threads.retry
        while True:
            count = retry.call(self._poll)
            if count is None:
                retry.pause(_POLL_SECONDS)
            elif count == 0:
                self.empty_polls += 1
                self.is_idle = True
                retry.pause(self._pause_seconds)
            else:
                retry.pause(0)

    def _poll(self) -> int | None:
        # Brief while messages flow, so that the end of a backlog is noticed soon.
        wait = self._wait_seconds if self.is_idle else min(self._wait_seconds, _BRIEF_SECONDS)
        try:
            count = self._receive(wait)
        except TransientError:
            self.is_failing = True
            raise
        self.is_failing = False
        return count

    def _help(self, number: int) -> None:
        retry = self.threads.retry
        count = None
        while True:
            if not retry.stop.is_set():
                self._is_busy.wait(_BRIEF_SECONDS)
            retry.pause(0 if count else _POLL_SECONDS)
            try:
                count = self._receive(_BRIEF_SECONDS) if number <= self._helpers else None
            except TransientError as fault:
                # An outage meets the lead too, which warns once where all of these would.
                log.debug("%s", fault)
                self._set_helpers(0)

    def _receive(self, wait_seconds: int) -> int | None:
        """Makes one call. Returns how many messages came, or None if there was no room to ask."""
        with self._lock:
            if not self._has_room(len(self._leases) + self._asked_for + self._queue.most_entries):
                return None
            self._asked_for += self._queue.most_entries
        try:
            messages = self._queue.receive(wait_seconds, self._leases.seconds)
            new = self._leases.hold(messages)
        finally:
            with self._lock:
                self._asked_for -= self._queue.most_entries
        if messages:
            self.is_idle = False
        for message in new:
            self._accept(message)
        is_backlog = len(messages) >= self._queue.most_entries / 2
        self._set_helpers(self._helpers + 2 if is_backlog else self._helpers - 1)
        return len(messages)

    def _set_helpers(self, count: int) -> None:
        with self._lock:
            self._helpers = min(max(count, 0), PARALLEL_CALLS - 1)
            if self._helpers:
                self._is_busy.set()
            elif not self.threads.retry.stop.is_set():
                self._is_busy.clear()
