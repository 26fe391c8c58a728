"""How the cells of a CSV file are written: their delimiter, quotes, escapes and padding."""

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
"""The character that replaces a delimiter of several bytes, which Arrow does not accept."""

_ESCAPE_LETTERS = dict(zip(b"btnvfr0Z", b"\b\t\n\v\f\r\0\x1a", strict=True))

Cells = list[bytes | None]
"""The values of one row. A cell that is empty and has no quotes is None."""


@dataclass(frozen=True)
class Dialect:
    """The special characters of a CSV file, and the patterns that split its text by them."""

    delimiter: str = ","
    quote: str = '"'
    """The quote character, or "" if cells are never quoted."""
    escape: str = ""
    """The escape character. It applies inside quotes or, if there is no quote character,
    everywhere. A doubled quote is understood in either case."""
    comment: str = ""
    """The prefix of lines to ignore."""
    is_padded: bool = False
    """Whether spaces around a cell are padding, and not part of its value."""

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        """Matches one record and its line end. Group 1 is the record."""
        cells = rb"%s(?:%s%s){0,%d}" % (self._cell, self._delimiter, self._cell, MOST_COLUMNS)
        return re.compile(rb"(%s)%s" % (cells, rb"\r?\n" if self.escapes_everywhere else LINE_END))

    @cached_property
    def unfinished_record(self) -> re.Pattern[bytes]:
        """Matches a record that is still open where the text ends, so more text may complete it."""
        if self.escapes_everywhere:
            return self._record_ending_in(self._cell)
        return self._record_ending_in(self._padding + self._unclosed_quoted_cell)

    @property
    def is_export(self) -> bool:
        """Whether this is the text of a database's export, in which each row has its line end."""
        return False

    @property
    def line_end(self) -> bytes:
        """A line end that is safe to append. A bare LF would merge with a CR before it."""
        return b"\r\n"

    @property
    def escapes_everywhere(self) -> bool:
        """Whether escapes take the place of quotes, as in the exports of MySQL and Postgres.

        A lone CR then does not end a line, because MySQL leaves one in a value unescaped.
        """
        return bool(self.escape and not self.quote)

    def is_well_quoted(self, text: bytes) -> bool:
        """Whether the text is known to be whole records, whose quotes all close properly."""
        if self.escapes_everywhere:
            return self.suits_arrow(text)
        if not self.quote or self.quote.encode() not in text or self._has_simple_quotes(text):
            return True
        records = (rb"^(?:%s[%s\r\n])*$" % (self._cell, self._delimiter)).decode()
        return bool(pc.match_substring_regex(pa.array([text]), records)[0].as_py())

    def suits_arrow(self, text: bytes) -> bool:
        """Whether Arrow's fast parser would split the text as this dialect does.

        Arrow keeps padding, and would honour an escape character outside quotes too.
        """
        if self.escapes_everywhere and text.count(b"\r") != text.count(b"\r\n"):
            return False
        return not self.is_padded and not (self.escape and self.escape.encode() in text)

    def cells(self, record: bytes) -> Cells:
        """Splits a record into its values, without quotes and escapes."""
        cells = self.raw_cells(record)
        if self._is_plain(record):
            return [cell or None for cell in cells]
        return list(map(self._value, cells))

    def raw_cells(self, record: bytes) -> list[bytes]:
        """Splits a record into cells that keep their quotes and escapes.

        Stops at one cell more than MOST_COLUMNS, which is enough to see that there are too many.
        """
        delimiter = self.delimiter.encode()
        if self._is_plain(record):
            cells = record.split(delimiter, MOST_COLUMNS)
        else:
            matches = self._delimited_cell.finditer(record + delimiter)
            cells = [match[1] for match in islice(matches, MOST_COLUMNS + 1)]
        return [cell.strip(b" ") for cell in cells] if self.is_padded else cells

    def _is_plain(self, record: bytes) -> bool:
        """Whether the record has neither a quote nor an escape."""
        return not any(mark and mark.encode() in record for mark in (self.quote, self.escape))

    def _value(self, cell: bytes) -> bytes | None:
        if self.quote and cell.startswith(self.quote.encode()):
            return self._escape_sequence.sub(rb"\1\2", cell[1:-1])
        if not cell or (self.escape == "\\" and cell == b"\\N"):
            return None
        return self._escape_sequence.sub(_unescaped, cell) if self.escapes_everywhere else cell

    def _has_simple_quotes(self, text: bytes) -> bool:
        """Whether each pair of quotes lies between delimiters, line ends or other pairs.

        This is the usual case, and checking it needs no pattern.
        """
        if not (self.suits_arrow(text) and text.endswith((b"\n", b"\r"))):
            return False
        data = np.frombuffer(text, np.uint8)
        quotes = np.flatnonzero(data == ord(self.quote))
        is_edge = np.zeros(256, bool)
        is_edge[list(map(ord, f"{self.delimiter}{self.quote}\r\n"))] = True
        # For a quote at offset 0, index -1 gives the last byte, which is a line end.
        neighbours = np.concatenate((data[quotes[::2] - 1], data[quotes[1::2] + 1]))
        return len(quotes) % 2 == 0 and bool(is_edge[neighbours].all())

    def _record_ending_in(self, last_cell: bytes) -> re.Pattern[bytes]:
        """Compiles a pattern for whole cells, then `last_cell` and perhaps half an escape."""
        whole_cells = rb"(?:%s%s){0,%d}" % (self._cell, self._delimiter, MOST_COLUMNS)
        return re.compile(rb"%s%s%s?\Z" % (whole_cells, last_cell, hex_escape(self.escape or "\0")))

    # The rest are the parts from which the patterns above are built.

    @cached_property
    def _delimiter(self) -> bytes:
        return hex_escape(self.delimiter)

    @cached_property
    def _padding(self) -> bytes:
        return b" *" if self.is_padded else b""

    @cached_property
    def _unclosed_quoted_cell(self) -> bytes:
        """The pattern of a quoted cell, up to but without its closing quote."""
        quote = hex_escape(self.quote or '"')
        escape = hex_escape(self.escape) if self.escape else b""
        plain = rb"[^%s%s]*" % (quote, escape)
        escaped = quote + quote
        if escape:
            escaped += rb"|%s[\s\S]" % escape
        return rb"%s%s(?:(?:%s)%s)*" % (quote, plain, escaped, plain)

    @cached_property
    def _cell(self) -> bytes:
        """The pattern of one cell: quoted, unquoted or empty."""
        if self.escapes_everywhere:
            escape = hex_escape(self.escape)
            plain = rb"[^%s%s\r\n]*" % (self._delimiter, escape)
            return rb"%s(?:(?:%s[\s\S]|\r(?!\n))%s)*" % (plain, escape, plain)
        up_to_delimiter = rb"[^%s\r\n]*" % self._delimiter
        if not self.quote:
            return up_to_delimiter
        quote = hex_escape(self.quote)
        space = b" " if self.is_padded else b""
        quoted = self._unclosed_quoted_cell + quote + self._padding
        unquoted = rb"[^%s%s%s\r\n]%s" % (quote, self._delimiter, space, up_to_delimiter)
        return rb"%s(?:%s|%s|)" % (self._padding, quoted, unquoted)

    @cached_property
    def _delimited_cell(self) -> re.Pattern[bytes]:
        return re.compile(rb"(%s)%s" % (self._cell, self._delimiter))

    @cached_property
    def _escape_sequence(self) -> re.Pattern[bytes]:
        """Matches a doubled quote or an escape, and captures its second character."""
        escape = hex_escape(self.escape or self.quote)
        if self.escapes_everywhere:
            letters = bytes(_ESCAPE_LETTERS) if self.escape == "\\" else b""
            return re.compile(rb"%s([\r\n\"'%s%s%s])" % (escape, self._delimiter, escape, letters))
        quote = hex_escape(self.quote)
        escapable = quote + escape
        if self.escape:
            escapable += rb"'\r\n" + self._delimiter
        return re.compile(rb"%s(%s)|%s([%s])" % (quote, quote, escape, escapable))


# Each instance compiles its patterns once, so instances are worth reusing.
cached_dialect = lru_cache(Dialect)


def with_stand_in(text: bytes, delimiter: bytes) -> bytes:
    """Replaces a delimiter of several bytes with STAND_IN. An empty delimiter changes nothing."""
    if not delimiter:
        return text
    if STAND_IN.encode() in text.replace(delimiter, b""):
        raise BrokenFile("it has the control character 1F beside a long delimiter; remove that")
    return text.replace(delimiter, STAND_IN.encode())


def hex_escape(character: str) -> bytes:
    """Spells a character so that it means itself anywhere in a regular expression."""
    return rb"\x%02x" % ord(character)


def _unescaped(sequence: re.Match[bytes]) -> bytes:
    character = sequence[1][0]
    return bytes([_ESCAPE_LETTERS.get(character, character)])
