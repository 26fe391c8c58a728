"""The files that held messages announce, dealt out in batches.

SQS repeats and reorders messages, so duplicates are expected. A message is finished only once all
its files are recorded: a crash then costs a second delivery, where deleting first could lose one.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from icefeed.config.settings import File
from icefeed.discovery.announcement import Announcement, spellings
from icefeed.discovery.candidates import BatchLimit, Candidates, Sieve
from icefeed.discovery.queue import Event, Message, Notification
from icefeed.discovery.selection import Selection
from icefeed.discovery.tally import OTHER_TYPE, REPEATED, TEST, Tally
from icefeed.events import Events
from icefeed.ledger.skips import TOO_OLD
from icefeed.staging.rejects import BadMessage
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store

# Two batches are held: the one in hand and the next. SQS allows 120,000 in flight.
_FEWEST_HELD, _MOST_HELD = 100, 20_000
_MOST_BAD_CHARACTERS = 16 * 1024**2
_PARALLEL_LOOKS = 32


class PendingFiles:
    """`accept` and `has_room` may be called from any thread, the rest from one at a time."""

    def __init__(
        self,
        selection: Selection,
        store: Store,
        settings: File,
        finish: Callable[[str], None],
        events: Events,
    ) -> None:
        self.tally = Tally(events)
        self._selection = selection
        self._store = store
        self._settings = settings
        self._finish = finish
        self._most_held = min(max(2 * settings.max_files_per_trigger, _FEWEST_HELD), _MOST_HELD)
        self._lock = threading.Lock()
        self._arrived: list[Announcement] = []
        self._waiting: list[Announcement] = []
        self._bad: list[BadMessage] = []
        self._in_hand: dict[str, list[Announcement]] = {}
        self._open_parts: Counter[str] = Counter()
        self._held_files = self._held_bytes = self._bad_characters = 0

    @property
    def waiting(self) -> int:
        return len(self._arrived) + len(self._waiting)

    @property
    def waiting_bytes(self) -> int:
        with self._lock:
            return sum(one.file.size for one in (*self._arrived, *self._waiting))

    def has_room(self, messages: int) -> bool:
        return (
            messages <= self._most_held
            and self._held_files < self._most_held
            and self._held_bytes < 2 * self._settings.max_bytes_per_trigger
            and self._bad_characters < _MOST_BAD_CHARACTERS
        )

    def accept(self, message: Message, notification: Notification) -> None:
        if notification.is_test:
            self.tally.count(TEST)
        wanted = [self._announcement(message, e) for e in notification.events if self._wants(e)]
        if not (wanted or notification.problem):
            self._finish(message.id)
            return
        with self._lock:
            self._arrived += wanted
            self._open_parts[message.id] += len(wanted) + bool(notification.problem)
            self._held_files += len(wanted)
            self._held_bytes += sum(one.event.size or 0 for one in wanted)
            if notification.problem:
                self._bad.append(BadMessage(message.id, message.body, notification.problem))
                self._bad_characters += len(message.body)

    def peek(self) -> list[SourceFile]:
        return [one.file for one in self._ripe() if not one.failure]

    def take(self, limit: BatchLimit, unsettled: Sieve, oldest_micros: float) -> Candidates:
        """May raise TransientError, and has then taken nothing."""
        ripe = self._ripe()
        new = set(unsettled([one.file for one in ripe]))
        candidates, taken, dropped = Candidates(), [], []
        files: dict[tuple[str, str], SourceFile] = {}
        paths: set[str] = set()
        for one in ripe:
            file = one.file
            # After other content at its path, known content may be back. The ledger will tell.
            is_repeat = file not in new and file.url not in paths
            if why := self._late_skip_reason(one) or (is_repeat and REPEATED):
                self.tally.count(why, file.url)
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
        with self._lock:
            candidates.bad_messages.extend(self._bad)
            self._bad = []
        if taken:
            self._in_hand[candidates.id] = taken
        self._release(dropped, ())
        return candidates

    def recorded(self, candidates: Candidates) -> None:
        self._release(self._in_hand.pop(candidates.id, []), candidates.bad_messages)

    def _wants(self, event: Event) -> bool:
        if event.kind != "created":
            self.tally.count(OTHER_TYPE, event.name)
            return False
        urls = spellings(event)
        skip_reasons = [self._selection.skip_reason(url) for url in urls]
        if skip_reasons[0] and skip_reasons[-1]:
            self.tally.count(skip_reasons[0], urls[0])
            return False
        return True

    def _late_skip_reason(self, one: Announcement) -> str | None:
        """Since its message came, the key's spelling may be settled and the job's tables made."""
        is_in_doubt = one.event.decoded_key or self._selection.is_own(one.file.url)
        return self._selection.skip_reason(one.file.url) if is_in_doubt else None

    def _announcement(self, message: Message, event: Event) -> Announcement:
        micros = message.sent_micros if event.micros is None else event.micros
        ripe_at = min(micros / 1e6, time.time()) + (self._settings.min_file_age_seconds or 0)
        return Announcement.of(message.id, event, micros, ripe_at)

    def _ripe(self) -> list[Announcement]:
        """Oldest first, so that of two versions of a path the earlier is the one that loads."""
        with self._lock:
            self._waiting += self._arrived
            self._arrived = []
        now = time.time()
        ripe = [one for one in self._waiting if one.ripe_at <= now]
        if unsure := [one for one in ripe if not one.is_certain]:
            with ThreadPoolExecutor(_PARALLEL_LOOKS) as pool:
                list(pool.map(lambda one: one.look_up(self._store), unsure))
        return sorted(ripe, key=lambda one: (one.file.modified_micros, one.file.url))

    def _release(self, files: Sequence[Announcement], bad: Iterable[BadMessage]) -> None:
        message_ids = [one.message_id for one in files]
        with self._lock:
            self._held_files -= len(files)
            self._held_bytes -= sum(one.event.size or 0 for one in files)
            for message in bad:
                message_ids.append(message.id)
                self._bad_characters -= len(message.body)
            for message_id in message_ids:
                self._open_parts[message_id] -= 1
                if not self._open_parts[message_id]:
                    del self._open_parts[message_id]
                    self._finish(message_id)
