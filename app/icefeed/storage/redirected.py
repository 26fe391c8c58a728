"""Reads files that have been moved as if they were still in their place."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable, Store


@dataclass(frozen=True)
class RedirectedStore:
    """The reading methods of a `Store`, which read a moved file from its copy."""

    store: Store
    copies: Mapping[SourceFile, SourceFile]
    """For each file that was moved, where it is now."""

    def open(self, file: SourceFile, offset: int = 0) -> AbstractContextManager[Readable]:
        return self.store.open(self.copies.get(file, file), offset)

    def checksum(self, file: SourceFile) -> str | None:
        return self.store.checksum(self.copies.get(file, file))
