"""The base class of the stores whose SDKs give an object in ranges, not as a stream."""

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

_FIRST_RANGE_BYTES = 2 * 1024**2  # Short, since a sample needs no more.
_LONGEST_RANGE_BYTES = 16 * 1024**2


class RangedBody:
    """An open object, which is fetched in growing ranges and hashed on the way."""

    def __init__(self, read_range: Callable[[int, int], bytes], start: int, size: int) -> None:
        self.digest = xxhash.xxh3_128()
        self.fetched = 0
        self._read_range = read_range
        self._position = start
        self._size = size
        self._block = self._fetch()

    def read(self, size: int, /) -> bytes:
        block = self._block or self._fetch()
        self._block = block[size:]
        return bytes(block[:size])

    def _fetch(self) -> memoryview:
        length = min(max(self.fetched, _FIRST_RANGE_BYTES), _LONGEST_RANGE_BYTES)
        start = self._position
        end = min(start + length, self._size)
        # The last range asks for a byte too many, so that a wrong size never cuts a file short.
        asked_end = end + 1 if end == self._size else end
        block = self._read_range(start, asked_end) if start < end else b""
        if len(block) != max(end - start, 0):
            raise BrokenFile(
                f"it does not have the {self._size:,} bytes that were announced; correct the "
                "notification"
            )
        self._position = end
        self.fetched += len(block)
        self.digest.update(block)
        return memoryview(block)


class RangedStore(ObjectStore):
    """A `Store` built on a few calls. A subclass adds the abstract ones, `folders` and `copy`."""

    @abstractmethod
    def describe(self, url: str, version_id: str | None = None) -> SourceFile: ...

    @abstractmethod
    def _read_range(self, file: SourceFile, start: int, end: int | None) -> bytes:
        """Returns a range of the file's bytes: of this very version, if the file has an ETag."""

    @abstractmethod
    def _list_below(self, folder: str, start: str | None) -> Iterator[SourceFile]:
        """Yields the objects below the folder in order, from the URL `start` on.

        It may include the empty objects that stand for folders, whose names end in a slash.
        """

    @abstractmethod
    def _upload(self, draft: Path, url: str) -> None: ...

    @abstractmethod
    def _delete(self, url: str, etag: str | None) -> None:
        """Deletes the object. Given an ETag, it deletes only that version. Raises FileGone."""

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        is_folder = False
        for file in self._list_below(root.removesuffix("/") + "/", after):
            is_folder = True
            if file.url != after and not file.url.endswith("/"):
                yield file
        may_be_one_object = root.count("/") > 2 and not root.endswith("/")
        if may_be_one_object and not (is_folder or after):
            with suppress(FileGone):
                yield self.describe(root)

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[RangedBody]:
        if offset >= file.size:
            self._check_current(file)
        body = RangedBody(lambda start, end: self._read_range(file, start, end), offset, file.size)
        with blaming_the_temporary_folder(file.url):
            yield body
        if body.fetched == file.size:
            self._remember(file, body.digest.hexdigest())

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        return self._read_range(SourceFile(url, 0, 0), start, end)

    def publish(self, draft: Path, url: str) -> None:
        try:
            self._upload(draft, url)
        finally:
            draft.unlink()

    def delete(self, url: str) -> None:
        with suppress(FileGone):
            self._delete(url, etag=None)

    def remove(self, file: SourceFile) -> None:
        self._check_current(file)
        hooks.reach("before_removal")
        self._delete(file.url, file.etag)

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        raise IcefeedError(f"{file.url} cannot have a tag. Move or delete files outside S3.")

    def _check_current(self, file: SourceFile) -> None:
        if self.describe(file.url).version != file.version:
            raise FileOverwritten
