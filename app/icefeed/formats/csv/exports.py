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

_LETTERS = {
    POSTGRES: dict(zip(b"bfnrtv", b"\b\f\n\r\t\v", strict=True)),
    MYSQL: dict(zip(b"0bnrtZ", b"\0\b\n\r\t\x1a", strict=True)),
}


@dataclass(frozen=True)
class ExportDialect(Dialect):
    database: str = POSTGRES
    ends_with_lf: bool = False
    """MySQL's rows end with LF alone, so a CR before it is the value's. Else they end with CRLF,
    and an LF alone is the value's."""

    @property
    def is_export(self) -> bool:
        return True

    @property
    def line_end(self) -> bytes:
        return b"\n" if self.ends_with_lf else b"\r\n"

    @cached_property
    def null_words(self) -> list[str]:
        """MySQL's word counts only where it can be told from text."""
        words = [f"{self.escape}N"] if self.escape else []
        if self.database == MYSQL and (self.quote or not self.escape):
            words.append("NULL")
        return words

    @cached_property
    def record(self) -> re.Pattern[bytes]:
        cells = rb"%s(?:%s%s){0,%d}" % (self._cell, self._mark, self._cell, MOST_COLUMNS)
        end = rb"\r?\n" if self.database == POSTGRES else self.line_end
        return re.compile(rb"(%s)%s" % (cells, end))

    @cached_property
    def unfinished(self) -> re.Pattern[bytes]:
        last = rb"(?:%s|%s)" % (self._opened, self._cell) if self.quote else self._cell
        last += hex_escape(self.escape or "\0") + b"?"
        return re.compile(rb"(?:%s%s){0,%d}%s\Z" % (self._cell, self._mark, MOST_COLUMNS, last))

    def is_well_quoted(self, text: bytes) -> bool:
        return text.endswith(b"\n") and self.suits_arrow(text)

    def suits_arrow(self, text: bytes) -> bool:
        """Whether each line is a row and each delimiter ends a cell. Escapes are read later."""
        if self.quote and self.quote.encode() in text:
            return False
        escape = self.escape.encode()
        if escape and escape in text:
            marks = (self.delimiter.encode(), b"\n", b"\r", b".")
            if any(escape + mark in text for mark in marks):
                return False
        if self.ends_with_lf:
            return b"\r" not in text
        ends = text.count(b"\r\n")
        if self.database == MYSQL and text.count(b"\n") != ends:
            return False
        return text.count(b"\r") == ends

    def cells(self, record: bytes) -> Cells:
        return [self._value(cell) for cell in self.written_cells(record)]

    def unescaped(self, text: bytes) -> bytes:
        return self._escaped.sub(self._meaning, text) if self.escape else text

    def _value(self, cell: bytes) -> bytes | None:
        if self.quote and cell.startswith(self.quote.encode()):
            return self._escaped_in_quotes.sub(self._meaning, cell[1:-1])
        return None if cell in self._nulls else self.unescaped(cell)

    def _meaning(self, pair: re.Match[bytes]) -> bytes:
        code = pair[0][1:]
        if self.database == POSTGRES and code[0] in b"01234567":
            return bytes([int(code, 8) % 256])
        if len(code) > 1:
            return bytes([int(code[1:], 16)])
        return bytes([_LETTERS[self.database].get(code[0], code[0])])

    @cached_property
    def _nulls(self) -> set[bytes]:
        return {word.encode() for word in self.null_words}

    @cached_property
    def _cell(self) -> bytes:
        escape = hex_escape(self.escape) if self.escape else b""
        if self.ends_with_lf:
            stops, others = rb"\n", []
        elif self.database == MYSQL:
            stops, others = rb"\r", [rb"\r(?!\n)"]
        else:
            stops, others = rb"\r\n", [rb"\r(?!\n)"]
        if escape:
            others.append(rb"%s[\s\S]" % escape)
        bare = rb"(?:%s)*+" % b"|".join([rb"[^%s%s%s]++" % (self._mark, escape, stops), *others])
        if not self.quote:
            return bare
        quote = hex_escape(self.quote)
        return rb"(?:%s%s|(?!%s)%s)" % (self._opened, quote, quote, bare)

    @cached_property
    def _escaped(self) -> re.Pattern[bytes]:
        numbers = rb"[0-7]{1,3}|x[0-9A-Fa-f]{1,2}|" if self.database == POSTGRES else b""
        return re.compile(rb"%s(?:%s[\s\S])" % (hex_escape(self.escape), numbers))

    @cached_property
    def _escaped_in_quotes(self) -> re.Pattern[bytes]:
        doubled = hex_escape(self.quote) * 2
        return re.compile(self._escaped.pattern + b"|" + doubled if self.escape else doubled)


# A dialect compiles its patterns once, so it is worth keeping.
export_dialect_for = lru_cache(ExportDialect)
