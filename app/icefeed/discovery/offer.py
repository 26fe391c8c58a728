"""The files that discovery puts forward for one batch."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from icefeed.staging.receipts import FileResult
from icefeed.staging.rejects import BadMessage
from icefeed.storage.files import SourceFile

NEWEST_KEY = "newest_modified_micros"
EXISTING_KEY = "existing_until_micros"
"""While some of the files that were there at the first start have yet to be recorded."""

Sieve = Callable[[Sequence[SourceFile]], Sequence[SourceFile]]


@dataclass(frozen=True)
class Offer:
    files: list[SourceFile] = field(default_factory=list)
    """May repeat what is loaded already: the ledger has the last word."""
    skipped: dict[SourceFile, str] = field(default_factory=dict)
    """To be recorded with this reason, and not read."""
    newest_micros: int | None = None
    """Set on the offer that ends a backlog: the time that max_file_age then counts back from."""
    failures: list[FileResult] = field(default_factory=list)
    """Announced files that could not even be looked at."""
    bad_messages: list[BadMessage] = field(default_factory=list)
    job_state: dict[str, Any] = field(default_factory=dict)
    """To be stored once all the files are. None removes a key."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __bool__(self) -> bool:
        return any((self.files, self.skipped, self.failures, self.bad_messages, self.job_state))


class Room:
    """What is left of a batch. Its first file always fits."""

    def __init__(self, files: int, bytes_: int) -> None:
        self.is_full = False
        self._files = files
        self._bytes = bytes_
        self._is_empty = True

    def admits(self, size: int) -> bool:
        """Once a file is refused so are all later ones, which keeps them in order."""
        self.is_full |= not self._is_empty and (self._files < 1 or self._bytes < size)
        if not self.is_full:
            self._files, self._bytes, self._is_empty = self._files - 1, self._bytes - size, False
        return not self.is_full

    def part(self, files: int, bytes_: int) -> "Room":
        """At most so much of what is left."""
        room = Room(min(files, self._files), min(bytes_, self._bytes))
        room.is_full, room._is_empty = self.is_full, self._is_empty
        return room
