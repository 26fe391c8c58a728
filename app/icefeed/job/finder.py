"""What the job needs of a way to find files."""

from collections.abc import Iterator
from typing import Protocol

from icefeed.discovery.offer import Offer
from icefeed.job.existing import Existing
from icefeed.ledger.ledger import Ledger
from icefeed.storage.files import SourceFile


class Finder(Protocol):
    """An offer may be empty. Each must be recorded before the next is asked for."""

    @property
    def backlog(self) -> int: ...

    @property
    def backlog_bytes(self) -> int:
        """Of the files whose size is known. Like `backlog`, for any thread to ask."""

    def sample(self) -> list[SourceFile]:
        """Files to infer a schema from, before there is a ledger. They are still offered later."""

    def begin(self, ledger: Ledger, existing: Existing) -> None: ...

    def next_offer(self) -> Offer:
        """What one trigger should load."""

    def offers(self) -> Iterator[Offer]:
        """All that is waiting."""

    def recorded(self, offer: Offer, seconds: float) -> None:
        """Its batch is known to have landed."""

    def close(self) -> None: ...
