"""Where CSV records begin and end.

Arrow's reader takes a stray quote for the start of a field and silently joins the lines up to the
next one. So text is checked first: a quoted field must close right before a delimiter or line end,
and a line that breaks the rule is set aside alone.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.csv_dialect import LINE, Dialect
from icefeed.formats.plan import Record, Reject
from icefeed.schema.text import Misfit, shown

_BAD_QUOTE = Misfit(
    None,
    "a quote is not closed, or text follows it; inside quotes, write a quote twice, or set "
    "source.file.csv.escape or quote",
)
# A bare LF would join a CR before it.
_BLANK_LINE = b"\r\n"
_COUNTED_FASTER_BYTES = 16 * 1024


@dataclass
class Block:
    """Whole, well-quoted records; a line that was set aside is left blank, to keep the count."""

    text: bytes
    first_line: int
    dialect: Dialect
    refused: list[Reject]

    @cached_property
    def records(self) -> list[Record]:
        return [record for record, _ in self._scan()]

    def first_records(self, count: int) -> list[Record]:
        return [record for record, _ in islice(self._scan(), count)]

    def pop_first(self) -> Record | None:
        for record, end in self._scan():
            self.first_line += line_count(self.text[:end])
            self.text = self.text[end:]
            return record
        return None

    def _scan(self) -> Iterator[tuple[Record, int]]:
        line = self.first_line
        for match in self.dialect.record.finditer(self.text):
            if match[1]:
                yield Record(line, match[1]), match.end()
            line += line_count(match[0])


def line_count(text: bytes) -> int:
    is_long = len(text) > _COUNTED_FASTER_BYTES
    feeds = np.count_nonzero(np.frombuffer(text, np.uint8) == 10) if is_long else text.count(b"\n")
    return int(feeds) + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def record_blocks(blocks: Iterator[bytes], dialect: Dialect, line: int) -> Iterator[Block]:
    rest = b""
    data = next(blocks, b"")
    while data:
        following = next(blocks, b"")
        text = rest + data
        if not following and not text.endswith((b"\n", b"\r")):
            text += b"\n"
        # A last CR may be half of a CRLF.
        cut = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1 if following else len(text)
        block, used = _whole_records(text[:cut], line, dialect, more=bool(following))
        line += line_count(text[:used])
        rest = text[used:]
        if used == cut:
            streams.check_record_size(rest)
        yield block
        data = following


def _whole_records(text: bytes, first_line: int, dialect: Dialect, more: bool) -> tuple[Block, int]:
    """The block, and how many bytes it took: a quote that is still open waits for more."""
    comment = dialect.comment.encode()
    if not (comment and comment in text) and dialect.is_well_quoted(text):
        return Block(text, first_line, dialect, []), len(text)
    kept, refused = [], []
    position, line = 0, first_line
    while position < len(text):
        if comment and text.startswith(comment, position) and (match := LINE.match(text, position)):
            kept.append(_BLANK_LINE)
        elif match := dialect.record.match(text, position):
            kept.append(match[0])
        else:
            may_close = more and len(text) - position <= streams.LONGEST_RECORD_BYTES
            if may_close and dialect.unfinished.match(text, position):
                break
            match = LINE.match(text, position)
            assert match, "the text ends with a line end"
            kept.append(_BLANK_LINE)
            refused.append(Reject(Record(line, match[1]), _BAD_QUOTE))
        position = match.end()
        line += line_count(match[0])
    return Block(b"".join(kept), first_line, dialect, refused), position


def without_trailer(blocks: Iterator[bytes], pattern: str) -> Iterator[bytes]:
    last = b""
    for block in blocks:
        text = last + block
        filled = len(text.rstrip(b" \t\r\n\x1a"))
        cut = max(text.rfind(b"\n", 0, filled), text.rfind(b"\r", 0, filled)) + 1
        last = text[cut:]
        streams.check_record_size(last)
        if cut:
            yield text[:cut]
    line = last.rstrip(b" \t\r\n\x1a").decode(errors="replace")
    if not re.match(pattern, line):
        raise BrokenFile(
            f"its last line ({shown(line)}) does not match source.file.csv.trailer, so it is "
            "incomplete; upload the whole file"
        )
