"""Finds new files by listing the source, and deals them out in batches."""

import time
from collections import deque
from collections.abc import Callable
from itertools import islice

from icefeed.config.settings import File
from icefeed.discovery.offer import EXISTING_KEY, Offer, Room, Sieve
from icefeed.discovery.selection import Selection
from icefeed.ledger.skips import EXISTING, TOO_OLD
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
        self.skipped: deque[tuple[SourceFile, str]] = deque()
        self._newest_existing: int | None = None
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
        files = self._selection.files(self._store, with_hidden_names=True)
        new: list[SourceFile] = []
        while chunk := list(islice(files, _SIFTED_FILES)):
            new += unrecorded(chunk)
            self._note_newest(chunk, now)
        self._report_excluded()

        skipped = dict.fromkeys(existing(new) if existing else (), EXISTING)
        self._newest_existing = max((file.modified_micros for file in skipped), default=None)
        oldest = self._settings.oldest_micros(newest_micros)
        skipped = {file: TOO_OLD for file in new if file.modified_micros < oldest} | skipped
        self.skipped = deque(skipped.items())

        ripe_at = {file: self._ripe_at(file, now) for file in new if file not in skipped}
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
        # Moved any sooner, the mark would age out files that are only waiting their turn.
        offer = Offer(files, {}, None if self.backlog else self._newest_micros)
        # Beside the files, so that the first batch says which were there at the start.
        count = min(len(self.skipped), self._settings.max_files_per_trigger)
        offer.skipped.update(self.skipped.popleft() for _ in range(count))
        if count and self._newest_existing is not None:
            offer.job_state[EXISTING_KEY] = self._newest_existing if self.skipped else None
        return offer

    def _note_newest(self, files: list[SourceFile], now: float) -> None:
        """A file that is young, or dated in the future, must not age out those that wait."""
        ripe_micros = (now - self._min_age_seconds) * 1e6
        times = [file.modified_micros for file in files if file.modified_micros <= ripe_micros]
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
