"""Where CSV records begin and end.

Arrow's reader takes a stray quote for the start of a field and silently joins the lines up to the
next one. So text is checked first: a quoted field must close right before a delimiter or line end,
and a line that breaks the rule is set aside alone.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.streams import line_count
from icefeed.formats.csv.dialect import LINE, Dialect
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, Findings, Record, Reject
from icefeed.schema.text import BadRow, Code, shown

BAD_QUOTE = BadRow(
    None,
    "a quote is not closed, or text follows it; inside quotes, write a quote twice, or set "
    "source.file.csv.escape or quote",
    Code.QUOTE,
)
TOO_WIDE = BadRow(
    None, f"it has over {MOST_COLUMNS:,} columns; check source.file.csv.delimiter", Code.TOO_LARGE
)
CUT_OFF = BadRow(
    None, "it has no line end, so the file was cut off; upload the whole file", Code.FRAGMENT
)
_MOST_FOOTER_LINES = 10
# Matching a record takes memory for each of them.
_MOST_QUOTES = 4_200_000
_FILLED_CELL = re.compile(rb'[^,;|\t]*[^,;|\s"][^,;|\t]*')


@dataclass
class Block:
    """Whole, well-quoted records; a line that was set aside is left blank, to keep the count."""

    text: bytes
    first_line: int
    dialect: Dialect
    refused: list[Reject]
    has_blank_rows: bool = False
    """Blank lines count among the records, since in a file of one column they may be rows."""
    blanked: set[int] = field(default_factory=set)
    """The lines that were left blank."""

    @cached_property
    def records(self) -> list[Record]:
        records, line, position = [], self.first_line, 0
        while position < len(self.text):
            match = self.dialect.record.match(self.text, position)
            if match is None:  # It has too many cells, and costs only itself if it is one line.
                match = LINE.match(self.text, position)
                if not (match and self.dialect.is_well_quoted(match[0])):
                    raise BrokenFile(f"in line {line:,}, {TOO_WIDE.reason}")
            if match[1] or (self.has_blank_rows and line not in self.blanked):
                records.append(Record(line, match[1]))
            line, position = line + line_count(match[0]), match.end()
        return records


def fault_of(line: bytes, dialect: Dialect) -> BadRow:
    """Why it starts no record."""
    return TOO_WIDE if line.count(dialect.delimiter.encode()) > MOST_COLUMNS else BAD_QUOTE


def record_blocks(
    blocks: Iterator[bytes], dialect: Dialect, line: int, has_blank_rows: bool = False
) -> Iterator[Block]:
    rest = b""
    data = next(blocks, b"")
    while data:
        following = next(blocks, b"")
        text = rest + data
        if dialect.is_export:
            cut = text.rfind(b"\n") + 1
        elif following:  # A last CR may be half of a CRLF.
            cut = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        else:
            text = text if text.endswith(b"\n") else text + b"\n"
            cut = len(text)
        block, used = _whole_records(
            text[:cut], line, dialect, bool(following) or dialect.is_export
        )
        block.has_blank_rows = has_blank_rows
        line += line_count(text[:used])
        rest = text[used:]
        if rest.strip(b"\r\n") and not following:
            block.refused.append(Reject(Record(line, rest), CUT_OFF))
        if used == cut:
            streams.check_record_size(rest)
        if sum(rest.count(c.encode()) for c in {dialect.quote, dialect.escape} if c) > _MOST_QUOTES:
            raise BrokenFile(
                f"the record in line {line:,} has over {_MOST_QUOTES:,} quotes; check "
                "source.file.csv.quote"
            )
        yield block
        data = following


def _whole_records(text: bytes, first_line: int, dialect: Dialect, more: bool) -> tuple[Block, int]:
    """The block, and how many bytes it took: a quote that is still open waits for more."""
    comment = dialect.comment.encode()
    if not (comment and comment in text) and dialect.is_well_quoted(text):
        return Block(text, first_line, dialect, []), len(text)
    kept, refused, blanked = [], [], set()
    position, line = 0, first_line
    while position < len(text):
        if comment and text.startswith(comment, position) and (match := LINE.match(text, position)):
            kept.append(dialect.line_end)
            blanked.add(line)
        elif match := dialect.record.match(text, position):
            kept.append(match[0])
        else:
            may_close = more and len(text) - position <= streams.LONGEST_RECORD_BYTES
            if may_close and dialect.unfinished.match(text, position):
                break
            match = LINE.match(text, position)
            assert match, "the text ends with a line end"
            kept.append(dialect.line_end)
            blanked.add(line)
            refused.append(Reject(Record(line, match[1]), fault_of(match[1], dialect)))
        position = match.end()
        line += line_count(match[0])
    return Block(b"".join(kept), first_line, dialect, refused, blanked=blanked), position


def has_blank_line(text: bytes) -> bool:
    """Whether one follows the first line."""
    is_feed = np.frombuffer(text, np.uint8) == ord("\n")  # Several times as fast as a search.
    return bool((is_feed[1:] & is_feed[:-1]).any()) or (b"\r" in text and b"\n\r\n" in text)


def without_trailer(blocks: Iterator[bytes], pattern: str, found: Findings) -> Iterator[bytes]:
    """The trailer, and the few lines of a footer below it, which are emptier than a row."""
    tail = b""
    for block in blocks:
        text = tail + block
        cut = len(text.rstrip())
        for _ in range(2 * (_MOST_FOOTER_LINES + 2)):
            feed = text.rfind(b"\n", 0, cut)
            cut = max(feed, text.rfind(b"\r", feed + 1, cut), 0)
        if cut:
            yield text[:cut]
        tail = text[cut:]
        streams.check_record_size(tail)
    lines = tail.rstrip().splitlines(keepends=True)
    texts = [line.strip(b"\r\n").decode(errors="replace") for line in lines]
    for index in reversed(range(max(len(lines) - 1 - _MOST_FOOTER_LINES, 0), len(lines))):
        if re.match(pattern, texts[index]):
            filled = [len(_FILLED_CELL.findall(line[: 1024**2])) for line in lines]
            if max(filled[index + 1 :], default=-1) >= max(filled[:index], default=0):
                break
            found.note(NoteKind.TRAILER, shown("\n".join(texts[index:]), 1000))
            yield from filter(None, [b"".join(lines[:index])])
            return
    raise BrokenFile(
        f"its last line ({shown(''.join(texts[-1:]))}) does not match source.file.csv.trailer, so "
        "it is incomplete; upload the whole file"
    )
