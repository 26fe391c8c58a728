"""How the cells of a CSV file are written."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.plan import MOST_COLUMNS

LINE_END = rb"(?:\r\n|\n|\r)"
LINE = re.compile(rb"([^\r\n]*)" + LINE_END)

STAND_IN = "\x1f"
"""For a delimiter of several bytes, which Arrow does not take."""

_LETTERS = dict(zip(b"btnvfr0Z", b"\b\t\n\v\f\r\0\x1a", strict=True))

Cells = list[bytes | None]
"""None for a cell that is empty and has no quotes."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    quote: str = '"'
    """Empty if cells are never quoted."""
    escape: str = ""
    """It counts inside quotes or, without a quote, everywhere. A doubled quote is always read."""
    comment: str = ""
    is_padded: bool = False
    """Spaces around a cell are not part of it."""

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        cells = rb"%s(?:%s%s){0,%d}" % (self._cell, self._mark, self._cell, MOST_COLUMNS)
        return re.compile(rb"(%s)%s" % (cells, rb"\r?\n" if self.escapes_everywhere else LINE_END))

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        opened = self._cell if self.escapes_everywhere else self._pad + self._opened
        last = opened + hex_escape(self.escape or "\0") + b"?"
        return re.compile(rb"(?:%s%s){0,%d}%s\Z" % (self._cell, self._mark, MOST_COLUMNS, last))

    @property
    def is_export(self) -> bool:
        """Whether it is the text of a database's export, in which each row has its line end."""
        return False

    @property
    def line_end(self) -> bytes:
        """One that cannot join what stands before it, as a bare LF would join a CR."""
        return b"\r\n"

    @property
    def escapes_everywhere(self) -> bool:
        """As MySQL and Postgres write. MySQL leaves a CR in a value as it is."""
        return bool(self.escape and not self.quote)

    def is_well_quoted(self, text: bytes) -> bool:
        if self.escapes_everywhere:
            return self.suits_arrow(text)
        if not self.quote or self.quote.encode() not in text or self._quotes_pair(text):
            return True
        whole = (rb"^(?:%s[%s\r\n])*$" % (self._cell, self._mark)).decode()
        return bool(pc.match_substring_regex(pa.array([text]), whole)[0].as_py())

    def suits_arrow(self, text: bytes) -> bool:
        """Arrow keeps padding, and would also take an escape outside quotes for one."""
        if self.escapes_everywhere and text.count(b"\r") != text.count(b"\r\n"):
            return False
        return not self.is_padded and not (self.escape and self.escape.encode() in text)

    def cells(self, record: bytes) -> Cells:
        """No more than it takes to see that they are too many."""
        cells = self.written_cells(record)
        if self._is_plain(record):
            return [cell or None for cell in cells]
        return list(map(self._value, cells))

    def written_cells(self, record: bytes) -> list[bytes]:
        """The cells with their quotes and escapes."""
        delimiter = self.delimiter.encode()
        if self._is_plain(record):
            cells = record.split(delimiter, MOST_COLUMNS)
        else:
            found = islice(self._each_cell.finditer(record + delimiter), MOST_COLUMNS + 1)
            cells = [cell[1] for cell in found]
        return [cell.strip(b" ") for cell in cells] if self.is_padded else cells

    def _is_plain(self, record: bytes) -> bool:
        return not any(mark and mark.encode() in record for mark in (self.quote, self.escape))

    def _value(self, cell: bytes) -> bytes | None:
        if self.quote and cell.startswith(self.quote.encode()):
            return self._escaped.sub(rb"\1\2", cell[1:-1])
        if not cell or (self.escape == "\\" and cell == b"\\N"):
            return None
        return self._escaped.sub(_unescaped, cell) if self.escapes_everywhere else cell

    def _quotes_pair(self, text: bytes) -> bool:
        """The usual case, which needs no pattern: each pair lies between delimiters, line ends or
        other pairs."""
        if not (self.suits_arrow(text) and text.endswith((b"\n", b"\r"))):
            return False
        data = np.frombuffer(text, np.uint8)
        quotes = np.flatnonzero(data == ord(self.quote))
        is_edge = np.zeros(256, bool)
        is_edge[list(map(ord, f"{self.delimiter}{self.quote}\r\n"))] = True
        # Before the first byte stands the last, which is a line end.
        around = np.concatenate((data[quotes[::2] - 1], data[quotes[1::2] + 1]))
        return len(quotes) % 2 == 0 and bool(is_edge[around].all())

    @cached_property
    def _mark(self) -> bytes:
        return hex_escape(self.delimiter)

    @cached_property
    def _pad(self) -> bytes:
        return b" *" * self.is_padded

    @cached_property
    def _opened(self) -> bytes:
        quote = hex_escape(self.quote or '"')
        escape = hex_escape(self.escape) if self.escape else b""
        plain = rb"[^%s%s]*" % (quote, escape)
        pair = quote * 2 + (rb"|%s[\s\S]" % escape if escape else b"")
        return rb"%s%s(?:(?:%s)%s)*" % (quote, plain, pair, plain)

    @cached_property
    def _cell(self) -> bytes:
        rest = rb"[^%s\r\n]*" % self._mark
        if self.escapes_everywhere:
            plain = rb"[^%s%s\r\n]*" % (self._mark, hex_escape(self.escape))
            return rb"%s(?:(?:%s[\s\S]|\r(?!\n))%s)*" % (plain, hex_escape(self.escape), plain)
        if not self.quote:
            return rest
        quote, space = hex_escape(self.quote), b" " * self.is_padded
        bare = rb"[^%s%s%s\r\n]%s" % (quote, self._mark, space, rest)
        return rb"%s(?:%s%s%s|%s|)" % (self._pad, self._opened, quote, self._pad, bare)

    @cached_property
    def _each_cell(self) -> re.Pattern[bytes]:
        return re.compile(rb"(%s)%s" % (self._cell, self._mark))

    @cached_property
    def _escaped(self) -> re.Pattern[bytes]:
        escape = hex_escape(self.escape or self.quote)
        if self.escapes_everywhere:
            letters = bytes(_LETTERS) * (self.escape == "\\")
            return re.compile(rb"%s([\r\n\"'%s%s%s])" % (escape, self._mark, escape, letters))
        quote, others = hex_escape(self.quote), (rb"'\r\n" + self._mark) * bool(self.escape)
        return re.compile(rb"%s(%s)|%s([%s%s%s])" % (quote, quote, escape, quote, escape, others))


# A dialect compiles its patterns once, so it is worth keeping.
dialect_for = lru_cache(Dialect)


def with_stand_in(text: bytes, delimiter: bytes) -> bytes:
    if not delimiter:
        return text
    if STAND_IN.encode() in text.replace(delimiter, b""):
        raise BrokenFile("it has the control character 1F beside a long delimiter; remove that")
    return text.replace(delimiter, STAND_IN.encode())


def hex_escape(character: str) -> bytes:
    return rb"\x%02x" % ord(character)


def _unescaped(pair: re.Match[bytes]) -> bytes:
    return bytes([_LETTERS.get(pair[1][0], pair[1][0])])
