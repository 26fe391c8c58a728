"""What the job needs of a way to find files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, Self

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.ledger.ledger import Ledger
from icefeed.schema.times import micros_to_datetime
from icefeed.storage.files import SourceFile


@dataclass(frozen=True)
class Backlog:
    """What waits to be loaded: files as far as they are known, or else a queue's messages."""

    files: int | None = None
    bytes: int | None = None
    messages: int | None = None
    oldest: datetime | None = None

    @classmethod
    def of(cls, known: Sequence[SourceFile], files: int) -> Self:
        """Returns a backlog of so many `files`, with the size and age of the `known` ones."""
        # A notification need not say when its file was modified.
        micros = min((file.modified_micros for file in known if file.modified_micros), default=0)
        oldest = micros_to_datetime(micros) if micros else None
        return cls(files, sum(file.size for file in known), oldest=oldest)


class Finder(Protocol):
    """Finds the files to load: by listing, from a queue, or as deliveries.

    The candidates that it gives may be empty. They must be recorded before the next are asked for.
    """

    @property
    def backlog(self) -> int:
        """The number of files that wait. Any thread may ask."""

    def waiting_files(self) -> list[SourceFile]:
        """Returns the files of the backlog that are known. Any thread may ask."""

    @property
    def is_held_up(self) -> bool:
        """Whether its batches are small only because each must land before the next is found."""

    def sample(self) -> list[SourceFile]:
        """Returns files to infer a schema from, before there is a ledger. They still load later."""

    def begin(self, ledger: Ledger, preexisting: PreexistingFiles) -> None:
        """Gives the finder its ledger, once the tables are open. Only `sample` works before."""

    def next_candidates(self) -> Candidates:
        """Returns what one trigger should load."""

    def all_candidates(self) -> Iterator[Candidates]:
        """Yields all that is waiting, a batch at a time."""

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        """Tells the finder that the batch of these candidates has landed, and how long it took."""

    def close(self) -> None: ...
