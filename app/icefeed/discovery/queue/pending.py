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
from icefeed.discovery.candidates import DEFAULT_BATCH_BYTES, BatchLimit, Candidates, FilePicker
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.announcement import Announcement
from icefeed.discovery.queue.leases import HeldMessage
from icefeed.discovery.queue.queue import Event
from icefeed.discovery.queue.tally import REPEATED, Tally
from icefeed.formats.increments import GROWING_FORMATS
from icefeed.ledger.skips import TOO_OLD
from icefeed.logs import log
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store

# Two batches are held: the one in hand and the next.
_FEWEST_HELD = 100
_MOST_HELD = 20_000
_PARALLEL_LOOKS = 32
_COPY_PAUSE_SECONDS = 30
# No event tells that an append blob has grown. So its message is not deleted, and comes again at
# an interval until the blob has rested for long.
_WATCH_EVERY_SECONDS = 300
_WATCH_FOR_SECONDS = 24 * 3600


class PendingFiles:
    """The announced files that wait for one feed. They outlive its restarts.

    `accept`, `has_room` and `defer_arrived` are for any thread, the rest for one at a time.
    """

    def __init__(self, selection: Selection, settings: FileSettings, tally: Tally) -> None:
        self.is_down = False
        """Whether the feed takes nothing for now."""
        self._tally = tally
        self._selection = selection
        self._settings = settings
        self._most_held = min(max(2 * settings.max_files_per_trigger, _FEWEST_HELD), _MOST_HELD)
        self._batch_bytes = settings.max_bytes_per_trigger or DEFAULT_BATCH_BYTES
        """The room in the last batch."""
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
            return [announced.file for announced in (*self._arrived, *self._waiting)]

    def has_room(self, messages: int) -> bool:
        """Whether the inbox may hold so many messages, if this is its only feed."""
        return (
            messages <= self._most_held
            and self._held_files < self._most_held
            and self._held_bytes < 2 * self._batch_bytes
        )

    def accept(self, held: HeldMessage, event: Event, sent_micros: int) -> None:
        micros = sent_micros if event.micros is None else event.micros
        ready_at = min(micros / 1e6, time.time()) + (self._settings.min_file_age_seconds or 0)
        with self._lock:
            self._arrived.append(Announcement.of(held.release, event, micros, ready_at))
            self._held_files += 1
            self._held_bytes += event.size or 0

    def peek(self, store: Store) -> list[SourceFile]:
        """Returns the files that are ready, and takes none."""
        return [announced.file for announced in self._ready(store) if not announced.failure]

    def take(
        self, store: Store, limit: BatchLimit, pick_new: FilePicker, oldest_micros: float
    ) -> Candidates:
        """Takes the files of the next batch. If it raises TransientError, it has taken none."""
        self._batch_bytes = limit.most_bytes
        ready = self._ready(store)
        new = set(pick_new([announced.file for announced in ready]))
        candidates = Candidates()
        taken = []
        dropped = []
        files: dict[tuple[str, str], SourceFile] = {}
        paths: set[str] = set()
        for announced in ready:
            file = announced.file
            # After other content at its path, known content may be back. The ledger will tell.
            is_repeat = file not in new and file.url not in paths
            why = self._late_skip_reason(announced)
            if not why and is_repeat:
                why = REPEATED
            if why:
                self._tally.count(why, file.url)
                dropped.append(announced)
                continue
            paths.add(file.url)
            is_read = not announced.failure and file.modified_micros >= oldest_micros
            if file.identity not in files and not limit.admits(file.size if is_read else 0):
                continue
            if announced.failure:
                candidates.failures.append(announced.failure)
            elif not is_read:
                candidates.skipped[file] = TOO_OLD
            else:
                files[file.identity] = file  # The latest version id is the likeliest to be there.
            taken.append(announced)
        candidates.files.extend(sorted(files.values(), key=lambda f: (f.modified_micros, f.url)))
        gone = set(map(id, taken + dropped))
        self._waiting = [announced for announced in self._waiting if id(announced) not in gone]
        if taken:
            self._in_hand[candidates.id] = taken
        self._finish(dropped)
        return candidates

    def recorded(self, candidates: Candidates) -> None:
        self._finish(self._in_hand.pop(candidates.id, []))

    def put_back(self) -> None:
        """Has the files of the batch in hand wait again, since it will not be recorded."""
        while self._in_hand:
            self._waiting += self._in_hand.popitem()[1]

    def defer_all(self, seconds: int) -> int:
        """Has all waiting messages come again after so long; 0 deletes them. Returns how many."""
        waiting, self._waiting = self._waiting, []
        self._release(waiting, seconds)
        return len(waiting) + self.defer_arrived(seconds)

    def defer_arrived(self, seconds: int) -> int:
        with self._lock:
            arrived, self._arrived = self._arrived, []
        self._release(arrived, seconds)
        return len(arrived)

    def _late_skip_reason(self, announced: Announcement) -> str | None:
        """Returns a reason to skip a file that was not known when its message came.

        Since then its key and size may have been looked up, and the job's tables made.
        """
        file, selection = announced.file, self._selection
        if (
            announced.event.decoded_key
            or not announced.event.size
            or selection.places.is_written(file.url)
        ):
            return selection.skip_reason(file.url, file.size)
        return None

    def _ready(self, store: Store) -> list[Announcement]:
        """Returns what may load now, oldest first, so that a path's earlier version loads first."""
        with self._lock:
            self._waiting += self._arrived
            self._arrived = []
        now = time.time()
        ready = [announced for announced in self._waiting if announced.ready_at <= now]
        if unsure := [announced for announced in ready if not announced.is_certain]:
            with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
                list(pool.map(lambda announced: announced.look_up(store), unsure))
            self._put_off(unsure, now)
            ready = [announced for announced in self._waiting if announced.ready_at <= now]
        return sorted(
            ready, key=lambda announced: (announced.file.modified_micros, announced.file.url)
        )

    def _put_off(self, looked_up: Sequence[Announcement], now: float) -> None:
        """Hands back the messages of files that are still being written, so that others load."""
        put_off = set()
        for announced in looked_up:
            age = max(now - announced.file.modified_micros / 1e6, 0)
            too_young_by = (self._settings.min_file_age_seconds or 0) - age
            if announced.is_being_copied:
                log.warning("%s is still being copied, so it loads later.", announced.file.url)
                seconds = _COPY_PAUSE_SECONDS
            elif announced.event.may_grow and too_young_by > 0:
                log.info(
                    "%s has grown too recently for source.file.min_file_age.", announced.file.url
                )
                seconds = min(math.ceil(too_young_by), _WATCH_EVERY_SECONDS)
            else:
                continue
            self._release([announced], seconds)
            put_off.add(id(announced))
        self._waiting = [announced for announced in self._waiting if id(announced) not in put_off]

    def _finish(self, files: Sequence[Announcement]) -> None:
        """Lets go of messages whose files need nothing more now."""
        rested_micros = (time.time() - _WATCH_FOR_SECONDS) * 1e6
        settings = self._settings
        would_double_rows = (
            settings.on_overwrite == "append" and settings.format not in GROWING_FORMATS
        )
        done, watched = [], []
        for announced in files:
            if (
                not announced.event.may_grow
                or announced.failure
                or announced.file.modified_micros < rested_micros
            ):
                done.append(announced)
            elif would_double_rows:
                log.warning(
                    "%s is an append blob, and what is added to it will not load: with "
                    "source.file.on_overwrite = append, its earlier rows would load again. Set "
                    "that key to replace.",
                    announced.file.url,
                )
                done.append(announced)
            else:
                watched.append(announced)
        self._release(done)
        self._release(watched, _WATCH_EVERY_SECONDS)

    def _release(self, files: Sequence[Announcement], again_in_seconds: int = 0) -> None:
        with self._lock:
            self._held_files -= len(files)
            self._held_bytes -= sum(announced.event.size or 0 for announced in files)
        for announced in files:
            announced.release(again_in_seconds)
