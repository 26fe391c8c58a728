"""Unpacks a file. Compression is recognised by content, since names lie: `events.gz.txt`."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.archives import members as archives
from icefeed.formats.archives.rules import MemberRules
from icefeed.formats.bytes import unpacking
from icefeed.formats.bytes.damage import BrokenPacking, CheckedStream
from icefeed.formats.bytes.streams import START_BYTES, Peeked, seekable
from icefeed.formats.plan import Findings
from icefeed.schema.causes import quote_content
from icefeed.storage.store import Readable

_MAGIC = re.compile(
    rb"(?P<tar>[\s\S]{257}ustar(?:\x0000|  \x00))"
    rb"|(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<zip>PK(?:\x03\x04|\x05\x06))"
    rb"|(?P<Snappy>\xff\x06\x00\x00sNaPpY)|(?P<SnappyJava>\x82SNAPPY\x00)|(?P<LZ4>\x04\x22\x4d\x18)"
    rb"|(?P<RAR>Rar!\x1a\x07)|(?P<compress>\x1f\x9d)"
)
_7_ZIP = b"7z\xbc\xaf\x27\x1c"
_DEFLATE = re.compile(rb"x[\x01^\x9c\xda]")
_NOT_IN_TEXT = re.compile("[\0\2-\x08\x0e-\x19\ufffd].")
DECOMPRESSORS = unpacking.DECOMPRESSORS
_READERS: dict[str, Callable[[Any], Any]] = {
    **{kind: partial(unpacking.FrameStream, new) for kind, new in DECOMPRESSORS.items()},
    "gzip": lambda source: gzip.GzipFile(fileobj=source, mode="rb"),
    "LZ4": unpacking.lz4_frames,
    "Snappy": partial(unpacking.BlockStream, unpacking.snappy_frames),
    "SnappyJava": partial(unpacking.BlockStream, unpacking.java_snappy),
    "Hadoop": partial(unpacking.BlockStream, unpacking.hadoop_blocks),
}
MOST_LAYERS = 3


@dataclass(frozen=True)
class FileMember:
    source: Peeked
    name: str | None
    """Its path within an archive, after that of any archive that it lies in."""
    is_whole_file: bool


class IsWorkbook(BrokenFile):
    """Or another office document."""

    def __str__(self) -> str:
        return (
            "it is a spreadsheet or another document; set source.file.format = xlsx, or exclude it"
        )


def detect_compression(content: bytes) -> str | None:
    start = content[:START_BYTES]
    if archives.is_old_tar(start):
        return "tar"
    if match := _MAGIC.match(start):
        return match.lastgroup
    if start.startswith(_7_ZIP):
        return "7-Zip"
    # A CSV file may begin with `x^` too.
    if _DEFLATE.match(start) and _NOT_IN_TEXT.search(start.decode(errors="replace")):
        with suppress(zlib.error):
            zlib.decompressobj().decompress(start)
            return "deflate"
    return "Hadoop" if unpacking.is_hadoop_blocks(start) else None


def members(
    stream: Readable,
    format_: str = "",
    exclude: tuple[str, ...] = (),
    found: Findings | None = None,
) -> Iterator[FileMember]:
    """Yields the file itself, unpacked, or those of an archive's members that are data.

    Each must be read before the next is asked for. The others are noted in `found` at the end.
    """
    rules = MemberRules(exclude)
    yield from _members(stream, format_, rules, None, 0)
    rules.finish(found or Findings())


def decompressed(source: Readable, kind: str) -> Readable:
    if kind not in _READERS:
        raise BrokenFile(f"it is packed with {kind}, which is not read; use zip, tar or gzip")
    return CheckedStream(_READERS[kind](source), kind)


def error_in_member(name: str, error: BrokenFile) -> BrokenFile:
    """Returns the error with the name of the member that it is about."""
    if isinstance(error, BrokenPacking):
        return BrokenFile(f"in {quote_content(name)}, {error}")
    return BrokenFile(
        f"in {quote_content(name)}, {str(error).rstrip('.')}. If that member is not data, name it in "
        "source.file.exclude"
    )


def _members(
    stream: Readable, format_: str, rules: MemberRules, name: str | None, layers: int
) -> Iterator[FileMember]:
    source = Peeked(stream)
    kind = None if format_ == "binary" else detect_compression(source.start)
    if kind is None:
        yield FileMember(source, name, is_whole_file=layers == 0)
    elif layers == MOST_LAYERS:
        raise BrokenFile(f"it is compressed more than {MOST_LAYERS} times over; unpack it")
    elif kind == "tar":
        yield from _of_archive(archives.tar_entries(source), format_, rules, name, layers)
    elif kind == "zip":
        with seekable(source, layers == 0) as file:
            archive = archives.open_zip(file)
            if not archives.is_document(archive):
                yield from _of_archive(archives.zip_entries(archive), format_, rules, name, layers)
            elif format_ == "xlsx":
                file.seek(0)
                yield FileMember(Peeked(file), name, is_whole_file=True)
            else:
                raise error_in_member(name, IsWorkbook()) if name else IsWorkbook()
    elif name and kind not in _READERS:
        raise error_in_member(name, BrokenFile(f"it is packed with {kind}, which is not read"))
    else:
        yield from _members(decompressed(source, kind), format_, rules, name, layers + 1)


def _of_archive(
    entries: Iterator[archives.ArchiveEntry],
    format_: str,
    rules: MemberRules,
    outer: str | None,
    layers: int,
) -> Iterator[FileMember]:
    for entry in entries:
        name = f"{outer}/{entry.path}" if outer else entry.path
        if not rules.takes(entry, name):
            continue
        if entry.open is None:
            raise BrokenFile(
                f"{quote_content(name)} in it is a link; name it in source.file.exclude, or pack a copy of "
                "the file in its place"
            )
        yield from _members(entry.open(), format_, rules, name, layers + 1)
