"""Lists a path beside the queue, for files whose notification never came.

The listing runs in a thread of its own and only a little ahead of loading. Its position is stored
with each batch that it feeds, so a restart goes on from there.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from icefeed.config.settings import BackfillSettings
from icefeed.discovery.candidates import BatchLimit, Candidates
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.threads import Threads
from icefeed.ledger.state import BackfillPosition
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store

PAGE_FILES = 1000
LEAST_FILES = 500

_MOST_AHEAD = 20_000
_LEAST_BYTES = 128 * 1024**2
_LARGEST_SCALE = 1024
_SHORTEST_TARGET_SECONDS = 5
_POLL_SECONDS = 0.1
# A stretch without a new file is worth a commit only now and then.
_SAVE_EVERY_SECONDS = 60

PickNew = Callable[[Sequence[SourceFile], bool], Mapping[SourceFile, str | None]]
"""Takes files and whether this is the first pass. Returns the new ones, each with the reason to
skip it, if any."""


class Backfill:
    """The listing's thread, and the files that it has found ahead."""

    def __init__(
        self,
        settings: BackfillSettings,
        selection: Selection,
        store: Store,
        pick_new: PickNew,
        stored: BackfillPosition | None,
        min_age_seconds: float,
        retry: Retry,
        once: bool,
    ) -> None:
        assert selection.backfill
        self._settings = settings
        self._folder = selection.backfill
        self._selection = selection
        self._store = store
        self._pick_new = pick_new
        self._min_age_seconds = min_age_seconds
        self._once = once
        self._saved = self._position = self._first_position(stored)
        self._save_at = 0.0
        self._lock = threading.Lock()
        # With each file, the position from which to go on once it is recorded.
        self._ahead: deque[tuple[SourceFile, str | None, BackfillPosition]] = deque()
        self._listed: Iterator[SourceFile] | None = None
        self._has_ended = False
        self._threads = Threads(retry)
        self._threads.start("backfill", self._run)

    @property
    def waiting(self) -> int:
        return len(self._ahead)

    def waiting_files(self) -> list[SourceFile]:
        with self._lock:
            return [file for file, _, _ in self._ahead]

    @property
    def is_done(self) -> bool:
        return self._has_ended and not self._ahead and self._saved == self._position

    def fill(self, candidates: Candidates, limit: BatchLimit) -> None:
        """Adds to a batch the listed files that fit it, and the position after them."""
        self._threads.check()
        with self._lock:
            position = None
            while self._ahead:
                file, reason, after_it = self._ahead[0]
                if not limit.admits(0 if reason else file.size):
                    break
                if reason:
                    candidates.skipped[file] = reason
                else:
                    candidates.files.append(file)
                position = after_it
                self._ahead.popleft()
            is_unsaved = not self._ahead and self._position != self._saved
            if is_unsaved and (candidates or self._is_worth_saving()):
                position = self._position
        if position:
            candidates.backfill = position
            self._saved = position
            self._save_at = time.monotonic() + _SAVE_EVERY_SECONDS

    def close(self) -> None:
        self._threads.stop(seconds=1)

    def _is_worth_saving(self) -> bool:
        """Whether the position deserves a batch of its own, with no file in it."""
        ended_first_pass = self._position.passes > 0 and self._saved.passes == 0
        if ended_first_pass or self._has_ended:
            return True
        has_moved = self._position.after is not None or not self._position.is_listing
        return has_moved and time.monotonic() >= self._save_at

    def _first_position(self, stored: BackfillPosition | None) -> BackfillPosition:
        """Returns where to go on. With another path or date, the listing starts from the top."""
        after = self._settings.modified_after
        path = self._folder.source
        modified_after = after.isoformat() if after else None
        if stored and stored.path == path and stored.modified_after == modified_after:
            return stored
        return BackfillPosition(path, modified_after, _now_micros())

    def _run(self) -> None:
        retry, interval = self._threads.retry, self._settings.interval_seconds
        while True:
            if not self._position.is_listing:
                if interval is None:
                    break
                wait = interval - (_now_micros() - self._position.started_micros) / 1e6
                if self._once and wait > 0:
                    break
                retry.pause(max(min(wait, interval), _POLL_SECONDS))
                self._position = replace(
                    self._position, started_micros=_now_micros(), is_listing=True
                )
            is_from_the_top = self._position.after is None
            self._list()
            if self._once and is_from_the_top:  # After one that was resumed, the next may be due.
                break
        self._has_ended = True

    def _list(self) -> None:
        """Lists from the position to the end, and waits until all that it found is taken."""
        retry, folder = self._threads.retry, self._folder
        self._listed = None
        found = 0
        while page := retry.call(self._next_page):
            new = self._pick_new([f for f in page if self._wants(f)], self._position.passes == 0)
            newest = max((file.modified_micros for file in new), default=0)
            # Until the newest is old enough to load.
            retry.pause(min(newest - _now_micros(), 0) / 1e6 + self._min_age_seconds)
            with self._lock:
                self._ahead += ((f, new[f], replace(self._position, after=f.url)) for f in new)
                self._position = replace(self._position, after=page[-1].url)
            found += len(new)
            while len(self._ahead) >= _MOST_AHEAD:
                retry.pause(_POLL_SECONDS)
        if found or not self._position.passes:
            news = counted(found, "new file")
            log.info("The backfill has listed %s to its end: %s.", folder.source, news)
        passes = self._position.passes + 1
        self._position = replace(self._position, after=None, is_listing=False, passes=passes)
        # A second pass would find the files of this one, which are not recorded yet.
        while self._ahead:
            retry.pause(_POLL_SECONDS)

    def _next_page(self) -> list[SourceFile]:
        # A listing that failed cannot go on, so it is kept only after a success.
        listed, self._listed = self._listed, None
        listed = listed or self._store.list(self._folder.root, lambda _: True, self._position.after)
        page = list(islice(listed, PAGE_FILES))
        self._listed = listed
        return page

    def _wants(self, file: SourceFile) -> bool:
        if self._settings.is_too_old(file.modified_micros):
            return False
        if self._folder.skip_reason(file.url, file.size):
            return False
        return not self._selection.skip_reason(file.url, file.size)


class BackfillLimit:
    """How much backfill a batch may carry: so little that a fresh event need not wait long."""

    def __init__(self, interval_seconds: float) -> None:
        self._target_seconds = max(interval_seconds, _SHORTEST_TARGET_SECONDS)
        self._scale = 1
        self._last: BatchLimit | None = None

    def part_of(self, limit: BatchLimit) -> BatchLimit:
        """Returns the part of a batch's limit that the backfill may use."""
        self._last = limit.part(LEAST_FILES * self._scale, _LEAST_BYTES * self._scale)
        return self._last

    def adjust(self, batch_seconds: float) -> None:
        """Doubles or halves the limit by the last batch's time, which depends on the cluster."""
        if batch_seconds > self._target_seconds:
            self._scale = max(self._scale // 2, 1)
        elif batch_seconds < self._target_seconds / 2 and self._last and self._last.is_full:
            self._scale = min(self._scale * 2, _LARGEST_SCALE)


def _now_micros() -> int:
    return time.time_ns() // 1000
