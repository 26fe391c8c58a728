"""What the first row of a CSV file says about its delimiter and columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC

from icefeed.errors import BrokenFile
from icefeed.formats.csv_records import dialect_for
from icefeed.formats.plan import FormatOptions
from icefeed.schema.types import STRING, Field, Scalar, Struct
from icefeed.schema.values import Unfit, parse_value, shown

_OTHER_DELIMITERS = "\t;|"
_FIRST_LINE = re.compile(rb'[\r\n]*((?:"[^"]*"|[^\r\n])*)')
_SNIFFED_BYTES = 64 * 1024


@dataclass(frozen=True)
class Columns:
    fields: list[Field | None]
    """One for each cell of a row; None where the schema has no place for it."""
    has_header: bool
    unknown: set[str]


def detect_delimiter(head: bytes, schema: Struct) -> str:
    """The one that best splits the first line into the schema's fields; a comma on a tie."""
    first = _FIRST_LINE.match(head[:_SNIFFED_BYTES])
    line = first[1] if first else b""

    def merit(delimiter: str) -> tuple[int, bool, int]:
        dialect = dialect_for(delimiter)
        cells = dialect.cells(line) if dialect.record.match(line + b"\n") else []
        named = sum(schema.find(cell.decode(errors="replace")) is not None for cell in cells)
        return named, len(cells) == len(schema.fed), len(cells)

    return max([",", *(d for d in _OTHER_DELIMITERS if d.encode() in line)], key=merit)


def decoded(cells: list[bytes]) -> list[str]:
    try:
        return [cell.decode() for cell in cells]
    except UnicodeDecodeError as error:
        raise BrokenFile("its header is not UTF-8 text; save the file as UTF-8") from error


def match_columns(
    first_row: list[bytes], schema: Struct, options: FormatOptions, from_path: Collection[str]
) -> Columns:
    in_file = [field for field in schema.fed if field.name not in from_path]
    cells = [cell.decode(errors="replace") for cell in first_row]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(cells, schema, in_file, options.header_key)
    if has_header and not options.by_position:
        return _by_name(decoded(first_row), schema)

    fields = list(schema.fed) if len(cells) == len(schema.fed) else in_file
    if options.header is None and not has_header and _looks_like_names(cells, fields):
        raise BrokenFile(
            f"its first row ({_listed(cells)}) neither names the schema's columns nor fits them; "
            f"set {options.header_key}, and source.file.csv.columns_by = position to ignore the "
            "names"
        )
    return Columns(list(fields), has_header, set())


def _is_header(cells: list[str], schema: Struct, in_file: list[Field], header_key: str) -> bool:
    matches = [schema.find(cell) for cell in cells if cell.strip()]
    named = {field.name for field in matches if field}
    if not named:
        return False
    if all(matches) or named >= {field.name for field in in_file}:
        return True
    raise BrokenFile(
        f"its first row ({_listed(cells)}) names only some of the schema's columns; set "
        f"{header_key} to true or false"
    )


def _looks_like_names(cells: list[str], fields: list[Field]) -> bool:
    """True when no typed column can take its cell; one bad cell is only a bad row."""
    typed = [
        (cell, field.type)
        for cell, field in zip(cells, fields, strict=False)
        if cell and isinstance(field.type, Scalar) and field.type != STRING
    ]
    return bool(typed) and not any(_fits(cell, type_) for cell, type_ in typed)


def _fits(cell: str, type_: Scalar) -> bool:
    try:
        parse_value(cell, type_, UTC)
    except Unfit:
        return False
    return True


def _by_name(names: list[str], schema: Struct) -> Columns:
    fields: list[Field | None] = []
    taken: set[str] = set()
    unknown = set()
    for position, name in enumerate(names, start=1):
        field = schema.find(name)
        if field is None or (name != field.name and field.name in names):
            fields.append(None)
            unknown.add(name or f"(column {position})")
            continue
        if field.name in taken:
            raise BrokenFile(
                f"its header names {shown(field.name)} twice; rename one, or set "
                "source.file.csv.columns_by = position"
            )
        fields.append(field)
        taken.add(field.name)
    if not taken:
        raise BrokenFile(
            f"no column of its header ({_listed(names)}) is in the schema; correct the names, or "
            "set source.file.csv.columns_by = position"
        )
    return Columns(fields, True, unknown)


def _listed(cells: list[str]) -> str:
    return shown(", ".join(cells))
