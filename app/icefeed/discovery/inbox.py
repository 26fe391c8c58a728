"""A queue as a source of offers: receives, holds and deletes its messages."""

import time

from icefeed.config.settings import File, Queue
from icefeed.discovery.announced import Announced
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.leases import Leases
from icefeed.discovery.offer import Offer
from icefeed.discovery.receivers import Receivers
from icefeed.discovery.sqs import MOST_ENTRIES, Message, Sqs
from icefeed.errors import PassingFault
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.storage.s3 import S3Store

POLL_SECONDS = 0.05
# A long poll asks all of SQS's servers, a short one only some.
DRAINING_WAIT_SECONDS = 1
COUNTS_LAG_SECONDS = 60

_EMPTY_POLLS_TO_BELIEVE = 3
_GATHERING_SECONDS = 5


class Inbox:
    def __init__(
        self,
        sqs: Sqs,
        inclusion: Inclusion,
        store: S3Store,
        file: File,
        queue: Queue,
        patience: Patience,
        once: bool,
    ) -> None:
        timeout = patience.retry(lambda: sqs.attributes("VisibilityTimeout"))["VisibilityTimeout"]
        self._sqs = sqs
        self._batch_files = file.max_files_per_trigger
        self._patience = patience
        self._started_micros = time.time_ns() // 1000
        self._last_old_at = time.monotonic()
        self._polls_before_quiet = 0
        self._leases = Leases(sqs, int(timeout), patience)
        self.announced = Announced(inclusion, store, file, self._leases.finish, patience.metrics)
        self._receivers = Receivers(
            sqs,
            self._leases,
            self._accept,
            self.announced.has_room,
            patience,
            DRAINING_WAIT_SECONDS if once else queue.long_polling_wait_time_seconds,
            0 if once else queue.fetch_interval_seconds,
        )

    def check(self) -> None:
        """Raises what has stopped the receiving or deleting."""
        self._receivers.check()
        self._leases.check()
        self.announced.tally.report()

    def gather(self) -> None:
        """Give a backlog a moment to come in, or the first ten messages would be a batch."""
        deadline = time.monotonic() + _GATHERING_SECONDS
        while time.monotonic() < deadline and not self._receivers.is_idle:
            is_full = not self.announced.has_room(len(self._leases) + MOST_ENTRIES)
            if is_full or self.announced.waiting >= self._batch_files:
                return
            self.check()
            self._patience.pause(POLL_SECONDS)

    def recorded(self, offer: Offer) -> None:
        self._notice_old_messages()  # A long batch is no sign that they have stopped coming.
        self.announced.recorded(offer)

    def queued_elsewhere(self, trust_empty_poll: bool) -> int | None:
        """About how many messages this driver does not hold. None while SQS is out."""
        if self._receivers.is_failing:
            return None
        if trust_empty_poll and self._receivers.is_idle:
            return 0
        try:
            depth = self._sqs.depth()
        except PassingFault as fault:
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
            if not self._patience.retry(self._sqs.depth).total and not len(self._leases):
                return True
            self._polls_before_quiet = polls - _EMPTY_POLLS_TO_BELIEVE + 1
        waited = time.monotonic() - self._last_old_at
        if waited < COUNTS_LAG_SECONDS + self._leases.seconds or self._receivers.is_failing:
            return False
        if left := self._patience.retry(self._sqs.depth).total:
            log.warning(
                "Left for the next run: about %s, sent since this one began, delayed, or held by "
                "another consumer.",
                counted(left, "message"),
            )
        return True

    def close(self) -> None:
        self._receivers.close()
        self._leases.close()
        self.announced.tally.report(is_last=True)

    def _notice_old_messages(self) -> None:
        if self._leases.holds_any_sent_before(self._started_micros):
            self._last_old_at = time.monotonic()

    def _accept(self, message: Message) -> None:
        if message.sent_micros < self._started_micros:
            self._last_old_at = time.monotonic()
        self.announced.accept(message)
