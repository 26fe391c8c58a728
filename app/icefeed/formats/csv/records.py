"""Cuts CSV text into blocks of whole records.

Arrow's reader takes a stray quote for the start of a field and silently joins the lines up to the
next one. So text is checked first: a quoted field must close right before a delimiter or line end,
and a line that breaks the rule is set aside alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.streams import line_count
from icefeed.formats.csv.dialect import LINE, Dialect
from icefeed.formats.plan import MOST_COLUMNS, Record, Reject
from icefeed.schema.causes import BadRow, RejectCode

BAD_QUOTE = BadRow(
    None,
    "a quote is not closed, or text follows it; inside quotes, write a quote twice, or set "
    "source.file.csv.escape or quote",
    RejectCode.QUOTE,
)
TOO_WIDE = BadRow(
    None,
    f"it has over {MOST_COLUMNS:,} columns; check source.file.csv.delimiter",
    RejectCode.TOO_LARGE,
)
CUT_OFF = BadRow(
    None, "it has no line end, so the file was cut off; upload the whole file", RejectCode.FRAGMENT
)
# Matching a record takes memory for each quote in it.
_MOST_QUOTES = 4_200_000


@dataclass
class RecordBlock:
    """A run of whole, well-quoted records.

    A comment, or a line that was set aside, is replaced by a blank line, which keeps the line
    numbers right.
    """

    text: bytes
    first_line: int
    dialect: Dialect
    refused: list[Reject]
    has_blank_rows: bool = False
    """Whether blank lines count as records, since in a file of one column they may be rows."""
    blanked_lines: set[int] = field(default_factory=set)
    """The numbers of the lines that were replaced by blank ones."""

    @cached_property
    def records(self) -> list[Record]:
        records = []
        line = self.first_line
        position = 0
        while position < len(self.text):
            match = self.dialect.record.match(self.text, position)
            if match is None:
                # The record has too many cells. If it is a single line, only that row is lost.
                match = LINE.match(self.text, position)
                if not (match and self.dialect.is_well_quoted(match[0])):
                    raise BrokenFile(f"in line {line:,}, {TOO_WIDE.reason}")
            if match[1] or (self.has_blank_rows and line not in self.blanked_lines):
                records.append(Record(line, match[1]))
            line += line_count(match[0])
            position = match.end()
        return records


def unreadable_line_cause(line: bytes, dialect: Dialect) -> BadRow:
    """Returns why no record could be read at this line: too many cells, or a bad quote."""
    return TOO_WIDE if line.count(dialect.delimiter.encode()) > MOST_COLUMNS else BAD_QUOTE


def record_blocks(
    blocks: Iterator[bytes], dialect: Dialect, first_line: int, has_blank_rows: bool = False
) -> Iterator[RecordBlock]:
    """Cuts blocks of bytes again, so that each ends where a record does."""
    line = first_line
    leftover = b""
    data = next(blocks, b"")
    while data:
        following = next(blocks, b"")
        text = leftover + data
        if dialect.is_export:
            lines_end = text.rfind(b"\n") + 1
        elif following:  # A last CR may be half of a CRLF.
            lines_end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        else:
            if not text.endswith(b"\n"):
                text += b"\n"
            lines_end = len(text)
        may_continue = bool(following) or dialect.is_export
        block, used = _whole_records(text[:lines_end], line, dialect, may_continue)
        block.has_blank_rows = has_blank_rows
        line += line_count(text[:used])
        leftover = text[used:]
        if leftover.strip(b"\r\n") and not following:
            block.refused.append(Reject(Record(line, leftover), CUT_OFF))
        if used == lines_end:
            streams.check_record_size(leftover)
        _check_quote_count(leftover, line, dialect)
        yield block
        data = following


def _check_quote_count(unfinished: bytes, line: int, dialect: Dialect) -> None:
    marks = {dialect.quote, dialect.escape}
    if sum(unfinished.count(mark.encode()) for mark in marks if mark) > _MOST_QUOTES:
        raise BrokenFile(
            f"the record in line {line:,} has over {_MOST_QUOTES:,} quotes; check "
            "source.file.csv.quote"
        )


def _whole_records(
    text: bytes, first_line: int, dialect: Dialect, may_continue: bool
) -> tuple[RecordBlock, int]:
    """Returns the block of the records in whole lines of text, and how many bytes it used.

    With `may_continue`, a record whose quote is still open is left for the next call.
    """
    comment = dialect.comment.encode()
    if not (comment and comment in text) and dialect.is_well_quoted(text):
        return RecordBlock(text, first_line, dialect, refused=[]), len(text)
    kept = []
    refused = []
    blanked_lines = set()
    line = first_line
    position = 0
    while position < len(text):
        is_comment = comment and text.startswith(comment, position)
        if is_comment and (match := LINE.match(text, position)):
            kept.append(dialect.line_end)
            blanked_lines.add(line)
        elif match := dialect.record.match(text, position):
            kept.append(match[0])
        else:
            may_close = may_continue and len(text) - position <= streams.LONGEST_RECORD_BYTES
            if may_close and dialect.unfinished_record.match(text, position):
                break
            match = LINE.match(text, position)
            assert match, "the text ends with a line end"
            kept.append(dialect.line_end)
            blanked_lines.add(line)
            refused.append(Reject(Record(line, match[1]), unreadable_line_cause(match[1], dialect)))
        position = match.end()
        line += line_count(match[0])
    block = RecordBlock(b"".join(kept), first_line, dialect, refused, blanked_lines=blanked_lines)
    return block, position


def has_blank_line(text: bytes) -> bool:
    """Whether the text has a blank line anywhere after its first line."""
    is_feed = np.frombuffer(text, np.uint8) == ord("\n")  # Several times as fast as a search.
    return bool((is_feed[1:] & is_feed[:-1]).any()) or (b"\r" in text and b"\n\r\n" in text)
