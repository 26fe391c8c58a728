"""What the first row of a CSV file says about its columns."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from icefeed.errors import BrokenFile
from icefeed.formats.csv_dialect import Cells
from icefeed.formats.plan import MOST_COLUMNS, FormatOptions
from icefeed.schema.infer import infer_type
from icefeed.schema.text import Cell, shown
from icefeed.schema.types import STRING, Field, Scalar, Struct, folded
from icefeed.schema.values import fits

_SPACING = re.compile(r"[\s_-]+")
_NUMBER_OR_DATE = re.compile(r"[\s\d.,/:+-]+")


@dataclass(frozen=True)
class Columns:
    names: list[str]
    """One for each cell of a row, spelled as the schema will recognise it."""
    has_header: bool
    fewest_cells: int
    """Spreadsheets leave columns without a name at the end, which a row need not have."""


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


def unnamed(position: int) -> str:
    return f"_c{position}"


def is_all_text(cells: Cells) -> bool:
    texts = [text for text in _texts(cells) if text.strip()]
    return all(infer_type([Cell(t)]) == STRING and not _NUMBER_OR_DATE.fullmatch(t) for t in texts)


def match_columns(first_row: Cells, names: Names | None, options: FormatOptions) -> Columns:
    if len(first_row) > MOST_COLUMNS:
        raise BrokenFile(f"it has over {MOST_COLUMNS:,} columns; check source.file.csv.delimiter")
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first_row, names, options) if names else is_all_text(first_row)
    if has_header and not (names and options.by_position):
        return _by_name(first_row, names)
    if names is None:
        return Columns(list(map(unnamed, range(len(first_row)))), False, len(first_row))

    schema = names.schema
    fields = list(schema.fed) if len(first_row) == len(schema.fed) else names.in_file
    if options.header is None and not has_header and _looks_like_names(_texts(first_row), fields):
        raise BrokenFile(
            f"its first row ({_listed(first_row)}) neither names the schema's columns nor fits "
            f"them; set {options.header_key}, and source.file.csv.skip_rows if it is a title, or "
            "source.file.csv.columns_by = position to ignore the names"
        )
    return Columns([field.spellings[0] for field in fields], has_header, len(fields))


def _is_header(cells: Cells, names: Names, options: FormatOptions) -> bool:
    if names.are_all(cells):
        return True
    if names.count(cells):
        raise BrokenFile(
            f"its first row ({_listed(cells)}) names only some of the schema's columns; set "
            f"{options.header_key} to true or false"
        )
    return False


def _looks_like_names(cells: list[str], fields: list[Field]) -> bool:
    """True when no typed column can take its cell; one bad cell is only a bad row."""
    typed = [
        _may_fit(cell, field.type, field.format)
        for cell, field in zip(cells, fields, strict=False)
        if cell and isinstance(field.type, Scalar) and field.type != STRING
    ]
    return bool(typed) and not any(typed)


def _may_fit(cell: str, type_: Scalar, format_: str | None) -> bool:
    # The file's other values may explain a number or a date that does not fit alone.
    return fits(cell, type_, format_) or bool(_NUMBER_OR_DATE.fullmatch(cell))


def _by_name(cells: Cells, names: Names | None) -> Columns:
    try:
        written = [(cell or b"").decode() for cell in cells]
    except UnicodeDecodeError as error:
        raise BrokenFile("its header is not UTF-8 text; set source.file.csv.encoding") from error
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
    return Columns(list(found), True, fewest)


def _unspaced(name: str) -> str:
    return _SPACING.sub("", folded(name))


def _texts(cells: Cells) -> list[str]:
    return [(cell or b"").decode(errors="replace") for cell in cells]


def _listed(cells: Cells) -> str:
    return shown(", ".join(_texts(cells)))
