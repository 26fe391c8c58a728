"""The messages that this driver holds: kept invisible until they are deleted or given back.

None of this carries the promise. A lease that lapses or a delete that is lost only costs a second
delivery, which the ledger recognises.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from icefeed.discovery.queue.queue import EntryFailure, Message, Queue
from icefeed.discovery.queue.threads import Threads
from icefeed.errors import IcefeedError, TransientError
from icefeed.logs import counted, log
from icefeed.retry import Retry

PARALLEL_CALLS = 16
# After a crash, messages come back within this time.
LONGEST_SECONDS = 300

_SHORTEST_SECONDS = 2
# SQS ends a message's invisibility 12 hours after its delivery, and refuses to be asked for more.
_LAST_SECOND = 12 * 3600 - 120
_DELETE_POLL_SECONDS = 0.05
_DEFER_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 5


@dataclass(slots=True)
class _Lease:
    message_id: str
    handle: str
    sent_micros: int
    received_at: float
    renew_at: float


_Call = Callable[[Sequence[_Lease]], Mapping[int, EntryFailure]]


class HeldMessage:
    """A message that is deleted once every feed has recorded its parts of it."""

    _lock = threading.Lock()

    def __init__(self, leases: "Leases", message_id: str, parts: int) -> None:
        self._leases = leases
        self._id = message_id
        self._parts = parts
        self._again_in = 0

    def release(self, again_in_seconds: int = 0) -> None:
        """Lets go of one part. With `again_in_seconds`, the message must come again."""
        with self._lock:
            self._parts -= 1
            self._again_in = max(self._again_in, again_in_seconds)
            if self._parts:
                return
        if self._again_in:
            self._leases.defer(self._id, self._again_in)
        else:
            self._leases.finish(self._id)


class Leases:
    """Renews, deletes and gives back the held messages, in threads of its own."""

    def __init__(
        self,
        queue: Queue,
        visibility_seconds: int,
        retry: Retry,
        clock: Callable[[], float] = time.monotonic,
        keeps_deferred: bool = False,
    ) -> None:
        """`keeps_deferred` hides deferred messages to the end, or one run would get them again."""
        self.seconds = min(max(visibility_seconds, _SHORTEST_SECONDS), LONGEST_SECONDS)
        self._queue = queue
        self._clock = clock
        self._lock = threading.Lock()
        self._held: dict[str, _Lease] = {}
        self._done: set[str] = set()
        self._deferred: dict[str, int] = {}
        # One for each verb, so that a batch's deletes do not keep an extension waiting.
        self._pools: dict[str, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(PARALLEL_CALLS)
        )
        self.threads = Threads(retry)
        self.threads.start("renew", lambda: self._repeat(self._renew, min(self.seconds / 10, 1)))
        self.threads.start("delete", lambda: self._repeat(self._delete, _DELETE_POLL_SECONDS))
        if not keeps_deferred:
            self.threads.start(
                "defer", lambda: self._repeat(self._return_deferred, _DEFER_POLL_SECONDS)
            )

    def __len__(self) -> int:
        return len(self._held)

    @property
    def deferred(self) -> int:
        return len(self._deferred)

    def hold(self, messages: Iterable[Message]) -> list[Message]:
        """Holds messages, and returns the new ones. One that is held already gets a new handle."""
        now = self._clock()
        new = []
        with self._lock:
            for message in messages:
                if message.id not in self._held:
                    new.append(message)
                self._held[message.id] = _Lease(
                    message.id, message.handle, message.sent_micros, now, now + self.seconds / 2
                )
        return new

    def finish(self, message_id: str) -> None:
        """Has a message deleted, since all that it announced is recorded."""
        with self._lock:
            self._done.add(message_id)

    def defer(self, message_id: str, seconds: int) -> None:
        """Has a message come again after so long, for a feed that cannot take it now."""
        with self._lock:
            self._deferred[message_id] = seconds

    def holds_any_sent_before(self, micros: int) -> bool:
        with self._lock:
            busy = (
                lease for lease in self._held.values() if lease.message_id not in self._deferred
            )
            return any(lease.sent_micros < micros for lease in busy)

    def close(self) -> None:
        """Deletes what is finished and gives back the rest. Nothing may be received any more."""
        self.threads.stop(_CLOSING_SECONDS)
        hurry = Retry(_CLOSING_SECONDS, first_pause_seconds=0.1)
        for step in (self._delete, self._return_unfinished):
            try:
                hurry.call(step)
            except IcefeedError as error:
                cause = error.__cause__ if isinstance(error.__cause__, TransientError) else error
                log.warning("%s Those messages come back by themselves; none is lost.", cause)
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _repeat(self, step: Callable[[], None], pause_seconds: float) -> None:
        while True:
            self.threads.retry.call(step)
            self.threads.retry.pause(pause_seconds)

    def _delete(self) -> None:
        with self._lock:
            leases = [self._held[message_id] for message_id in self._done]
        self._call_in_batches(
            leases,
            "delete",
            lambda batch: self._queue.ack([lease.handle for lease in batch]),
            self._drop,
        )

    def _return_deferred(self) -> None:
        with self._lock:
            delays = dict(self._deferred)
            leases = [self._held[message_id] for message_id in delays]
        self._call_in_batches(
            leases,
            "hand back",
            lambda batch: self._queue.extend(
                [(lease.handle, delays[lease.message_id]) for lease in batch]
            ),
            self._drop,
        )

    def _return_unfinished(self) -> None:
        leases = self._unfinished()
        self._call_in_batches(
            leases,
            "give back",
            lambda batch: self._queue.extend([(lease.handle, 0) for lease in batch]),
            self._drop,
        )
        if leases:
            log.info("Gave %s back to the queue.", counted(len(leases), "message"))

    def _drop(self, lease: _Lease, _succeeded: bool) -> None:
        # If it was delivered again meanwhile, the new handle must be used as well.
        if self._held.get(lease.message_id) is lease:
            del self._held[lease.message_id]
            self._done.discard(lease.message_id)
            self._deferred.pop(lease.message_id, None)

    def _renew(self) -> None:
        now = self._clock()

        def seconds(lease: _Lease) -> int:
            """Returns the next extension, which grows with age to save calls."""
            age = int(now - lease.received_at)
            return min(max(self.seconds, age), LONGEST_SECONDS, _LAST_SECOND - age)

        def renewed(lease: _Lease, succeeded: bool) -> None:
            lease.renew_at = now + seconds(lease) / 2 if succeeded else math.inf

        due = [
            lease for lease in self._unfinished() if lease.renew_at <= now and seconds(lease) > 0
        ]
        self._call_in_batches(
            due,
            "extend",
            lambda batch: self._queue.extend([(lease.handle, seconds(lease)) for lease in batch]),
            renewed,
        )

    def _unfinished(self) -> list[_Lease]:
        with self._lock:
            return [lease for lease in self._held.values() if lease.message_id not in self._done]

    def _call_in_batches(
        self,
        leases: Sequence[_Lease],
        verb: str,
        call: _Call,
        settle: Callable[[_Lease, bool], None],
    ) -> None:
        """Calls the queue for these leases, in parallel. Raises TransientError if some are left.

        `settle` is told of each lease whose call has succeeded, or has failed for good.
        """

        def attempt(batch: Sequence[_Lease]) -> Iterable[EntryFailure]:
            failures = call(batch)
            with self._lock:
                for position, lease in enumerate(batch):
                    if position not in failures or not failures[position].is_transient:
                        settle(lease, position not in failures)
            return failures.values()

        most = self._queue.most_entries
        batches = [leases[at : at + most] for at in range(0, len(leases), most)]
        failures = [failure for some in self._pools[verb].map(attempt, batches) for failure in some]

        def describe(some: list[EntryFailure]) -> str:
            return f"The queue did not {verb} {counted(len(some), 'message')}: {some[0].code}."

        if lapsed := [failure for failure in failures if not failure.is_transient]:
            log.warning("%s If one comes again, it is recognised.", describe(lapsed))
        if passing := [failure for failure in failures if failure.is_transient]:
            raise TransientError(describe(passing), self._queue.service)
