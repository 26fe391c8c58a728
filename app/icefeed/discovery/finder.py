"""What the job needs of a way to find files."""

from collections.abc import Iterator
from typing import Protocol

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.existing import Existing
from icefeed.ledger.ledger import Ledger
from icefeed.storage.files import SourceFile


class Finder(Protocol):
    """Candidates may be none. They must be recorded before the next are asked for."""

    @property
    def backlog(self) -> int: ...

    @property
    def backlog_bytes(self) -> int:
        """Of the files whose size is known. Like `backlog`, for any thread to ask."""

    @property
    def is_held_up(self) -> bool:
        """Whether its batches are small only because each must land before the next is found."""

    def sample(self) -> list[SourceFile]:
        """Files to infer a schema from, before there is a ledger. They are still offered later."""

    def begin(self, ledger: Ledger, existing: Existing) -> None: ...

    def next_candidates(self) -> Candidates:
        """What one trigger should load."""

    def all_candidates(self) -> Iterator[Candidates]:
        """All that is waiting."""

    def recorded(self, candidates: Candidates, seconds: float) -> None:
        """Their batch is known to have landed."""

    def close(self) -> None: ...
