"""Moves, deletes or tags the files whose rows have landed.

It follows the ledger batch by batch, and each step is safe to repeat, so a kill costs only time.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pyarrow.compute as pc

from icefeed.commands.landed import landed
from icefeed.errors import FileGone, IcefeedError
from icefeed.feed.archive import PARALLEL_REQUESTS
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import Plan
from icefeed.ledger.entries import READ, Entry, is_one_of
from icefeed.ledger.state import Cleared, State
from icefeed.logs import counted, log
from icefeed.storage.files import SourceFile, canonical, is_local

TAG = "icefeed", "loaded"
# Noting how far it has come takes a batch, and going over a few files again costs less.
NOTED_AFTER_FILES = 200
_FILES_A_ROUND = 1000
_BATCHES_A_ROUND = 1000
_MOST_HELD = 1000
_LONGEST_PAUSE_SECONDS = 300

NeededElsewhere = Callable[[Sequence[SourceFile]], set[SourceFile]]
"""Those that other feeds have yet to load."""


class AfterLoad:
    """It runs between the feed's batches, in their thread."""

    def __init__(self, feed: OpenFeed, needed_elsewhere: NeededElsewhere) -> None:
        self.failure: IcefeedError | None = None
        """The last. It does not stop a running job."""
        self._feed = feed
        self._settings = feed.settings.source.after_load
        self._needed_elsewhere = needed_elsewhere
        folders = feed.source.selection.folders
        is_known = len(folders) == 1 and not feed.source.selection.is_guessing
        self._base = (folders[0] if is_known else feed.source.selection).root.rstrip("/")
        self._to = canonical(self._settings.to or "").rstrip("/")
        self._batch: int | None = None
        self._held: set[int] = set()
        self._unnoted_files = 0
        self._due_at = self._again_at = 0.0
        self._pause = 1.0

    def step(self) -> bool:
        """One round, if any is due. Returns whether another is."""
        ledger, action = self._feed.ledger, self._settings.action
        if action == "keep" or ledger.is_new:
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
        is_whole = is_one_of("outcome", *READ) & (pc.field("rows_rejected") == 0)
        read = feed.retry.call(
            lambda: entries.collected(entries.of_batches(batches).filter(is_whole))
        )
        read = [entry for entry in read if not feed.source.selection.skip_reason(entry.file.url)]
        self._unnoted_files += len(read)
        self._held -= batches
        try:
            self._held |= {entry.batch for entry in self._clear_files(read)}
        except IcefeedError as error:
            self._fail(error)
            self._held |= {entry.batch for entry in read}

    def _clear_files(self, read: list[Entry]) -> list[Entry]:
        """Returns those that must stay for now."""
        feed, action = self._feed, self._settings.action
        # A later entry, as of an undo or a reload, has the last word.
        last, waiting = landed(feed.source, feed.ledger, [entry.file for entry in read])
        read = [entry for entry in read if last.get(entry.file.identity) == entry]
        waiting |= self._needed_elsewhere([entry.file for entry in read]) if read else set()
        due = [entry for entry in read if entry.file not in waiting]
        place = self._base, self._to
        if due and action == "move" and place not in feed.ledger.state.archives:
            self._note(lambda state: replace(state, archives=(*state.archives, place)))
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            ends = list(pool.map(self._clear_file, due))
        failed = {e: end for e, end in zip(due, ends, strict=True) if isinstance(end, IcefeedError)}
        if failed:
            self._fail(next(iter(failed.values())))
        if done := ends.count(True):
            verb = {"move": "Moved", "delete": "Deleted", "tag": "Tagged"}[action]
            log.info("%s %s.", verb, counted(done, "loaded file"))
        return [entry for entry in read if entry.file in waiting or entry in failed]

    def _clear_file(self, entry: Entry) -> bool | IcefeedError:
        """Whether the source still had it."""
        feed, store, file = self._feed, self._feed.source.store, entry.file
        feed.retry.pause(0)
        feed.retry.events.health.beat()
        try:
            present = store.describe(file.url)
            # The same content may have been sent again, to follow what came between.
            is_sent_again = present.modified_micros > file.modified_micros and (
                feed.settings.has_deliveries or feed.ledger.index.unrecorded([present])
            )
            if present.identity != file.identity or is_sent_again:
                return False
            # A local file's version is only its time and size.
            checksum = entry.result.checksum if is_local(file.url) else None
            if checksum and store.checksum(file) != checksum:
                log.warning("%s stays, as its content is not what loaded.", file.url)
                return False
            match self._settings.action:
                case "move":
                    feed.archive.move(entry, self._base, self._to)
                case "delete":
                    store.remove(file)
                case _:
                    store.tag(file, *TAG)
        except FileGone:
            return False
        except IcefeedError as error:
            return error
        return True

    def _fail(self, error: IcefeedError) -> None:
        self.failure = error
        self._feed.retry.events.after_load_failed(error)

    def _note(self, change: Callable[[State], State]) -> None:
        recorder = self._feed.recorder
        self._feed.commit(lambda: Plan.recording("after_load", [], change(recorder.state()), True))
