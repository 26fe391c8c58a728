"""Opens a workbook, and chooses the sheets that are to load."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any
from zipfile import ZipFile

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.encodings import OLD_OFFICE
from icefeed.formats.csv.header import SchemaNames
from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.plan import Findings
from icefeed.formats.typed_files import unreadable_as
from icefeed.formats.workbooks.book import Book, Sheet
from icefeed.formats.workbooks.layout import header_cells, top_rows
from icefeed.formats.workbooks.ods import MANIFEST, OdsBook
from icefeed.formats.workbooks.package import Package
from icefeed.formats.workbooks.xlsx import XlsxBook
from icefeed.schema.causes import quote_content
from icefeed.schema.types import fold_name

_POSITION = re.compile(r"[1-9][0-9]{0,3}")
_MOST_NAMED = 10
_MOST_TITLE_ROWS = 100
_MOST_LINES_OF_PROSE = 30
_MOST_COUNTED_CELLS = 200_000

_Shape = tuple[type, ...]
"""The types of a row's values, in order."""


class SeveralSheets(BrokenFile):
    """More than one sheet could hold the data. The arguments are their names, the largest first."""

    def __str__(self) -> str:
        return (
            f"several sheets have cells ({_names_for_message(self.args)}); set "
            'source.file.xlsx.sheet to a name, or to "*" for all'
        )


@dataclass(frozen=True)
class SheetChoice:
    """The sheets that are to load."""

    names: list[str] | None
    """Their names, or None if the workbook has only one sheet."""
    is_by_pattern: bool = False
    """Whether a glob or a position chose them, so that only the file tells their names."""


@contextmanager
def open_book(file: Any) -> Iterator[Book]:
    """Opens the workbook in a seekable file. Damage that shows in the block raises BrokenFile."""
    is_old = file.read(len(OLD_OFFICE)) == OLD_OFFICE
    with unreadable_as("a workbook"):
        if is_old:
            from icefeed.formats.workbooks.xls import XlsBook  # xlrd takes a while to import.

            with closing(XlsBook(file)) as book:
                yield book
        else:
            with ZipFile(file) as archive:
                package = Package(archive)
                yield OdsBook(package) if package.has(MANIFEST) else XlsxBook(package)


def choose_sheets(
    book: Book, wanted: str | None, schema_names: SchemaNames | None, findings: Findings
) -> SheetChoice:
    """Chooses the sheets that `xlsx.sheet` asks for, or else the one with the data.

    `wanted` is tried as a name, as a name in any case, and then as a position or a glob. The last
    two leave out hidden sheets.
    """
    if wanted is None:
        if book.has_one_sheet():
            return SheetChoice(names=None)
        return SheetChoice(_find_data_sheet(book, schema_names, findings))
    tabs = [(sheet.name, sheet.is_hidden) for sheet in book.sheets()]
    all_names = [name for name, _ in tabs]
    visible = [name for name, is_hidden in tabs if not is_hidden]
    if wanted in all_names:
        return SheetChoice([wanted])
    for name in all_names:
        if fold_name(name) == fold_name(wanted):
            return SheetChoice([name])
    if _POSITION.fullmatch(wanted):
        matching = visible[int(wanted) - 1 : int(wanted)]
    else:
        matching = [name for name in all_names if fnmatchcase(fold_name(name), fold_name(wanted))]
        _note_hidden((name for name in matching if name not in visible), findings)
        matching = [name for name in matching if name in visible]
    if not matching:
        raise BrokenFile(
            f"it has no sheet {wanted}, but {_names_for_message(visible or all_names)}; check "
            "source.file.xlsx.sheet"
        )
    return SheetChoice(matching, is_by_pattern=True)


def chosen_sheets(book: Book, choice: SheetChoice) -> Iterator[Sheet]:
    # Going on past the last of them lets the checksum of an .ods be checked.
    for sheet in book.sheets():
        if choice.names is None or sheet.name in choice.names:
            yield sheet


def has_unread_sheet(notes: Iterable[Note]) -> bool:
    """Whether a file's notes in the ledger name a sheet that icefeed chose to pass over."""
    return any(note.kind in (NoteKind.HIDDEN_SHEET, NoteKind.OTHER_SHEET) for note in notes)


def sheet_to_propose(file: Any) -> str | None:
    """Returns the sheet that `init` proposes if a workbook does not show which has the data."""
    with open_book(file) as book:
        try:
            choose_sheets(book, wanted=None, schema_names=None, findings=Findings())
        except SeveralSheets as several:
            return str(several.args[0])
    return None


@dataclass(frozen=True)
class _SheetSummary:
    """What the first rows of a sheet show."""

    name: str
    row_count: int
    cell_count: int
    widest: int
    """The most values in one row."""
    named_fields: int
    """The most fields of the schema that one row names."""
    has_header: bool
    """Whether that row names all fields, or nothing but fields."""
    usual_shape: _Shape
    shapes: set[_Shape]
    """The shapes of all the rows below that one."""


def _find_data_sheet(book: Book, schema_names: SchemaNames | None, findings: Findings) -> list[str]:
    """Returns the name of the sheet with the data, in a list that is empty if no sheet has cells.

    Hidden sheets count only if all the others are empty. Raises SeveralSheets if it is unclear.
    """
    summaries = []
    hidden = []
    for sheet in book.sheets():
        if sheet.is_hidden:
            if next(sheet.rows(), None):
                hidden.append(sheet.name)
        elif summary := _summarize(sheet, schema_names):
            summaries.append(summary)
    if hidden and not summaries:
        for sheet in book.sheets():
            if summary := _summarize(sheet, schema_names):
                summaries.append(summary)
    else:
        _note_hidden(hidden, findings)
    if len(summaries) < 2:
        return [summary.name for summary in summaries]
    best = max(summaries, key=lambda summary: (summary.named_fields, summary.widest))
    others = [summary for summary in summaries if summary is not best]
    if not all(_is_side_sheet(other, best, schema_names) for other in others):
        by_size = sorted(summaries, key=lambda summary: -summary.cell_count)
        raise SeveralSheets(*(summary.name for summary in by_size))
    for other in others:
        findings.note(NoteKind.OTHER_SHEET, quote_content(other.name))
    findings.detect(sheet=best.name)
    return [best.name]


def _is_side_sheet(
    other: _SheetSummary, data: _SheetSummary, schema_names: SchemaNames | None
) -> bool:
    """Whether a sheet is something like a "Read me", and cannot be more of the data."""
    is_prose = other.widest == 1 and other.usual_shape == (str,) and not other.named_fields
    # Unless a header shows where the data is, a long column of text may as well be it.
    is_short = other.row_count <= _MOST_LINES_OF_PROSE and other.cell_count < data.cell_count
    may_have_several_fields = schema_names is None or len(schema_names.fields_in_file) > 1
    has_more_columns = data.widest > 1 and may_have_several_fields
    if is_prose and has_more_columns and (is_short or data.has_header):
        return True
    names_few_fields = other.named_fields <= 1 and other.named_fields < data.named_fields
    has_other_shape = other.usual_shape not in data.shapes | {data.usual_shape}
    return data.has_header and names_few_fields and has_other_shape


def _summarize(sheet: Sheet, schema_names: SchemaNames | None) -> _SheetSummary | None:
    """Reads the start of a sheet. Returns None if it has no rows."""
    rows = sheet.rows()
    top = top_rows(rows)
    if not top:
        return None
    shapes = [tuple(type(cell) for cell in row.cells if cell is not None) for row in top]
    named_fields = 0
    has_header = False
    first_data_row = 0
    if schema_names:
        candidates = [header_cells(row.cells) for row in top[:_MOST_TITLE_ROWS]]
        header = max(candidates, key=schema_names.count)
        named_fields = schema_names.count(header)
        has_header = schema_names.match_row(header)
        first_data_row = candidates.index(header) + 1
    cell_count = 0
    for row in chain(top, rows):
        cell_count += len(row.cells)
        if cell_count > _MOST_COUNTED_CELLS:
            break
    # On a tie the later row wins, since the first may be a header.
    usual_shape, _ = Counter(reversed(shapes)).most_common(1)[0]
    return _SheetSummary(
        name=sheet.name,
        row_count=len(top),
        cell_count=cell_count,
        widest=max(map(len, shapes)),
        named_fields=named_fields,
        has_header=has_header,
        usual_shape=usual_shape,
        shapes=set(shapes[first_data_row:]),
    )


def _note_hidden(names: Iterable[str], findings: Findings) -> None:
    for name in names:
        findings.note(NoteKind.HIDDEN_SHEET, quote_content(name))


def _names_for_message(names: Iterable[str]) -> str:
    return ", ".join(map(quote_content, list(names)[:_MOST_NAMED]))
