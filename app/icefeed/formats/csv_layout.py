"""What the start of a CSV file shows: its dialect, and where the table begins."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from icefeed.errors import BrokenFile
from icefeed.formats.csv_dialect import LINE, LINE_END, Cells, Dialect, dialect_for
from icefeed.formats.csv_header import Names, is_all_text
from icefeed.formats.plan import FormatOptions

HEAD_BYTES = 256 * 1024

_DELIMITERS = ",\t;|"
# Common in ordinary text too, so only a header that they split into known names counts.
_RARE_DELIMITERS = "\x01 :^~"
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"])"?[,;\t]*' + LINE_END, re.IGNORECASE)
_SAMPLED_ROWS = 50


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    start: int
    """The offset of the header, or else of the first row."""
    title_rows: int = 0


@dataclass(frozen=True)
class _Row:
    start: int
    text: bytes
    cells: Cells
    is_well_quoted: bool = True

    @property
    def filled(self) -> int:
        return sum(bool(cell and cell.strip()) for cell in self.cells)


def find_layout(head: bytes, options: FormatOptions, names: Names | None) -> Layout:
    is_whole = len(head) < HEAD_BYTES
    head += b"\n" * is_whole
    start, delimiter = 0, options.delimiter
    if sep := _SEP_LINE.match(head):
        start, delimiter = sep.end(), delimiter or sep[1].decode("latin-1")
    for _ in range(options.skip_rows or 0):
        line = LINE.match(head, start)
        if not (line or is_whole):
            raise BrokenFile("source.file.csv.skip_rows reaches past its first 256 KB; lower it")
        start = line.end() if line else start

    candidates = [
        _dialect(head, start, mark, options)
        for mark in delimiter or _DELIMITERS
        if mark in (",", delimiter)
        or (mark in _DELIMITERS and head.find(mark.encode(), start) >= 0)
    ]
    # Most files start with the very names that are sought, and need no further look.
    for dialect in candidates if names else ():
        first = next(_rows(head, start, dialect), None)
        if first and names and names.are_all(first.cells):
            return Layout(_escaped(head, dialect, options), first.start)
    if names and not delimiter:
        rare = (_dialect(head, start, mark, options) for mark in _RARE_DELIMITERS)
        candidates += [d for d in rare if _names_in_first_row(head, start, d, names) > 1]

    samples = {d: list(islice(_rows(head, start, d), _SAMPLED_ROWS)) for d in candidates}
    dialect = max(samples, key=lambda candidate: _merit(samples[candidate], candidate, names))
    rows = samples[dialect]
    may_have_title = options.skip_rows is None and options.header is not False
    titles = _title_rows(rows, names, options) if may_have_title else 0
    if titles:
        dialect = _dialect(head, rows[titles].start, dialect.delimiter, options)
    return Layout(_escaped(head, dialect, options), rows[titles].start if rows else start, titles)


def is_shown_by(header: bytes, dialect: Dialect, names: Names) -> bool:
    """Whether `find_layout` gives that delimiter and padding whatever rows follow the header."""
    mark = dialect.delimiter.encode("latin-1")
    is_usual = dialect.delimiter in _DELIMITERS and (mark == b"," or mark in header)
    return is_usual and mark + b" " not in header and names.are_all(dialect.cells(header))


def _dialect(head: bytes, start: int, delimiter: str, options: FormatOptions) -> Dialect:
    quote = '"' if options.quote is None else options.quote
    escape = "" if options.escape == quote else options.escape or ""
    dialect = dialect_for(delimiter, quote, escape, options.comment or "", False)
    lines = [row.text for row in islice(_rows(head, start, dialect), 2)]
    mark = re.escape(delimiter.encode("latin-1"))
    if options.quote is None and lines and re.fullmatch(rb"'[^']*'(%s ?'[^']*')+" % mark, lines[0]):
        quote = "'"
    is_padded = (
        delimiter != " "
        and len(lines) == 2
        and all(re.search(mark + b" ", line) for line in lines)
        and not re.search(rb"[^ ]%s[^ ]" % mark, lines[0])
    )
    return dialect_for(delimiter, quote, escape, dialect.comment, is_padded)


def _escaped(head: bytes, dialect: Dialect, options: FormatOptions) -> Dialect:
    """Spark writes a backslash before a quote. That counts if the text then reads better."""
    if (
        options.escape is not None
        or not dialect.quote
        or b"\\" + dialect.quote.encode() not in head
    ):
        return dialect
    backslash = replace(dialect, escape="\\")
    faults = [
        sum(not row.is_well_quoted for row in _rows(head, 0, d)) for d in (backslash, dialect)
    ]
    return backslash if faults[0] < faults[1] else dialect


def _rows(head: bytes, position: int, dialect: Dialect) -> Iterator[_Row]:
    """Without blank rows and comments."""
    comment = dialect.comment.encode()
    while line := LINE.match(head, position):
        is_comment = bool(comment) and line[1].startswith(comment)
        record = None if is_comment else dialect.record.match(head, position)
        if record:
            row = _Row(position, record[1], dialect.cells(record[1]))
        else:
            row = _Row(position, line[1], [line[1]], is_well_quoted=False)
        if row.filled and not is_comment:
            yield row
        position = (record or line).end()


def _names_in_first_row(head: bytes, start: int, dialect: Dialect, names: Names) -> int:
    first = next(_rows(head, start, dialect), None)
    return names.count(first.cells) if first else 0


def _merit(rows: list[_Row], dialect: Dialect, names: Names | None) -> tuple[object, ...]:
    """On a tie the comma loses, since it also stands in numbers and in text."""
    width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (0, 0)
    named = max((names.count(row.cells) for row in rows), default=0) if names else 0
    is_comma = dialect.delimiter == ","
    if width < 2:
        return named, bool(names and width in names.widths), 0, is_comma
    return named, bool(names and width in names.widths), count / len(rows), not is_comma, width


def _title_rows(rows: list[_Row], names: Names | None, options: FormatOptions) -> int:
    """A title has fewer cells than the header below it, which must be unmistakable."""
    width = max(Counter(row.filled for row in rows).most_common(1), default=(0, 0))[0]
    for index, row in enumerate(rows):
        if names:
            count = names.count(row.cells)
            is_header = names.are_all(row.cells) or (options.header is True and count > 1)
        else:
            is_header = row.filled >= width and is_all_text(row.cells)
        if is_header:
            most_cells = row.filled - 1 if names else max(row.filled // 2, 1)
            fits = all(t.filled <= most_cells and (names or t.cells[0]) for t in rows[:index])
            return index if fits and row.filled > 1 else 0
    return 0
