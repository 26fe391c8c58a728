"""What the job needs of a way to find files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol, Self

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.preexisting import PreexistingFiles
from icefeed.ledger.ledger import Ledger
from icefeed.schema.text import moment
from icefeed.storage.files import SourceFile


@dataclass(frozen=True)
class Backlog:
    """What waits to be loaded: files as far as they are known, else a queue's messages."""

    files: int | None = None
    bytes: int | None = None
    messages: int | None = None
    oldest: datetime | None = None

    @classmethod
    def of(cls, known: Sequence[SourceFile], files: int) -> Self:
        # A notification need not say when its file was modified.
        micros = min((file.modified_micros for file in known if file.modified_micros), default=0)
        oldest = moment(micros) if micros else None
        return cls(files, sum(file.size for file in known), oldest=oldest)


class Finder(Protocol):
    """Candidates may be none. They must be recorded before the next are asked for."""

    @property
    def backlog(self) -> int: ...

    def waiting_files(self) -> list[SourceFile]:
        """Those of the backlog that are known. Like `backlog`, for any thread to ask."""

    @property
    def is_held_up(self) -> bool:
        """Whether its batches are small only because each must land before the next is found."""

    def sample(self) -> list[SourceFile]:
        """Files to infer a schema from, before there is a ledger. They are still offered later."""

    def begin(self, ledger: Ledger, existing: PreexistingFiles) -> None: ...

    def next_candidates(self) -> Candidates:
        """What one trigger should load."""

    def all_candidates(self) -> Iterator[Candidates]:
        """All that is waiting."""

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        """Their batch is known to have landed."""

    def close(self) -> None: ...
