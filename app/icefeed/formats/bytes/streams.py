"""A stream of bytes as blocks, and blocks cut in other places."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.storage.store import Readable

BLOCK_BYTES = 4 * 1024**2
LONGEST_RECORD_BYTES = 64 * 1024**2
# What to do about a longer record.
LINE_ADVICE = (
    "check source.file.format, or have the file written with a line feed after each record"
)
JSON_ADVICE = "check source.file.format, or set source.file.json.records_path to the array of rows"

# A row costs memory by itself, however short it is.
MOST_ROWS = 32_768
START_BYTES = 512
_MAGIC_BYTES = 16
_END_MARK = re.compile(rb"\x1a[\x1a\r\n]*\Z")
_LONGEST_END_MARK = 256
_UNINDENTED_LINE = re.compile(rb"\n(?![ \t\r\n]|\Z)")
_SPOOLED_IN_MEMORY_BYTES = 32 * 1024**2


class Peeked:
    """A stream whose first bytes were read to see what it is."""

    def __init__(self, stream: Readable) -> None:
        self.stream = stream
        self.start = self._unread = read_fully(stream, START_BYTES)
        self.head = self.start[:_MAGIC_BYTES]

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


def with_few_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    for block in blocks:
        if len(block) > MOST_ROWS and line_count(block) > MOST_ROWS:
            middle = len(block) // 2
            yield from with_few_lines(iter((block[:middle], block[middle:])))
        else:
            yield block


def line_count(text: bytes) -> int:
    is_long = len(text) > 16 * 1024
    feeds = np.count_nonzero(np.frombuffer(text, np.uint8) == 10) if is_long else text.count(b"\n")
    return int(feeds) + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def without_end_mark(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """DOS ends a text file with Ctrl-Z."""
    held = b""
    for block in blocks:
        block = held + block
        mark = _END_MARK.search(block, max(len(block) - _LONGEST_END_MARK, 0))
        block, held = (block[: mark.start()], mark[0]) if mark else (block, b"")
        if block:
            yield block


def check_record_size(unfinished: bytes, advice: str = LINE_ADVICE) -> None:
    if len(unfinished) > LONGEST_RECORD_BYTES:
        raise BrokenFile(f"a record is longer than {LONGEST_RECORD_BYTES // 1024**2} MB; {advice}")


def whole_lines(blocks: Iterator[bytes], advice: str = LINE_ADVICE) -> Iterator[bytes]:
    """The same bytes, cut only after a line feed."""
    rest = b""
    for block in blocks:
        cut = block.rfind(b"\n") + 1
        if cut:
            yield rest + memoryview(block)[:cut]
            rest = block[cut:]
        else:
            rest += block
            check_record_size(rest, advice)
    if rest:
        yield rest + b"\n"


def lines_of_range(stream: Readable, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin in [start, end) of a plain JSON file, opened one byte before `start`.

    An indented line may continue the one before it, and so goes with that one's range.
    """
    position, is_within = max(start - 1, 0), start == 0
    for block in whole_lines(with_few_lines(without_end_mark(raw_blocks(stream))), JSON_ADVICE):
        first = 3 * (position == start == 0 and block.startswith(codecs.BOM_UTF8))
        if not is_within:
            first = _range_start(block, start - position)
            is_within = first < len(block)
        stop = _range_start(block, end - position)
        if first < stop:
            yield block[first:stop]
        if stop < len(block):
            return
        position += len(block)


def _range_start(lines: bytes, offset: int) -> int:
    """Of the first line at or after the offset that is not indented."""
    if offset <= 0 and lines[:1] not in b" \t\r\n":
        return 0
    found = _UNINDENTED_LINE.search(lines, max(offset - 1, 0))
    return found.end() if found else len(lines)
