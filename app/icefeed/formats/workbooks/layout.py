"""Finds which rows of a sheet are data, and which are its title, header, totals or trailer."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from icefeed.errors import BrokenFile
from icefeed.formats.csv.header import SchemaNames
from icefeed.formats.csv.layout import find_layout
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, Findings, FormatOptions
from icefeed.formats.workbooks.book import DeclaredTable, Row, trimmed_row
from icefeed.formats.workbooks.values import Value
from icefeed.logs import counted
from icefeed.schema.causes import quote_content
from icefeed.schema.typed import float_text

_TOP_ROWS = 1100
_TOP_SIZE = 4_000_000
"""The most characters and cells, counted together, in the rows that are searched for a header."""
_LONGEST_PROBED_TEXT = 1000
_MOST_FOOTER_ROWS = 10
_MOST_ROWS_ABOVE_A_TABLE = 20
_SEEMS_A_TOTAL = (
    "it seems to be a total, as its formula sums the rows above; if it ends the sheet, set "
    'source.file.csv.trailer to a pattern for it. If it is data, set that to "" and run '
    "`icefeed rebuild`"
)


@dataclass(frozen=True)
class SheetLayout:
    """Where in a sheet the data lies."""

    header: Row | None
    start: int
    """How many of the top rows are title or header."""
    left: int
    """How many empty columns make a margin at the left."""
    width: int
    table: DeclaredTable | None = None
    """The declared table that the whole header belongs to, if there is one."""


def top_rows(rows: Iterator[Row]) -> list[Row]:
    """Takes enough rows from the start of a sheet to find its header in."""
    top = []
    size = 0
    for row in rows:
        top.append(row)
        size += row.characters + len(row.cells)
        if len(top) == _TOP_ROWS or size > _TOP_SIZE:
            break
    return top


def header_cells(cells: Sequence[Value]) -> list[bytes | None]:
    """Returns a row's cells as names. One that is wrapped over several lines is joined."""
    return [
        " ".join(_displayed_text(cell).split()).encode(errors="replace") or None for cell in cells
    ]


def sheet_layout(
    top: list[Row],
    tables: Sequence[DeclaredTable],
    options: FormatOptions,
    names: SchemaNames | None,
    findings: Findings,
) -> SheetLayout | None:
    """Finds the header by a table that the sheet declares, or else as in CSV, and notes a title.

    Returns None if the sheet has no rows.
    """
    if not top:
        return None
    layout = None
    if tables and options.header is not False and options.skip_rows is None:
        layout = _layout_by_table(top, tables, options, names)
    layout = layout or _layout_as_in_csv(top, options, names)
    title = top[: layout.start - 1] if layout.header else top[: layout.start]
    if title:
        text = " ".join(_row_text(row) for row in title)
        findings.note(NoteKind.TITLE, f"{counted(len(title), 'row')}, {quote_content(text, 2000)}")
    return layout


def without_trailer(rows: Iterator[Row], trailer: str, findings: Findings) -> Iterator[Row]:
    """Passes the rows on, without the trailer and those below it. Raises if there is none."""
    last_rows: deque[Row] = deque()
    for row in rows:
        last_rows.append(row)
        if len(last_rows) > _MOST_FOOTER_ROWS:
            yield last_rows.popleft()
    texts = [_row_text(row) for row in last_rows]
    matching = [index for index, text in enumerate(texts) if re.match(trailer, text)]
    if not matching:
        raise BrokenFile("none of its last rows matches source.file.csv.trailer; check both")
    trailer_index = matching[-1]
    findings.note(NoteKind.TRAILER, quote_content("\n".join(texts[trailer_index:]), 1000))
    yield from list(last_rows)[:trailer_index]


def data_rows(
    rows: Iterable[Row],
    layout: SheetLayout,
    tables: Sequence[DeclaredTable],
    options: FormatOptions,
    findings: Findings,
) -> Iterator[Row]:
    """Yields the rows below the header, without the totals that a table declares.

    A row that only seems to be no data gets a refusal.
    """
    rows = _noting_gaps(rows, layout.header, findings)
    tables_with_totals = [table for table in tables if table.totals]
    if tables_with_totals:
        rows = _without_totals(rows, tables_with_totals, findings)
    if layout.table:
        rows = _refusing_rows_below_table(rows, layout)
    end = len(layout.header.cells) if layout.header else layout.left + layout.width
    for row in rows:
        if row.seems_a_total and not row.refusal and options.trailer != "":
            yield row._replace(refusal=_SEEMS_A_TOTAL)
        elif row.trailing_blanks:  # Within the columns, white space is a value.
            blanks = row.trailing_blanks[: max(end - len(row.cells), 0)]
            yield row._replace(cells=[*row.cells, *blanks])
        else:
            yield row


def _layout_by_table(
    top: list[Row],
    tables: Sequence[DeclaredTable],
    options: FormatOptions,
    names: SchemaNames | None,
) -> SheetLayout | None:
    """Returns the layout that the sheet's first table gives, or None if the data lies elsewhere."""
    table = tables[0]
    above = [row for row in top if row.line < table.lines.start]
    if len(above) == len(top) or top[len(above)].line != table.lines.start:
        return None
    if any(other.lines.start in table.lines for other in tables[1:]):
        return None
    first = top[len(above)]
    is_alone_in_row = _filled_columns(first) <= set(table.columns)
    if not table.has_header:
        return _layout_without_header(top, above, options, names) if is_alone_in_row else None
    if names and not options.by_position:
        if not _is_header_by_names(first, above, names):
            return None
    elif above and not _is_title_of(table, above, top, options, names):
        return None
    left, width = _margin_and_width([first], names)
    return SheetLayout(
        header=first,
        start=len(above) + 1,
        left=left,
        width=width,
        table=table if is_alone_in_row else None,
    )


def _is_header_by_names(row: Row, above: list[Row], names: SchemaNames) -> bool:
    """Whether a row names more fields than any above it, and those are not data themselves."""
    count = names.count(header_cells(row.cells))
    if not count or any(names.count(header_cells(upper.cells)) >= count for upper in above):
        return False
    full_count = max(_filled_count(row), 3)
    has_data_above = any(_filled_count(upper) >= full_count for upper in above[-3:-1])
    return not has_data_above and len(above) <= _MOST_ROWS_ABOVE_A_TABLE


def _is_title_of(
    table: DeclaredTable,
    above: list[Row],
    top: list[Row],
    options: FormatOptions,
    names: SchemaNames | None,
) -> bool:
    """Whether the rows above a table are its title, and not data that goes on beside it.

    Raises if the sheet does not show which.
    """
    first = top[len(above)]
    shared_columns = _filled_columns(above[-1]) & _filled_columns(first)
    is_adjacent = above[-1].line + 1 == first.line
    goes_on_beside = is_adjacent and bool(shared_columns.difference(table.columns))
    wide_rows = sum(_filled_count(row) > 1 for row in above)
    is_short = wide_rows < 2 and len(above) <= _MOST_ROWS_ABOVE_A_TABLE
    if is_short and not goes_on_beside:
        return True
    guessed_start = _layout_as_in_csv(top, options, names).start
    if goes_on_beside and guessed_start <= len(above):
        return False
    if not goes_on_beside and guessed_start == len(above) + 1:
        return True
    raise BrokenFile(
        f"the rows above its table {quote_content(table.name)} could be a title or data; set "
        f"source.file.csv.skip_rows to {first.line - 1} for a title, or to 0"
    )


def _layout_without_header(
    top: list[Row], above: list[Row], options: FormatOptions, names: SchemaNames | None
) -> SheetLayout | None:
    """Returns the layout of a table that declares no header, unless the sheet has one after all."""
    first = top[len(above)]
    if options.header or (names and names.match_row(header_cells(first.cells))):
        return None
    if above and _layout_as_in_csv(top, options, names).start <= len(above):
        return None
    left, width = _margin_and_width(top[len(above) :], names)
    return SheetLayout(header=None, start=len(above), left=left, width=width)


def _layout_as_in_csv(
    top: list[Row], options: FormatOptions, names: SchemaNames | None
) -> SheetLayout:
    """Finds the title and the header by the rules for CSV, to which the rows are converted."""
    left, width = _margin_and_width(top, names)
    head = _as_csv(top, left, width)[:_TOP_SIZE]
    csv_options = replace(
        options,
        delimiter=",",
        quote='"',
        escape="",
        comment=None,
        dialect=None,
        skip_rows=None if options.skip_rows is None else 0,  # They are skipped already.
    )
    layout = find_layout(head, csv_options, names)
    if layout is None or not layout.header:
        return SheetLayout(header=None, start=0, left=left, width=width)
    start = sum(1 for line in head[: layout.start].split(b"\n") if line)
    return SheetLayout(header=top[start - 1], start=start, left=left, width=width)


def _as_csv(rows: list[Row], left: int, width: int) -> bytes:
    """Writes each row as one line, with a blank line for each gap, which may set a title off."""
    lines = []
    previous_line = rows[0].line
    for row in rows:
        if row.line > previous_line + 1:
            lines.append(b"")
        previous_line = row.line
        cells = row.cells[left : left + width]
        texts = []
        for cell, text in zip(cells, header_cells(cells), strict=True):
            if text and type(cell) is str:
                text = b'"%s"' % text[:_LONGEST_PROBED_TEXT].replace(b'"', b"'")
            texts.append(text or b"")
        texts += [b""] * (width - len(cells))
        lines.append(b",".join(texts) or b'""')
    return b"\n".join(lines)


def _margin_and_width(rows: list[Row], names: SchemaNames | None) -> tuple[int, int]:
    """Counts the empty columns left of these rows, and the columns that the rows span.

    A row with a stray cell beyond MOST_COLUMNS has no say in the width.
    """
    ends = [len(row.cells) for row in rows]
    end = max((end for end in ends if end <= MOST_COLUMNS), default=max(ends))
    if names and end in names.widths:  # The schema has fields for any empty columns at the left.
        return 0, end
    left = min(_first_filled_column(row) for row in rows)
    return left, end - left


def _noting_gaps(rows: Iterable[Row], header: Row | None, findings: Findings) -> Iterator[Row]:
    """Passes the rows on, and at their end notes how many empty ones lay between them."""
    expected_line = header.line + 1 if header else None
    empty_count = 0
    first_empty_line = 0
    for row in rows:
        if expected_line and row.line > expected_line:
            empty_count += row.line - expected_line
            first_empty_line = first_empty_line or expected_line
        expected_line = row.line + 1
        yield row
    if empty_count:
        findings.note(NoteKind.EMPTY_ROWS, f"{empty_count:,}, from line {first_empty_line:,}")


def _without_totals(
    rows: Iterable[Row], tables: Sequence[DeclaredTable], findings: Findings
) -> Iterator[Row]:
    """Drops the cells of the tables' totals rows, and notes them."""
    for row in rows:
        spans = [table.columns for table in tables if row.line in table.totals]
        if not spans:
            yield row
            continue
        findings.note(NoteKind.TOTAL, f"row {row.line:,}, {quote_content(_row_text(row), 200)}")
        # A longer table may stand beside the one that ends here.
        cells = [
            None if any(column in span for span in spans) else cell
            for column, cell in enumerate(row.cells)
        ]
        if rest := trimmed_row(row.line, cells, row.characters, formulas={}):
            yield rest


def _refusing_rows_below_table(rows: Iterable[Row], layout: SheetLayout) -> Iterator[Row]:
    """Gives a refusal to the rows that stand apart below the declared table.

    Rows that go on without a gap are data, since libraries append without extending the range. So
    are those under a repeat of the header.
    """
    assert layout.table
    assert layout.header
    table = layout.table
    next_line = None if table.totals else table.lines.stop
    for row in rows:
        if row.line in table.lines:
            yield row
        elif row.cells == layout.header.cells or row.line == next_line:
            next_line = row.line + 1
            yield row
        else:
            refusal = (
                f"it stands apart, below the table {quote_content(table.name)}; extend the table "
                "over it, or set source.file.csv.trailer to leave it out"
            )
            yield row._replace(refusal=refusal)


def _filled_columns(row: Row) -> set[int]:
    return {column for column, cell in enumerate(row.cells) if cell is not None}


def _first_filled_column(row: Row) -> int:
    return next(column for column, cell in enumerate(row.cells) if cell is not None)


def _filled_count(row: Row) -> int:
    return len(row.cells) - row.cells.count(None)


def _row_text(row: Row) -> str:
    return " ".join(_displayed_text(cell) for cell in row.cells if cell is not None)


def _displayed_text(cell: Value) -> str:
    """Returns a cell as a spreadsheet displays it: a number has 15 digits at most."""
    if type(cell) is float:
        return float_text(float(f"{cell:.15g}"))
    if type(cell) is bool:
        return "true" if cell else "false"
    return str(cell or "")
