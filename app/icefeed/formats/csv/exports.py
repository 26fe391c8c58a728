"""The text that Postgres' `COPY` and MySQL's `INTO OUTFILE` write.

Every line is a row, a cell without a character is an empty string, and `\\N` is null. Postgres
spells a line feed in a value `\\n`. MySQL puts a backslash before the character itself, and only
before those that would end the cell.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from icefeed.formats.csv.dialect import Cells, Dialect, hex_escape
from icefeed.formats.plan import MOST_COLUMNS

POSTGRES = "postgres"
MYSQL = "mysql"
END_OF_COPY = b"\\."
"""The line with which Postgres may end its data."""

_ESCAPE_LETTERS = {
    POSTGRES: dict(zip(b"bfnrtv", b"\b\f\n\r\t\v", strict=True)),
    MYSQL: dict(zip(b"0bnrtZ", b"\0\b\n\r\t\x1a", strict=True)),
}


@dataclass(frozen=True)
class ExportDialect(Dialect):
    """The dialect of a database's text export."""

    database: str = POSTGRES
    ends_with_lf: bool = False
    """Whether MySQL ended the rows with LF alone, so that a CR before it belongs to the value.
    Otherwise it ended them with CRLF, and an LF alone belongs to the value."""

    @property
    def is_export(self) -> bool:
        return True

    @property
    def line_end(self) -> bytes:
        return b"\n" if self.ends_with_lf else b"\r\n"

    @cached_property
    def null_words(self) -> list[str]:
        """The spellings of null. MySQL's `NULL` counts only where it can be told from text."""
        words = [f"{self.escape}N"] if self.escape else []
        if self.database == MYSQL and (self.quote or not self.escape):
            words.append("NULL")
        return words

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        cells = rb"%s(?:%s%s){0,%d}" % (self._cell, self._delimiter, self._cell, MOST_COLUMNS)
        end = rb"\r?\n" if self.database == POSTGRES else self.line_end
        return re.compile(rb"(%s)%s" % (cells, end))

    @cached_property
    def unfinished_record(self) -> re.Pattern[bytes]:
        if self.quote:
            return self._record_ending_in(rb"(?:%s|%s)" % (self._unclosed_quoted_cell, self._cell))
        return self._record_ending_in(self._cell)

    def is_well_quoted(self, text: bytes) -> bool:
        return text.endswith(b"\n") and self.suits_arrow(text)

    def suits_arrow(self, text: bytes) -> bool:
        """Whether each line is a row and each delimiter ends a cell. Escapes are read later."""
        if self.quote and self.quote.encode() in text:
            return False
        escape = self.escape.encode()
        if escape and escape in text:
            separators = (self.delimiter.encode(), b"\n", b"\r", b".")
            if any(escape + separator in text for separator in separators):
                return False
        if self.ends_with_lf:
            return b"\r" not in text
        crlf_count = text.count(b"\r\n")
        if self.database == MYSQL and text.count(b"\n") != crlf_count:
            return False
        return text.count(b"\r") == crlf_count

    def cells(self, record: bytes) -> Cells:
        return [self._value(cell) for cell in self.raw_cells(record)]

    def unescaped(self, text: bytes) -> bytes:
        return self._escape_sequence.sub(self._escaped_byte, text) if self.escape else text

    def _value(self, cell: bytes) -> bytes | None:
        if self.quote and cell.startswith(self.quote.encode()):
            return self._escape_sequence_in_quotes.sub(self._escaped_byte, cell[1:-1])
        return None if cell in self._null_cells else self.unescaped(cell)

    def _escaped_byte(self, sequence: re.Match[bytes]) -> bytes:
        """Returns the byte that an escape stands for: by its octal or hex number, or a letter."""
        code = sequence[0][1:]
        if self.database == POSTGRES and code[0] in b"01234567":
            return bytes([int(code, 8) % 256])
        if len(code) > 1:
            return bytes([int(code[1:], 16)])
        return bytes([_ESCAPE_LETTERS[self.database].get(code[0], code[0])])

    @cached_property
    def _null_cells(self) -> set[bytes]:
        return {word.encode() for word in self.null_words}

    @cached_property
    def _cell(self) -> bytes:
        escape = hex_escape(self.escape) if self.escape else b""
        if self.ends_with_lf:
            line_breaks = rb"\n"
        elif self.database == MYSQL:
            line_breaks = rb"\r"
        else:
            line_breaks = rb"\r\n"
        parts = [rb"[^%s%s%s]++" % (self._delimiter, escape, line_breaks)]
        if not self.ends_with_lf:
            parts.append(rb"\r(?!\n)")
        if escape:
            parts.append(rb"%s[\s\S]" % escape)
        unquoted = rb"(?:%s)*+" % b"|".join(parts)
        if not self.quote:
            return unquoted
        quote = hex_escape(self.quote)
        return rb"(?:%s%s|(?!%s)%s)" % (self._unclosed_quoted_cell, quote, quote, unquoted)

    @cached_property
    def _escape_sequence(self) -> re.Pattern[bytes]:
        numbers = rb"[0-7]{1,3}|x[0-9A-Fa-f]{1,2}|" if self.database == POSTGRES else b""
        return re.compile(rb"%s(?:%s[\s\S])" % (hex_escape(self.escape), numbers))

    @cached_property
    def _escape_sequence_in_quotes(self) -> re.Pattern[bytes]:
        doubled_quote = hex_escape(self.quote) * 2
        if self.escape:
            return re.compile(self._escape_sequence.pattern + b"|" + doubled_quote)
        return re.compile(doubled_quote)


# Each instance compiles its patterns once, so instances are worth reusing.
cached_export_dialect = lru_cache(ExportDialect)
