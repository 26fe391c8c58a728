"""Unpacks a file. Compression is recognised by content, since names lie: `events.gz.txt`.

To add a compression, add an entry to `_PACKINGS`. If its library has an error of its own for
damaged data, `damage.py` must know that too.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.archives import members as archives
from icefeed.formats.archives.rules import MemberRules
from icefeed.formats.bytes import unpacking
from icefeed.formats.bytes.damage import BrokenPacking, CheckedStream
from icefeed.formats.bytes.streams import START_BYTES, PeekedStream, seekable
from icefeed.formats.plan import Findings
from icefeed.schema.causes import quote_content
from icefeed.storage.store import Readable

MOST_LAYERS = 3
"""How many compressions and archives may lie inside one another."""

_DEFLATE_START = re.compile(rb"x[\x01^\x9c\xda]")
_NOT_IN_TEXT = re.compile("[\0\2-\x08\x0e-\x19\ufffd].")


@dataclass(frozen=True)
class _Packing:
    """A kind of compression or archive."""

    recognises: Callable[[bytes], object]
    """Takes the start of a file, and returns something true if the file is of this kind."""
    decompress: Callable[[Any], Any] | None = None
    """Takes the packed stream and returns the unpacked one. None if that is not how it is read."""


def _starts_with(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern, re.DOTALL).match


def _is_deflate(start: bytes) -> bool:
    # A CSV file may begin with `x^` too.
    if not (_DEFLATE_START.match(start) and _NOT_IN_TEXT.search(start.decode(errors="replace"))):
        return False
    try:
        zlib.decompressobj().decompress(start)
    except zlib.error:
        return False
    return True


# By the name that messages use. The first that recognises a file counts, so tar, which starts with
# a member's name, is first, and the two without a sure mark are last.
_PACKINGS = {
    # Archives, whose members `_unpack` reads one by one.
    "tar": _Packing(archives.is_tar),
    "zip": _Packing(_starts_with(rb"PK(?:\x03\x04|\x05\x06)")),
    # These are not read. They are known so that the file's error can name them.
    "RAR": _Packing(_starts_with(rb"Rar!\x1a\x07")),
    "7-Zip": _Packing(_starts_with(rb"7z\xbc\xaf\x27\x1c")),
    "compress": _Packing(_starts_with(rb"\x1f\x9d")),
    # Compressions.
    "gzip": _Packing(_starts_with(rb"\x1f\x8b"), unpacking.open_gzip),
    "zstd": _Packing(
        _starts_with(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), unpacking.open_zstd
    ),
    "xz": _Packing(_starts_with(rb"\xfd7zXZ\x00"), unpacking.open_xz),
    "bzip2": _Packing(_starts_with(rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)"), unpacking.open_bzip2),
    "LZ4": _Packing(_starts_with(rb"\x04\x22\x4d\x18"), unpacking.open_lz4),
    "Snappy": _Packing(_starts_with(rb"\xff\x06\x00\x00sNaPpY"), unpacking.open_snappy),
    "SnappyJava": _Packing(_starts_with(rb"\x82SNAPPY\x00"), unpacking.open_java_snappy),
    "deflate": _Packing(_is_deflate, unpacking.open_deflate),
    "Hadoop": _Packing(unpacking.is_hadoop_blocks, unpacking.open_hadoop_blocks),
}


@dataclass(frozen=True)
class FileMember:
    """The unpacked bytes of one member of an archive, or of a file that is no archive."""

    source: PeekedStream
    name: str | None
    """Its path within an archive, after that of any archive that it lies in. None outside one."""
    is_whole_file: bool
    """Whether nothing was unpacked to get `source`, so that its stream may be able to seek."""


class IsWorkbook(BrokenFile):
    """The file is a workbook or another office document, and the format is not `xlsx`."""

    def __str__(self) -> str:
        return (
            "it is a spreadsheet or another document; set source.file.format = xlsx, or exclude it"
        )


def detect_compression(content: bytes) -> str | None:
    """Returns the name of the compression or archive that these bytes start, if any."""
    start = content[:START_BYTES]
    for name, packing in _PACKINGS.items():
        if packing.recognises(start):
            return name
    return None


def members(
    stream: Readable,
    format_: str = "",
    exclude: tuple[str, ...] = (),
    findings: Findings | None = None,
) -> Iterator[FileMember]:
    """Yields the file itself, unpacked, or those of an archive's members that are data.

    Each must be read before the next is asked for. The others are noted in `findings` at the end.
    """
    rules = MemberRules(exclude)
    yield from _unpack(stream, format_, rules, name=None, layers=0)
    rules.finish(findings or Findings())


def decompressed(source: Readable, kind: str) -> Readable:
    """Returns a stream of what a compressed one holds. `kind` is from `detect_compression`."""
    decompress = _PACKINGS[kind].decompress
    if decompress is None:
        raise BrokenFile(f"it is packed with {kind}, which is not read; use zip, tar or gzip")
    return CheckedStream(decompress(source), kind)


def error_in_member(name: str, error: BrokenFile) -> BrokenFile:
    """Returns the error with the name of the member that it is about."""
    if isinstance(error, BrokenPacking):
        return BrokenFile(f"in {quote_content(name)}, {error}")
    return BrokenFile(
        f"in {quote_content(name)}, {str(error).rstrip('.')}. If that member is not data, name it "
        "in source.file.exclude"
    )


def _unpack(
    stream: Readable, format_: str, rules: MemberRules, name: str | None, layers: int
) -> Iterator[FileMember]:
    """Yields the members of a stream that lies inside `layers` compressions and archives."""
    source = PeekedStream(stream)
    kind = None if format_ == "binary" else detect_compression(source.start)
    if kind is None:
        yield FileMember(source, name, is_whole_file=layers == 0)
    elif layers == MOST_LAYERS:
        raise BrokenFile(f"it is compressed more than {MOST_LAYERS} times over; unpack it")
    elif kind == "tar":
        yield from _unpack_archive(archives.tar_entries(source), format_, rules, name, layers)
    elif kind == "zip":
        with seekable(source, is_whole_file=layers == 0) as file:
            archive = archives.open_zip(file)
            if not archives.is_document(archive):
                yield from _unpack_archive(
                    archives.zip_entries(archive), format_, rules, name, layers
                )
            elif format_ == "xlsx":
                file.seek(0)
                yield FileMember(PeekedStream(file), name, is_whole_file=True)
            elif name:
                raise error_in_member(name, IsWorkbook())
            else:
                raise IsWorkbook
    elif name and _PACKINGS[kind].decompress is None:
        raise error_in_member(name, BrokenFile(f"it is packed with {kind}, which is not read"))
    else:
        yield from _unpack(decompressed(source, kind), format_, rules, name, layers + 1)


def _unpack_archive(
    entries: Iterator[archives.ArchiveEntry],
    format_: str,
    rules: MemberRules,
    outer: str | None,
    layers: int,
) -> Iterator[FileMember]:
    for entry in entries:
        name = f"{outer}/{entry.path}" if outer else entry.path
        if not rules.admit(entry, name):
            continue
        if entry.open is None:
            raise BrokenFile(
                f"{quote_content(name)} in it is a link; name it in source.file.exclude, or pack a "
                "copy of the file in its place"
            )
        yield from _unpack(entry.open(), format_, rules, name, layers + 1)
