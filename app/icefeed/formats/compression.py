"""Unpacks a file. Compression is recognised by content, since names lie: `events.gz.txt`."""

import bz2
import errno
import gzip
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import cramjam

from icefeed.errors import BrokenFile
from icefeed.formats import unpacking
from icefeed.formats.streams import START_BYTES, Peeked, raw_blocks, seekable
from icefeed.schema.text import shown
from icefeed.storage.store import Readable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = re.compile(
    rb"(?P<tar>[\s\S]{257}ustar(?:\x0000|  \x00))"
    rb"|(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<zip>PK(?:\x03\x04|\x05\x06))"
    rb"|(?P<Snappy>\xff\x06\x00\x00sNaPpY)|(?P<SnappyJava>\x82SNAPPY\x00)|(?P<LZ4>\x04\x22\x4d\x18)"
)
_DEFLATE = re.compile(rb"x[\x01^\x9c\xda]")
_NOT_IN_TEXT = re.compile("[\0\2-\x08\x0e-\x19\ufffd].")
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": zstd.ZstdDecompressor,
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
    "deflate": unpacking.Inflater,
}
READERS: dict[str, Callable[[Any], Any]] = {
    **{kind: partial(unpacking.Frames, new) for kind, new in DECOMPRESSORS.items()},
    "gzip": lambda source: gzip.GzipFile(fileobj=source, mode="rb"),
    "LZ4": unpacking.lz4_frames,
    "Snappy": partial(unpacking.Blocks, unpacking.snappy_frames),
    "SnappyJava": partial(unpacking.Blocks, unpacking.java_snappy),
    "Hadoop": partial(unpacking.Blocks, unpacking.hadoop_blocks),
}
_DAMAGE = (
    *(gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile),
    *(tarfile.TarError, cramjam.DecompressionError),
)
MOST_LAYERS = 3
DOCUMENT_PARTS = {"[Content_Types].xml", "META-INF/manifest.xml"}


@dataclass(frozen=True)
class Member:
    source: Peeked
    name: str | None
    """Within an archive."""
    is_whole_file: bool


class IsWorkbook(BrokenFile):
    """Or another office document."""

    def __str__(self) -> str:
        return (
            "it is a spreadsheet or another document; set source.file.format = xlsx, or exclude it"
        )


def compression_of(content: bytes) -> str | None:
    start = content[:START_BYTES]
    if match := _MAGIC.match(start):
        return match.lastgroup
    # A CSV file may begin with `x^` too.
    if _DEFLATE.match(start) and _NOT_IN_TEXT.search(start.decode(errors="replace")):
        with suppress(zlib.error):
            zlib.decompressobj().decompress(start)
            return "deflate"
    return "Hadoop" if unpacking.is_hadoops(start) else None


def members(
    stream: Readable, format_: str = "", name: str | None = None, layers: int = 0
) -> Iterator[Member]:
    """Each must be read before the next is asked for."""
    source = Peeked(stream)
    kind = None if format_ == "binary" else compression_of(source.start)
    if kind is None:
        yield Member(source, name, is_whole_file=layers == 0)
    elif layers == MOST_LAYERS:
        raise BrokenFile(f"it is compressed more than {MOST_LAYERS} times over; unpack it")
    elif kind in ("zip", "tar"):
        for inner, opened in _of_zip(source, layers) if kind == "zip" else _of_tar(source):
            if inner is not None:
                yield from members(Checked(opened, kind), format_, inner, layers + 1)
            elif format_ == "xlsx":
                yield Member(Peeked(opened), name, is_whole_file=True)
            else:
                raise IsWorkbook
    else:
        yield from members(Checked(READERS[kind](source), kind), format_, name, layers + 1)


def _of_zip(source: Peeked, layers: int) -> Iterator[tuple[str | None, Any]]:
    """A document is itself the one member, and has no name."""
    with seekable(source, layers == 0) as file:
        with translated("zip"):
            archive = zipfile.ZipFile(file)
        if DOCUMENT_PARTS & set(archive.namelist()):
            file.seek(0)
            yield None, file
            return
        for entry in archive.infolist():
            if entry.is_dir() or is_hidden_member(entry.filename):
                continue
            if entry.flag_bits & 1:
                raise BrokenFile("the zip archive needs a password; upload it without one")
            with translated("zip"):
                opened = archive.open(entry)
            yield entry.filename, opened


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from error


def _of_tar(source: Any) -> Iterator[tuple[str | None, Any]]:
    with translated("tar"):
        archive: Any = tarfile.open(fileobj=source, mode="r|", tarinfo=_StrictHeader)  # noqa: SIM115
    while True:
        with translated("tar"):
            if (entry := archive.next()) is None:
                break
        if not (entry.isdir() or is_hidden_member(entry.name)):
            if not entry.isfile():
                raise BrokenFile(f"{shown(entry.name)} in it is a link; pack it with `tar -h`")
            yield entry.name, archive.extractfile(entry)
    # Reading to the end also has the checksum of a layer around it checked.
    if any(block.strip(b"\0") for block in raw_blocks(archive.fileobj)):
        raise BrokenFile("it is several tar archives joined into one; upload each by itself")


def is_hidden_member(path: str) -> bool:
    *folders, name = path.split("/")
    return "__MACOSX" in folders or name.startswith(".") or name in ("_SUCCESS", "Thumbs.db")


class Checked:
    def __init__(self, stream: Readable, kind: str) -> None:
        self._stream = stream
        self._kind = kind

    def read(self, size: int, /) -> bytes:
        with translated(self._kind):
            return self._stream.read(size)


@contextmanager
def translated(kind: str) -> Iterator[None]:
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
