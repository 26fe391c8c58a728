"""Checks and drops the trailer: the last line, which shows that a file is complete."""

import re
from collections.abc import Iterator

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings
from icefeed.schema.causes import quote_content

_MOST_FOOTER_LINES = 10
# Enough for the footer, the trailer and a row above it, if each line ends with both CR and LF.
_HELD_LINE_BREAKS = 2 * (_MOST_FOOTER_LINES + 2)
_FILLED_CELL = re.compile(rb'[^,;|\t]*[^,;|\s"][^,;|\t]*')


def without_trailer(blocks: Iterator[bytes], pattern: str, findings: Findings) -> Iterator[bytes]:
    """Passes the text on without its trailer, which is a line that matches the pattern.

    A few lines of a footer may follow the trailer, if they are emptier than a row. They are
    dropped too. Raises if the text has no trailer.
    """
    tail = b""
    for block in blocks:
        text = tail + block
        tail_start = _start_of_last_lines(text)
        if tail_start:
            yield text[:tail_start]
        tail = text[tail_start:]
        streams.check_record_size(tail)
    lines = tail.rstrip().splitlines(keepends=True)
    texts = [line.strip(b"\r\n").decode(errors="replace") for line in lines]
    index = _trailer_index(lines, texts, pattern)
    if index is None:
        last_line = texts[-1] if texts else ""
        raise BrokenFile(
            f"its last line ({quote_content(last_line)}) does not match source.file.csv.trailer, "
            "so it is incomplete; upload the whole file"
        )
    findings.note(NoteKind.TRAILER, quote_content("\n".join(texts[index:]), 1000))
    if index:
        yield b"".join(lines[:index])


def _start_of_last_lines(text: bytes) -> int:
    """Returns the offset from which the text is held back, because the trailer may be there."""
    start = len(text.rstrip())
    for _ in range(_HELD_LINE_BREAKS):
        feed = text.rfind(b"\n", 0, start)
        start = max(feed, text.rfind(b"\r", feed + 1, start), 0)
    return start


def _trailer_index(lines: list[bytes], texts: list[str], pattern: str) -> int | None:
    """Finds the last line that matches, unless a line below it is as full as the rows above."""
    earliest = max(len(lines) - 1 - _MOST_FOOTER_LINES, 0)
    for index in reversed(range(earliest, len(lines))):
        if re.match(pattern, texts[index]):
            filled = [len(_FILLED_CELL.findall(line[: 1024**2])) for line in lines]
            has_row_below = max(filled[index + 1 :], default=-1) >= max(filled[:index], default=0)
            return None if has_row_below else index
    return None
