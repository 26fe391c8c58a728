"""Finds a CSV file's layout from its start: the dialect, the header, and where the rows begin.

Whatever the header leaves open is decided only by rows that would load. So a bad row never changes
how another is read.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from icefeed.errors import BrokenFile
from icefeed.formats.csv.dialect import LINE, LINE_END, STAND_IN, Dialect, cached_dialect
from icefeed.formats.csv.exports import MYSQL, POSTGRES, ExportDialect, cached_export_dialect
from icefeed.formats.csv.head import SAMPLED_BYTES, Body, Head, SampledRow
from icefeed.formats.csv.header import (
    HeaderColumns,
    SchemaNames,
    columns_by_name,
    columns_by_position,
    is_header,
)
from icefeed.formats.csv.quoting import is_in_single_quotes, refine_dialect, refine_mysql_dialect
from icefeed.formats.csv.records import unreadable_line_cause
from icefeed.formats.csv.titles import count_title_rows, has_title_above
from icefeed.formats.plan import FormatOptions

_USUAL_DELIMITERS = ",\t;|"
# These are common in ordinary text too, so they count only if they split a header into known names.
_RARE_DELIMITERS = "\x01 :^~"
# A first line such as `sep=;` tells Excel the delimiter.
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"])"?[,;\t]*' + LINE_END, re.IGNORECASE)


@dataclass(frozen=True)
class CsvLayout:
    """All that must be known of a CSV file to read its rows."""

    dialect: Dialect
    columns: HeaderColumns
    width: int
    """How many cells a row may have. Those beyond the columns must be empty."""
    header: bytes | None
    start: int = 0
    """The offset of the first data row."""
    title: tuple[bytes, ...] = ()
    """The rows above the header, which are not loaded."""


def find_layout(head: bytes, options: FormatOptions, names: SchemaNames | None) -> CsvLayout | None:
    """Returns the layout of the file that starts with `head`, or None if it has no row."""
    return _LayoutFinder(Head(head, options, names)).layout()


def is_decided_by_header(layout: CsvLayout, names: SchemaNames) -> bool:
    """Whether the header gives this delimiter and padding, whatever rows follow it."""
    header = layout.header or b""
    delimiter = layout.dialect.delimiter.encode("latin-1")
    return (
        layout.dialect.delimiter in _USUAL_DELIMITERS
        and (delimiter == b"," or delimiter in header)
        and delimiter + b" " not in header
        and names.match_row(layout.dialect.cells(header))
    )


def configured_dialect(options: FormatOptions, detected: Dialect) -> Dialect:
    """Returns the dialect that the config sets, with the detected one wherever it is silent."""
    if options.dialect:
        return _configured_export_dialect(options, options.dialect, detected)
    delimiter = STAND_IN if options.long_delimiter else options.delimiter
    quote = detected.quote if options.quote is None else options.quote
    escape = detected.escape if options.escape is None else options.escape
    return cached_dialect(
        delimiter=delimiter or detected.delimiter[0],
        quote=quote,
        escape="" if escape == quote else escape,
        comment=options.comment or "",
        is_padded=detected.is_padded,
    )


def _configured_export_dialect(options: FormatOptions, database: str, detected: Dialect) -> Dialect:
    delimiter = STAND_IN if options.long_delimiter else options.delimiter
    comment = options.comment or ""
    if database == POSTGRES and options.quote:  # Only the csv format of COPY has quotes.
        escape = "" if options.escape in (None, options.quote) else options.escape
        return cached_dialect(delimiter or ",", options.quote, escape or "", comment)
    quote = options.quote
    if quote is None:
        quote = detected.quote if database == MYSQL and delimiter not in (None, "\t") else ""
    escape = "\\" if options.escape is None else options.escape
    if escape == quote:
        escape = ""
    return cached_export_dialect(delimiter or "\t", quote, escape, comment, database=database)


@dataclass(frozen=True)
class _TableTop:
    """The first rows of a file, split by its likeliest delimiter."""

    dialect: Dialect
    rows: list[SampledRow]
    title_rows: int = 0
    """How many of the rows are a title. The next is the header, if there is one."""


class _LayoutFinder:
    def __init__(self, head: Head) -> None:
        self._head = head
        self._options = head.options
        self._names = head.names
        sep_line = None if self._options.dialect else _SEP_LINE.match(head.text)
        self._start = sep_line.end() if sep_line else 0
        self._given_delimiter = self._options.delimiter
        if sep_line and not self._given_delimiter:
            self._given_delimiter = sep_line[1].decode("latin-1")

    def layout(self) -> CsvLayout | None:
        options = self._options
        self._skip_rows()
        if options.dialect:
            return self._export_layout()
        top = self._top_by_field_names() or self._top_by_shape()
        dialect = top.dialect
        if not top.rows:
            return self._layout_without_sample(dialect)
        title = top.rows[: top.title_rows]
        first, *below = top.rows[top.title_rows :]
        if not first.is_well_quoted and options.header is not False:
            raise BrokenFile(
                f"in its first row, {unreadable_line_cause(first.text, dialect).reason}"
            )
        if not is_header(first.cells, self._names, options, [row.cells for row in below]):
            return self._layout_from_rows(dialect, header=None, start=first.start)
        if options.quote is None and all(map(is_in_single_quotes, first.cells)):
            dialect = replace(dialect, quote="'")
        layout = self._layout_from_rows(dialect, header=first.text, start=first.end)
        return replace(layout, title=tuple(row.text for row in title))

    def _skip_rows(self) -> None:
        """Moves the start past `csv.skip_rows` rows, each as long as any delimiter makes it."""
        for _ in range(self._options.skip_rows or 0):
            patterns = [LINE]
            if not self._options.dialect:
                patterns += [dialect.record for dialect in self._candidate_dialects()]
            matches = (pattern.match(self._head.text, self._start) for pattern in patterns)
            ends = [match.end() for match in matches if match]
            if not (ends or self._head.is_whole_file):
                raise BrokenFile("source.file.csv.skip_rows reaches past its first 4 MB; lower it")
            self._start = max(ends, default=self._start)

    def _candidate_dialects(self, delimiters: str = _USUAL_DELIMITERS) -> Iterator[Dialect]:
        """Yields a dialect for the given delimiter, or else for the comma and any that occur."""
        for delimiter in self._given_delimiter or delimiters:
            if self._given_delimiter or delimiter == "," or self._occurs(delimiter):
                yield configured_dialect(self._options, Dialect(delimiter))

    def _occurs(self, delimiter: str) -> bool:
        end = self._start + SAMPLED_BYTES
        return self._head.text.find(delimiter.encode(), self._start, end) >= 0

    def _top_by_field_names(self) -> _TableTop | None:
        """Finds the delimiter and the header by looking for a row that names the schema's fields.

        A first row that names only some of them is taken if no row below a title names more.
        """
        names = self._names
        if names is None or self._options.header is False:
            return None
        best = None
        best_count = 0
        for dialect in self._candidate_dialects(_USUAL_DELIMITERS + _RARE_DELIMITERS):
            first = next(self._head.rows(dialect, self._start), None)
            if first is None:
                continue
            count = names.count(first.cells)
            is_likely = self._given_delimiter or dialect.delimiter in _USUAL_DELIMITERS
            if count < (1 if is_likely else 2):
                continue
            if names.match_row(first.cells):
                return _TableTop(dialect, [first])
            if count > best_count:
                best = _TableTop(dialect, [first])
                best_count = count
        if self._options.skip_rows is not None:
            return best
        return self._top_with_title(names, count_to_beat=best_count) or best

    def _top_with_title(self, names: SchemaNames, count_to_beat: int) -> _TableTop | None:
        """Finds a header below a title that names more than `count_to_beat` fields."""
        for dialect in self._candidate_dialects():
            rows = self._head.top_rows(dialect, self._start)
            for index, row in enumerate(rows):
                count = names.count(row.cells)
                if names.match_row(row.cells) or (self._options.header and count > 1):
                    if index and has_title_above(rows, index) and count > count_to_beat:
                        return _TableTop(dialect, rows, title_rows=index)
                    break
        return None

    def _top_by_shape(self) -> _TableTop:
        """Finds the delimiter and the title from the shape of the rows, where no names help."""
        options = self._options
        samples = {
            dialect: self._head.top_rows(dialect, self._start)
            for dialect in self._candidate_dialects()
        }
        dialect, *rivals = samples
        if rivals:
            dialect = max(samples, key=lambda rival: self._delimiter_score(rival, samples[rival]))
        rows = samples[dialect]
        if self._names:
            may_have_title = bool(options.by_position and options.header)
        else:
            may_have_title = options.header is not False
        if may_have_title and options.skip_rows is None:
            return _TableTop(dialect, rows, count_title_rows(self._head, rows))
        return _TableTop(dialect, rows)

    def _delimiter_score(self, dialect: Dialect, rows: list[SampledRow]) -> tuple[float, ...]:
        """Ranks a delimiter by how many rows load with it, or else by how many are equally wide.

        On a tie the comma loses, since it also stands in numbers and in text. It wins only where
        the rows have a single column.
        """
        is_comma = dialect.delimiter == ","
        if self._names and (loadable := self._head.loadable_rows(rows)):
            wins_tie = is_comma if self._names.widths == {1} else not is_comma
            return (len(loadable), wins_tie)
        widths = Counter(len(row.cells) for row in rows)
        usual_width, count = widths.most_common(1)[0] if rows else (0, 0)
        if usual_width < 2:
            return (0, 0, is_comma)
        return (0, count / len(rows), not is_comma, usual_width)

    def _layout_without_sample(self, dialect: Dialect) -> CsvLayout | None:
        """Returns the layout of a file whose head has only blank rows, or one unfinished row."""
        options = self._options
        has_null_rows = options.has_only_rows and self._start < len(self._head.text) - 1
        if has_null_rows:
            return self._layout_from_rows(dialect, header=None, start=self._start)
        if self._head.is_whole_file:
            return None
        if self._names and options.header is False:
            return self._layout_from_rows(dialect, header=None, start=self._start)
        raise BrokenFile(
            f"its first row does not end within 4 MB; check its quotes, or set "
            f"{options.header_key} to false"
        )

    def _layout_from_rows(self, dialect: Dialect, header: bytes | None, start: int) -> CsvLayout:
        """Completes the layout from the data rows, which show their quoting and their width."""
        body = Body(self._head, header, start)
        dialect = configured_dialect(self._options, refine_dialect(body, dialect))
        columns = body.named_columns(dialect)
        widths = {len(row.cells) for row in body.sample(dialect)}
        is_width_open = columns is None or max(widths, default=0) > len(columns.names)
        can_tell_bad_rows = len(widths) > 1 or columns or self._names
        if is_width_open and can_tell_bad_rows:
            widths = {len(row.cells) for row in body.loadable_sample(dialect)}
        # Empty cells at the end are only harmless if every row has them. Otherwise a stray
        # delimiter may have pushed the values along.
        narrowest = min(widths, default=len(dialect.cells(header or b"")))
        columns = columns or columns_by_position(narrowest, self._names)
        width = max(narrowest, len(columns.names)) if widths else len(columns.names)
        return CsvLayout(dialect, columns, width, header, start)

    def _export_layout(self) -> CsvLayout | None:
        """Returns the layout of a database's export, which has neither a title nor padding."""
        options = self._options
        names = self._names
        if self._start >= self._head.size:
            return None
        dialect = configured_dialect(options, Dialect(quote=""))
        if options.dialect == MYSQL:
            assert isinstance(dialect, ExportDialect)
            dialect = refine_mysql_dialect(self._head, dialect, self._start)
        rows = self._head.first_rows(dialect, self._start)
        if not rows and options.header is not False and not self._head.is_whole_file:
            raise BrokenFile(f"its first row does not end within 4 MB; set {options.header_key}")
        widths = Counter(len(row.cells) for row in rows)
        if widths.keys() == {1} and names and 1 not in names.widths:
            _check_for_other_delimiter(rows)
        if rows and is_header(rows[0].cells, names, options, [row.cells for row in rows[1:]]):
            header = rows[0]
            if names and options.by_position:
                columns = columns_by_position(len(header.cells), names)
            else:
                columns = columns_by_name(header.cells, names)
            return CsvLayout(dialect, columns, len(columns.names), header.text, start=header.end)
        usual_width = max(widths, key=widths.__getitem__, default=1)
        columns = columns_by_position(usual_width, names)
        return CsvLayout(dialect, columns, len(columns.names), header=None, start=self._start)


def _check_for_other_delimiter(rows: list[SampledRow]) -> None:
    """Raises if the rows of an export, which were not split, all hold one usual delimiter."""
    for delimiter in _USUAL_DELIMITERS:
        if all(delimiter.encode() in row.text for row in rows):
            raise BrokenFile(
                "its rows have one cell each; set source.file.csv.delimiter, and csv.quote "
                "for the csv format of COPY"
            )
