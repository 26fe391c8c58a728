"""Which rows of a sheet are data, and which are its title, header, totals or trailer."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from icefeed.errors import BrokenFile
from icefeed.formats.csv.header import Names
from icefeed.formats.csv.layout import find_layout
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, Findings, FormatOptions
from icefeed.formats.workbooks.book import DeclaredTable, Row, row_of
from icefeed.formats.workbooks.values import Value
from icefeed.logs import counted
from icefeed.schema.text import shown
from icefeed.schema.typed import float_text

_TOP_ROWS = 1100
_TOP_SIZE = 4_000_000
"""In characters and cells."""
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
    header: Row | None
    start: int
    """How many of the top rows are title or header."""
    left: int
    """How many empty columns make a margin."""
    width: int
    table: DeclaredTable | None = None
    """The one that the whole header belongs to."""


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
    """A row's cells as names. One may be wrapped over several lines."""
    return [" ".join(_shown_text(cell).split()).encode(errors="replace") or None for cell in cells]


def sheet_layout(
    top: list[Row],
    tables: Sequence[DeclaredTable],
    options: FormatOptions,
    known: Names | None,
    found: Findings,
) -> SheetLayout | None:
    """Finds the header by a table that the sheet declares, or else as in CSV. None without rows."""
    if not top:
        return None
    layout = None
    if tables and options.header is not False and options.skip_rows is None:
        layout = _by_table(top, tables, options, known)
    layout = layout or _as_in_csv(top, options, known)
    if title := top[: layout.start - 1 if layout.header else layout.start]:
        text = " ".join(_row_text(row) for row in title)
        found.note(NoteKind.TITLE, f"{counted(len(title), 'row')}, {shown(text, 2000)}")
    return layout


def without_trailer(rows: Iterator[Row], trailer: str, found: Findings) -> Iterator[Row]:
    last: deque[Row] = deque()
    for row in rows:
        last.append(row)
        if len(last) > _MOST_FOOTER_ROWS:
            yield last.popleft()
    texts = [_row_text(row) for row in last]
    ends = [at for at, text in enumerate(texts) if re.match(trailer, text)]
    if not ends:
        raise BrokenFile("none of its last rows matches source.file.csv.trailer; check both")
    found.note(NoteKind.TRAILER, shown("\n".join(texts[ends[-1] :]), 1000))
    yield from list(last)[: ends[-1]]


def data_rows(
    rows: Iterable[Row],
    layout: SheetLayout,
    tables: Sequence[DeclaredTable],
    options: FormatOptions,
    found: Findings,
) -> Iterator[Row]:
    """Yields the rows below the header, without the totals that a table declares.

    A row that only seems to be no data gets a refusal.
    """
    rows = _noting_gaps(rows, layout.header, found)
    if with_totals := [table for table in tables if table.totals]:
        rows = _without_totals(rows, with_totals, found)
    if layout.table:
        rows = _within_table(rows, layout)
    end = len(layout.header.cells) if layout.header else layout.left + layout.width
    for row in rows:
        if row.seems_a_total and not row.refusal and options.trailer != "":
            yield row._replace(refusal=_SEEMS_A_TOTAL)
        elif row.blanks:
            yield row._replace(cells=[*row.cells, *row.blanks[: max(end - len(row.cells), 0)]])
        else:
            yield row


def _by_table(
    top: list[Row], tables: Sequence[DeclaredTable], options: FormatOptions, known: Names | None
) -> SheetLayout | None:
    """Returns the layout that the sheet's first table gives, or None if the data lies elsewhere."""
    table = tables[0]
    above = [row for row in top if row.line < table.lines.start]
    if len(above) == len(top) or top[len(above)].line != table.lines.start:
        return None
    if any(other.lines.start in table.lines for other in tables[1:]):
        return None
    first = top[len(above)]
    is_alone = _columns_of(first) <= set(table.columns)
    if not table.has_header:
        return _without_header(top, above, options, known) if is_alone else None
    if known and not options.by_position:
        count = known.count(header_cells(first.cells))
        if not count or any(known.count(header_cells(row.cells)) >= count for row in above):
            return None
        has_rows_above = any(_filled(row) >= max(_filled(first), 3) for row in above[-3:-1])
        if has_rows_above or len(above) > _MOST_ROWS_ABOVE_A_TABLE:
            return None
    elif above and not _is_title_of(table, above, top, options, known):
        return None
    left, width = _extent([first], known)
    return SheetLayout(first, len(above) + 1, left, width, table if is_alone else None)


def _is_title_of(
    table: DeclaredTable,
    above: list[Row],
    top: list[Row],
    options: FormatOptions,
    known: Names | None,
) -> bool:
    """Whether the rows above a table are its title, and not data that goes on beside it.

    Raises if the sheet does not show which.
    """
    first = top[len(above)]
    going_on = (_columns_of(above[-1]) & _columns_of(first)).difference(table.columns)
    is_beside = bool(going_on) and above[-1].line + 1 == first.line
    is_short = sum(_filled(row) > 1 for row in above) < 2 and len(above) <= _MOST_ROWS_ABOVE_A_TABLE
    if is_short and not is_beside:
        return True
    guessed = _as_in_csv(top, options, known).start
    if is_beside and guessed <= len(above):
        return False
    if not is_beside and guessed == len(above) + 1:
        return True
    raise BrokenFile(
        f"the rows above its table {shown(table.name)} could be a title or data; set "
        f"source.file.csv.skip_rows to {first.line - 1} for a title, or to 0"
    )


def _without_header(
    top: list[Row], above: list[Row], options: FormatOptions, known: Names | None
) -> SheetLayout | None:
    """Returns the layout of a table that declares no header, unless the sheet has one after all."""
    first = top[len(above)]
    if options.header or (known and known.are_all(header_cells(first.cells))):
        return None
    if above and _as_in_csv(top, options, known).start <= len(above):
        return None
    return SheetLayout(None, len(above), *_extent(top[len(above) :], known))


def _as_in_csv(top: list[Row], options: FormatOptions, known: Names | None) -> SheetLayout:
    """Writes the rows as CSV, so that the title and the header are told by the same rules."""
    left, width = _extent(top, known)
    lines = []
    previous = top[0].line
    for row in top:
        if row.line > previous + 1:  # An empty row may set a title off.
            lines.append(b"")
        previous = row.line
        cells = row.cells[left : left + width]
        quoted = [
            b'"%s"' % name[:_LONGEST_PROBED_TEXT].replace(b'"', b"'")
            if name and type(cell) is str
            else name or b""
            for cell, name in zip(cells, header_cells(cells), strict=True)
        ]
        lines.append(b",".join(quoted + [b""] * (width - len(cells))) or b'""')
    head = b"\n".join(lines)[:_TOP_SIZE]
    as_csv = replace(options, delimiter=",", quote='"', escape="", comment=None, dialect=None)
    as_csv = replace(as_csv, skip_rows=None if options.skip_rows is None else 0)
    layout = find_layout(head, as_csv, known)
    if layout is None:
        return SheetLayout(None, 0, left, width)
    start = sum(map(bool, head[: layout.start].split(b"\n")))
    if layout.header:
        return SheetLayout(top[start - 1], start, left, width)
    return SheetLayout(None, 0, left, width)


def _extent(rows: list[Row], known: Names | None) -> tuple[int, int]:
    """The margin and the width of these rows. A stray cell past the limit has no say."""
    ends = [len(row.cells) for row in rows]
    end = max((end for end in ends if end <= MOST_COLUMNS), default=max(ends))
    if known and end in known.widths:  # The schema has fields for any empty columns at the left.
        return 0, end
    left = min(next(at for at, cell in enumerate(row.cells) if cell is not None) for row in rows)
    return left, end - left


def _noting_gaps(rows: Iterable[Row], header: Row | None, found: Findings) -> Iterator[Row]:
    expected = header.line + 1 if header else None
    count = 0
    first = 0
    for row in rows:
        if expected and row.line > expected:
            count += row.line - expected
            first = first or expected
        expected = row.line + 1
        yield row
    if count:
        found.note(NoteKind.EMPTY_ROWS, f"{count:,}, from line {first:,}")


def _without_totals(
    rows: Iterable[Row], tables: Sequence[DeclaredTable], found: Findings
) -> Iterator[Row]:
    for row in rows:
        spans = [table.columns for table in tables if row.line in table.totals]
        if not spans:
            yield row
            continue
        found.note(NoteKind.TOTAL, f"row {row.line:,}, {shown(_row_text(row), 200)}")
        # A longer table may stand beside the one that ends here.
        cells = [
            None if any(at in span for span in spans) else cell for at, cell in enumerate(row.cells)
        ]
        if rest := row_of(row.line, cells, row.characters, {}):
            yield rest


def _within_table(rows: Iterable[Row], layout: SheetLayout) -> Iterator[Row]:
    """Sets apart what stands below the declared table.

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
                f"it stands apart, below the table {shown(table.name)}; extend the table over it, "
                "or set source.file.csv.trailer to leave it out"
            )
            yield row._replace(refusal=refusal)


def _columns_of(row: Row) -> set[int]:
    return {at for at, cell in enumerate(row.cells) if cell is not None}


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count(None)


def _row_text(row: Row) -> str:
    return " ".join(_shown_text(cell) for cell in row.cells if cell is not None)


def _shown_text(cell: Value) -> str:
    if type(cell) is float:
        return float_text(float(f"{cell:.15g}"))
    if type(cell) is bool:
        return "true" if cell else "false"
    return str(cell or "")
