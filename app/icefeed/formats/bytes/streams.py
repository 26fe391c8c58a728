"""Reads a stream as blocks of bytes, and cuts blocks again in other places, such as line ends."""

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


class PeekedStream:
    """A stream whose first bytes were read to see what it is. `read` still starts with them."""

    def __init__(self, stream: Readable) -> None:
        self.stream = stream
        self.start = self._unread = read_fully(stream, START_BYTES)
        """The first START_BYTES, by which a compression is recognised."""
        self.head = self.start[:_MAGIC_BYTES]
        """The first few bytes, by which a format or an encoding is recognised."""

    def read(self, size: int, /) -> bytes:
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken + self.stream.read(size - len(taken)) if len(taken) < size else taken


def read_fully(stream: Readable, size: int) -> bytes:
    """Reads `size` bytes, or fewer only if the stream ends.

    It reads in steps, because a size that a damaged file gives may be more than all memory.
    """
    parts = []
    while size > 0 and (part := stream.read(min(size, LONGEST_RECORD_BYTES))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


@contextmanager
def seekable(source: PeekedStream, is_whole_file: bool) -> Iterator[Any]:
    """Gives the source as a file that can seek, for formats whose index is at the end.

    A stream that cannot seek is copied to a temporary file.
    """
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
    """Returns the first `size` bytes, and all the blocks again."""
    taken = []
    length = 0
    for block in blocks:
        taken.append(block)
        length += len(block)
        if length >= size:
            break
    return b"".join(taken)[:size], chain(taken, blocks)


def skip_bytes(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Yields the blocks without their first `size` bytes."""
    for block in blocks:
        if size < len(block):
            yield block[size:]
        size = max(size - len(block), 0)


def with_few_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Halves each block until no part has more than MOST_ROWS lines."""
    for block in blocks:
        if len(block) > MOST_ROWS and line_count(block) > MOST_ROWS:
            middle = len(block) // 2
            yield from with_few_lines(iter((block[:middle], block[middle:])))
        else:
            yield block


def line_count(text: bytes) -> int:
    """Counts the line ends: LF, CR, or both as one."""
    if len(text) > 16 * 1024:  # NumPy is faster, but takes a while to start.
        count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    else:
        count = text.count(b"\n")
    if b"\r" in text:
        count += text.count(b"\r") - text.count(b"\r\n")
    return count


def without_end_mark(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Drops the Ctrl-Z with which DOS ends a text file."""
    held = b""
    for block in blocks:
        block = held + block
        mark = _END_MARK.search(block, max(len(block) - _LONGEST_END_MARK, 0))
        held = b""
        if mark:  # It is the end only if no further block comes.
            held = mark[0]
            block = block[: mark.start()]
        if block:
            yield block


def check_record_size(unfinished: bytes, advice: str = LINE_ADVICE) -> None:
    """Raises BrokenFile if a record whose end has not yet come is already too long."""
    if len(unfinished) > LONGEST_RECORD_BYTES:
        raise BrokenFile(f"a record is longer than {LONGEST_RECORD_BYTES // 1024**2} MB; {advice}")


def whole_lines(blocks: Iterator[bytes], advice: str = LINE_ADVICE) -> Iterator[bytes]:
    """Yields the same bytes, cut only after a line feed. The last line gets one if it has none."""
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
    """Yields the lines of a plain JSON file that begin in [start, end).

    The stream stands one byte before `start`. An indented line may continue the one before it, and
    so goes with that one's range.
    """
    position = max(start - 1, 0)
    is_within = start == 0
    for block in whole_lines(with_few_lines(without_end_mark(raw_blocks(stream))), JSON_ADVICE):
        first = 0
        if position == start == 0 and block.startswith(codecs.BOM_UTF8):
            first = len(codecs.BOM_UTF8)
        if not is_within:
            first = _next_unindented_line(block, start - position)
            is_within = first < len(block)
        stop = _next_unindented_line(block, end - position)
        if first < stop:
            yield block[first:stop]
        if stop < len(block):
            return
        position += len(block)


def _next_unindented_line(lines: bytes, offset: int) -> int:
    """Returns where the first unindented line at or after the offset starts, or else the length."""
    if offset <= 0 and lines[:1] not in b" \t\r\n":
        return 0
    match = _UNINDENTED_LINE.search(lines, max(offset - 1, 0))
    return match.end() if match else len(lines)
