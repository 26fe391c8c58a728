"""Finds the deliveries that are complete. A queue only says when to look."""

import time
from collections.abc import Iterator
from itertools import takewhile

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery, DeliveryState, last_delivery_entries
from icefeed.discovery.deliveries.grouping import DeliveryLayout, Found
from icefeed.discovery.listing import (
    CATCH_UP_SECONDS,
    MOST_WAITS_FOR_SETTLING,
    SETTLING_SECONDS,
    min_age_seconds,
)
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.discovery.queue.finder import Subscription
from icefeed.discovery.queue.leases import HeldMessage
from icefeed.ledger.entries import Entry
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.worker.rejects import BadMessage

_MOST_AT_ONCE = 20
_COPY_PAUSE_SECONDS = 30.0


class DeliveryFinder:
    """Every start lists, so messages are deleted as they come: none is held while parts are due."""

    def __init__(
        self,
        settings: Settings,
        layout: DeliveryLayout,
        store: Store,
        share: Subscription | None,
        retry: Retry,
    ) -> None:
        self._keeps_newest = settings.destination.keeps_newest
        file, delivery = settings.source.file, settings.source.delivery
        self._min_age_seconds = min_age_seconds(file, layout.root)
        self._doubts_markers = not delivery.manifest and file.min_file_age_seconds is None
        self._layout = layout
        self._store = store
        self._share = share
        self._retry = retry
        self._due: list[Delivery] = []
        self._ready_at: dict[SourceFile, float] = {}
        self._settling: dict[SourceFile, float] = {}
        self._skipped: list[SourceFile] = []
        self._first_rows: list[SourceFile] | None = None
        self._last: tuple[object, dict[str, Entry]] = None, {}
        self._look_at = 0.0
        self._bad: list[tuple[BadMessage, HeldMessage]] = []
        self._told: set[str] = set()
        if share:
            share.pending.is_down = False

    @property
    def backlog(self) -> int:
        return sum(len(one.parts) for one in self._due)

    def waiting_files(self) -> list[SourceFile]:
        return [part for one in self._due for part in one.parts]

    @property
    def is_held_up(self) -> bool:
        return bool(self._due)

    def sample(self) -> list[SourceFile]:
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._is_announced()
            self._retry.pause(self._seconds_until_ready())
            complete = [one for one in self._layout.find(self._store).deliveries if one.is_due]
            if self._first_rows is None:
                self._first_rows = [one.as_file for one in complete]
            ripe = self._ready(complete)
            if not self._settling:
                break
        return [part for one in ripe[-1 if self._keeps_newest else 0 :] for part in one.parts]

    def begin(self, ledger: Ledger, existing: PreexistingFiles) -> None:
        self._ledger = ledger
        self._existing = existing

    def next_candidates(self) -> Candidates:
        if not self._due and (self._is_announced() or time.monotonic() >= self._look_at):
            self._retry.call(self._list)
        return self._take()

    def all_candidates(self) -> Iterator[Candidates]:
        while self._share and not self._share.inbox.is_drained():
            self._is_announced()
            if self._share.inbox.bad:
                yield self.next_candidates()
            self._retry.pause(self._share.inbox.poll_seconds)
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._retry.pause(self._seconds_until_ready())
            self._retry.call(self._list)
            yield self._take()
            while self._due:
                yield self._take()
            if not self._settling:
                return
        log.warning(
            "Left for the next run, as it keeps changing: %s.", next(iter(self._settling)).url
        )

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        while self._bad:
            self._bad.pop()[1].release()

    def close(self) -> None:
        if self._share:
            self._share.inbox.bad.extend(self._bad)

    def _is_announced(self) -> bool:
        if (share := self._share) is None:
            return True
        share.inbox.check()
        share.inbox.notice_old_messages()
        return share.pending.defer_all(0) > 0 or bool(self._settling)

    def _take(self) -> Candidates:
        """Those that were there at the start are recorded first."""
        skipped, self._skipped = dict.fromkeys(self._skipped, EXISTING), []
        count = 0 if skipped else len(self._due) if self._keeps_newest else _MOST_AT_ONCE
        candidates = Candidates(skipped=skipped, deliveries=self._due[:count])
        self._due = self._due[count:]
        self._bad += self._share.inbox.take_bad() if self._share else ()
        candidates.bad_messages += (message for message, _ in self._bad)
        return candidates

    def _list(self) -> None:
        ledger = self._ledger
        if is_time := ledger.is_new or time.monotonic() >= self._look_at:
            ledger.catch_up()
        found = self._layout.find(self._store)
        self._retry.events.health.beat()
        asked = ledger.last_batch, [one.url for one in found.deliveries]
        if asked != self._last[0]:
            self._last = asked, last_delivery_entries(ledger, found.deliveries)
        found = found.with_states(self._last[1], ledger)
        self._tell(found)
        due = [one for one in found.deliveries if one.is_due]
        new = [one.as_file for one in due if one.state is DeliveryState.NEW]
        skipped = set(self._existing.to_skip(self._first_rows)(new))
        due = [one for one in due if one.as_file not in skipped]
        self._existing.check_first_listing(sum(len(one.parts) for one in due))
        self._due, self._skipped = self._ready(due), list(skipped)
        if is_time:
            self._look_at = time.monotonic() + CATCH_UP_SECONDS

    def _ready(self, due: list[Delivery]) -> list[Delivery]:
        """A listing takes time, so it may show the marker of one writing and the parts of the next.
        A second one then differs. None overtakes a delivery that is still changing."""
        now = time.time()
        steady = (
            {one.as_file for one in self._layout.find(self._store).deliveries} if due else set()
        )
        ready_at = self._ready_at = {
            one.as_file: self._ready_at.get(one.as_file) or self._settles_at(one, now)
            for one in due
        }
        self._settling = {row: at for row, at in ready_at.items() if at > now or row not in steady}
        return list(takewhile(lambda one: one.as_file not in self._settling, due))

    def _settles_at(self, delivery: Delivery, now: float) -> float:
        """A marker that is not the newest file proves nothing: a copy may be going on."""
        age = self._min_age_seconds
        if self._doubts_markers and not delivery.is_one_file:
            lead = max(p.modified_micros for p in delivery.parts) - delivery.as_file.modified_micros
            if lead > 0:  # On S3, a large part appears long after its time.
                log.info("The delivery %s is newer than its marker, so it waits.", delivery.url)
                return now + _COPY_PAUSE_SECONDS
            age = SETTLING_SECONDS if lead == 0 else age
        return min(delivery.changed_micros / 1e6, now) + age

    def _seconds_until_ready(self) -> float:
        return max(self._settling.values(), default=0) - time.time()

    def _tell(self, found: Found) -> None:
        waiting = [one for one in found.deliveries if one.is_waiting]
        for one in (one for one in waiting if one.url not in self._told):
            log.info("The delivery %s waits for %s.", one.url, one.waits_for)
        if strays := [file.url for file in found.strays if file.url not in self._told]:
            log.warning("No delivery has %s, such as %s.", counted(len(strays), "file"), strays[0])
        self._told = {*(one.url for one in waiting), *(file.url for file in found.strays)}
