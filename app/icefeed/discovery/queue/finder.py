"""Finds files by their notifications, and fills what is left of a batch from the backfill."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import BatchLimit, Candidates, NewestFile, skip_reasons
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.discovery.queue.backfill import PAGE_FILES, Backfill, BackfillLimit
from icefeed.discovery.queue.inbox import Inbox
from icefeed.discovery.queue.leases import HeldMessage
from icefeed.discovery.queue.pending import PendingFiles
from icefeed.discovery.queue.queue import Queue
from icefeed.ledger.ledger import Ledger
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.worker.rejects import BadMessage


@dataclass(frozen=True)
class Subscription:
    """A queue's inbox, and where one feed's files wait in it."""

    inbox: Inbox
    pending: PendingFiles


class QueueFinder:
    """The finder that reads a queue."""

    def __init__(
        self,
        settings: Settings,
        subscription: Subscription,
        queue: Queue,
        selection: Selection,
        store: Store,
        batch_limit: Callable[[], BatchLimit],
        retry: Retry,
        once: bool,
    ) -> None:
        assert settings.source.queue
        self._file = settings.source.file
        self._settings = settings.source.queue
        self._inbox = subscription.inbox
        self._pending = subscription.pending
        self._selection = selection
        self._store = store
        self._batch_limit = batch_limit
        self._retry = retry
        self._once = once
        self._limit = BackfillLimit(settings.processing_time.seconds)
        self._backfill: Backfill | None = None
        self._elsewhere = 0
        """About how many messages are on the queue, and not held here."""
        self._is_fifo = queue.is_fifo
        self._batch_files = (
            queue.most_entries if queue.is_fifo else self._file.max_files_per_trigger
        )
        self._newest = NewestFile()
        self._bad: list[tuple[BadMessage, HeldMessage]] = []
        self._pending.is_down = False

    @property
    def backlog(self) -> int:
        listed = self._backfill.waiting if self._backfill else 0
        # What is still on a shared queue may be another feed's.
        on_queue = 0 if self._inbox.is_shared else self._elsewhere
        return self._pending.waiting + on_queue + listed

    def waiting_files(self) -> list[SourceFile]:
        listed = self._backfill.waiting_files() if self._backfill else []
        return self._pending.waiting_files() + listed

    @property
    def is_held_up(self) -> bool:
        return self._is_fifo and bool(self._elsewhere or self._pending.waiting)

    def sample(self) -> list[SourceFile]:
        inbox = self._inbox
        self._gather()
        # One run has no second chance, and this feed's files may be behind the others'.
        while self._once and not (self._pending.waiting or inbox.is_quiet or inbox.is_drained()):
            inbox.check()
            self._retry.pause(inbox.poll_seconds)
        inbox.check()
        files = self._pending.peek(self._store)
        if folder := self._selection.backfill:
            listed = (
                f for f in folder.files(self._store) if not self._selection.skip_reason(f.url)
            )
            files += islice(listed, PAGE_FILES)
        return files

    def begin(self, ledger: Ledger, preexisting: PreexistingFiles) -> None:
        self._ledger = ledger
        self._preexisting = preexisting
        self._retry.call(ledger.catch_up)
        if self._settings.backfill:
            self._backfill = Backfill(
                self._settings.backfill,
                self._selection,
                self._store,
                self._pick_new,
                ledger.state.backfill,
                self._file.min_file_age_seconds or 0,
                self._retry,
                self._once,
            )
        self._gather()

    def next_candidates(self) -> Candidates:
        inbox = self._inbox
        pick_new = self._ledger.index.new_if_announced
        inbox.check()
        limit = self._batch_limit()
        candidates = self._retry.call(
            lambda: self._pending.take(self._store, limit, pick_new, self._oldest_micros())
        )
        self._bad += inbox.take_bad()
        candidates.bad_messages += (message for message, _ in self._bad)
        if candidates:
            candidates = self._with_newest(candidates)
        elif self._elsewhere:
            self._elsewhere = inbox.queued_elsewhere(trust_empty_poll=True) or 0
        if self._backfill:
            self._backfill.fill(candidates, limit if self._once else self._limit.part_of(limit))
        return candidates

    def all_candidates(self) -> Iterator[Candidates]:
        while True:
            self._gather()
            candidates = self.next_candidates()
            is_listed = self._backfill is None or self._backfill.is_done
            yield candidates
            if is_listed and self._inbox.is_drained():
                return
            self._retry.pause(0 if candidates else self._inbox.poll_seconds)

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        self._inbox.notice_old_messages()
        self._pending.recorded(candidates)
        while self._bad:
            self._bad.pop()[1].release()
        self._limit.adjust(seconds)

    def close(self) -> None:
        if self._backfill:
            self._backfill.close()
        self._pending.put_back()
        self._inbox.bad.extend(self._bad)

    def _gather(self) -> None:
        self._inbox.gather(self._pending, self._batch_files)

    def _with_newest(self, candidates: Candidates) -> Candidates:
        """Advances the time that `max_file_age` counts from, but only once the backlog is empty.

        Any sooner, it would age out files that are only waiting their turn.
        """
        has_age_limit = self._file.max_file_age_seconds is not None
        elsewhere = self._inbox.queued_elsewhere(trust_empty_poll=not has_age_limit)
        self._elsewhere = elsewhere or 0
        self._newest.note(candidates.files, time.time())
        if not has_age_limit or elsewhere != 0 or self._pending.waiting:
            return candidates
        return replace(candidates, newest_micros=self._newest.micros)

    def _oldest_micros(self) -> float:
        return self._file.oldest_micros(self._ledger.state.newest_modified_micros)

    def _pick_new(
        self, files: Sequence[SourceFile], is_first_pass: bool
    ) -> dict[SourceFile, str | None]:
        new = self._ledger.index.new_if_listed(files)
        oldest = -math.inf if is_first_pass else self._oldest_micros()
        return dict.fromkeys(new) | skip_reasons(new, oldest, self._preexisting.before_queue_start)
