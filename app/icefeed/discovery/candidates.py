"""The files that discovery puts forward for one batch."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from icefeed.discovery.deliveries.grouping import Delivery
from icefeed.ledger.skips import EXISTING, TOO_OLD
from icefeed.ledger.state import BackfillPosition, State
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult
from icefeed.worker.rejects import BadMessage

Sieve = Callable[[Sequence[SourceFile]], Sequence[SourceFile]]


@dataclass
class Candidates:
    """What one trigger has found."""

    files: list[SourceFile] = field(default_factory=list)
    """May repeat what is loaded already: the ledger has the last word."""
    skipped: dict[SourceFile, str] = field(default_factory=dict)
    """To be recorded with this reason, and not read."""
    newest_micros: int | None = None
    """Set on those that end a backlog: the time that max_file_age then counts back from."""
    failures: list[FileResult] = field(default_factory=list)
    """Announced files that could not even be looked at."""
    bad_messages: list[BadMessage] = field(default_factory=list)
    backfill: BackfillPosition | None = None
    existing_until_micros: int | None = None
    is_existing_done: bool = False
    """Whether these are the last of the files that were there at the first start."""
    deliveries: list[Delivery] = field(default_factory=list)
    """The oldest first. They come without files."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __bool__(self) -> bool:
        work = self.files, self.skipped, self.failures, self.deliveries
        return any((*work, self.bad_messages, self.backfill))

    @property
    def to_read(self) -> list[SourceFile]:
        return [*self.files, *(part for one in self.deliveries for part in one.parts)]

    def state_after(self, state: State) -> State:
        """To be stored once all the files are."""
        times = [t for t in (self.newest_micros, state.newest_modified_micros) if t is not None]
        until = self.existing_until_micros
        until = state.existing_until_micros if until is None else until
        return replace(
            state,
            newest_modified_micros=max(times, default=None),
            backfill=self.backfill or state.backfill,
            existing_until_micros=None if self.is_existing_done else until,
        )


class NewestFile:
    """The time that max_file_age counts back from."""

    def __init__(self) -> None:
        self.micros: int | None = None

    def note(self, files: Sequence[SourceFile], not_after_seconds: float) -> None:
        """A file that is young, or dated in the future, must not age out those that wait."""
        times = [f.modified_micros for f in files if f.modified_micros <= not_after_seconds * 1e6]
        self.micros = max(times if self.micros is None else [*times, self.micros], default=None)


def skip_reasons(
    new: Sequence[SourceFile], oldest_micros: float, existing: Sieve | None
) -> dict[SourceFile, str]:
    """For those of the files that a listing or a backfill has found which are not to be read."""
    too_old = {file: TOO_OLD for file in new if file.modified_micros < oldest_micros}
    return too_old | dict.fromkeys(existing(new) if existing else (), EXISTING)


class BatchLimit:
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

    def part(self, files: int, bytes_: int) -> "BatchLimit":
        """At most so much of what is left."""
        limit = BatchLimit(min(files, self._files), min(bytes_, self._bytes))
        limit.is_full, limit._is_empty = self.is_full, self._is_empty
        return limit
