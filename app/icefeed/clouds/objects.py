"""What the stores of all clouds share."""

import os
import tempfile
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from icefeed.errors import BrokenFile, FileDenied, FileGone
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable

_BLOCK_BYTES = 4 * 1024**2
_MOST_REMEMBERED = 50_000


@dataclass(frozen=True)
class ObjectStore(ABC):
    _checksums: dict[tuple[str, str], str] = field(default_factory=dict, compare=False, init=False)
    """Of the objects that were just read whole, so that none is fetched twice."""

    @abstractmethod
    def open(self, file: SourceFile, offset: int = 0) -> AbstractContextManager[Readable]: ...

    def checksum(self, file: SourceFile) -> str | None:
        """An ETag differs for the same bytes under a KMS key, or in parts of another size."""
        if file.size and file.identity not in self._checksums:
            with suppress(FileGone, FileDenied, BrokenFile), self.open(file) as body:
                while body.read(_BLOCK_BYTES):
                    continue
        return self._checksums.pop(file.identity, None)

    def _remember(self, file: SourceFile, checksum: str) -> None:
        if len(self._checksums) >= _MOST_REMEMBERED:  # Those that nobody has asked for.
            for identity in list(self._checksums)[: _MOST_REMEMBERED // 2]:
                self._checksums.pop(identity, None)
        self._checksums[file.identity] = checksum

    def has_writer(self, file: SourceFile) -> bool:
        """An object that is written to gets another version, which no removal touches."""
        return False

    def draft(self, url: str) -> Path:
        descriptor, path = tempfile.mkstemp(prefix="icefeed-", suffix=".parquet")
        os.close(descriptor)
        return Path(path)
