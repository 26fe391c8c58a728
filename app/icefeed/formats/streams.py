"""A file's bytes as blocks of text: decompressed, and without a byte order mark."""

import codecs
import gzip
import zlib
from collections.abc import Iterator

from icefeed.errors import BrokenFile
from icefeed.storage.store import Readable

BLOCK_BYTES = 4 * 1024**2
LONGEST_RECORD_BYTES = 64 * 1024**2
MAGIC_BYTES = 10

_GZIP = b"\x1f\x8b"
_UNREADABLE = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\x00": "compressed with xz",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2" for level in range(1, 10)},
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1\x15": "Parquet",
    b"Obj\x01": "Avro",
    codecs.BOM_UTF16_LE: "UTF-16 text",
    codecs.BOM_UTF16_BE: "UTF-16 text",
}


class _Rewound:
    """A stream whose first bytes were read to see what it is."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.head = read_fully(stream, MAGIC_BYTES)

    def read(self, size: int, /) -> bytes:
        taken, self.head = self.head[:size], self.head[size:]
        return taken + self._stream.read(size - len(taken)) if len(taken) < size else taken


def read_fully(stream: Readable, size: int) -> bytes:
    parts = []
    while size > 0 and (part := stream.read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def is_plain_text(head: bytes) -> bool:
    return not head.startswith((_GZIP, *_UNREADABLE))


def raw_blocks(stream: Readable) -> Iterator[bytes]:
    while block := read_fully(stream, BLOCK_BYTES):
        yield block


def text_blocks(stream: Readable) -> Iterator[bytes]:
    """Compression is recognised by content, since names lie: `events.gz.txt`."""
    try:
        source = _Rewound(stream)
        if source.head.startswith(_GZIP):
            source = _Rewound(gzip.GzipFile(fileobj=source, mode="rb"))  # type: ignore[call-overload]
        for magic, kind in _UNREADABLE.items():
            if source.head.startswith(magic):
                raise BrokenFile(f"it is {kind}; upload it as UTF-8 text, plain or gzipped")
        if b"\0" in source.head:
            raise BrokenFile("it is binary or UTF-16; upload it as UTF-8 text, plain or gzipped")
        source.head = source.head.removeprefix(codecs.BOM_UTF8)
        yield from raw_blocks(source)
    except EOFError as error:
        raise BrokenFile("the gzip data is cut off; upload the whole file again") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BrokenFile(f"the gzip data is damaged ({error}); upload the file again") from error


def check_record_size(unfinished: bytes) -> None:
    if len(unfinished) > LONGEST_RECORD_BYTES:
        raise BrokenFile(
            f"a line is longer than {LONGEST_RECORD_BYTES // 1024**2} MB; check "
            "source.file.format, or write one record a line"
        )


def whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, cut only after a line feed."""
    rest = b""
    for block in blocks:
        cut = block.rfind(b"\n") + 1
        if cut:
            yield rest + memoryview(block)[:cut]
            rest = block[cut:]
        else:
            rest += block
            check_record_size(rest)
    if rest:
        yield rest + b"\n"


def lines_of_range(stream: Readable, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin in [start, end) of a plain file, opened one byte before `start`."""
    position = max(start - 1, 0)
    for index, block in enumerate(whole_lines(raw_blocks(stream))):
        skip = 0
        if index == 0:
            skip = block.find(b"\n") + 1 if start else 3 * block.startswith(codecs.BOM_UTF8)
        is_last = position + len(block) >= end
        stop = block.find(b"\n", end - position - 1) + 1 if is_last else len(block)
        if skip < stop:
            yield block[skip:stop]
        if is_last:
            return
        position += len(block)
