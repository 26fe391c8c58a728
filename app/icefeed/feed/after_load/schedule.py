"""Follows the ledger batch by batch, and offers the files whose time has come for clearing."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow.compute as pc

from icefeed.errors import IcefeedError
from icefeed.feed.after_load.clearing import Clearing, NeededElsewhere, archive_place
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Plan
from icefeed.ledger.entries import READ, is_one_of
from icefeed.ledger.state import Cleared, State
from icefeed.logs import log
from icefeed.worker.receipts import Outcome

# Noting how far it has come takes a batch, and going over a few files again costs less.
NOTED_AFTER_FILES = 200
_FILES_A_ROUND = 1000
_BATCHES_A_ROUND = 1000
_MOST_HELD = 1000
_LONGEST_PAUSE_SECONDS = 300
_MOST_WARNINGS_REMEMBERED = 100_000


class AfterLoad:
    """It runs between the feed's batches, in their thread."""

    def __init__(self, feed: OpenFeed, needed_elsewhere: NeededElsewhere) -> None:
        self.failure: IcefeedError | None = None
        """The last. It does not stop a running job."""
        self._feed = feed
        self._settings = feed.settings.source.after_load
        self._needed_elsewhere = needed_elsewhere
        self._warned: set[tuple[str, str]] = set()
        self._batch: int | None = None
        self._held: set[int] = set()
        self._unnoted_files = 0
        self._due_at = self._again_at = 0.0
        self._pause = 1.0

    def step(self) -> bool:
        """One round, if any is due. Returns whether another is."""
        ledger, action = self._feed.ledger, self._settings.action
        self._feed.source.check_was_cleared(ledger)
        if ledger.is_new:
            return False
        self._note_new_config()
        if action == "keep":
            return False
        if self._batch is None:
            cleared = ledger.state.cleared if ledger.state.cleared.action == action else Cleared()
            self._batch, self._held = cleared.batch, set(cleared.held)
        was_holding = bool(self._held)
        again = set(self._held) if time.monotonic() >= self._again_at else set()
        has_new = self._batch < ledger.last_batch and time.time() >= self._due_at
        if not (again or (has_new and len(self._held) < _MOST_HELD)):
            return False
        with self._feed.tables.explaining(ledger.job):
            self._feed.retry.call(ledger.catch_up)  # It raises after a rollback.
            before, last = self._batch, self._feed.retry.call(partial(self._last_due, self._batch))
            self._clear({*again, *range(before + 1, last + 1)})
        self._batch = last
        if again or not was_holding:
            self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS) if again else 1.0
            self._again_at = time.monotonic() + self._pause
        if self._unnoted_files >= NOTED_AFTER_FILES:
            cleared = Cleared(action, last, tuple(sorted(self._held)))
            self._note(lambda state: replace(state, cleared=cleared))
            self._unnoted_files = 0
        return last > before

    def _last_due(self, first: int) -> int:
        """Of the batches after `first`, as many as make a round."""
        ledger, last, files = self._feed.ledger, first, 0
        ahead = range(first + 1, min(first + _BATCHES_A_ROUND, ledger.last_batch) + 1)
        rows = ledger.reader.rows(("batch", "recorded_at"), batch=ahead)
        batches = rows.group_by("batch").aggregate([("recorded_at", "max"), ([], "count_all")])
        for batch, at, count in (row.values() for row in batches.sort_by("batch").to_pylist()):
            self._due_at = at.timestamp() + self._settings.after_seconds
            if files >= _FILES_A_ROUND or self._due_at > time.time():
                break
            last, files = batch, files + count
        return last

    def _clear(self, batches: set[int]) -> None:
        feed, entries = self._feed, self._feed.ledger.entries()
        is_whole = is_one_of("outcome", *READ, Outcome.DELIVERED) & (pc.field("rows_rejected") == 0)
        landed = feed.retry.call(
            lambda: entries.collected(entries.of_batches(batches).filter(is_whole))
        )
        landed = [
            entry
            for entry in landed
            if entry.result.outcome == Outcome.DELIVERED
            or not feed.source.selection.skip_reason(entry.file.url)
        ]
        if not feed.settings.source.delivery.is_of_folders:  # It may have had deliveries once.
            landed = [entry for entry in landed if entry.result.outcome in READ]
        self._unnoted_files += len(landed)
        clearing = Clearing(feed, self._needed_elsewhere, self._before_clearing, self._warn)
        try:
            held = clearing.clear([entry.file for entry in landed])
        except IcefeedError as error:
            clearing.errors.append(error)
            held = {entry.file.url for entry in landed}
        self._held -= batches
        self._held |= {entry.batch for entry in landed if entry.file.url in held}
        if clearing.errors:
            self._fail(clearing.errors[0])

    def _before_clearing(self) -> None:
        """Notes in the ledger what must be known of a file once it has left the source."""
        place = archive_place(self._feed)
        if self._settings.action == "move" and place not in self._feed.ledger.state.archives:
            self._note(lambda state: replace(state, archives=(*state.archives, place)))
        elif self._feed.settings.source.delivery.is_of_folders:
            self._note(lambda state: state)  # It tells up to what time parts may be gone.

    def _note_new_config(self) -> None:
        """Has the ledger know that files may be cleared, before any part of a delivery is."""
        now = self._feed.settings.cleared_after_seconds
        if now is not None and now != self._feed.ledger.state.cleared_after_seconds:
            self._note(lambda state: state)

    def _warn(self, url: str, why: str) -> None:
        """Says once why a file stays, however often it is tried."""
        if len(self._warned) >= _MOST_WARNINGS_REMEMBERED:
            self._warned.clear()
        if (url, why) not in self._warned:
            self._warned.add((url, why))
            log.warning("%s stays, as %s.", url, why)

    def _fail(self, error: IcefeedError) -> None:
        self.failure = error
        self._feed.retry.events.after_load_failed(error)

    def _note(self, change: Callable[[State], State]) -> None:
        recorder = self._feed.recorder
        self._feed.commit(lambda: Plan.recording("after_load", [], change(recorder.state()), True))
