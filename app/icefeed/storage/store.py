"""What the job needs of a place that holds files."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Protocol

from icefeed.errors import IcefeedError
from icefeed.storage.files import SourceFile


class Readable(Protocol):
    def read(self, size: int, /) -> bytes:
        """Up to `size` bytes, and none only at the end."""


class Store(Protocol):
    """It pickles, for tasks. Every method raises TransientError when trying again may help."""

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        """The files below `root`, or `root` itself if it is one.

        `enter` says which folders are worth reading; a store without folders ignores it. Only such
        a store lists in the order of the URLs, so that `after` is a place to resume from.
        """

    def folders(self, root: str) -> Iterator[str]:
        """The names of those right below it."""

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        """The file as it is now. Raises FileGone."""

    def open(self, file: SourceFile, offset: int = 0) -> AbstractContextManager[Readable]:
        """Read the very version that was found. FileGone may come as late as the exit."""

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        """Of a file that never changes. Raises FileGone."""

    def checksum(self, file: SourceFile) -> str | None:
        """The content's XXH3 of 128 bits, in hex. None if the file has changed."""

    def draft(self, url: str) -> Path:
        """A local path to write, which `publish` then makes the file at `url`."""

    def publish(self, draft: Path, url: str) -> None: ...

    def delete(self, url: str) -> None:
        """It is no error if there is no such file."""

    def remove(self, file: SourceFile) -> None:
        """Deletes this very version, and leaves any other. Raises FileGone."""

    def copy(self, file: SourceFile, url: str) -> None:
        """Of this very version. The copy appears whole, and lasts. Raises FileGone."""

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        """Of this very version, which keeps its other tags. Raises FileGone."""


Stores = Callable[[str], Store]
"""Gives the store of a URL."""


def put(store: Store, url: str, content: bytes) -> None:
    draft = store.draft(url)
    try:
        draft.write_bytes(content)
    except OSError as error:
        raise IcefeedError(
            f"Cannot write {url}: {error.strerror}. Check the free space."
        ) from error
    store.publish(draft, url)


class RandomAccess(io.RawIOBase):
    """A file that never changes, such as a table's, read in ranges."""

    def __init__(self, store: Store, url: str, size: int) -> None:
        self._read = partial(store.read, url)
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._size if size < 0 else min(self._at + size, self._size)
        return self._read(start, self._at) if start < self._at else b""
