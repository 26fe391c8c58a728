"""Finds new files by listing the source, and deals them out in batches."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from itertools import islice
from os.path import commonprefix

from icefeed.config.schemes import cloud_of, is_sftp
from icefeed.config.settings import FileSettings
from icefeed.discovery.candidates import (
    BatchLimit,
    Candidates,
    FilePicker,
    NewestFile,
    skip_reasons,
)
from icefeed.discovery.paths.folder import Folder
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.skips import EXISTING
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.storage.files import SourceFile, is_local
from icefeed.storage.store import Store

# A file that is written to without pause must not keep anyone waiting for ever.
MOST_WAITS_FOR_SETTLING = 5
# How long a file must have been unchanged, by default, where a half-written one can be seen.
SETTLING_SECONDS = 2.0
# The same over SFTP, where an upload may well stall for some seconds.
SFTP_SETTLING_SECONDS = 30.0
# SFTP's times are whole seconds. Only a write that comes this much later is sure to change them.
SFTP_TICK_SECONDS = 1.0
# Every batch reads what other writers have recorded, so an idle feed need seldom ask the catalog.
CATCH_UP_SECONDS = 300
# How far back a listing by name starts. Writers are not in step, so a name may follow later ones.
FILES_BEFORE = 1000
# A listing is compared with the ledger this many files at a time, so only the new ones are held.
_FILES_A_CHUNK = 10_000


def min_age_seconds(settings: FileSettings, root: str) -> float:
    """Returns how long a file must have been unchanged before it loads."""
    chosen = settings.min_file_age_seconds
    if is_sftp(root):
        return SFTP_SETTLING_SECONDS if chosen is None else max(chosen, SFTP_TICK_SECONDS)
    if chosen is not None:
        return chosen
    # As on a disk, a file on Azure may be seen while it is written.
    return 0 if cloud_of(root) in ("s3", "gcs") else SETTLING_SECONDS


def unchanged_since(root: str, modified_micros: int, seen_at: float) -> float:
    """Returns the time from which a file's age counts. `seen_at` is when a listing first gave it.

    A date in the future says nothing. Nor does any date on an SFTP server, whose clock may be off.
    """
    return seen_at if is_sftp(root) else min(modified_micros / 1e6, seen_at)


class ListingCursor:
    """Says where a listing may start, for a source whose names sort by time.

    A listing takes in the whole of the last folder, and `FILES_BEFORE` files before it. At an
    interval, the source is listed in full.
    """

    def __init__(self, root: str, full_every_seconds: float) -> None:
        self._root = root.rstrip("/")
        self._full_every_seconds = full_every_seconds
        self._next_full_at = 0.0
        self._position = ""
        """The URL that lies `FILES_BEFORE` files before the last folder."""
        self._start = ""
        """The URL to list after: the position, or less if earlier files are not yet recorded."""
        self._last_urls: list[str] = []
        self._urls_before_last_folder: list[str] = []

    def begin(self, now: float) -> str | None:
        """Begins a listing. Returns the URL to list after, or None for a full listing."""
        self._last_urls = []
        self._urls_before_last_folder = []
        return self._start if self._start and now < self._next_full_at else None

    def note(self, files: Sequence[SourceFile]) -> None:
        """Takes in some of the listing's files. They may come in any order."""
        urls = {*self._last_urls, *self._urls_before_last_folder, *(file.url for file in files)}
        self._last_urls = nlargest(FILES_BEFORE + 1, urls)
        folder = self._last_urls[0].rpartition("/")[0]
        before = (url for url in urls if folder == self._root or url < f"{folder}/")
        self._urls_before_last_folder = nlargest(FILES_BEFORE + 1, before)

    def end(self, now: float, new: Sequence[SourceFile]) -> None:
        """Sets the next listing's start, so that `new` files are listed until they are recorded."""
        if now >= self._next_full_at:
            self._next_full_at = now + self._full_every_seconds
            self._position = ""
        if len(self._urls_before_last_folder) > FILES_BEFORE:
            self._position = self._urls_before_last_folder[-1]
        start = min([self._position, *(file.url[:-1] for file in new)])
        wanted = [*self._last_urls, *self._urls_before_last_folder, *(file.url for file in new)]
        self._start = _start_for_either_order(start, wanted)


def _start_for_either_order(start: str, urls: Sequence[str]) -> str:
    """Shortens `start` until the URLs that follow it also do so where `/` sorts lowest.

    Azure's hierarchical namespace has that order: `day/a` comes before `day-old/a` there.
    """
    for url in urls:
        if url > start and url.replace("/", "\0") < start.replace("/", "\0"):
            start = commonprefix([start, url])  # noqa: RUF071 - by characters, not folders
    return start


class Listing:
    """The new files of the last listing, by whether they are ready, settling or to be skipped."""

    def __init__(
        self,
        folder: Folder,
        store: Store,
        settings: FileSettings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.backlog: deque[SourceFile] = deque()
        """The files that are ready, in the order in which they are to load."""
        self.skipped: deque[tuple[SourceFile, str]] = deque()
        """The files that are to be recorded without being read, each with the reason."""
        self._folder = folder
        self._store = store
        self._settings = settings
        self._clock = clock
        self._min_age_seconds = min_age_seconds(settings, folder.root)
        self._ready_at: dict[SourceFile, float] = {}
        """The time at which each new file is ready, if it stays as it is."""
        self._settling: dict[SourceFile, float] = {}
        """Those of `_ready_at` that are not ready yet."""
        self._newest_preexisting_micros: int | None = None
        self._newest = NewestFile()
        self._excluded = 0
        self._cursor: ListingCursor | None = None
        if settings.ordered_by_name:
            self._cursor = ListingCursor(folder.root, settings.full_listing_every_seconds)

    @property
    def settling(self) -> list[SourceFile]:
        """The files that changed less than `min_file_age` ago."""
        return list(self._settling)

    def seconds_until_ready(self) -> float:
        """Returns the time until all settling files are ready. It is negative if they are."""
        return max(self._settling.values(), default=0) - self._clock()

    def refresh(
        self,
        pick_new_among: FilePicker,
        newest_micros: int | None = None,
        pick_preexisting: FilePicker | None = None,
    ) -> None:
        """Lists the source again, and sorts its new files into ready, settling and skipped.

        `max_file_age` counts back from `newest_micros`. `pick_preexisting` picks the files that
        `include_existing = false` leaves out.
        """
        now = self._clock()
        new = self._list_new_files(pick_new_among, now)
        if self._settings.identity == "content" and is_local(self._folder.root):
            new = self._as_first_seen(new, pick_new_among)

        skipped = skip_reasons(new, self._settings.oldest_micros(newest_micros), pick_preexisting)
        times = (file.modified_micros for file, reason in skipped.items() if reason == EXISTING)
        self._newest_preexisting_micros = max(times, default=None)
        self.skipped = deque(skipped.items())

        # A listing takes time. It has seen a file by its end, and vouches only for its start.
        seen_at = self._clock() if self._min_age_seconds else now
        self._ready_at = {
            file: self._ready_at.get(file) or self._settles_at(file, seen_at)
            for file in new
            if file not in skipped
        }
        self._settling = {file: moment for file, moment in self._ready_at.items() if moment > now}
        ready = [file for file in self._ready_at if file not in self._settling]
        ready.sort(key=lambda f: (f.modified_micros, f.url), reverse=self._settings.latest_first)
        self.backlog = deque(ready)

    def take(self, limit: BatchLimit) -> Candidates:
        """Takes the next batch off the backlog: at least one file, and never a wait to fill it."""
        candidates = Candidates()
        while self.backlog and limit.admits(self.backlog[0].size):
            candidates.files.append(self.backlog.popleft())
        # The time that `max_file_age` counts from advances only once the backlog is empty. Any
        # sooner, it would age out files that are only waiting their turn.
        # Over SFTP, even old files wait until they have been watched.
        if not (self.backlog or (self._settling and is_sftp(self._folder.root))):
            candidates.newest_micros = self._newest.micros
        # Skipped files go along, so that the first batch says which were there at the start.
        count = min(len(self.skipped), self._settings.max_files_per_trigger)
        candidates.skipped.update(self.skipped.popleft() for _ in range(count))
        if count and self._newest_preexisting_micros is not None:
            candidates.existing_until_micros = self._newest_preexisting_micros
            candidates.is_existing_done = not self.skipped
        return candidates

    def _list_new_files(self, pick_new_among: FilePicker, now: float) -> list[SourceFile]:
        cursor = self._cursor
        after = cursor.begin(now) if cursor else None
        files = self._folder.files(self._store, with_hidden_names=True, after=after)
        new: list[SourceFile] = []
        while chunk := list(islice(files, _FILES_A_CHUNK)):
            new += pick_new_among(chunk)
            self._newest.note(chunk, now - self._min_age_seconds)
            if cursor:
                cursor.note(chunk)
        if cursor:
            cursor.end(now, new)
        if after is None:
            self._report_excluded()
        return new

    def _as_first_seen(self, new: list[SourceFile], pick_new_among: FilePicker) -> list[SourceFile]:
        """Gives each file that has grown while it was settling the size that it had before.

        A busy log never settles, so it loads as far as it had come `min_file_age` ago.
        """
        earlier = {file.url: file for file in pick_new_among(list(self._settling))}
        return [
            earlier[file.url]
            if file.url in earlier and earlier[file.url].size < file.size
            else file
            for file in new
        ]

    def _settles_at(self, file: SourceFile, seen_at: float) -> float:
        since = unchanged_since(self._folder.root, file.modified_micros, seen_at)
        return since + self._min_age_seconds

    def _report_excluded(self) -> None:
        if self._folder.excluded > self._excluded:
            log.info("source.file.exclude leaves out %s.", counted(self._folder.excluded, "file"))
        self._excluded = self._folder.excluded


class ListingFinder:
    """The `Finder` that lists the source for each trigger."""

    is_held_up = False

    def __init__(
        self,
        folder: Folder,
        store: Store,
        settings: FileSettings,
        batch_limit: Callable[[], BatchLimit],
        retry: Retry,
    ) -> None:
        self._batch_limit = batch_limit
        self._listing = Listing(folder, store, settings)
        self._source = folder.source
        self._latest_first = settings.latest_first
        self._retry = retry
        self._catch_up_at = 0.0
        self._first_files: list[SourceFile] | None = None
        """The files that were there before the wait for a sample. No later one is preexisting."""

    @property
    def backlog(self) -> int:
        return len(self._listing.backlog) + len(self._listing.skipped)

    def waiting_files(self) -> list[SourceFile]:
        return list(self._listing.backlog.copy())

    def sample(self) -> list[SourceFile]:
        """Returns all files. A sample is taken once, so it waits for those still being written."""
        listing = self._listing
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._wait_until_ready()
            listing.refresh(pick_new_among=list)
            if self._first_files is None:
                self._first_files = [*listing.backlog, *listing.settling]
            if not listing.settling:
                break
        files = list(listing.backlog)
        listing.backlog.clear()
        return files

    def begin(self, ledger: Ledger, preexisting: PreexistingFiles) -> None:
        self._ledger = ledger
        self._preexisting = preexisting

    def next_candidates(self) -> Candidates:
        # Newest first means that a fresh file overtakes the backlog.
        if not self.backlog or self._latest_first:
            self._retry.call(self._catch_up_and_list)
        return self._listing.take(self._batch_limit())

    def all_candidates(self) -> Iterator[Candidates]:
        """Yields all that is waiting. It waits only for files that were settling at the start."""
        awaited: set[str] | None = None
        for _ in range(MOST_WAITS_FOR_SETTLING + 1):
            self._wait_until_ready()
            self._retry.call(self._catch_up_and_list)
            yield self._listing.take(self._batch_limit())
            while self.backlog:
                yield self._listing.take(self._batch_limit())
            settling = {file.url for file in self._listing.settling}
            awaited = settling if awaited is None else awaited & settling
            if not awaited:
                return
        urls = ", ".join(sorted(settling))
        log.warning("Left for the next run, as they keep changing: %s.", urls)

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        """Does nothing, since the next listing learns of the batch from the ledger."""

    def close(self) -> None:
        """Does nothing, since a listing holds nothing."""

    def _wait_until_ready(self) -> None:
        seconds = self._listing.seconds_until_ready()
        if seconds > SETTLING_SECONDS:
            files = counted(len(self._listing.settling), "new file")
            log.info("Watching %s for %.0f s, as source.file.min_file_age asks.", files, seconds)
        self._retry.pause(seconds)

    def _new_among(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        self._retry.events.health.beat()  # A listing may take longer than a job may be silent.
        return self._ledger.index.new_if_listed(files)

    def _catch_up_and_list(self) -> None:
        ledger, listing = self._ledger, self._listing
        if ledger.is_new or time.monotonic() >= self._catch_up_at:
            ledger.catch_up()
            self._catch_up_at = time.monotonic() + CATCH_UP_SECONDS
        listing.refresh(
            self._new_among,
            ledger.state.newest_modified_micros,
            self._preexisting.skip_picker(self._first_files),
        )
        waiting = len(listing.backlog) + len(listing.settling)
        if ledger.is_new and not waiting:
            log.info("%s has no file to load yet.", self._source)
        self._preexisting.check_first_listing(waiting)
