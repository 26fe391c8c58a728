"""A queue as a source of offers: receives, holds and deletes its messages."""

import time

from icefeed.config.settings import File
from icefeed.config.settings import Queue as QueueSettings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.leases import Leases
from icefeed.discovery.pending import PendingFiles
from icefeed.discovery.queue import Message, Queue
from icefeed.discovery.receivers import Receivers
from icefeed.discovery.selection import Selection
from icefeed.errors import TransientError
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.store import Store

POLL_SECONDS = 0.05
# A long poll asks all of SQS's servers, a short one only some.
DRAINING_WAIT_SECONDS = 1
COUNTS_LAG_SECONDS = 60

_EMPTY_POLLS_TO_BELIEVE = 3
_GATHERING_SECONDS = 5


class Inbox:
    def __init__(
        self,
        queue: Queue,
        selection: Selection,
        store: Store,
        file: File,
        settings: QueueSettings,
        retry: Retry,
        once: bool,
    ) -> None:
        timeout = retry.call(queue.visibility_seconds)
        self._queue = queue
        self._batch_files = queue.most_entries if queue.is_fifo else file.max_files_per_trigger
        self._retry = retry
        self._started_micros = time.time_ns() // 1000
        self._last_old_at = time.monotonic()
        self._polls_before_quiet = 0
        self._leases = Leases(queue, timeout, retry)
        self.pending = PendingFiles(selection, store, file, self._leases.finish, retry.events)
        self._receivers = Receivers(
            queue,
            self._leases,
            self._accept,
            self.pending.has_room,
            retry,
            DRAINING_WAIT_SECONDS if once else settings.long_polling_wait_time_seconds,
            0 if once else settings.fetch_interval_seconds,
        )

    def check(self) -> None:
        """Raises what has stopped the receiving or deleting."""
        self._receivers.check()
        self._leases.check()
        self.pending.tally.report()

    def gather(self) -> None:
        """Give a backlog a moment to come in, or the first ten messages would be a batch."""
        deadline = time.monotonic() + _GATHERING_SECONDS
        while time.monotonic() < deadline and not self._receivers.is_idle:
            is_full = not self.pending.has_room(len(self._leases) + self._queue.most_entries)
            if is_full or self.pending.waiting >= self._batch_files:
                return
            self.check()
            self._retry.pause(POLL_SECONDS)

    def recorded(self, candidates: Candidates) -> None:
        self._notice_old_messages()  # A long batch is no sign that they have stopped coming.
        self.pending.recorded(candidates)

    def queued_elsewhere(self, trust_empty_poll: bool) -> int | None:
        """About how many messages this driver does not hold. None while SQS is out."""
        if self._receivers.is_failing:
            return None
        if trust_empty_poll and self._receivers.is_idle and not self._queue.is_fifo:
            return 0
        try:
            depth = self._queue.depth()
        except TransientError as fault:
            log.warning("%s", fault)
            return None
        return depth.visible + depth.delayed + max(depth.hidden - len(self._leases), 0)

    def is_drained(self) -> bool:
        """Whether all that was there at the start is done. To be asked again and again.

        Neither an empty reply nor a count of 0 proves it alone. On a queue that never rests, or
        whose messages someone else holds, it ends when no old message has come for a while.
        """
        polls = self._receivers.empty_polls
        if len(self._leases):
            self._polls_before_quiet = polls
            self._notice_old_messages()
        elif polls - self._polls_before_quiet >= _EMPTY_POLLS_TO_BELIEVE:
            if not self._retry.call(self._queue.depth).total and not len(self._leases):
                return True
            self._polls_before_quiet = polls - _EMPTY_POLLS_TO_BELIEVE + 1
        waited = time.monotonic() - self._last_old_at
        if waited < COUNTS_LAG_SECONDS + self._leases.seconds or self._receivers.is_failing:
            return False
        if left := self._retry.call(self._queue.depth).total:
            log.warning(
                "Left for the next run: about %s, sent since this one began, delayed, or held by "
                "another consumer.",
                counted(left, "message"),
            )
        return True

    def close(self) -> None:
        self._receivers.close()
        self._leases.close()
        self.pending.tally.report(is_last=True)

    def _notice_old_messages(self) -> None:
        if self._leases.holds_any_sent_before(self._started_micros):
            self._last_old_at = time.monotonic()

    def _accept(self, message: Message) -> None:
        if message.sent_micros < self._started_micros:
            self._last_old_at = time.monotonic()
        self.pending.accept(message, self._queue.parse(message.body))
