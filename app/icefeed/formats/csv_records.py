"""Where CSV records begin and end.

Arrow's reader takes a stray quote for the start of a field and silently joins the lines up to the
next one. So text is checked first: a quoted field must close right before a delimiter or line end,
and a line that breaks the rule is set aside alone.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats import streams
from icefeed.formats.plan import Record, Reject
from icefeed.schema.records import Misfit

_QUOTED = rb'"[^"]*(?:""[^"]*)*"'
_LINE_END = rb"(?:\r\n|\n|\r)"
_LINE = re.compile(rb"([^\r\n]*)" + _LINE_END)
_BAD_QUOTE = Misfit(
    None, 'a quote is not closed, or text follows it; inside quotes, write a quote twice ("")'
)


class Dialect:
    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        mark = rb"\x%02x" % ord(delimiter)
        cell = rb'(?:%s|[^"%s\r\n][^%s\r\n]*|)' % (_QUOTED, mark, mark)
        self.record = re.compile(rb"(%s(?:%s%s)*)%s" % (cell, mark, cell, _LINE_END))
        self.unfinished = re.compile(rb'(?:%s%s)*"[^"]*(?:""[^"]*)*\Z' % (cell, mark))
        self._cell = re.compile(rb"(%s)%s" % (cell, mark))
        self._whole_block = (rb"^(?:%s[%s\r\n])*$" % (cell, mark)).decode()

    def is_well_quoted(self, text: bytes) -> bool:
        if b'"' not in text:
            return True
        return bool(pc.match_substring_regex(pa.array([text]), self._whole_block)[0].as_py())

    def cells(self, record: bytes) -> list[bytes]:
        if b'"' not in record:
            return record.split(self.delimiter.encode())
        cells = self._cell.findall(record + self.delimiter.encode())
        return [c[1:-1].replace(b'""', b'"') if c.startswith(b'"') else c for c in cells]


@lru_cache
def dialect_for(delimiter: str) -> Dialect:
    return Dialect(delimiter)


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
    feeds = text.count(b"\n")
    return feeds + text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else feeds


def record_blocks(blocks: Iterator[bytes], dialect: Dialect) -> Iterator[Block]:
    line = 1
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
    if dialect.is_well_quoted(text):
        return Block(text, first_line, dialect, []), len(text)
    kept, refused = [], []
    position, line = 0, first_line
    while position < len(text):
        match = dialect.record.match(text, position)
        if match:
            kept.append(match[0])
        else:
            may_close = more and len(text) - position <= streams.LONGEST_RECORD_BYTES
            if may_close and dialect.unfinished.match(text, position):
                break
            match = _LINE.match(text, position)
            assert match, "the text ends with a line end"
            kept.append(b"\r\n")  # A bare LF would join a CR before it.
            refused.append(Reject(Record(line, match[1]), _BAD_QUOTE))
        position = match.end()
        line += line_count(match[0])
    return Block(b"".join(kept), first_line, dialect, refused), position
