"""A stream of bytes as blocks, and blocks cut in other places."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.storage.store import Readable

BLOCK_BYTES = 4 * 1024**2
LONGEST_RECORD_BYTES = 64 * 1024**2

_MAGIC_BYTES = 16
_SPOOLED_IN_MEMORY_BYTES = 32 * 1024**2


class Peeked:
    """A stream whose first bytes were read to see what it is."""

    def __init__(self, stream: Readable) -> None:
        self.stream = stream
        self.head = self._unread = read_fully(stream, _MAGIC_BYTES)

    def read(self, size: int, /) -> bytes:
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken + self.stream.read(size - len(taken)) if len(taken) < size else taken


def read_fully(stream: Readable, size: int) -> bytes:
    """In steps, because a size that a damaged file gives may be more than all memory."""
    parts = []
    while size > 0 and (part := stream.read(min(size, LONGEST_RECORD_BYTES))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


@contextmanager
def seekable(source: Peeked, is_whole_file: bool) -> Iterator[Any]:
    """For formats whose index is at the end. What cannot seek is copied to a temporary file."""
    stream: Any = source.stream
    if is_whole_file and hasattr(stream, "seek"):
        stream.seek(0)
        yield stream
        return
    with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY_BYTES) as copy:
        for block in raw_blocks(source):
            copy.write(block)
        copy.seek(0)
        yield copy


def raw_blocks(stream: Readable) -> Iterator[bytes]:
    while block := read_fully(stream, BLOCK_BYTES):
        yield block


def with_head(blocks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the blocks again."""
    taken, length = [], 0
    for block in blocks:
        taken.append(block)
        if (length := length + len(block)) >= size:
            break
    return b"".join(taken)[:size], chain(taken, blocks)


def after(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    for block in blocks:
        if size < len(block):
            yield block[size:]
        size = max(size - len(block), 0)


def check_record_size(unfinished: bytes) -> None:
    if len(unfinished) > LONGEST_RECORD_BYTES:
        raise BrokenFile(
            f"a record is longer than {LONGEST_RECORD_BYTES // 1024**2} MB; check "
            "source.file.format, or set source.file.json.records_path to the array of rows"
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
