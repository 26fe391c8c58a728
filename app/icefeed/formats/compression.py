"""Unpacks a file. Compression is recognised by content, since names lie: `events.gz.txt`."""

import bz2
import errno
import gzip
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.streams import Peeked, seekable
from icefeed.storage.store import Readable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<zip>PK(?:\x03\x04|\x05\x06))"
)
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}
_DAMAGE = (gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_MOST_LAYERS = 3
_INPUT_BYTES = 128 * 1024
_SPREADSHEET_PARTS = {"[Content_Types].xml", "META-INF/manifest.xml"}


@dataclass(frozen=True)
class Member:
    source: Peeked
    name: str | None
    """Within a zip archive."""
    is_whole_file: bool


def compression_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def members(stream: Readable, name: str | None = None, layers: int = 0) -> Iterator[Member]:
    """Each must be read before the next is asked for."""
    source = Peeked(stream)
    kind = compression_of(source.head)
    if kind is None:
        yield Member(source, name, is_whole_file=layers == 0)
    elif layers == _MOST_LAYERS:
        raise BrokenFile(f"it is compressed more than {_MOST_LAYERS} times over; unpack it")
    elif kind == "zip":
        yield from _of_zip(source, layers)
    else:
        unpacked: Any = (
            gzip.GzipFile(fileobj=source, mode="rb")  # type: ignore[call-overload]
            if kind == "gzip"
            else _Frames(source, DECOMPRESSORS[kind])
        )
        yield from members(_Checked(unpacked, kind), name, layers + 1)


def _of_zip(source: Peeked, layers: int) -> Iterator[Member]:
    with seekable(source, layers == 0) as file:
        with _translated("zip"):
            archive = zipfile.ZipFile(file)
        if _SPREADSHEET_PARTS & set(archive.namelist()):
            raise BrokenFile("it is a spreadsheet or another document; save it as CSV")
        for entry in archive.infolist():
            if entry.is_dir() or _is_hidden(entry.filename):
                continue
            if entry.flag_bits & 1:
                raise BrokenFile("the zip archive needs a password; upload it without one")
            with _translated("zip"):
                opened = archive.open(entry)
            yield from members(_Checked(opened, "zip"), entry.filename, layers + 1)


def _is_hidden(path: str) -> bool:
    *folders, name = path.split("/")
    return "__MACOSX" in folders or name.startswith(".") or name in ("_SUCCESS", "Thumbs.db")


class _Frames:
    """Python's own readers stop without a word at a later frame whose start is damaged."""

    def __init__(self, source: Readable, new_decompressor: Callable[[], Any]) -> None:
        self._source = source
        self._new = new_decompressor
        self._frame = new_decompressor()

    def read(self, size: int, /) -> bytes:
        while True:
            data = b""
            if self._frame.eof:
                data = self._frame.unused_data.lstrip(b"\0")
                while not data:
                    if not (data := self._source.read(_INPUT_BYTES)):
                        return b""
                    data = data.lstrip(b"\0")
                self._frame = self._new()
            elif self._frame.needs_input and not (data := self._source.read(_INPUT_BYTES)):
                raise EOFError
            try:
                if unpacked := self._frame.decompress(data, size):
                    return bytes(unpacked)
            except OSError as error:  # That is bz2's word for damage.
                raise zlib.error(error) from error


class _Checked:
    def __init__(self, stream: Readable, kind: str) -> None:
        self._stream = stream
        self._kind = kind

    def read(self, size: int, /) -> bytes:
        with _translated(self._kind):
            return self._stream.read(size)


@contextmanager
def _translated(kind: str) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise BrokenFile(f"the {kind} data is cut off; upload the whole file again") from error
    except NotImplementedError as error:
        raise BrokenFile(f"its {kind} method is not supported ({error}); use Deflate") from error
    except (*_DAMAGE, OSError, ValueError) as error:
        # A zip's damaged index makes it seek before the start; any other errno is the disk's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise BrokenFile(
            f"the {kind} data is damaged or cut off ({error}); upload the file again"
        ) from error
