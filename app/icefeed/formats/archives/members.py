"""Lists and opens the members of zip and tar archives, in bounded memory."""

import copy
import lzma
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import unpacking
from icefeed.formats.bytes.damage import BrokenPacking, CheckedStream, reporting_damage
from icefeed.formats.bytes.streams import raw_blocks, read_fully
from icefeed.storage.store import Readable

MOST_MEMBERS = 250_000
MOST_INDEX_BYTES = 32 * 1024**2
TOO_MANY_MEMBERS = (
    f"it has over {MOST_MEMBERS:,} members, or an index of over {MOST_INDEX_BYTES // 1024**2} MB; "
    "unpack it, or split it"
)
_LONGEST_HEADER_BYTES = 1024**2
_LONG_HEADER = "a header in the tar archive is longer than 1 MB; unpack it, or pack it anew"
_DOCUMENT_PARTS = {"[Content_Types].xml", "META-INF/manifest.xml"}
_ZIP_DEFLATE64 = 9
_ZIP_ZSTD = 93
_ZIP_XZ = 95
_HAS_PASSWORD = 0x1
_HAS_UTF_8_NAME = 0x800
_TAR = re.compile(rb".{257}ustar(?:\x0000|  \x00)", re.DOTALL)
_OLD_TAR = re.compile(rb"[^\0].{147}[ 0-7]{6}[ 0-7\0][ \0]", re.DOTALL)


@dataclass(frozen=True)
class ArchiveEntry:
    """A member that is no folder."""

    path: str
    size: int
    open: Callable[[], Readable] | None
    """Returns a stream of its bytes. None for a link or a device."""


def open_zip(file: Any) -> zipfile.ZipFile:
    """Reads a zip's index. Raises BrokenPacking if that is damaged or too large."""
    guarded: Any = _IndexLimitedFile(file)
    with reporting_damage("zip"):
        archive = zipfile.ZipFile(guarded)
    guarded.has_index = True
    if len(archive.infolist()) > MOST_MEMBERS:
        raise BrokenPacking(TOO_MANY_MEMBERS)
    return archive


def is_document(archive: zipfile.ZipFile) -> bool:
    """Whether the zip is a workbook or another office document."""
    return not _DOCUMENT_PARTS.isdisjoint(archive.namelist())


def zip_entries(archive: zipfile.ZipFile) -> Iterator[ArchiveEntry]:
    """Yields a zip's members."""
    # zipfile reads the last index that it finds, and passes over all that this does not list.
    if min((entry.header_offset for entry in archive.infolist()), default=archive.start_dir) > 0:
        raise BrokenPacking(
            "the zip data is cut off, or several archives were joined; upload each whole by itself"
        )
    for entry in archive.infolist():
        path = _path_in_zip(entry)
        if not path.endswith("/"):
            is_link = stat.S_ISLNK(entry.external_attr >> 16)
            opener = None if is_link else partial(_open_zip_member, archive, entry)
            yield ArchiveEntry(path, entry.file_size, opener)


def is_tar(start: bytes) -> bool:
    """Whether a file starts with a tar's header."""
    if _TAR.match(start):
        return True
    # Those of Unix V7, and those with a label, have no mark. Their checksum tells.
    if _OLD_TAR.match(start):
        with suppress(tarfile.HeaderError):
            return bool(tarfile.TarInfo.frombuf(start, "utf-8", "surrogateescape"))
    return False


def tar_entries(source: Readable) -> Iterator[ArchiveEntry]:
    """Yields a tar's members. Each must be read before the next is asked for."""
    limited = _LimitedStream(source)
    archive: Any = None
    while True:
        limited.end = (archive.offset if archive else 0) + _LONGEST_HEADER_BYTES
        try:
            with reporting_damage("tar"):
                archive = archive or _open_tar(limited)
                entry = archive.next()
        except RecursionError as error:  # Each header that extends the next is a level.
            raise BrokenPacking(_LONG_HEADER) from error
        except IndexError as error:  # The map of a sparse member ends early.
            raise BrokenPacking("the tar data is cut off; upload the whole file again") from error
        limited.end = None
        if entry is None:
            break
        archive.members.clear()
        if sum(len(k) + len(v) for k, v in archive.pax_headers.items()) > _LONGEST_HEADER_BYTES:
            raise BrokenPacking(_LONG_HEADER)
        if not entry.isdir() and entry.type != b"V":  # That is the label of the volume.
            opener = partial(_open_tar_member, archive, entry) if entry.isfile() else None
            yield ArchiveEntry(entry.name, entry.size, opener)
    # Reading to the end also has the checksum of a layer around it checked.
    if any(block.strip(b"\0") for block in raw_blocks(archive.fileobj)):
        raise BrokenPacking("it is several tar archives joined into one; upload each by itself")


def _open_tar(source: Any) -> tarfile.TarFile:
    return tarfile.open(fileobj=source, mode="r|", tarinfo=_StrictHeader, encoding="utf-8")


def _open_tar_member(archive: Any, entry: tarfile.TarInfo) -> Readable:
    return CheckedStream(archive.extractfile(entry), "tar")


def _path_in_zip(entry: zipfile.ZipInfo) -> str:
    """Returns a member's path, decoded and with forward slashes.

    macOS writes UTF-8 without saying so, and PowerShell writes backslashes.
    """
    path = entry.filename
    if not (path.isascii() or entry.flag_bits & _HAS_UTF_8_NAME):
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()
    return path.replace("\\", "/")


def _open_zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Readable:
    if entry.flag_bits & _HAS_PASSWORD:
        raise BrokenFile("the zip archive needs a password; upload it without one")
    with reporting_damage("zip"):
        unpack = _ZIP_METHODS.get(entry.compress_type)
        if unpack is None:
            return CheckedStream(archive.open(entry), "zip")
        # Told that the member is stored, zipfile gives its packed bytes.
        packed = copy.copy(entry)
        packed.compress_type = zipfile.ZIP_STORED
        packed.file_size = entry.compress_size
        del packed.CRC  # It is that of the unpacked bytes.
        return CheckedStream(_VerifiedStream(unpack(archive.open(packed)), entry), "zip")


def _open_zip_lzma(packed: Readable) -> Readable:
    header = read_fully(packed, 9)
    if len(header) < 9:
        raise EOFError
    bits, window = struct.unpack("<4xBI", header)
    if window > unpacking.LARGEST_WINDOW_BYTES:
        raise lzma.LZMAError("its dictionary is too large")
    options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": window}
    filters = [{"id": lzma.FILTER_LZMA1, **options}]
    return unpacking.FrameStream(
        partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=filters), packed
    )


# zipfile lacks these methods, or unpacks all that one read expands to at once.
_ZIP_METHODS: dict[int, Callable[[Readable], Readable]] = {
    _ZIP_DEFLATE64: unpacking.open_deflate64,
    zipfile.ZIP_BZIP2: unpacking.open_bzip2,
    zipfile.ZIP_LZMA: _open_zip_lzma,
    _ZIP_ZSTD: unpacking.open_zstd,
    _ZIP_XZ: unpacking.open_xz,
}


class _VerifiedStream:
    """Checks a member's bytes against the size and checksum that the index has."""

    def __init__(self, stream: Readable, entry: zipfile.ZipInfo) -> None:
        self._stream = stream
        self._left = entry.file_size
        self._expected = entry.CRC
        self._checksum = 0

    def read(self, size: int, /) -> bytes:
        if not self._left:
            return b""
        data = self._stream.read(min(size, self._left))
        if not data:
            raise EOFError
        self._left -= len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        if not self._left and self._checksum != self._expected:
            raise zipfile.BadZipFile("a member's checksum differs")
        return data


class _IndexLimitedFile:
    """Refuses a large index, which zipfile reads in one piece before it can count the members."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.has_index = False

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        if size > MOST_INDEX_BYTES and not self.has_index:
            raise BrokenPacking(TOO_MANY_MEMBERS)
        return self._file.read(size)


class _LimitedStream:
    """Refuses to read past `end`, since tarfile holds a header whole, however long it is."""

    def __init__(self, source: Readable) -> None:
        self.end: int | None = None
        self._source = source
        self._position = 0

    def read(self, size: int, /) -> bytes:
        if self.end is not None and self._position > self.end:
            raise BrokenPacking(_LONG_HEADER)
        data = self._source.read(size)
        self._position += len(data)
        return data


class _StrictHeader(tarfile.TarInfo):
    """Raises for a damaged or missing header, which tarfile would take for the archive's end."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from error
