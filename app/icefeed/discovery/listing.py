"""Finds new files by listing the source, and deals them out in batches."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from icefeed.config.schemes import cloud_of
from icefeed.config.settings import FileSettings
from icefeed.discovery.candidates import BatchLimit, Candidates, NewestFile, Sieve, skip_reasons
from icefeed.discovery.listing_cursor import ListingCursor
from icefeed.discovery.paths.folder import Folder
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store

# A file that is written to without pause must not keep anyone waiting for ever.
MOST_WAITS_FOR_SETTLING = 5
# The listing is sifted this many files at a time, so only the new ones are held.
_SIFTED_FILES = 10_000
SETTLING_SECONDS = 2.0
# Every batch reads what other writers have recorded, so an idle feed need seldom ask the catalog.
CATCH_UP_SECONDS = 300


def min_age_seconds(settings: FileSettings, root: str) -> float:
    if settings.min_file_age_seconds is not None:
        return settings.min_file_age_seconds
    # As on a disk, a file on Azure may be seen while it is written.
    return 0 if cloud_of(root) in ("s3", "gcs") else SETTLING_SECONDS


class Listing:
    """The new files of the last listing, by whether they are ready, young or to be skipped."""

    def __init__(
        self,
        folder: Folder,
        store: Store,
        settings: FileSettings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.backlog: deque[SourceFile] = deque()
        self._folder = folder
        self._store = store
        self._settings = settings
        self._clock = clock
        self._min_age_seconds = min_age_seconds(settings, folder.root)
        self._settling: dict[SourceFile, float] = {}
        self.skipped: deque[tuple[SourceFile, str]] = deque()
        self._newest_existing: int | None = None
        self._newest = NewestFile()
        self._excluded = 0
        every_seconds = settings.full_listing_every_seconds
        self._recent = (
            ListingCursor(folder.root, every_seconds) if settings.ordered_by_name else None
        )

    @property
    def settling(self) -> list[SourceFile]:
        """Files that changed less than min_file_age ago."""
        return list(self._settling)

    def seconds_until_ready(self) -> float:
        return max(self._settling.values(), default=0) - self._clock()

    def refresh(
        self, unrecorded: Sieve, newest_micros: int | None = None, existing: Sieve | None = None
    ) -> None:
        """List again. `existing` picks out the files that include_existing = false leaves."""
        now, recent = self._clock(), self._recent
        after = recent.begin(now) if recent else None
        files = self._folder.files(self._store, with_hidden_names=True, after=after)
        new: list[SourceFile] = []
        while chunk := list(islice(files, _SIFTED_FILES)):
            new += unrecorded(chunk)
            self._newest.note(chunk, now - self._min_age_seconds)
            if recent:
                recent.note(chunk)
        if recent:
            recent.end(now, new)
        if after is None:
            self._report_excluded()

        skipped = skip_reasons(new, self._settings.oldest_micros(newest_micros), existing)
        times = (file.modified_micros for file, why in skipped.items() if why == EXISTING)
        self._newest_existing = max(times, default=None)
        self.skipped = deque(skipped.items())

        ready_at = {file: self._ready_at(file, now) for file in new if file not in skipped}
        self._settling = {file: moment for file, moment in ready_at.items() if moment > now}
        ready = [file for file in ready_at if file not in self._settling]
        ready.sort(key=lambda f: (f.modified_micros, f.url), reverse=self._settings.latest_first)
        self.backlog = deque(ready)

    def take(self) -> Candidates:
        """The next batch: at least one file, and never a wait to fill it."""
        files: list[SourceFile] = []
        limit = BatchLimit(
            self._settings.max_files_per_trigger, self._settings.max_bytes_per_trigger
        )
        while self.backlog and limit.admits(self.backlog[0].size):
            files.append(self.backlog.popleft())
        # Moved any sooner, the mark would age out files that are only waiting their turn.
        candidates = Candidates(files, {}, None if self.backlog else self._newest.micros)
        # Beside the files, so that the first batch says which were there at the start.
        count = min(len(self.skipped), self._settings.max_files_per_trigger)
        candidates.skipped.update(self.skipped.popleft() for _ in range(count))
        if count and self._newest_existing is not None:
            candidates.existing_until_micros = self._newest_existing
            candidates.is_existing_done = not self.skipped
        return candidates

    def _ready_at(self, file: SourceFile, now: float) -> float:
        """A date in the future says nothing, so such a file ages from when it was first seen."""
        return self._settling.get(
            file, min(file.modified_micros / 1e6, now) + self._min_age_seconds
        )

    def _report_excluded(self) -> None:
        if self._folder.excluded > self._excluded:
            log.info("source.file.exclude leaves out %s.", counted(self._folder.excluded, "file"))
        self._excluded = self._folder.excluded


class ListingFinder:
    """The finder that lists the source for each trigger."""

    def __init__(self, folder: Folder, store: Store, settings: FileSettings, retry: Retry) -> None:
        self._listing = Listing(folder, store, settings)
        self._source = folder.source
        self._latest_first = settings.latest_first
        self._retry = retry
        self._catch_up_at = 0.0
        # Those that were there before the wait for a sample; later ones are not `existing`.
        self._first_files: list[SourceFile] | None = None

    @property
    def backlog(self) -> int:
        return len(self._listing.backlog) + len(self._listing.skipped)

    def waiting_files(self) -> list[SourceFile]:
        return list(self._listing.backlog.copy())

    is_held_up = False

    def sample(self) -> list[SourceFile]:
        """A sample is taken once, so it waits for files that are still being written."""
        listing = self._listing
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._retry.pause(listing.seconds_until_ready())
            listing.refresh(list)
            if self._first_files is None:
                self._first_files = [*listing.backlog, *listing.settling]
            if not listing.settling:
                break
        files = list(listing.backlog)
        listing.backlog.clear()
        return files

    def begin(self, ledger: Ledger, existing: PreexistingFiles) -> None:
        self._ledger = ledger
        self._existing = existing

    def next_candidates(self) -> Candidates:
        # Newest first means that a fresh file overtakes the backlog.
        if not self.backlog or self._latest_first:
            self._retry.call(self._list)
        return self._listing.take()

    def all_candidates(self) -> Iterator[Candidates]:
        awaited: set[str] | None = None
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._retry.pause(self._listing.seconds_until_ready())
            self._retry.call(self._list)
            yield self._listing.take()
            while self.backlog:
                yield self._listing.take()
            young = {file.url for file in self._listing.settling}
            awaited = young if awaited is None else awaited & young
            if not awaited:
                return
        log.warning("Left for the next run, as they keep changing: %s.", ", ".join(sorted(young)))

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        """The next listing learns of it from the ledger."""

    def close(self) -> None:
        """A listing holds nothing."""

    def _unrecorded(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        self._retry.events.health.beat()  # A listing may take longer than a job may be silent.
        return self._ledger.index.unrecorded(files)

    def _list(self) -> None:
        ledger, listing = self._ledger, self._listing
        if ledger.is_new or time.monotonic() >= self._catch_up_at:
            ledger.catch_up()
            self._catch_up_at = time.monotonic() + CATCH_UP_SECONDS
        listing.refresh(
            self._unrecorded,
            ledger.state.newest_modified_micros,
            self._existing.to_skip(self._first_files),
        )
        waiting = len(listing.backlog) + len(listing.settling)
        if ledger.is_new and not waiting:
            log.info("%s has no file to load yet.", self._source)
        self._existing.check_first_listing(waiting)
