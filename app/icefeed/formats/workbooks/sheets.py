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
from icefeed.formats.csv.header import Names
from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.plan import Findings
from icefeed.formats.typed_files import unreadable_as
from icefeed.formats.workbooks.book import Book, Sheet
from icefeed.formats.workbooks.layout import header_cells, top_rows
from icefeed.formats.workbooks.ods import MANIFEST, OdsBook
from icefeed.formats.workbooks.package import Package
from icefeed.formats.workbooks.xlsx import XlsxBook
from icefeed.schema.text import shown
from icefeed.schema.types import folded

_POSITION = re.compile(r"[1-9][0-9]{0,3}")
_MOST_NAMED = 10
_MOST_TITLE_ROWS = 100
_MOST_LINES_OF_PROSE = 30
_MOST_COUNTED_CELLS = 200_000
# The kinds of note for a sheet that `xlsx.sheet` did not rule out.


class SeveralSheets(BrokenFile):
    """Its arguments are their names, the largest first."""

    def __str__(self) -> str:
        return (
            f"several sheets have cells ({_listed(self.args)}); set source.file.xlsx.sheet to a "
            'name, or to "*" for all'
        )


@dataclass(frozen=True)
class SheetChoice:
    """The sheets that are to load."""

    names: list[str] | None
    """None for the only one."""
    is_by_pattern: bool = False
    """Whether a glob or a position chose them, so that only the file tells their names."""


@contextmanager
def opened(file: Any) -> Iterator[Book]:
    """The workbook in a file that can seek. Any damage that shows within is a BrokenFile."""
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


def choose(book: Book, wanted: str | None, known: Names | None, found: Findings) -> SheetChoice:
    """The sheets that `xlsx.sheet` asks for, or else the one with the data."""
    if wanted is None:
        return SheetChoice(None if book.has_one_sheet() else _with_the_data(book, known, found))
    tabs = [(sheet.name, sheet.is_hidden) for sheet in book.sheets()]
    every = [name for name, _ in tabs]
    visible = [name for name, is_hidden in tabs if not is_hidden]
    if wanted in every:
        return SheetChoice([wanted])
    if named := [name for name in every if folded(name) == folded(wanted)]:
        return SheetChoice(named[:1])
    if _POSITION.fullmatch(wanted):
        matching = visible[int(wanted) - 1 : int(wanted)]
    else:
        matching = [name for name in every if fnmatchcase(folded(name), folded(wanted))]
        _note_hidden((name for name in matching if name not in visible), found)
        matching = [name for name in matching if name in visible]
    if not matching:
        raise BrokenFile(
            f"it has no sheet {wanted}, but {_listed(visible or every)}; check "
            "source.file.xlsx.sheet"
        )
    return SheetChoice(matching, is_by_pattern=True)


def chosen_sheets(book: Book, choice: SheetChoice) -> Iterator[Sheet]:
    # Going on past the last of them lets the checksum of an .ods be checked.
    for sheet in book.sheets():
        if choice.names is None or sheet.name in choice.names:
            yield sheet


def tells_of_unread_sheet(notes: Iterable[Note]) -> bool:
    """Whether a file's notes in the ledger name a sheet that icefeed chose to pass over."""
    return any(note.kind in (NoteKind.HIDDEN_SHEET, NoteKind.OTHER_SHEET) for note in notes)


def largest_of_several(file: Any) -> str | None:
    """The sheet to propose for a workbook that does not show which one has the data."""
    with opened(file) as book:
        try:
            choose(book, None, None, Findings())
        except SeveralSheets as several:
            return str(several.args[0])
    return None


@dataclass(frozen=True)
class _Look:
    """What the first rows of a sheet show."""

    name: str
    rows: int
    cells: int
    widest: int
    """The most values in one row."""
    names: int
    """The most fields that one row names."""
    has_header: bool
    """Whether that row names all fields, or nothing but fields."""
    shape: tuple[type, ...]
    """The types of the values that most rows have."""
    shapes: set[tuple[type, ...]]
    """Those of each row below that header."""


def _with_the_data(book: Book, known: Names | None, found: Findings) -> list[str]:
    looks = []
    hidden = []
    for sheet in book.sheets():
        if sheet.is_hidden:
            if next(sheet.rows(), None):
                hidden.append(sheet.name)
        elif look := _look_at(sheet, known):
            looks.append(look)
    if hidden and not looks:
        looks = [look for sheet in book.sheets() if (look := _look_at(sheet, known))]
    else:
        _note_hidden(hidden, found)
    if len(looks) < 2:
        return [look.name for look in looks]
    best = max(looks, key=lambda look: (look.names, look.widest))
    others = [look for look in looks if look is not best]
    if not all(_is_beside_the_data(other, best, known) for other in others):
        raise SeveralSheets(*(look.name for look in sorted(looks, key=lambda look: -look.cells)))
    for other in others:
        found.note(NoteKind.OTHER_SHEET, shown(other.name))
    found.detect(sheet=best.name)
    return [best.name]


def _is_beside_the_data(other: _Look, data: _Look, known: Names | None) -> bool:
    """Whether a sheet is something like a "Read me", and cannot be more of the data."""
    is_prose = other.widest == 1 and other.shape == (str,) and not other.names
    # Unless a header shows where the data is, a long column of text may as well be it.
    is_short = other.rows <= _MOST_LINES_OF_PROSE and other.cells < data.cells
    has_more_columns = data.widest > 1 and (known is None or len(known.in_file) > 1)
    if is_prose and has_more_columns and (is_short or data.has_header):
        return True
    names_few = other.names <= 1 and other.names < data.names
    return data.has_header and names_few and other.shape not in data.shapes | {data.shape}


def _look_at(sheet: Sheet, known: Names | None) -> _Look | None:
    rows = sheet.rows()
    top = top_rows(rows)
    if not top:
        return None
    shapes = [tuple(type(cell) for cell in row.cells if cell is not None) for row in top]
    names = 0
    has_header = False
    below = 0
    if known:
        candidates = [header_cells(row.cells) for row in top[:_MOST_TITLE_ROWS]]
        header = max(candidates, key=known.count)
        names = known.count(header)
        has_header = known.are_all(header)
        below = candidates.index(header) + 1
    cells = 0
    for row in chain(top, rows):
        cells += len(row.cells)
        if cells > _MOST_COUNTED_CELLS:
            break
    usual = Counter(reversed(shapes)).most_common(1)[0][0]
    widest = max(map(len, shapes))
    return _Look(sheet.name, len(top), cells, widest, names, has_header, usual, set(shapes[below:]))


def _note_hidden(names: Iterable[str], found: Findings) -> None:
    for name in names:
        found.note(NoteKind.HIDDEN_SHEET, shown(name))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(shown, list(names)[:_MOST_NAMED]))
