"""The files that discovery puts forward for one batch."""

import uuid
from dataclasses import dataclass, field

from icefeed.storage.files import SourceFile

EXISTING = "existing"
TOO_OLD = "too_old"


@dataclass(frozen=True)
class Offer:
    files: list[SourceFile] = field(default_factory=list)
    """May repeat what is loaded already: the ledger has the last word."""
    skipped: dict[SourceFile, str] = field(default_factory=dict)
    """To be recorded with this reason, and not read."""
    newest_micros: int | None = None
    """Set on the offer that ends a backlog: the time that max_file_age then counts back from."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __bool__(self) -> bool:
        return bool(self.files or self.skipped)
