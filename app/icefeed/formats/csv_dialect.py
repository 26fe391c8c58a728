"""How the cells of a CSV file are written."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LINE_END = rb"(?:\r\n|\n|\r)"
LINE = re.compile(rb"([^\r\n]*)" + LINE_END)

Cells = list[bytes | None]
"""None for a cell that is empty and has no quotes."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    quote: str = '"'
    """Empty if cells are never quoted."""
    escape: str = ""
    """Inside quotes, it may stand before a quote or itself. A doubled quote is always read."""
    comment: str = ""
    is_padded: bool = False
    """Spaces around a cell are not part of it."""

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        return re.compile(rb"(%s(?:%s%s)*)%s" % (self._cell, self._mark, self._cell, LINE_END))

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        opened = self._pad + self._opened + _hex(self.escape or "\0") + b"?"
        return re.compile(rb"(?:%s%s)*%s\Z" % (self._cell, self._mark, opened))

    def is_well_quoted(self, text: bytes) -> bool:
        if not self.quote or self.quote.encode() not in text or self._quotes_pair(text):
            return True
        whole = (rb"^(?:%s[%s\r\n])*$" % (self._cell, self._mark)).decode()
        return bool(pc.match_substring_regex(pa.array([text]), whole)[0].as_py())

    def suits_arrow(self, text: bytes) -> bool:
        """Arrow keeps padding, and would also take an escape outside quotes for one."""
        return not self.is_padded and not (self.escape and self.escape.encode() in text)

    def cells(self, record: bytes) -> Cells:
        quote = self.quote.encode()
        has_quote = bool(quote) and quote in record
        delimiter = self.delimiter.encode()
        cells = (
            self._each_cell.findall(record + delimiter) if has_quote else record.split(delimiter)
        )
        if self.is_padded:
            cells = [cell.strip(b" ") for cell in cells]
        if not has_quote:
            return [cell or None for cell in cells]
        return [
            self._escaped.sub(rb"\1\2", cell[1:-1]) if cell.startswith(quote) else cell or None
            for cell in cells
        ]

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
        return _hex(self.delimiter)

    @cached_property
    def _pad(self) -> bytes:
        return b" *" * self.is_padded

    @cached_property
    def _opened(self) -> bytes:
        quote = _hex(self.quote or '"')
        escape = _hex(self.escape) if self.escape else b""
        plain = rb"[^%s%s]*" % (quote, escape)
        pair = quote * 2 + (rb"|%s[\s\S]" % escape if escape else b"")
        return rb"%s%s(?:(?:%s)%s)*" % (quote, plain, pair, plain)

    @cached_property
    def _cell(self) -> bytes:
        rest = rb"[^%s\r\n]*" % self._mark
        if not self.quote:
            return rest
        quote, space = _hex(self.quote), b" " * self.is_padded
        bare = rb"[^%s%s%s\r\n]%s" % (quote, self._mark, space, rest)
        return rb"%s(?:%s%s%s|%s|)" % (self._pad, self._opened, quote, self._pad, bare)

    @cached_property
    def _each_cell(self) -> re.Pattern[bytes]:
        return re.compile(rb"(%s)%s" % (self._cell, self._mark))

    @cached_property
    def _escaped(self) -> re.Pattern[bytes]:
        quote, escape = _hex(self.quote), _hex(self.escape or self.quote)
        return re.compile(rb"%s(%s)|%s([%s%s])" % (quote, quote, escape, quote, escape))


# A dialect compiles its patterns once, so it is worth keeping.
dialect_for = lru_cache(Dialect)


def _hex(character: str) -> bytes:
    return rb"\x%02x" % ord(character)
