"""What the start of a CSV file shows: its dialect, its header, and where the rows begin.

What the header does not settle, only rows that would load do. So a bad row never changes how
another is read.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.encodings import is_text
from icefeed.formats.csv.conventions import loadable, with_nulls
from icefeed.formats.csv.dialect import LINE, LINE_END, STAND_IN, Cells, Dialect, dialect_for
from icefeed.formats.csv.exported_values import with_arrays
from icefeed.formats.csv.exports import MYSQL, POSTGRES, ExportDialect, export_dialect_for
from icefeed.formats.csv.header import (
    MISSING,
    NULL_WORDS,
    HeaderColumns,
    Names,
    by_name,
    by_position,
    heads_typed_columns,
    is_all_text,
    is_header,
    looks_like_names,
)
from icefeed.formats.csv.records import fault_of
from icefeed.formats.plan import FormatOptions
from icefeed.schema.text import shown
from icefeed.schema.types import STRING

HEAD_BYTES = 4 * 1024**2
_SAMPLED_BYTES = 256 * 1024
_DELIMITERS = ",\t;|"
# Common in ordinary text too, so only a header that they split into known names counts.
_RARE_DELIMITERS = "\x01 :^~"
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"])"?[,;\t]*' + LINE_END, re.IGNORECASE)
_SAMPLED_ROWS = 50
_MOST_TITLE_ROWS = 1000
# More rows that are as full as the header are a table of their own.
_MOST_FULL_TITLE_ROWS = 5


@dataclass(frozen=True)
class CsvLayout:
    dialect: Dialect
    columns: HeaderColumns
    width: int
    """How many cells a row may have. Those beyond the columns must be empty."""
    header: bytes | None
    start: int = 0
    """The offset of the first row."""
    title: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class _Row:
    start: int
    end: int
    text: bytes
    cells: Cells
    is_well_quoted: bool = True

    @property
    def filled(self) -> int:
        return sum(bool(cell and cell.strip()) for cell in self.cells)


def find_layout(head: bytes, options: FormatOptions, names: Names | None) -> CsvLayout | None:
    """None for a file without a row."""
    return _Head(head, options, names).layout()


def configured(options: FormatOptions, found: Dialect) -> Dialect:
    """`found`, wherever the config is silent."""
    if options.dialect:
        return _of_database(options, options.dialect, found)
    quote = found.quote if options.quote is None else options.quote
    escape = found.escape if options.escape is None else options.escape
    delimiter = STAND_IN if options.long_delimiter else options.delimiter or found.delimiter[0]
    marks = (delimiter, quote, "" if escape == quote else escape)
    return dialect_for(*marks, options.comment or "", found.is_padded)


def _of_database(options: FormatOptions, database: str, found: Dialect) -> Dialect:
    delimiter = STAND_IN if options.long_delimiter else options.delimiter
    comment = options.comment or ""
    if database == POSTGRES and options.quote:  # Only the csv format of COPY has quotes.
        escape = "" if options.escape in (None, options.quote) else options.escape
        return dialect_for(delimiter or ",", options.quote, escape or "", comment)
    quote = options.quote
    if quote is None:
        quote = found.quote if database == MYSQL and delimiter not in (None, "\t") else ""
    escape = "\\" if options.escape is None else options.escape
    escape = "" if escape == quote else escape
    return export_dialect_for(delimiter or "\t", quote, escape, comment, database=database)


def is_shown_by(layout: CsvLayout, names: Names) -> bool:
    """Whether the header gives this delimiter and padding whatever rows follow it."""
    dialect, header = layout.dialect, layout.header or b""
    mark = dialect.delimiter.encode("latin-1")
    is_usual = dialect.delimiter in _DELIMITERS and (mark == b"," or mark in header)
    return is_usual and mark + b" " not in header and names.are_all(dialect.cells(header))


class _Head:
    def __init__(self, head: bytes, options: FormatOptions, names: Names | None) -> None:
        self._is_whole = len(head) < HEAD_BYTES
        self._text = head + b"\n" * self._is_whole
        self._options = options
        self._names = names
        sep = None if options.dialect else _SEP_LINE.match(self._text)
        self._start = sep.end() if sep else 0
        self._given = options.delimiter or (sep[1].decode("latin-1") if sep else "")

    def layout(self) -> CsvLayout | None:
        options, names = self._options, self._names
        self._skip_rows()
        if options.dialect:
            return self._of_export()
        dialect, rows, titles = self._under_names() or self._without_names()
        if not rows:
            if options.has_only_rows and self._start < len(self._text) - 1:  # They are nulls.
                return self._for_rows(dialect, None, self._start)
            if self._is_whole or (names and options.header is False):
                return self._for_rows(dialect, None, self._start) if not self._is_whole else None
            raise BrokenFile(
                f"its first row does not end within 4 MB; check its quotes, or set "
                f"{options.header_key} to false"
            )
        first = rows[titles]
        if not first.is_well_quoted and options.header is not False:
            raise BrokenFile(f"in its first row, {fault_of(first.text, dialect).reason}")
        if not is_header(first.cells, names, options, [row.cells for row in rows[titles + 1 :]]):
            return self._for_rows(dialect, None, first.start)
        if options.quote is None and all(map(_in_single_quotes, first.cells)):
            dialect = replace(dialect, quote="'")
        layout = self._for_rows(dialect, first.text, first.end)
        return replace(layout, title=tuple(row.text for row in rows[:titles]))

    def _of_export(self) -> CsvLayout | None:
        """An export has no title and no padding, so only its header is in question."""
        options, names = self._options, self._names
        if self._start >= len(self._text) - self._is_whole:
            return None
        dialect = self._export_dialect()
        rows = self._first_records(dialect)
        if not rows and options.header is not False and not self._is_whole:
            raise BrokenFile(f"its first row does not end within 4 MB; set {options.header_key}")
        widths = Counter(len(row.cells) for row in rows)
        if widths.keys() == {1} and names and 1 not in names.widths:
            marks = (mark.encode() for mark in _DELIMITERS)
            if any(all(mark in row.text for row in rows) for mark in marks):
                raise BrokenFile(
                    "its rows have one cell each; set source.file.csv.delimiter, and csv.quote "
                    "for the csv format of COPY"
                )
        if rows and is_header(rows[0].cells, names, options, [row.cells for row in rows[1:]]):
            first = rows[0]
            if names and options.by_position:
                columns = by_position(len(first.cells), names)
            else:
                columns = by_name(first.cells, names)
            return CsvLayout(dialect, columns, len(columns.names), first.text, first.end)
        columns = by_position(max(widths, key=widths.__getitem__, default=1), names)
        return CsvLayout(dialect, columns, len(columns.names), None, self._start)

    def _export_dialect(self) -> Dialect:
        """MySQL's line end and its ENCLOSED BY are the user's to choose, so the rows show them."""
        options = self._options
        dialect = configured(options, Dialect(quote=""))
        if options.dialect != MYSQL:
            return dialect
        assert isinstance(dialect, ExportDialect)
        by_lf = replace(dialect, ends_with_lf=True)
        if options.quote is None and dialect.delimiter != "\t":
            rows = self._first_records(by_lf)
            cells = (cell for row in rows for cell in by_lf.written_cells(row.text))
            if _are_enclosed(cells):
                dialect = replace(dialect, quote='"')
                by_lf = replace(by_lf, quote='"')
        if b"\r\n" not in self._text:
            return by_lf
        rows = self._first_records(by_lf)
        if all(row.text.endswith(b"\r") or not row.is_well_quoted for row in rows):
            return dialect
        # Under CRLF, an LF in a value has no escape, so it seems to cut its row in two.
        by_crlf = self._first_records(dialect)
        return dialect if _share_of_odd_rows(by_crlf) < _share_of_odd_rows(rows) else by_lf

    def _first_records(self, dialect: Dialect) -> list[_Row]:
        return list(islice(self._rows(dialect, self._start), _SAMPLED_ROWS))

    def _skip_rows(self) -> None:
        for _ in range(self._options.skip_rows or 0):
            dialects = () if self._options.dialect else self._candidates()
            patterns = [LINE, *(dialect.record for dialect in dialects)]
            ends = [row.end() for p in patterns if (row := p.match(self._text, self._start))]
            if not (ends or self._is_whole):
                raise BrokenFile("source.file.csv.skip_rows reaches past its first 4 MB; lower it")
            self._start = max(ends, default=self._start)

    def _candidates(self, marks: str = _DELIMITERS) -> Iterator[Dialect]:
        start, end = self._start, self._start + _SAMPLED_BYTES
        for mark in self._given or marks:
            if self._given or mark == "," or self._text.find(mark.encode(), start, end) >= 0:
                yield configured(self._options, Dialect(mark))

    def _under_names(self) -> tuple[Dialect, list[_Row], int] | None:
        """The dialect, the rows down to a header that names fields, and the header's index."""
        names, options = self._names, self._options
        if names is None or options.header is False:
            return None
        firsts = []
        for dialect in self._candidates(_DELIMITERS + _RARE_DELIMITERS):
            for row in islice(self._rows(dialect, self._start), 1):
                count, is_usual = names.count(row.cells), dialect.delimiter in _DELIMITERS
                if count > (not is_usual and not self._given):
                    if names.are_all(row.cells):
                        return dialect, [row], 0
                    firsts.append((count, dialect, row))
        best = max(firsts, key=lambda first: first[0], default=None)
        for dialect in self._candidates() if options.skip_rows is None else ():
            rows = self._top_rows(dialect)
            for index, row in enumerate(rows):
                count = names.count(row.cells)
                if names.are_all(row.cells) or (options.header and count > 1):
                    if index and _has_title_above(rows, index) and count > (best[0] if best else 0):
                        return dialect, rows, index
                    break
        return best and (best[1], [best[2]], 0)

    def _without_names(self) -> tuple[Dialect, list[_Row], int]:
        options = self._options
        samples = {dialect: self._top_rows(dialect) for dialect in self._candidates()}
        dialect, *others = samples
        if others:
            dialect = max(samples, key=lambda one: self._merit(one, samples[one]))
        has_title = (
            options.by_position and options.header if self._names else options.header is not False
        )
        rows = samples[dialect]
        return (
            dialect,
            rows,
            self._title_rows(rows) if has_title and options.skip_rows is None else 0,
        )

    def _top_rows(self, dialect: Dialect) -> list[_Row]:
        """A few, after any number of `key,value` lines."""
        rows, wide = [], 0
        for row in islice(self._rows(dialect, self._start), _MOST_TITLE_ROWS):
            rows.append(row)
            wide += bool(wide) or row.filled > 2
            if wide >= _SAMPLED_ROWS:
                break
        return rows

    def _merit(self, dialect: Dialect, rows: list[_Row]) -> tuple[object, ...]:
        """On a tie the comma loses, since it also stands in numbers and in text."""
        width, count = Counter(len(row.cells) for row in rows).most_common(1)[0] if rows else (0, 0)
        is_comma = dialect.delimiter == ","
        if self._names and (loading := self._loading(rows, None)):
            return (
                (len(loading), is_comma)
                if self._names.widths == {1}
                else (len(loading), not is_comma)
            )
        return (0, 0, is_comma) if width < 2 else (0, count / len(rows), not is_comma, width)

    def _title_rows(self, rows: list[_Row]) -> int:
        """Counts the rows above a header that is not known by its names."""
        if self._options.has_only_rows:
            return 0
        count = self._rows_above_full_header(rows) or self._rows_above_typed_table(rows)
        if not count or self._is_data(rows[count], rows[count + 1 : count + 1 + _SAMPLED_ROWS]):
            return 0
        first = rows[0]
        is_as_full = len(first.cells) == len(rows[count].cells) == first.filled
        if count == 1 and is_as_full and is_all_text(first.cells):
            raise BrokenFile(
                f"its first row ({shown(first.text.decode(errors='replace'))}) could be a title "
                "or the header; set source.file.csv.skip_rows to the number of lines above the "
                "header, be it 0"
            )
        return count

    def _is_data(self, row: _Row, below: list[_Row]) -> bool:
        """Whether a row of words has only nulls where numbers and dates belong."""
        values = [self._without_missing(one.cells) for one in below]
        heads_with_nulls = heads_typed_columns(row.cells, values)
        if heads_with_nulls and not heads_typed_columns(self._without_missing(row.cells), values):
            return True
        fields = self._names.in_file if self._names else []
        has_types = any(field.type != STRING for field in fields)
        return has_types and is_all_text(row.cells) and bool(self._loading([row], None))

    def _rows_above_typed_table(self, rows: list[_Row]) -> int:
        """Counts the rows above the first that has names over columns of numbers or dates.

        They are a title if each is emptier than that row or has another number of cells, or if a
        blank line sets them off. Numbers alone are no title.
        """
        values = [self._without_missing(row.cells) for row in rows]
        for index, row in enumerate(rows):
            below = slice(index + 1, index + 1 + _SAMPLED_ROWS)
            if row.filled < 2 or not heads_typed_columns(values[index], values[below]):
                continue
            if row.filled >= max(one.filled for one in rows[below]):
                return index if index and _is_unlike_table(rows, index) else 0
        return 0

    def _without_missing(self, cells: Cells) -> Cells:
        words = self._options.null_values or ()
        texts = ((cell or b"").decode(errors="replace").strip() for cell in cells)
        return [
            None if text in words or MISSING.fullmatch(text) else cell
            for cell, text in zip(cells, texts, strict=True)
        ]

    def _rows_above_full_header(self, rows: list[_Row]) -> int:
        """A title is emptier than the header below it, which must be unmistakable."""
        below = [row.filled for row in rows[-_SAMPLED_ROWS:]]
        width = max(Counter(below).items(), key=lambda pair: pair[::-1], default=(0, 0))[0]
        fields = self._names.in_file if self._names else []
        for index, row in enumerate(rows):
            if row.filled >= (len(fields) or width):
                is_plain = looks_like_names(row.cells, fields)
                fits = all(
                    is_plain
                    or len(title.cells) < len(row.cells)
                    or (title.cells[0] and title.filled <= max(row.filled // 2, 1))
                    for title in rows[:index]
                )
                return index if fits and row.filled > 1 and is_all_text(row.cells) else 0
        return 0

    def _for_rows(self, dialect: Dialect, header: bytes | None, start: int) -> CsvLayout:
        options, names = self._options, self._names

        def columns_in(dialect: Dialect) -> HeaderColumns | None:
            is_named = header is not None and not (names and options.by_position)
            return by_name(dialect.cells(header or b""), names) if is_named else None

        def sample(dialect: Dialect, holding: bytes = b"") -> list[_Row]:
            rows = self._rows(dialect, start, start + _SAMPLED_BYTES)
            picked = (row for row in rows if holding in row.text and row.text != header)
            return list(islice(picked, _SAMPLED_ROWS))

        def loading(dialect: Dialect, holding: bytes = b"") -> list[_Row]:
            return self._loading(sample(dialect, holding), columns_in(dialect))

        rows, mark = sample(dialect), dialect.delimiter.encode("latin-1")
        padded = replace(dialect, is_padded=True)
        if (
            mark != b" "
            and not options.has_only_rows
            and any(mark + b" " in row.text for row in rows)
            and (header is None or mark + b" " in header)
        ):
            lines = [header] * bool(header) + [row.text for row in loading(padded)]
            dialect = padded if _are_padded(lines[:2], mark) else dialect
        single = replace(dialect, quote="'")
        may_be_single = options.quote is None and not options.has_only_rows
        if may_be_single and any(b"'" in row.text for row in rows):
            dialect = (
                single if _quote_text([*loading(single), *loading(dialect)], single) else dialect
            )
        escaped = b"\\" + dialect.quote.encode()
        if (
            options.escape is None
            and dialect.quote
            and self._text.find(escaped, start, start + _SAMPLED_BYTES) >= 0
        ):
            backslash = replace(dialect, escape="\\")  # As Spark writes.
            is_better = len(loading(backslash, escaped)) > len(loading(dialect, escaped))
            dialect = backslash if is_better else dialect
        dialect = configured(options, dialect)
        columns, widths = columns_in(dialect), {len(row.cells) for row in sample(dialect)}
        if columns is None or max(widths, default=0) > len(columns.names):
            is_in_doubt = len(widths) > 1 or columns or names
            widths = {len(row.cells) for row in loading(dialect)} if is_in_doubt else widths
        # Empty cells at the end are only idle if every row has them. Otherwise a stray delimiter
        # may have pushed the values along.
        width = min(widths, default=len(dialect.cells(header or b"")))
        columns = columns or by_position(width, names)
        return CsvLayout(
            dialect, columns, max(width if widths else 0, len(columns.names)), header, start
        )

    def _loading(self, rows: list[_Row], columns: HeaderColumns | None) -> list[_Row]:
        """Those that would load: under these columns, or else by position."""
        names = self._names
        rows = [r for r in rows if r.is_well_quoted and is_text(r.text)]
        if names is None and columns is None:
            usual = Counter(len(row.cells) for row in rows).most_common(1)
            return [row for row in rows if len(row.cells) == usual[0][0]]
        loading: set[int] = set()
        for width in {len(row.cells) for row in rows}:
            own = columns or by_position(width, names)
            fitting = [
                r for r in rows if len(r.cells) == width and not any(r.cells[len(own.names) :])
            ]
            if width >= own.fewest_cells and fitting:
                fields = own.fields(names.schema if names else None)
                texts = zip(
                    own.names, zip(*(row.cells for row in fitting), strict=True), strict=False
                )
                batch = pa.record_batch(
                    {name: pa.array(cells, pa.string()) for name, cells in texts}
                )
                batch = with_arrays(with_nulls(batch, fields, self._options), fields)
                can_load = loadable(batch, fields, self._options)
                loading.update(row.start for row in compress(fitting, can_load))
        return [row for row in rows if row.start in loading]

    def _rows(self, dialect: Dialect, position: int, end: int = HEAD_BYTES + 1) -> Iterator[_Row]:
        """Those that begin before `end`, without blank rows and comments."""
        head, comment = self._text, dialect.comment.encode()
        end = min(end, head.rfind(b"\n") + 1 or head.rfind(b"\r") + 1)
        while position < end and (line := LINE.match(head, position)):
            is_comment = bool(comment) and line[1].startswith(comment)
            record = None if is_comment else dialect.record.match(head, position)
            if record:
                row = _Row(position, record.end(), record[1], dialect.cells(record[1]))
            elif is_comment or self._is_whole or not dialect.unfinished.match(head, position):
                row = _Row(position, line.end(), line[1], [line[1]], is_well_quoted=False)
            else:
                return
            keeps_empty = dialect.is_export or self._options.has_only_rows
            if not is_comment and (row.filled or (keeps_empty and row.text)):
                yield row
            position = row.end


def _has_title_above(rows: list[_Row], index: int) -> bool:
    """Whether the rows above one that names the fields are a title."""
    header = rows[index]
    if all(above.filled < header.filled for above in rows[:index]):
        return True
    return header.filled > 1 and _is_unlike_table(rows, index)


def _is_unlike_table(rows: list[_Row], index: int) -> bool:
    """Whether the rows above a header start with text, and are set off or have another shape."""
    title = rows[:index]
    header = rows[index]
    below = rows[index + 1] if index + 1 < len(rows) else header
    # Where each row is followed by a blank line, that sets nothing off.
    is_set_off = (
        header.start - title[-1].end > max(below.start - header.end, 0)
        and index <= _MOST_FULL_TITLE_ROWS
    )
    is_other = all(
        one.filled < header.filled or len(one.cells) != len(header.cells) == len(below.cells)
        for one in title
    )
    starts_with_text = is_all_text([next(filter(None, title[0].cells), None)])
    return starts_with_text and (is_set_off or is_other)


def _share_of_odd_rows(rows: list[_Row]) -> float:
    """The share of the rows that lack the usual number of cells."""
    widths = Counter(len(row.cells) for row in rows if row.is_well_quoted)
    return 1 - max(widths.values(), default=0) / max(len(rows), 1)


def _are_enclosed(cells: Iterable[bytes]) -> bool:
    """Whether some cells open a quote, and none has one without an escape in its middle."""
    has_any = False
    for cell in cells:
        if b'"' in re.sub(rb"\\.", b"", cell, flags=re.DOTALL).rstrip(b"\r").strip(b'"'):
            return False
        has_any |= cell.startswith(b'"')
    return has_any


def _are_padded(lines: list[bytes | None], mark: bytes) -> bool:
    if len(lines) < 2 or not all(mark + b" " in (line or b"") for line in lines):
        return False
    return not re.search(rb"[^ ]%s[^ ]" % re.escape(mark), lines[0] or b"")


def _in_single_quotes(cell: bytes | None) -> bool:
    return bool(cell and re.fullmatch(rb" *'.*' *", cell, re.DOTALL))


def _quote_text(rows: Iterable[_Row], single: Dialect) -> bool:
    """Whether every cell of text, in every row, stands in single quotes."""
    mark = re.escape(single.delimiter.encode("latin-1"))
    quoted = re.compile(rb"(?:^|(?<=%s)) *'.*?' *(?=%s|\Z)" % (mark, mark), re.DOTALL)
    has_any = False
    for row in rows:
        rest, count = quoted.subn(b"", row.text)
        has_any |= bool(count)
        bare = (cell.strip() for cell in re.split(mark, rest))
        if any(c and c.decode() not in NULL_WORDS and is_all_text([c]) for c in bare):
            return False
    return has_any
