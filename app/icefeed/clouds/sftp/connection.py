"""A process's one connection to an SFTP server, which all its threads share.

asyncssh runs on an event loop in a thread of its own, and the other threads wait for it.
"""

import asyncio
import os
import posixpath
import stat
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

import asyncssh

from icefeed.clouds.sftp.access import SftpAccess
from icefeed.clouds.sftp.signing_in import sign_in
from icefeed.config.schemes import SftpServer
from icefeed.errors import IcefeedError, TransientError
from icefeed.storage.store import Readable

_T = TypeVar("_T")

SILENCE_SECONDS = 30.0
"""How long a server may answer no request at all before it counts as frozen."""
_SILENCE_STANDS_SECONDS = 5.0
VANISHED = (asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath, asyncssh.SFTPNotADirectory)
_WRITTEN_BYTES = 1024**2
_LOST = (
    OSError,
    asyncssh.DisconnectError,
    asyncssh.SFTPConnectionLost,
    asyncssh.SFTPNoConnection,
)


class _Silence(TransientError):
    """The server has stopped answering."""


class Connection:
    """An SFTP session, whose methods wait for the answer. They raise SFTPError for a refusal.

    Once it is lost it stays so, and `connection_to` makes another.
    """

    def __init__(self, server: SftpServer, access: SftpAccess) -> None:
        self._server = server
        self._loop = _event_loop(os.getpid())
        self._answered_at = 0.0
        self._is_dropped = False
        self._ssh: asyncssh.SSHClientConnection | None = None
        self._ssh = self.call(sign_in(server, access))
        try:
            self.sftp = self.call(self._ssh.start_sftp_client().__aenter__())
        except (asyncssh.ChannelOpenError, asyncssh.SFTPError) as error:
            self._drop()
            raise IcefeedError(
                f"{server} lets the user sign in, but offers no SFTP: {error.reason}. Ask its "
                "operator to enable that."
            ) from error

    @property
    def is_lost(self) -> bool:
        return self._is_dropped or self._ssh is None or self._ssh.is_closed()

    def call(self, request: Coroutine[Any, Any, _T]) -> _T:
        """Waits for the request. Raises TransientError if the server is gone or falls silent.

        Any answer counts, also to another thread, so a slow line is not taken for a frozen one.
        """
        asked_at = time.monotonic()
        answer = asyncio.run_coroutine_threadsafe(request, self._loop)
        while not answer.done():
            left = max(asked_at, self._answered_at) + SILENCE_SECONDS - time.monotonic()
            if left <= 0:
                answer.cancel()
                self._drop()
                raise _Silence(
                    f"{self._server} has not answered for {SILENCE_SECONDS:g} s.", "sftp"
                )
            wait([answer], left)
        self._answered_at = time.monotonic()
        try:
            return answer.result()
        except _LOST as error:
            self._drop()
            cause = str(error).rstrip(".") or type(error).__name__
            raise TransientError(f"Cannot reach {self._server}: {cause}.", "sftp") from error

    def stat(self, path: bytes, follow: bool = True) -> asyncssh.SFTPAttrs | None:
        """Returns the path's attributes, or None if nothing is there."""
        try:
            return self.call(self.sftp.stat(path, follow_symlinks=follow))
        except VANISHED:
            return None

    def real_path(self, path: bytes) -> bytes:
        """Resolves the links in as much of the path as exists."""
        try:
            return self.call(self.sftp.realpath(path))
        except VANISHED:
            folder, name = posixpath.split(path)
            return posixpath.join(self.real_path(folder), name) if name else path

    def entries(self, folder: bytes) -> list[tuple[bytes, asyncssh.SFTPAttrs]]:
        """Returns the name and attributes of each entry of a folder. Links are not followed."""

        async def collect() -> list[tuple[bytes, asyncssh.SFTPAttrs]]:
            entries = []
            async for entry in self.sftp.scandir(folder):
                self._answered_at = time.monotonic()
                if entry.filename not in (b".", b".."):
                    entries.append((entry.filename, entry.attrs))
            return entries

        return self.call(collect())

    @contextmanager
    def open(
        self, path: bytes, mode: str = "rb", like: asyncssh.SFTPAttrs | None = None
    ) -> Iterator[asyncssh.SFTPClientFile]:
        """Opens a file. A new one gets the permissions of `like`."""
        attributes = asyncssh.SFTPAttrs()
        if like and like.permissions:
            attributes.permissions = stat.S_IMODE(like.permissions) | 0o600
        handle = self.call(self.sftp.open(path, mode, attributes).__aenter__())
        try:
            yield handle
        finally:
            if not self.is_lost:
                self.call(handle.close())

    def read(self, handle: asyncssh.SFTPClientFile, start: int, end: int) -> bytes:
        """Returns a range of an open file, whose blocks are all asked for ahead."""

        async def collect() -> bytes:
            blocks = {}
            async for offset, block in await handle.read_parallel(end - start, start):
                self._answered_at = time.monotonic()
                blocks[offset] = block
            return b"".join(blocks[offset] for offset in sorted(blocks))

        return self.call(collect())

    def write(self, handle: asyncssh.SFTPClientFile, content: Readable) -> None:
        """Writes all of the content, and makes it durable if the server offers that."""
        while block := content.read(_WRITTEN_BYTES):
            self.call(handle.write(block))
        with suppress(asyncssh.SFTPOpUnsupported):
            self.call(handle.fsync())

    def make_folder(self, path: bytes) -> None:
        if self.stat(path) is None:
            self.call(self.sftp.makedirs(path, exist_ok=True))

    def unlink(self, path: bytes) -> None:
        """Deletes the file, if there is one."""
        with suppress(*VANISHED):
            self.call(self.sftp.remove(path))

    def rename_unless_taken(self, old: bytes, new: bytes) -> bool:
        """Gives a file the new name unless that is taken, and returns whether it did.

        SFTP's rename must refuse a name that is taken. It looks first, for servers that do not.
        """
        if self.stat(new, follow=False):
            return False
        try:
            self.call(self.sftp.rename(old, new))
        except asyncssh.SFTPError:
            if self.stat(new, follow=False) is None:
                raise
            return False
        return True

    def _drop(self) -> None:
        self._is_dropped = True
        if self._ssh:
            self._loop.call_soon_threadsafe(self._ssh.abort)


class _Slot:
    """Holds the present connection to one server. Only one thread at a time makes a new one."""

    def __init__(self, server: SftpServer, access: SftpAccess) -> None:
        self._connect = partial(Connection, server, access)
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._silence: _Silence | None = None
        self._silent_until = 0.0

    def connection(self) -> Connection:
        with self._lock:
            if self._silence and time.monotonic() < self._silent_until:
                raise TransientError(str(self._silence), self._silence.kind)
            if self._connection is None or self._connection.is_lost:
                try:
                    self._connection = self._connect()
                except _Silence as silence:  # Or each waiting thread would wait it out in turn.
                    self._silence = silence
                    self._silent_until = time.monotonic() + _SILENCE_STANDS_SECONDS
                    raise
            return self._connection


_slots: dict[tuple[int, SftpServer, SftpAccess], _Slot] = {}


def connection_to(server: SftpServer, access: SftpAccess) -> Connection:
    """Returns this process's connection to the server, and makes one if it has none that lives."""
    return _slots.setdefault((os.getpid(), server, access), _Slot(server, access)).connection()


@cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    """Starts a process's loop. A forked process needs its own, since it inherits no thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="icefeed-sftp", daemon=True).start()
    return loop
