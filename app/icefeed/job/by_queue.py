"""Finds files by their notifications, and fills what is left of a batch from the backfill."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from icefeed.config.settings import Settings
from icefeed.discovery.backfill import PAGE_FILES, Backfill
from icefeed.discovery.inbox import POLL_SECONDS, Inbox
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.offer import NEWEST_KEY, Offer, Room
from icefeed.discovery.share import Share
from icefeed.job.existing import Existing
from icefeed.job.source import Source
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING, TOO_OLD
from icefeed.retry import Patience
from icefeed.storage.files import SourceFile
from icefeed.storage.s3 import S3Store


class ByQueue:
    def __init__(
        self,
        settings: Settings,
        source: Source,
        inclusion: Inclusion,
        patience: Patience,
        once: bool,
    ) -> None:
        assert settings.source.queue
        self._file, self._queue = settings.source.file, settings.source.queue
        self._inclusion = inclusion
        self._store = S3Store(source.access)
        self._patience = patience
        self._once = once
        self._share = Share(settings.processing_time.seconds)
        self._backfill: Backfill | None = None
        self._elsewhere = 0
        self._newest_micros = 0
        self._inbox = Inbox(
            source.sqs(), inclusion, self._store, self._file, self._queue, patience, once
        )

    @property
    def backlog(self) -> int:
        listed = self._backfill.waiting if self._backfill else 0
        return self._inbox.announced.waiting + self._elsewhere + listed

    @property
    def backlog_bytes(self) -> int:
        listed = self._backfill.waiting_bytes if self._backfill else 0
        return self._inbox.announced.waiting_bytes + listed

    def sample(self) -> list[SourceFile]:
        self._inbox.gather()
        self._inbox.check()
        files = self._inbox.announced.peek()
        if selection := self._inclusion.backfill:
            listed = (
                f for f in selection.files(self._store) if not self._inclusion.objection(f.url)
            )
            files += islice(listed, PAGE_FILES)
        return files

    def begin(self, ledger: Ledger, existing: Existing) -> None:
        self._ledger = ledger
        self._existing = existing
        self._patience.retry(ledger.catch_up)
        if self._queue.backfill:
            self._backfill = Backfill(
                self._queue.backfill,
                self._inclusion,
                self._store,
                self._sort,
                ledger.job_state or {},
                self._file.min_file_age_seconds or 0,
                self._patience,
                self._once,
            )
        self._inbox.gather()

    def next_offer(self) -> Offer:
        inbox, file = self._inbox, self._file
        inbox.check()
        room = Room(file.max_files_per_trigger, file.max_bytes_per_trigger)
        offer = self._patience.retry(
            lambda: inbox.announced.take(room, self._ledger.index.unsettled, self._oldest_micros())
        )
        if offer:
            offer = self._with_newest(offer)
        if self._backfill:
            self._backfill.fill(offer, room if self._once else self._share.of(room))
        return offer

    def offers(self) -> Iterator[Offer]:
        while True:
            self._inbox.gather()
            offer = self.next_offer()
            is_listed = self._backfill is None or self._backfill.is_done
            yield offer
            if is_listed and self._inbox.is_drained():
                return
            self._patience.pause(0 if offer else POLL_SECONDS)

    def recorded(self, offer: Offer, seconds: float) -> None:
        self._inbox.recorded(offer)
        self._share.adjust(seconds)

    def close(self) -> None:
        if self._backfill:
            self._backfill.close()
        self._inbox.close()

    def _with_newest(self, offer: Offer) -> Offer:
        """Moved any sooner, the mark would age out files that are only waiting their turn."""
        has_age_limit = self._file.max_file_age_seconds is not None
        elsewhere = self._inbox.queued_elsewhere(trust_empty_poll=not has_age_limit)
        self._elsewhere = elsewhere or 0
        now_micros = time.time() * 1e6
        times = [f.modified_micros for f in offer.files if f.modified_micros <= now_micros]
        self._newest_micros = max([self._newest_micros, *times])
        if not has_age_limit or elsewhere != 0 or self._inbox.announced.waiting:
            return offer
        return replace(offer, newest_micros=self._newest_micros)

    def _oldest_micros(self) -> float:
        return self._file.oldest_micros((self._ledger.job_state or {}).get(NEWEST_KEY))

    def _sort(
        self, files: Sequence[SourceFile], is_first_pass: bool
    ) -> dict[SourceFile, str | None]:
        new = self._ledger.index.unrecorded(files)
        reasons: dict[SourceFile, str | None] = dict.fromkeys(new)
        if not is_first_pass:
            oldest = self._oldest_micros()
            reasons |= {file: TOO_OLD for file in new if file.modified_micros < oldest}
        return reasons | dict.fromkeys(self._existing.before_queue_start(new), EXISTING)
