"""The one consumer of a queue: receives, holds and deletes its messages for all its feeds."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from icefeed.config.settings import QueueSettings
from icefeed.discovery.queue.leases import LONGEST_SECONDS, HeldMessage, Leases
from icefeed.discovery.queue.pending import PendingFiles
from icefeed.discovery.queue.queue import Message, Queue
from icefeed.discovery.queue.receivers import Receivers
from icefeed.discovery.queue.router import Router
from icefeed.discovery.queue.tally import TEST
from icefeed.errors import TransientError
from icefeed.logs import counted, log, log_prefix
from icefeed.retry import Retry
from icefeed.worker.rejects import BadMessage

POLL_SECONDS = 0.05
# A long poll asks all of SQS's servers, a short one only some.
DRAINING_WAIT_SECONDS = 1
COUNTS_LAG_SECONDS = 60
# Only by taking in one feed's backlog can another's file behind it be seen. SQS allows 120,000.
MOST_HELD_FOR_MANY = 100_000

_EMPTY_POLLS_TO_BELIEVE = 3
_GATHERING_SECONDS = 5
_LAPSE_SECONDS = 3
_MOST_BAD_CHARACTERS = 16 * 1024**2


class Inbox:
    """Receives a queue's messages from `open` until `close`, and routes them. For any thread."""

    _leases: Leases

    def __init__(
        self, router: Router, settings: QueueSettings, retry: Retry, once: bool, is_shared: bool
    ) -> None:
        self.router = router
        self.retry = retry
        self.is_shared = is_shared
        self.queue: Queue | None = None
        self.bad: deque[tuple[BadMessage, HeldMessage]] = deque()
        """Messages that are not understood. Any feed may keep them in its rejects."""
        self._name = retry.events.feed if is_shared else None
        self._settings = settings
        self._once = once
        self._lock = threading.RLock()
        self._is_drained = False

    def open(self, open_queue: Callable[[], Queue]) -> Queue:
        """Starts to receive, or starts again after a failure."""
        with self._lock, log_prefix(self._name):
            if self.queue and (
                self._leases.threads.has_failed or self._receivers.threads.has_failed
            ):
                self.close()
            if self.queue is None:
                queue = open_queue()
                self._start(queue)
                self.queue = queue
            return self.queue

    @property
    def poll_seconds(self) -> float:
        """How often a waiting feed looks for files. With many feeds, each looks less often."""
        return POLL_SECONDS * max(len(self.router.subscribers) / 10, 1)

    @property
    def is_quiet(self) -> bool:
        """Whether no more is coming in for now."""
        return self._receivers.is_idle or not self._has_room(len(self._leases) + self._most_entries)

    def check(self) -> None:
        """Raises what has stopped the receiving or deleting."""
        self._receivers.threads.check()
        self._leases.threads.check()
        with log_prefix(self._name):
            self.router.tally.report()

    def take_bad(self) -> Iterator[tuple[BadMessage, HeldMessage]]:
        with suppress(IndexError):  # Until none is left, of which another feed may take some.
            while True:
                yield self.bad.popleft()

    def gather(self, pending: PendingFiles, batch_files: int) -> None:
        """Gives a backlog a moment to come in, or the first ten messages would be a batch."""
        deadline = time.monotonic() + _GATHERING_SECONDS
        while time.monotonic() < deadline and not self.is_quiet and pending.waiting < batch_files:
            self.check()
            self.retry.pause(self.poll_seconds)

    def suspend(self, pending: PendingFiles) -> None:
        """Marks a feed as ended or failed. Its messages wait here while there is room."""
        pending.is_down = True
        if self._is_crowded:
            pending.defer_all(LONGEST_SECONDS)

    def queued_elsewhere(self, trust_empty_poll: bool) -> int | None:
        """Estimates how many messages this driver does not hold. None if that is not known."""
        if self._receivers.is_failing or (queue := self.queue) is None:
            return None
        if trust_empty_poll and self._receivers.is_idle and not queue.is_fifo:
            return 0
        try:
            depth = queue.depth()
        except TransientError as fault:
            log.warning("%s", fault)
            return None
        if depth is None:
            return 0 if self._receivers.is_idle else None
        return depth.visible + depth.delayed + max(depth.hidden - len(self._leases), 0)

    def is_drained(self) -> bool:
        """Whether all that was there at the start is done. To be asked again and again."""
        with self._lock, log_prefix(self._name):
            self._is_drained = (self._is_drained and self.is_shared) or self._seems_drained()
            return self._is_drained

    def notice_old_messages(self) -> None:
        """Notes that messages from before the run are still held, however long a batch took."""
        if self._once and self._leases.holds_any_sent_before(self._started_micros):
            self._last_old_at = time.monotonic()

    def close(self) -> None:
        with self._lock, log_prefix(self._name):
            if self.queue:
                self._receivers.close()
                self._leases.close()
                self.router.tally.report(is_last=True)
            self.queue = None

    def _start(self, queue: Queue) -> None:
        settings, retry, once = self._settings, self.retry, self._once
        timeout = retry.call(queue.visibility_seconds)
        if queue.is_fifo:
            log.warning(
                "A FIFO queue gives a batch at most %d files of each message group. A standard "
                "queue is far faster, and as safe.",
                queue.most_entries,
            )
        self._most_entries = queue.most_entries
        self._started_micros = time.time_ns() // 1000
        self._last_old_at = time.monotonic()
        self._polls_before_quiet = 0
        self._leases = Leases(queue, timeout, retry, keeps_deferred=once)
        self._receivers = Receivers(
            queue,
            self._leases,
            partial(self._accept, queue, self._leases),
            self._has_room,
            retry,
            DRAINING_WAIT_SECONDS if once else settings.long_polling_wait_time_seconds,
            0 if once else settings.fetch_interval_seconds,
        )

    @property
    def _is_crowded(self) -> bool:
        """Whether a feed that is down must give its messages back. One run never restarts it."""
        return self._once or (self.queue is not None and 2 * len(self._leases) > MOST_HELD_FOR_MANY)

    def _has_room(self, messages: int) -> bool:
        if sum(len(bad.body) for bad, _ in self.bad.copy()) >= _MOST_BAD_CHARACTERS:
            return False
        if self.is_shared:
            return messages <= MOST_HELD_FOR_MANY
        return self.router.subscribers[0].has_room(messages)

    def _seems_drained(self) -> bool:
        """Whether one run may end.

        Neither an empty reply nor a count of 0 proves that alone. On a queue that never rests, or
        whose messages someone else holds, a run ends when no old message has come for a while.
        """
        queue, leases = self.queue, self._leases
        polls = self._receivers.empty_polls
        assert queue

        def left() -> int | None:
            depth = self.retry.call(queue.depth)
            return max(depth.total - leases.deferred, 0) if depth else None

        def is_empty() -> bool:
            # Without a count, only time shows what a killed driver has left hidden.
            is_late = time.monotonic() - self._last_old_at > leases.seconds + _LAPSE_SECONDS
            count = left()
            return is_late if count is None else count == 0

        if len(leases) > leases.deferred:
            self._polls_before_quiet = polls
            self.notice_old_messages()
        elif polls - self._polls_before_quiet >= _EMPTY_POLLS_TO_BELIEVE:
            if is_empty() and len(leases) == leases.deferred:
                return True
            self._polls_before_quiet = polls - _EMPTY_POLLS_TO_BELIEVE + 1
        waited = time.monotonic() - self._last_old_at
        if waited < COUNTS_LAG_SECONDS + leases.seconds or self._receivers.is_failing:
            return False
        if count := left():
            log.warning(
                "Left for the next run: about %s, sent since this one began, delayed, or held by "
                "another consumer.",
                counted(count, "message"),
            )
        return True

    def _accept(self, queue: Queue, leases: Leases, message: Message) -> None:
        """Hands each event of a message to the feeds that take it."""
        if message.sent_micros < self._started_micros:
            self._last_old_at = time.monotonic()
        notification = queue.parse(message.body)
        if notification.is_test:
            self.router.tally.count(TEST)
        parts = [
            (event, taker) for event in notification.events for taker in self.router.takers(event)
        ]
        # One more part keeps the message until all have been handed out.
        held = HeldMessage(leases, message.id, len(parts) + 1)
        for event, pending in parts:
            if pending is None:
                held.release(again_in_seconds=leases.seconds)
                continue
            pending.accept(held, event, message.sent_micros)
            if pending.is_down and self._is_crowded:
                pending.defer_arrived(LONGEST_SECONDS)
        if notification.problem:
            self.bad.append((BadMessage(message.id, message.body, notification.problem), held))
        else:
            held.release()
