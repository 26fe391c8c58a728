"""Finds new files by listing the source, and deals them out in batches."""

import time
from collections import deque
from collections.abc import Callable
from itertools import islice

from icefeed.config.settings import File
from icefeed.discovery.offer import TOO_OLD, Offer, Room, Sieve
from icefeed.discovery.selection import Selection
from icefeed.ledger.index import EXISTING
from icefeed.logs import counted, log
from icefeed.storage.files import SourceFile, is_s3
from icefeed.storage.store import Store

# A file that is written to without pause must not keep anyone waiting for ever.
WAITS_FOR_YOUNG_FILES = 5
# The listing is sifted this many files at a time, so only the new ones are held.
_SIFTED_FILES = 10_000
_LOCAL_MIN_AGE_SECONDS = 2.0


def min_age_seconds(settings: File, root: str) -> float:
    if settings.min_file_age_seconds is not None:
        return settings.min_file_age_seconds
    return 0 if is_s3(root) else _LOCAL_MIN_AGE_SECONDS


class Listing:
    def __init__(
        self,
        selection: Selection,
        store: Store,
        settings: File,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.backlog: deque[SourceFile] = deque()
        self._selection = selection
        self._store = store
        self._settings = settings
        self._clock = clock
        self._min_age_seconds = min_age_seconds(settings, selection.root)
        self._young: dict[SourceFile, float] = {}
        self._skipped: dict[SourceFile, str] = {}
        self._newest_micros: int | None = None
        self._excluded = 0

    @property
    def young(self) -> list[SourceFile]:
        """Files that changed less than min_file_age ago."""
        return list(self._young)

    def seconds_until_ripe(self) -> float:
        return max(self._young.values(), default=0) - self._clock()

    def refresh(
        self, unrecorded: Sieve, newest_micros: int | None = None, existing: Sieve | None = None
    ) -> None:
        """List again. `existing` picks out the files that include_existing = false leaves."""
        now = self._clock()
        files = self._selection.files(self._store)
        new: list[SourceFile] = []
        while chunk := list(islice(files, _SIFTED_FILES)):
            new += unrecorded(chunk)
            self._note_newest(chunk)
        self._report_excluded()

        self._skipped = dict.fromkeys(existing(new) if existing else (), EXISTING)
        oldest = self._settings.oldest_micros(newest_micros)
        self._skipped |= {file: TOO_OLD for file in new if file.modified_micros < oldest}

        ripe_at = {file: self._ripe_at(file, now) for file in new if file not in self._skipped}
        self._young = {file: moment for file, moment in ripe_at.items() if moment > now}
        ready = [file for file in ripe_at if file not in self._young]
        ready.sort(key=lambda f: (f.modified_micros, f.url), reverse=self._settings.latest_first)
        self.backlog = deque(ready)

    def take(self) -> Offer:
        """The next batch: at least one file, and never a wait to fill it."""
        files: list[SourceFile] = []
        room = Room(self._settings.max_files_per_trigger, self._settings.max_bytes_per_trigger)
        while self.backlog and room.admits(self.backlog[0].size):
            files.append(self.backlog.popleft())
        skipped, self._skipped = self._skipped, {}
        # Moved any sooner, the mark would age out files that are only waiting their turn.
        return Offer(files, skipped, None if self.backlog else self._newest_micros)

    def _note_newest(self, files: list[SourceFile]) -> None:
        """One file dated in the future must not age out all that follow."""
        now_micros = self._clock() * 1e6
        times = [file.modified_micros for file in files if file.modified_micros <= now_micros]
        if self._newest_micros is not None:
            times.append(self._newest_micros)
        self._newest_micros = max(times, default=None)

    def _ripe_at(self, file: SourceFile, now: float) -> float:
        """A date in the future says nothing, so such a file ages from when it was first seen."""
        return self._young.get(file, min(file.modified_micros / 1e6, now) + self._min_age_seconds)

    def _report_excluded(self) -> None:
        if self._selection.excluded > self._excluded:
            log.info(
                "source.file.exclude leaves out %s.", counted(self._selection.excluded, "file")
            )
        self._excluded = self._selection.excluded
