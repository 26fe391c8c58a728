"""Detects the parts of a dialect that only the rows show: padding, quotes and escapes."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from icefeed.formats.csv.dialect import Dialect
from icefeed.formats.csv.exports import ExportDialect
from icefeed.formats.csv.head import SAMPLED_BYTES, Body, Head, SampledRow
from icefeed.formats.csv.header import NULL_WORDS, is_all_text


def refine_dialect(body: Body, dialect: Dialect) -> Dialect:
    """Adds padding, single quotes and backslash escapes to a dialect, where the rows use them."""
    options = body.head.options
    rows = body.sample(dialect)
    if not options.has_only_rows:
        if _is_padded(body, dialect, rows):
            dialect = replace(dialect, is_padded=True)
        if options.quote is None and _has_single_quotes(body, dialect, rows):
            dialect = replace(dialect, quote="'")
    if options.escape is None and _escapes_quotes_by_backslash(body, dialect):
        dialect = replace(dialect, escape="\\")
    return dialect


def is_in_single_quotes(cell: bytes | None) -> bool:
    return bool(cell and re.fullmatch(rb" *'.*' *", cell, re.DOTALL))


def _is_padded(body: Body, dialect: Dialect, rows: list[SampledRow]) -> bool:
    """Whether the first two lines have a space after a delimiter, and the first at every one.

    The lines that count are the header and the rows that would load.
    """
    delimiter = dialect.delimiter.encode("latin-1")
    spaced = delimiter + b" "
    if delimiter == b" " or not any(spaced in row.text for row in rows):
        return False
    if body.header is not None and spaced not in body.header:
        return False
    lines = [row.text for row in body.loadable_sample(replace(dialect, is_padded=True))]
    if body.header:
        lines.insert(0, body.header)
    if len(lines) < 2 or spaced not in lines[0] or spaced not in lines[1]:
        return False
    return not re.search(rb"[^ ]%s[^ ]" % re.escape(delimiter), lines[0])


def _has_single_quotes(body: Body, dialect: Dialect, rows: list[SampledRow]) -> bool:
    """Whether every cell of text stands in single quotes, in every row that would load."""
    if not any(b"'" in row.text for row in rows):
        return False
    loadable = body.loadable_sample(replace(dialect, quote="'")) + body.loadable_sample(dialect)
    delimiter = re.escape(dialect.delimiter.encode("latin-1"))
    quoted_cell = re.compile(rb"(?:^|(?<=%s)) *'.*?' *(?=%s|\Z)" % (delimiter, delimiter), re.S)
    has_quoted_cell = False
    for row in loadable:
        rest, count = quoted_cell.subn(b"", row.text)
        if count:
            has_quoted_cell = True
        unquoted = (cell.strip() for cell in re.split(delimiter, rest))
        if any(map(_is_text_value, unquoted)):
            return False
    return has_quoted_cell


def _is_text_value(cell: bytes) -> bool:
    return bool(cell) and cell.decode() not in NULL_WORDS and is_all_text([cell])


def _escapes_quotes_by_backslash(body: Body, dialect: Dialect) -> bool:
    """Whether more rows load if a backslash escapes a quote, as in the CSV that Spark writes."""
    escaped_quote = b"\\" + dialect.quote.encode()
    sampled_end = body.start + SAMPLED_BYTES
    if not dialect.quote or body.head.text.find(escaped_quote, body.start, sampled_end) < 0:
        return False
    with_escapes = body.loadable_sample(replace(dialect, escape="\\"), containing=escaped_quote)
    without_escapes = body.loadable_sample(dialect, containing=escaped_quote)
    return len(with_escapes) > len(without_escapes)


def refine_mysql_dialect(head: Head, dialect: ExportDialect, start: int) -> ExportDialect:
    """Detects the ENCLOSED BY and the line end of a MySQL export, which its user has chosen."""
    if head.options.quote is None and dialect.delimiter != "\t":
        unquoted = replace(dialect, ends_with_lf=True)
        rows = head.first_rows(unquoted, start)
        if _are_enclosed(cell for row in rows for cell in unquoted.raw_cells(row.text)):
            dialect = replace(dialect, quote='"')
    with_lf = replace(dialect, ends_with_lf=True)
    if b"\r\n" not in head.text:
        return with_lf
    rows_by_lf = head.first_rows(with_lf, start)
    if all(row.text.endswith(b"\r") or not row.is_well_quoted for row in rows_by_lf):
        return dialect
    # Under CRLF, an LF in a value has no escape, so it seems to cut its row in two.
    rows_by_crlf = head.first_rows(dialect, start)
    return dialect if _share_of_odd_rows(rows_by_crlf) < _share_of_odd_rows(rows_by_lf) else with_lf


def _are_enclosed(cells: Iterable[bytes]) -> bool:
    """Whether some cells start with a quote, and none has an unescaped quote in its middle."""
    has_quoted_cell = False
    for cell in cells:
        without_escapes = re.sub(rb"\\.", b"", cell, flags=re.DOTALL)
        if b'"' in without_escapes.rstrip(b"\r").strip(b'"'):
            return False
        has_quoted_cell |= cell.startswith(b'"')
    return has_quoted_cell


def _share_of_odd_rows(rows: list[SampledRow]) -> float:
    """Returns the share of the rows that lack the usual number of cells."""
    widths = Counter(len(row.cells) for row in rows if row.is_well_quoted)
    return 1 - max(widths.values(), default=0) / max(len(rows), 1)
