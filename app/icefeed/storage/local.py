"""Files in a local or mounted folder."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

from icefeed import hooks
from icefeed.errors import (
    BrokenFile,
    FileDeleted,
    FileDenied,
    FileGone,
    FileOverwritten,
    IcefeedError,
    TransientError,
)
from icefeed.storage.files import SourceFile, local_path

_CHECKED_BYTES = 256 * 1024
_VANISHED = (FileNotFoundError, NotADirectoryError)
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.EHOSTDOWN}


class LocalStore:
    """The store of `file:` URLs."""

    def list(
        self, root: str, enter: Callable[[str], bool], after: str | None = None
    ) -> Iterator[SourceFile]:
        path = local_path(root)
        with _translated(path):
            if not os.path.lexists(path):
                raise IcefeedError(f"{path} does not exist. Create it, or correct the path.")
            start = after or ""

            def enters(folder: str) -> bool:
                below = folder.removesuffix("/") + "/"
                return below >= start[: len(below)] and enter(folder)

            files = _walk(path, os.stat(path), enters, frozenset())
            yield from (file for file in files if file.url > start)

    def folders(self, root: str) -> Iterator[str]:
        with _translated(path := local_path(root)), os.scandir(path) as entries:
            yield from (entry.name for entry in entries if os.path.isdir(entry))

    def describe(self, url: str, version_id: str | None = None) -> SourceFile:
        path = local_path(url)
        with _translated(path):
            try:
                return _described(path, os.stat(path))
            except _VANISHED as error:
                raise FileDeleted from error

    @contextmanager
    def open(self, file: SourceFile, offset: int = 0) -> Iterator[BinaryIO]:
        path = local_path(file.url)
        with _translated(path):
            try:
                stream = open(path, "rb", buffering=0)  # noqa: SIM115
            except (*_VANISHED, IsADirectoryError) as error:
                raise FileDeleted from error
            except PermissionError as error:
                raise FileDenied(
                    f"Cannot read {path}: {error.strerror}. Check its permissions."
                ) from error
            with stream:
                _check_unchanged(stream, file)
                stream.seek(offset)
                try:
                    yield stream
                except BrokenFile:
                    _check_unchanged(stream, file)  # Half-written is not broken.
                    raise
                _check_unchanged(stream, file)

    def read(self, url: str, start: int = 0, end: int | None = None) -> bytes:
        with _translated(path := local_path(url)):
            try:
                with open(path, "rb") as stream:
                    stream.seek(start)
                    return stream.read(None if end is None else end - start)
            except _VANISHED as error:
                raise FileDeleted from error

    def checksum(self, file: SourceFile) -> str | None:
        digest = xxhash.xxh3_128()
        try:
            with self.open(file) as stream:
                while block := stream.read(min(file.size, _CHECKED_BYTES)):
                    digest.update(block)
        except (FileGone, FileDenied):
            return None
        return digest.hexdigest()

    def draft(self, url: str) -> Path:
        path = Path(local_path(url))
        with _translated(str(path.parent)):
            path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, draft: Path, url: str) -> None:
        # The catalog syncs its commit, which must not outlive the data in a power cut.
        with _translated(str(draft)), draft.open("rb") as written:
            os.fsync(written.fileno())

    def delete(self, url: str) -> None:
        with _translated(path := local_path(url)):
            Path(path).unlink(missing_ok=True)

    def remove(self, file: SourceFile) -> None:
        """No call deletes on a condition, so the file is taken out of any writer's reach first."""
        if self.describe(file.url).version != file.version:
            raise FileOverwritten
        path = Path(local_path(file.url))
        aside = path.with_name(f".icefeed-{uuid.uuid4().hex}")
        with _translated(str(path)):
            try:
                hooks.reach("before_removal")
                path.rename(aside)
            except _VANISHED as error:
                raise FileDeleted from error
            is_same = _described("", aside.stat()).version == file.version
            if is_same or os.path.lexists(path):
                aside.unlink()
            else:
                aside.rename(path)
        if not is_same:
            raise FileOverwritten

    def copy(self, file: SourceFile, url: str) -> None:
        path = self.draft(url)
        draft = path.with_name(f".icefeed-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}")
        with _translated(str(path)), ExitStack() as until:
            until.callback(draft.unlink, missing_ok=True)
            with self.open(file) as original, draft.open("wb") as written:
                os.fchmod(
                    written.fileno(), stat.S_IMODE(os.fstat(original.fileno()).st_mode) | 0o600
                )
                shutil.copyfileobj(original, written)
            os.utime(draft, ns=(file.modified_micros * 1000,) * 2)
            self.publish(draft, url)
            draft.rename(path)
            for folder in path.parents:  # Any of them may be new.
                if os.access(folder, os.R_OK | os.W_OK):
                    until.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                    os.fsync(descriptor)

    def tag(self, file: SourceFile, key: str, value: str) -> None:
        raise IcefeedError(f"{file.url} cannot have a tag. Move or delete local files.")


def _described(path: str, status: os.stat_result) -> SourceFile:
    return SourceFile("file://" + path, status.st_size, status.st_mtime_ns // 1000)


def _walk(
    path: str,
    status: os.stat_result,
    enter: Callable[[str], bool],
    ancestors: frozenset[tuple[int, int]],
) -> Iterator[SourceFile]:
    identity = (status.st_dev, status.st_ino)
    if stat.S_ISREG(status.st_mode):
        yield _described(path, status)
    elif stat.S_ISDIR(status.st_mode) and identity not in ancestors and enter("file://" + path):
        ancestors |= {identity}  # A link may lead back up.
        for child, child_status in _children(path):
            yield from _walk(child, child_status, enter, ancestors)


def _children(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """What is moved away meanwhile, or is a link to nothing, is not there to load."""
    try:
        names = os.listdir(folder)
    except _VANISHED:
        return
    for name in names:
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except OSError as error:
            if not isinstance(error, _VANISHED) and error.errno != errno.ELOOP:
                raise
        else:
            yield path, status


def _check_unchanged(stream: BinaryIO, file: SourceFile) -> None:
    if _described("", os.fstat(stream.fileno())).version != file.version:
        raise FileOverwritten


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot use {error.filename or path}: {error.strerror}."
        if error.errno in _PASSING:
            raise TransientError(message, "disk") from error
        raise IcefeedError(f"{message} Check the path and its permissions.") from error
