"""The files that held messages announce, dealt out in batches.

SQS repeats and reorders messages, so duplicates are expected. A message is finished only once all
its files are recorded: a crash then costs a second delivery, where deleting first could lose one.
"""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from icefeed.config.settings import FileSettings
from icefeed.discovery.candidates import BatchLimit, Candidates, Sieve
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.announcement import Announcement
from icefeed.discovery.queue.leases import HeldMessage
from icefeed.discovery.queue.queue import Event
from icefeed.discovery.queue.tally import REPEATED, Tally
from icefeed.ledger.skips import TOO_OLD
from icefeed.logs import log
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store

# Two batches are held: the one in hand and the next.
_FEWEST_HELD, _MOST_HELD = 100, 20_000
_PARALLEL_LOOKS = 32
_COPY_PAUSE_SECONDS = 30
# No event tells that an append blob has grown. So its message is not deleted, and comes again at
# an interval until the blob has rested for long.
_WATCH_EVERY_SECONDS = 300
_WATCH_FOR_SECONDS = 24 * 3600


class PendingFiles:
    """One feed's share of an inbox. It outlives the feed's restarts.

    `accept`, `has_room` and `defer_arrived` are for any thread, the rest for one at a time.
    """

    def __init__(self, selection: Selection, settings: FileSettings, tally: Tally) -> None:
        self.is_down = False
        """The feed takes nothing for now."""
        self._tally = tally
        self._selection = selection
        self._settings = settings
        self._most_held = min(max(2 * settings.max_files_per_trigger, _FEWEST_HELD), _MOST_HELD)
        self._lock = threading.Lock()
        self._arrived: list[Announcement] = []
        self._waiting: list[Announcement] = []
        self._in_hand: dict[str, list[Announcement]] = {}
        self._held_files = self._held_bytes = 0

    @property
    def waiting(self) -> int:
        return len(self._arrived) + len(self._waiting)

    def waiting_files(self) -> list[SourceFile]:
        with self._lock:
            return [one.file for one in (*self._arrived, *self._waiting)]

    def has_room(self, messages: int) -> bool:
        return (
            messages <= self._most_held
            and self._held_files < self._most_held
            and self._held_bytes < 2 * self._settings.max_bytes_per_trigger
        )

    def accept(self, held: HeldMessage, event: Event, sent_micros: int) -> None:
        micros = sent_micros if event.micros is None else event.micros
        ripe_at = min(micros / 1e6, time.time()) + (self._settings.min_file_age_seconds or 0)
        with self._lock:
            self._arrived.append(Announcement.of(held.release, event, micros, ripe_at))
            self._held_files += 1
            self._held_bytes += event.size or 0

    def peek(self, store: Store) -> list[SourceFile]:
        return [one.file for one in self._ripe(store) if not one.failure]

    def take(
        self, store: Store, limit: BatchLimit, unsettled: Sieve, oldest_micros: float
    ) -> Candidates:
        """May raise TransientError, and has then taken nothing."""
        ripe = self._ripe(store)
        new = set(unsettled([one.file for one in ripe]))
        candidates, taken, dropped = Candidates(), [], []
        files: dict[tuple[str, str], SourceFile] = {}
        paths: set[str] = set()
        for one in ripe:
            file = one.file
            # After other content at its path, known content may be back. The ledger will tell.
            is_repeat = file not in new and file.url not in paths
            if why := self._late_skip_reason(one) or (is_repeat and REPEATED):
                self._tally.count(why, file.url)
                dropped.append(one)
                continue
            paths.add(file.url)
            is_read = not one.failure and file.modified_micros >= oldest_micros
            if not (file.identity in files or limit.admits(file.size * is_read)):
                continue
            if one.failure:
                candidates.failures.append(one.failure)
            elif not is_read:
                candidates.skipped[file] = TOO_OLD
            else:
                files[file.identity] = file  # The latest version id is the likeliest to be there.
            taken.append(one)
        candidates.files.extend(sorted(files.values(), key=lambda f: (f.modified_micros, f.url)))
        gone = set(map(id, taken + dropped))
        self._waiting = [one for one in self._waiting if id(one) not in gone]
        if taken:
            self._in_hand[candidates.id] = taken
        self._finish(dropped)
        return candidates

    def recorded(self, candidates: Candidates) -> None:
        self._finish(self._in_hand.pop(candidates.id, []))

    def put_back(self) -> None:
        """The batch in hand will not be recorded."""
        while self._in_hand:
            self._waiting += self._in_hand.popitem()[1]

    def defer_all(self, seconds: int) -> int:
        """Returns how many. After 0 seconds, they do not come again."""
        waiting, self._waiting = self._waiting, []
        self._release(waiting, seconds)
        return len(waiting) + self.defer_arrived(seconds)

    def defer_arrived(self, seconds: int) -> int:
        with self._lock:
            arrived, self._arrived = self._arrived, []
        self._release(arrived, seconds)
        return len(arrived)

    def _late_skip_reason(self, one: Announcement) -> str | None:
        """Since its message came, the key and the size may be settled and the job's tables made."""
        file, selection = one.file, self._selection
        if one.event.decoded_key or not one.event.size or selection.places.is_written(file.url):
            return selection.skip_reason(file.url, file.size)
        return None

    def _ripe(self, store: Store) -> list[Announcement]:
        """Oldest first, so that of two versions of a path the earlier is the one that loads."""
        with self._lock:
            self._waiting += self._arrived
            self._arrived = []
        now = time.time()
        ripe = [one for one in self._waiting if one.ripe_at <= now]
        if unsure := [one for one in ripe if not one.is_certain]:
            with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
                list(pool.map(lambda one: one.look_up(store), unsure))
            self._put_off(unsure, now)
            ripe = [one for one in self._waiting if one.ripe_at <= now]
        return sorted(ripe, key=lambda one: (one.file.modified_micros, one.file.url))

    def _put_off(self, looked_up: Sequence[Announcement], now: float) -> None:
        """Hands back the messages of files that are still being written, so that others load."""
        put_off = set()
        for one in looked_up:
            age = max(now - one.file.modified_micros / 1e6, 0)
            too_young_by = (self._settings.min_file_age_seconds or 0) - age
            if one.is_being_copied:
                log.warning("%s is still being copied, so it loads later.", one.file.url)
                seconds = _COPY_PAUSE_SECONDS
            elif one.event.may_grow and too_young_by > 0:
                log.info("%s has grown too recently for source.file.min_file_age.", one.file.url)
                seconds = min(math.ceil(too_young_by), _WATCH_EVERY_SECONDS)
            else:
                continue
            self._release([one], seconds)
            put_off.add(id(one))
        self._waiting = [one for one in self._waiting if id(one) not in put_off]

    def _finish(self, files: Sequence[Announcement]) -> None:
        """Lets go of messages whose files need nothing more now."""
        rested_micros = (time.time() - _WATCH_FOR_SECONDS) * 1e6
        done, watched = [], []
        for one in files:
            if not one.event.may_grow or one.failure or one.file.modified_micros < rested_micros:
                done.append(one)
            elif self._settings.on_overwrite == "append":
                log.warning(
                    "%s is an append blob, and what is added to it will not load: with "
                    "source.file.on_overwrite = append, its earlier rows would load again. Set "
                    "that key to replace.",
                    one.file.url,
                )
                done.append(one)
            else:
                watched.append(one)
        self._release(done)
        self._release(watched, _WATCH_EVERY_SECONDS)

    def _release(self, files: Sequence[Announcement], again_in_seconds: int = 0) -> None:
        with self._lock:
            self._held_files -= len(files)
            self._held_bytes -= sum(one.event.size or 0 for one in files)
        for one in files:
            one.release(again_in_seconds)
