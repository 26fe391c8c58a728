"""What the first row of a CSV file says about its columns."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.encodings import NOT_TEXT, is_text
from icefeed.formats.csv.dialect import Cells
from icefeed.formats.csv.records import TOO_WIDE
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, Findings, FormatOptions
from icefeed.schema.infer import infer_type
from icefeed.schema.text import Cell, shown
from icefeed.schema.times import lacks_year
from icefeed.schema.types import BINARY, STRING, Field, Scalar, Struct, folded
from icefeed.schema.values import fits

NULL_WORDS = ("NULL", "null", "\\N")
MISSING = re.compile(
    r"[-?.]|n/?a|n\.a\.|nan|nil|none|null|\\N|unknown|missing|tbd|-?inf(inity)?|#N/A|#[\w/]+[!?]",
    re.IGNORECASE,
)
"""What people write for a value that they lack. It loads as null only if the config says so."""
UNNAMED = re.compile(r"_c\d+")
_SPACING = re.compile(r"[\s_-]+|^'|'$")
_NUMBER_OR_DATE = re.compile(r"[\s\d.,/:+-]+")
_FRACTION = re.compile(r"-?\d{1,3}[.,]\d{1,2}")
_DAY = re.compile(r"\d\d?[./-]\d\d?[./-](?:\d\d){1,2}")
_AMOUNT = re.compile(r"-?\d+(?:[.,]\d+)?")
_TRUTHS = ("yes", "no", "true", "false")
_PERIOD = re.compile(r"(?:19|20)\d\d(?:[-/]\d\d?){0,2}(?:T00:00:00)?")


@dataclass(frozen=True)
class HeaderColumns:
    names: list[str]
    """One for each cell of a row, spelled as the schema will recognise it."""
    fewest_cells: int
    """Spreadsheets leave columns without a name at the end, which a row need not have."""

    def fields(self, schema: Struct | None) -> dict[str, Field]:
        return {n: schema.field_for(n) for n in self.names if schema and schema.reads(n)}


class Names:
    """A schema's names, as a header may spell them: `Order ID` for order_id."""

    def __init__(self, schema: Struct, from_path: Collection[str]) -> None:
        self.schema = schema
        self.in_file = [field for field in schema.fed if field.name not in from_path]
        self.widths = {len(schema.fed), len(self.in_file)}
        counts = Counter(map(_unspaced, schema.by_source))
        self._by_letters = {_unspaced(s): s for s in schema.by_source if counts[_unspaced(s)] == 1}

    def spelling(self, name: str) -> str | None:
        return name if self.schema.reads(name) else self._by_letters.get(_unspaced(name))

    def fields(self, cells: Cells) -> list[Field | None]:
        """For each cell that is not blank."""
        spellings = [self.spelling(name) for name in _texts(cells) if name.strip()]
        return [self.schema.field_for(name) if name else None for name in spellings]

    def count(self, cells: Cells) -> int:
        return len({field.name for field in self.fields(cells) if field})

    def are_all(self, cells: Cells) -> bool:
        """Whether the row names all of the schema's fields, or nothing else."""
        fields = self.fields(cells)
        named = {field.name for field in fields if field}
        return bool(named) and (all(fields) or named >= {field.name for field in self.in_file})


def note_unused_header(cells: Cells, names: Names | None, found: Findings) -> None:
    """Quotes a header that does not name the fields, since it may have been a row."""
    if names and found.header and not names.are_all(cells):
        found.note(NoteKind.HEADER_NOT_USED, shown(found.header.decode(errors="replace"), 1000))


def unnamed(position: int) -> str:
    return f"_c{position}"


def is_all_text(cells: Cells) -> bool:
    texts = [text for text in _texts(cells) if text.strip()]
    texts = texts[1:] if texts[:1] == ["No"] else texts  # It heads a column of numbers.
    return not any(map(is_typed_text, texts))


def is_typed_text(text: str) -> bool:
    """Whether it looks like a number, a date or a boolean. A single letter may well be a name."""
    if _NUMBER_OR_DATE.fullmatch(text):
        return True
    return len(text) > 1 and infer_type([Cell(text)]) != STRING


def heads_typed_columns(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether the row is all names, and one of them stands above nothing but typed values."""
    if not _are_names(cells, below):
        return False
    for position, name in enumerate(_texts(cells)):
        values = _column(below, position)
        are_typed = set(values) == {"t", "f"} or (values and all(map(is_typed_text, values)))
        if are_typed and name.strip() not in ("", "t", "f", *NULL_WORDS):
            return True
    return False


def _are_names(cells: Cells, below: Sequence[Cells]) -> bool:
    """Whether each cell is text, or looks typed and is unlike the values of its column."""
    if is_all_text(cells):
        return True
    typed = {at: text.strip() for at, text in enumerate(_texts(cells)) if is_typed_text(text)}
    typed = {at: text for at, text in typed.items() if text}
    if all(text.lower() in _TRUTHS for text in typed.values()):  # As in `question, yes, no`.
        values = [value for position in typed for value in _column(below, position)]
        return bool(values) and all(map(_NUMBER_OR_DATE.fullmatch, values))
    return _are_periods(typed, below)


def _are_periods(typed: Mapping[int, str], below: Sequence[Cells]) -> bool:
    """Whether these cells are as in `country, 2024, 2025`: periods in order, over other values."""
    values = [value for position in typed for value in _column(below, position)]
    if len(set(typed.values())) > 1 and all(map(_DAY.fullmatch, typed.values())):
        return bool(values) and all(map(_AMOUNT.fullmatch, values))
    if not all(map(_PERIOD.fullmatch, typed.values())):
        return False
    if len(typed) == 1:  # A single year could be a count, unless the others have fractions.
        return len(values) > 1 and all(map(_FRACTION.fullmatch, values))
    periods = [tuple(map(int, re.findall(r"\d+", text))) for text in typed.values()]
    if periods not in (sorted(set(periods)), sorted(set(periods), reverse=True)):
        return False
    steps = {later[0] - earlier[0] for earlier, later in pairwise(periods)}
    if len(periods) == 2 and abs(steps.pop()) > 10:
        return False
    return 2 * sum(bool(_PERIOD.fullmatch(value)) for value in values) < len(values)


def _column(rows: Sequence[Cells], position: int) -> list[str]:
    """Its values, without the nulls."""
    texts = _texts([row[position] for row in rows if position < len(row)])
    return [text.strip() for text in texts if text.strip() and text not in NULL_WORDS]


def by_position(width: int, names: Names | None) -> HeaderColumns:
    """A field that the path fills takes no position, unless the rows have room for all."""
    if names is None:
        return HeaderColumns(list(map(unnamed, range(width))), width)
    # Columns that are named after their positions were all the cells that the rows had.
    is_numbered = any(UNNAMED.fullmatch(field.name) for field in names.in_file)
    has_room = width == len(names.schema.fed) and not is_numbered
    fields = list(names.schema.fed) if has_room else names.in_file
    return HeaderColumns([field.spellings[0] for field in fields], len(fields))


def is_header(
    first_row: Cells, names: Names | None, options: FormatOptions, below: Sequence[Cells] = ()
) -> bool:
    """Whether the first row names the columns. Raises if it could as well be data."""
    if options.header is not None:
        return options.header
    if names is None and options.dialect:
        return _heads_an_export(first_row, below, options)
    if names is None:
        return _are_names(first_row, below)
    is_garbled = not all(is_text(cell or b"") for cell in first_row)
    if names.are_all(first_row) or (is_garbled and names.count(first_row)):
        return True
    start, key = f"its first row ({_listed(first_row)})", options.header_key
    if names.count(first_row):
        raise BrokenFile(
            f"{start} names only some of the schema's columns; set {key} to true or false"
        )
    fields = by_position(len(first_row), names).fields(names.schema).values()
    has_raw_bytes = options.dialect and any(field.type == BINARY for field in fields)
    if not has_raw_bytes and looks_like_names(first_row, list(fields)):
        raise BrokenFile(
            f"{start} neither names the schema's columns nor fits them; set {key}, and "
            "source.file.csv.skip_rows if it is a title, or source.file.csv.columns_by = position "
            "to ignore the names"
        )
    # The configs of the IOMETE job cannot say this for a queue, where it takes the row for data.
    # A header of DMS's would have the table's own names.
    # An export has none unless it was asked for.
    is_unlikely = options.has_queue or options.changes or options.dialect
    if not (is_unlikely or any(map(_is_typed, fields))):
        raise BrokenFile(
            f"{start} names none of the schema's columns, and with only string fields it could be "
            f"a header or data; set {key} to true or false"
        )
    return False


def _heads_an_export(first_row: Cells, below: Sequence[Cells], options: FormatOptions) -> bool:
    if heads_typed_columns(first_row, below):
        return True
    are_names = all(cell and cell[:1] not in b"\\{[" and is_text(cell) for cell in first_row)
    if not (are_names and is_all_text(first_row)) or len(set(first_row)) < len(first_row):
        return False
    raise BrokenFile(
        f"its first row ({_listed(first_row)}) could be a header or data; set "
        f"{options.header_key} to true or false"
    )


def looks_like_names(cells: Cells, fields: list[Field]) -> bool:
    """True when no typed column can take its cell; one bad cell is only a bad row."""
    typed = [
        _may_fit(cell, field.type, field.format)
        for cell, field in zip(_texts(cells), fields, strict=False)
        if cell
        and cell not in (*NULL_WORDS, *field.null_values)
        and isinstance(field.type, Scalar)
        and _is_typed(field)
    ]
    return bool(typed) and not any(typed)


def _is_typed(field: Field) -> bool:
    return isinstance(field.type, Scalar) and field.type != STRING


def _may_fit(cell: str, type_: Scalar, format_: str | None) -> bool:
    if lacks_year(format_):
        return any(map(str.isdigit, cell))
    # The file's other values may explain a number or a date that does not fit alone.
    return fits(cell, type_, format_) or bool(_NUMBER_OR_DATE.fullmatch(cell))


def by_name(cells: Cells, names: Names | None) -> HeaderColumns:
    if len(cells) > MOST_COLUMNS:
        raise BrokenFile(TOO_WIDE.reason)
    try:
        written = [(cell or b"").decode() for cell in cells]
    except UnicodeDecodeError as error:
        raise BrokenFile(f"its header is {NOT_TEXT}") from error
    present = set(map(folded, written))
    found: dict[str, None] = {}
    seen: set[str] = set()
    for position, name in enumerate(written):
        # As inference names a column that repeats another, which may hold different values.
        is_repeat = folded(name) in seen
        seen.add(folded(name))
        if not name.strip():
            name = unnamed(position)
        elif is_repeat and (names is None or names.schema.reads(f"{name}_{position}")):
            name += f"_{position}"
        spelling = names.spelling(name) if names else " ".join(name.split())
        if spelling and (spelling == name or folded(spelling) not in present or names is None):
            if names and spelling in found:
                raise BrokenFile(
                    f"its header names {shown(spelling)} twice; rename one, or set "
                    "source.file.csv.columns_by = position"
                )
            name = spelling
        while name in found:
            name += f"_{position}"
        found[name] = None
    if names and not names.count(cells):
        raise BrokenFile(
            f"no column of its header ({_listed(cells)}) is in the schema; correct the names, or "
            "set source.file.csv.skip_rows, delimiter or columns_by = position"
        )
    fewest = max((p for p, name in enumerate(written, start=1) if name.strip()), default=1)
    return HeaderColumns(list(found), fewest)


def _unspaced(name: str) -> str:
    return _SPACING.sub("", folded(name))


def _texts(cells: Cells) -> list[str]:
    return [(cell or b"").decode(errors="replace") for cell in cells]


def _listed(cells: Cells) -> str:
    return shown(", ".join(_texts(cells)))
