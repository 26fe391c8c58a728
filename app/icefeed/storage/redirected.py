"""Reads files that have been moved as if they were still in their place."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable, Store


@dataclass(frozen=True)
class Redirected:
    """As much of a store as reading takes."""

    store: Store
    copies: Mapping[SourceFile, SourceFile]

    def open(self, file: SourceFile, offset: int = 0) -> AbstractContextManager[Readable]:
        return self.store.open(self.copies.get(file, file), offset)

    def checksum(self, file: SourceFile) -> str | None:
        return self.store.checksum(self.copies.get(file, file))
