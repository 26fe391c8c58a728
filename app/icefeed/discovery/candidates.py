"""The files that discovery puts forward for one batch."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.ledger.skips import EXISTING, TOO_OLD
from icefeed.ledger.state import BackfillPosition, State
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult
from icefeed.worker.rejects import BadMessage

DEFAULT_BATCH_BYTES = 10 * 1024**3
"""The size of a full batch, unless the config sets one or the engine is a large cluster."""

FilePicker = Callable[[Sequence[SourceFile]], Sequence[SourceFile]]
"""A function that returns some of the files that it is given."""


@dataclass
class Candidates:
    """What one trigger has found."""

    files: list[SourceFile] = field(default_factory=list)
    """The files to load. Some may have loaded already: the ledger has the last word."""
    skipped: dict[SourceFile, str] = field(default_factory=dict)
    """The files that are to be recorded without being read, each with the reason."""
    newest_micros: int | None = None
    """The time that `max_file_age` is to count back from. It is set only when a backlog ends."""
    failures: list[FileResult] = field(default_factory=list)
    """Announced files that could not even be looked at."""
    bad_messages: list[BadMessage] = field(default_factory=list)
    backfill: BackfillPosition | None = None
    """How far the backfill has listed, once these files are recorded."""
    existing_until_micros: int | None = None
    """The time of the newest file that was there at the job's first start."""
    is_existing_done: bool = False
    """Whether these are the last of the files that were there at the first start."""
    deliveries: list[Delivery] = field(default_factory=list)
    """The deliveries that are due, the oldest first. Their parts are not in `files`."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __bool__(self) -> bool:
        has_files = self.files or self.skipped or self.failures or self.deliveries
        return bool(has_files or self.bad_messages or self.backfill)

    @property
    def to_read(self) -> list[SourceFile]:
        """The files, and the parts of the deliveries."""
        return [*self.files, *(part for delivery in self.deliveries for part in delivery.parts)]

    def state_after(self, state: State) -> State:
        """Returns the job's state as it is to be stored once all these files are recorded."""
        times = [t for t in (self.newest_micros, state.newest_modified_micros) if t is not None]
        until = self.existing_until_micros
        if until is None:
            until = state.existing_until_micros
        return replace(
            state,
            newest_modified_micros=max(times, default=None),
            backfill=self.backfill or state.backfill,
            existing_until_micros=None if self.is_existing_done else until,
        )


class NewestFile:
    """Keeps the time of the newest file seen, which `max_file_age` counts back from."""

    def __init__(self) -> None:
        self.micros: int | None = None

    def note(self, files: Sequence[SourceFile], not_after_seconds: float) -> None:
        """Advances the time to that of the newest of these files, up to `not_after_seconds`.

        A file that is still settling, or dated in the future, must not age out those that wait.
        """
        times = [f.modified_micros for f in files if f.modified_micros <= not_after_seconds * 1e6]
        if self.micros is not None:
            times.append(self.micros)
        self.micros = max(times, default=None)


def skip_reasons(
    new: Sequence[SourceFile], oldest_micros: float, pick_preexisting: FilePicker | None
) -> dict[SourceFile, str]:
    """Returns the new files of a listing or a backfill that are not to be read, with the reason."""
    reasons = {file: TOO_OLD for file in new if file.modified_micros < oldest_micros}
    if pick_preexisting:
        reasons |= dict.fromkeys(pick_preexisting(new), EXISTING)
    return reasons


class BatchLimit:
    """Counts down the files and bytes that a batch has room for. Its first file always fits."""

    def __init__(self, files: int, bytes_: int) -> None:
        self.is_full = False
        self.most_bytes = bytes_
        self._files = files
        self._bytes = bytes_
        self._is_empty = True

    def admits(self, size: int) -> bool:
        """Takes room for a file of this size, and returns whether there was any.

        Once a file is refused so are all later ones, which keeps them in order.
        """
        if not self._is_empty and (self._files < 1 or self._bytes < size):
            self.is_full = True
        if self.is_full:
            return False
        self._files -= 1
        self._bytes -= size
        self._is_empty = False
        return True

    def part(self, files: int, bytes_: int) -> "BatchLimit":
        """Returns a new limit with the room that is left, but at most so many files and bytes."""
        limit = BatchLimit(min(files, self._files), min(bytes_, self._bytes))
        limit.is_full = self.is_full
        limit._is_empty = self._is_empty
        return limit
