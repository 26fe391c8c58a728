"""Lists a path beside the queue, for files whose notification never came.

The listing runs in a thread of its own and only a little ahead of loading. Its position is stored
with each batch that it feeds, so a restart goes on from there.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from icefeed.config.settings import Backfill as Settings
from icefeed.discovery.crew import Crew
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.offer import Offer, Room
from icefeed.logs import counted, log
from icefeed.retry import Patience
from icefeed.storage.files import SourceFile
from icefeed.storage.s3 import S3Store

STATE_KEY = "backfill"
PAGE_FILES = 1000

_MOST_AHEAD = 20_000
_POLL_SECONDS = 0.1
# A stretch without a new file is worth a commit only now and then.
_SAVE_EVERY_SECONDS = 60

Sort = Callable[[Sequence[SourceFile], bool], Mapping[SourceFile, str | None]]
"""Picks out the new files, each with the reason to skip it, if any. It is told whether this is
the first pass."""


@dataclass(frozen=True)
class Position:
    path: str
    modified_after: str | None
    started_micros: int = 0
    """Of the pass under way, or else of the last."""
    after: str | None = None
    is_listing: bool = True
    passes: int = 0


class Backfill:
    def __init__(
        self,
        settings: Settings,
        inclusion: Inclusion,
        store: S3Store,
        sort: Sort,
        job_state: Mapping[str, Any],
        min_age_seconds: float,
        patience: Patience,
        once: bool,
    ) -> None:
        assert inclusion.backfill
        self._settings = settings
        self._selection = inclusion.backfill
        self._inclusion = inclusion
        self._store = store
        self._sort = sort
        self._min_age_seconds = min_age_seconds
        self._once = once
        self._saved = self._position = self._resumed(job_state.get(STATE_KEY))
        self._save_at = 0.0
        self._lock = threading.Lock()
        # With each file, the position from which to go on once it is recorded.
        self._ahead: deque[tuple[SourceFile, str | None, Position]] = deque()
        self._listed: Iterator[SourceFile] | None = None
        self._has_ended = False
        self._crew = Crew(patience)
        self._crew.start("backfill", self._run)

    @property
    def waiting(self) -> int:
        return len(self._ahead)

    @property
    def waiting_bytes(self) -> int:
        with self._lock:
            return sum(file.size for file, _, _ in self._ahead)

    @property
    def is_done(self) -> bool:
        return self._has_ended and not self._ahead and self._saved == self._position

    def fill(self, offer: Offer, room: Room) -> None:
        """Add what fits, and the position after it."""
        self._crew.check()
        with self._lock:
            position = None
            while self._ahead:
                file, reason, after_it = self._ahead[0]
                if not room.admits(0 if reason else file.size):
                    break
                if reason:
                    offer.skipped[file] = reason
                else:
                    offer.files.append(file)
                position = after_it
                self._ahead.popleft()
            is_unsaved = not self._ahead and self._position != self._saved
            if is_unsaved and (offer or self._is_worth_saving()):
                position = self._position
        if position:
            offer.job_state[STATE_KEY] = asdict(position)
            self._saved, self._save_at = position, time.monotonic() + _SAVE_EVERY_SECONDS

    def close(self) -> None:
        self._crew.stop(seconds=1)

    def _is_worth_saving(self) -> bool:
        ended_first_pass = self._position.passes > 0 and self._saved.passes == 0
        if ended_first_pass or self._has_ended:
            return True
        has_moved = self._position.after is not None or not self._position.is_listing
        return has_moved and time.monotonic() >= self._save_at

    def _resumed(self, stored: Mapping[str, Any] | None) -> Position:
        """Another path or date is another backfill, which starts from the top."""
        after = self._settings.modified_after
        fresh = Position(self._selection.source, after.isoformat() if after else None, _now())
        if stored and (stored["path"], stored["modified_after"]) == (
            fresh.path,
            fresh.modified_after,
        ):
            return Position(**{name: stored[name] for name in Position.__dataclass_fields__})
        return fresh

    def _run(self) -> None:
        patience, interval = self._crew.patience, self._settings.interval_seconds
        while True:
            if not self._position.is_listing:
                if interval is None:
                    break
                wait = interval - (_now() - self._position.started_micros) / 1e6
                if self._once and wait > 0:
                    break
                patience.pause(max(min(wait, interval), _POLL_SECONDS))
                self._position = replace(self._position, started_micros=_now(), is_listing=True)
            is_from_the_top = self._position.after is None
            self._list()
            if self._once and is_from_the_top:  # After one that was resumed, the next may be due.
                break
        self._has_ended = True

    def _list(self) -> None:
        patience, selection = self._crew.patience, self._selection
        self._listed, found = None, 0
        while page := patience.retry(self._next_page):
            new = self._sort([f for f in page if self._wants(f)], self._position.passes == 0)
            newest = max((file.modified_micros for file in new), default=0)
            patience.pause(min(newest - _now(), 0) / 1e6 + self._min_age_seconds)
            with self._lock:
                self._ahead += ((f, new[f], replace(self._position, after=f.url)) for f in new)
                self._position = replace(self._position, after=page[-1].url)
            found += len(new)
            while len(self._ahead) >= _MOST_AHEAD:
                patience.pause(_POLL_SECONDS)
        if found or not self._position.passes:
            news = counted(found, "new file")
            log.info("The backfill has listed %s to its end: %s.", selection.source, news)
        passes = self._position.passes + 1
        self._position = replace(self._position, after=None, is_listing=False, passes=passes)
        # A second pass would find the files of this one, which are not recorded yet.
        while self._ahead:
            patience.pause(_POLL_SECONDS)

    def _next_page(self) -> list[SourceFile]:
        # A listing that failed cannot go on, so it is kept only after a success.
        listed, self._listed = self._listed, None
        listed = listed or self._store.list_after(self._selection.root, self._position.after)
        page = list(islice(listed, PAGE_FILES))
        self._listed = listed
        return page

    def _wants(self, file: SourceFile) -> bool:
        if self._settings.passes_over(file.modified_micros):
            return False
        return not (self._selection.objection(file.url) or self._inclusion.objection(file.url))


def _now() -> int:
    return time.time_ns() // 1000
