"""Finds the deliveries that are due and have stopped changing. A queue only says when to look."""

import time
from collections.abc import Iterator
from itertools import takewhile

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery, DeliveryState, last_delivery_entries
from icefeed.discovery.deliveries.grouping import DeliveryLayout, DeliveryListing
from icefeed.discovery.listing import (
    CATCH_UP_SECONDS,
    MOST_WAITS_FOR_SETTLING,
    SETTLING_SECONDS,
    min_age_seconds,
    unchanged_since,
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
# How long a delivery that may still be being copied must stay unchanged.
_COPY_PAUSE_SECONDS = 30.0


class DeliveryFinder:
    """The `Finder` for a source whose files come in deliveries.

    Every start lists the source, so a queue's messages are deleted as they come: none is held while
    parts are awaited.
    """

    def __init__(
        self,
        settings: Settings,
        layout: DeliveryLayout,
        store: Store,
        subscription: Subscription | None,
        retry: Retry,
    ) -> None:
        source = settings.source
        self._keeps_newest = settings.destination.keeps_newest
        self._min_age_seconds = min_age_seconds(source.file, layout.root)
        self._waits_for_copies = (
            not source.delivery.manifest and source.file.min_file_age_seconds is None
        )
        self._layout = layout
        self._store = store
        self._subscription = subscription
        self._retry = retry
        self._backlog: list[Delivery] = []
        """The deliveries that are due and ready, the oldest first."""
        self._ready_at: dict[SourceFile, float] = {}
        """When each due delivery is ready. Here, as below, `Delivery.as_file` stands for it."""
        self._settling: dict[SourceFile, float] = {}
        """Those of `_ready_at` that are not ready yet."""
        self._skipped: list[SourceFile] = []
        """The deliveries that are to be recorded as preexisting."""
        self._first_deliveries: list[SourceFile] | None = None
        """The deliveries that were there before the wait for a sample."""
        self._last_entries: dict[str, Entry] = {}
        self._last_entries_key: tuple[int, list[str]] | None = None
        self._catch_up_at = 0.0
        self._bad_messages: list[tuple[BadMessage, HeldMessage]] = []
        self._logged_urls: set[str] = set()
        if subscription:
            subscription.pending.is_down = False

    @property
    def backlog(self) -> int:
        return sum(len(delivery.parts) for delivery in self._backlog)

    def waiting_files(self) -> list[SourceFile]:
        return [part for delivery in self._backlog for part in delivery.parts]

    @property
    def is_held_up(self) -> bool:
        return bool(self._backlog)

    def sample(self) -> list[SourceFile]:
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._take_messages()
            self._retry.pause(self._seconds_until_ready())
            listing = self._layout.find(self._store)
            due = [delivery for delivery in listing.deliveries if delivery.is_due]
            if self._first_deliveries is None:
                self._first_deliveries = [delivery.as_file for delivery in due]
            ready = self._pick_ready(due)
            if not self._settling:
                break
        if self._keeps_newest:
            ready = ready[-1:]
        return [part for delivery in ready for part in delivery.parts]

    def begin(self, ledger: Ledger, preexisting: PreexistingFiles) -> None:
        self._ledger = ledger
        self._preexisting = preexisting

    def next_candidates(self) -> Candidates:
        if not self._backlog:
            has_messages = self._take_messages()
            may_have_changed = has_messages or self._subscription is None or bool(self._settling)
            if may_have_changed or time.monotonic() >= self._catch_up_at:
                self._retry.call(self._list)
        return self._take()

    def all_candidates(self) -> Iterator[Candidates]:
        while self._subscription and not self._subscription.inbox.is_drained():
            self._take_messages()
            if self._subscription.inbox.bad:
                yield self.next_candidates()
            self._retry.pause(self._subscription.inbox.poll_seconds)
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._retry.pause(self._seconds_until_ready())
            self._retry.call(self._list)
            yield self._take()
            while self._backlog:
                yield self._take()
            if not self._settling:
                return
        url = next(iter(self._settling)).url
        log.warning("Left for the next run, as it keeps changing: %s.", url)

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        while self._bad_messages:
            _, held = self._bad_messages.pop()
            held.release()

    def close(self) -> None:
        if self._subscription:
            self._subscription.inbox.bad.extend(self._bad_messages)

    def _take_messages(self) -> bool:
        """Has the queue's waiting messages deleted. Returns whether there were any."""
        if self._subscription is None:
            return False
        self._subscription.inbox.check()
        self._subscription.inbox.notice_old_messages()
        return self._subscription.pending.defer_all(0) > 0

    def _take(self) -> Candidates:
        """Takes the next deliveries off the backlog. Preexisting ones are recorded first."""
        candidates = Candidates()
        if self._skipped:
            candidates.skipped = dict.fromkeys(self._skipped, EXISTING)
            self._skipped = []
        else:
            # Where only the newest loads, the planner must see them all.
            count = len(self._backlog) if self._keeps_newest else _MOST_AT_ONCE
            candidates.deliveries = self._backlog[:count]
            self._backlog = self._backlog[count:]
        if self._subscription:
            self._bad_messages += self._subscription.inbox.take_bad()
        candidates.bad_messages += (message for message, _ in self._bad_messages)
        return candidates

    def _list(self) -> None:
        """Lists the source, and fills the backlog with the deliveries that are due and ready."""
        ledger = self._ledger
        catches_up = ledger.is_new or time.monotonic() >= self._catch_up_at
        if catches_up:
            ledger.catch_up()
        listing = self._layout.find(self._store)
        self._retry.events.health.beat()
        listing = listing.with_states(self._cached_last_entries(listing.deliveries), ledger)
        self._log_waiting(listing)
        due = [delivery for delivery in listing.deliveries if delivery.is_due]
        new = [delivery.as_file for delivery in due if delivery.state is DeliveryState.NEW]
        pick_preexisting = self._preexisting.skip_picker(self._first_deliveries)
        skipped = set(pick_preexisting(new))
        due = [delivery for delivery in due if delivery.as_file not in skipped]
        self._preexisting.check_first_listing(sum(len(delivery.parts) for delivery in due))
        self._backlog = self._pick_ready(due)
        self._skipped = list(skipped)
        if catches_up:
            self._catch_up_at = time.monotonic() + CATCH_UP_SECONDS

    def _cached_last_entries(self, deliveries: list[Delivery]) -> dict[str, Entry]:
        """Returns the deliveries' last entries, read again only after a new batch or delivery."""
        key = self._ledger.last_batch, [delivery.url for delivery in deliveries]
        if key != self._last_entries_key:
            self._last_entries = last_delivery_entries(self._ledger, deliveries)
            self._last_entries_key = key
        return self._last_entries

    def _pick_ready(self, due: list[Delivery]) -> list[Delivery]:
        """Returns the due deliveries up to the first that is still changing, which none overtakes.

        A listing takes time, so it may show the success file of one writing and the parts of the
        next. A second listing then differs, so a delivery is ready only if both agree.
        """
        now = time.time()
        listed_again: set[SourceFile] = set()
        if due:
            listing = self._layout.find(self._store)
            listed_again = {delivery.as_file for delivery in listing.deliveries}
        self._ready_at = {
            delivery.as_file: self._ready_at.get(delivery.as_file)
            or self._settles_at(delivery, now)
            for delivery in due
        }
        self._settling = {
            file: moment
            for file, moment in self._ready_at.items()
            if moment > now or file not in listed_again
        }
        return list(takewhile(lambda delivery: delivery.as_file not in self._settling, due))

    def _settles_at(self, delivery: Delivery, now: float) -> float:
        """Returns the time at which the delivery is ready, if it stays as it is.

        A success file that is not the newest file proves nothing: a copy may be going on.
        """
        wait_seconds = self._min_age_seconds
        if self._waits_for_copies and not delivery.is_one_file:
            newest_part_micros = max(part.modified_micros for part in delivery.parts)
            success_micros = delivery.as_file.modified_micros
            if newest_part_micros > success_micros:
                log.info("The delivery %s is newer than its marker, so it waits.", delivery.url)
                # This counts from now since, on S3, a large part appears long after its time.
                return now + _COPY_PAUSE_SECONDS
            if newest_part_micros == success_micros:
                wait_seconds = max(wait_seconds, SETTLING_SECONDS)
        return unchanged_since(self._layout.root, delivery.changed_micros, now) + wait_seconds

    def _seconds_until_ready(self) -> float:
        return max(self._settling.values(), default=0) - time.time()

    def _log_waiting(self, listing: DeliveryListing) -> None:
        """Logs the deliveries that have begun to wait, and new files that are in no delivery."""
        waiting = [delivery for delivery in listing.deliveries if delivery.is_waiting]
        for delivery in waiting:
            if delivery.url not in self._logged_urls:
                log.info("The delivery %s waits for %s.", delivery.url, delivery.waits_for)
        unassigned = [file.url for file in listing.unassigned]
        if new := [url for url in unassigned if url not in self._logged_urls]:
            log.warning("No delivery has %s, such as %s.", counted(len(new), "file"), new[0])
        self._logged_urls = {*(delivery.url for delivery in waiting), *unassigned}
