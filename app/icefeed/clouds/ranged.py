"""What the stores share whose SDKs give an object in ranges, not as a stream."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from icefeed import hooks
from icefeed.clouds.objects import ObjectStore
from icefeed.errors import BrokenFile, FileGone, FileOverwritten, IcefeedError
from icefeed.storage.files import SourceFile
from icefeed.storage.store import blaming_the_temporary_folder

# The first is short, since a sample needs no more.
_FIRST_RANGE_BYTES, _LONGEST_RANGE_BYTES = 2 * 1024**2, 16 * 1024**2


class _Body:
    def __init__(self, get: Callable[[int, int], bytes], start: int, size: int) -> None:
        self.digest = xxhash.xxh3_128()
        self.fetched = 0
        self._get = get
        self._at = start
        self._size = size
        self._block = self._fetch()

    def read(self, size: int, /) -> bytes:
        block = self._block or self._fetch()
        self._block = block[size:]
        return bytes(block[:size])

    def _fetch(self) -> memoryview:
        length = min(max(self.fetched, _FIRST_RANGE_BYTES), _LONGEST_RANGE_BYTES)
        start, end = self._at, min(self._at + length, self._size)
        # A byte too many is asked for, so that a wrong size never cuts a file short.
        block = self._get(start, end + (end == self._size)) if start < end else b""
        if len(block) != max(end - start, 0):
            raise BrokenFile(
                f"it does not have the {self._size:,} bytes that were announced; correct the "
                "notification"
            )
        self._at = end
        self.fetched += len(block)
        self.digest.update(block)
        return memoryview(block)


class RangedStore(ObjectStore):
    @abstractmethod
    def describe(self, url: str, version_id: str | None = None) -> SourceFile: ...

    @abstractmethod
    def _range(self, file: SourceFile, start: int, end: int | None) -> bytes:
        """Of this very version, if it names one."""

    @abstractmethod
    def _below(self, folder: str, start: str | None) -> Iterator[SourceFile]:
        """In order, from this URL on. It may give a folder's marker, whose name ends in a slash."""

    @abstractmethod
    def _upload(self, draft: Path, url: str) -> None: ...

    @abstractmethod
    def _delete(self, url: str, etag: str | None) -> None:
        """Raises FileGone."""

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        found = False
        for file in self._below(root.removesuffix("/") + "/", after):
            found = True
            if file.url != after and not file.url.endswith("/"):
                yield file
        if not (found or after or root.endswith("/")) and root.count("/") > 2:
            with suppress(FileGone):
                yield self.describe(root)

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[_Body]:
        if offset >= file.size:
            self._check_current(file)
        body = _Body(lambda start, end: self._range(file, start, end), offset, file.size)
        with blaming_the_temporary_folder(file.url):
            yield body
        if body.fetched == file.size:
            self._remember(file, body.digest.hexdigest())

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        return self._range(SourceFile(url, 0, 0), start, end)

    def publish(self, draft: Path, url: str) -> None:
        try:
            self._upload(draft, url)
        finally:
            draft.unlink()

    def delete(self, url: str) -> None:
        with suppress(FileGone):
            self._delete(url, None)

    def remove(self, file: SourceFile) -> None:
        self._check_current(file)
        hooks.reach("before_removal")
        self._delete(file.url, file.etag)

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        raise IcefeedError(f"{file.url} cannot have a tag. Move or delete files outside S3.")

    def _check_current(self, file: SourceFile) -> None:
        if self.describe(file.url).version != file.version:
            raise FileOverwritten
