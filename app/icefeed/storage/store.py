"""What the job needs of a place that holds files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile, is_s3
from icefeed.storage.local import LocalStore


class Readable(Protocol):
    def read(self, size: int, /) -> bytes:
        """Up to `size` bytes, and none only at the end."""


class Store(Protocol):
    """Every method raises PassingFault when trying again may help."""

    def list(self, root: str, enter: Callable[[str], bool]) -> Iterator[SourceFile]:
        """The files below `root`, or `root` itself if it is one.

        `enter` says which folders are worth reading; a store without folders ignores it.
        """

    def describe(self, url: str) -> SourceFile:
        """The file as it is now. Raises FileGone."""

    def open(self, file: SourceFile, offset: int = 0) -> AbstractContextManager[Readable]:
        """Read the very version that was found. FileGone may come as late as the exit."""

    def checksum(self, file: SourceFile) -> str | None:
        """Of the content, where the version does not tell it. None if the file has changed."""

    def draft(self, url: str) -> Path:
        """A local path to write, which `publish` then makes the file at `url`."""

    def publish(self, draft: Path, url: str) -> None: ...


def store_for(url: str, access: AwsAccess) -> Store:
    if not is_s3(url):
        return LocalStore()
    from icefeed.storage.s3 import S3Store  # boto3 takes half a second to import.

    return S3Store(access)
