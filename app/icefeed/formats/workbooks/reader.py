"""A sheet's rows. A record's line is its row, and its text the cells as a JSON array."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.cells import (
    EMPTY_ROWS,
    REPEATED_HEADERS,
    Table,
    chunk_of,
    named_columns,
    settled_chunks,
)
from icefeed.formats.compression import Member
from icefeed.formats.csv.conventions import Conventions, Doubts, with_nulls
from icefeed.formats.csv.header import Columns, Names, by_name, by_position, unnamed
from icefeed.formats.csv.layout import find_layout
from icefeed.formats.encodings import OLD_OFFICE
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.formats.workbooks.sheets import NOT_COMPUTED, sheet_rows
from icefeed.logs import counted
from icefeed.schema.text import BadRow, Code, Doubtful, shown
from icefeed.schema.typed import float_text
from icefeed.schema.types import DOUBLE, FLOAT, Field, Struct

_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|ERROR)!)|Err:\d+")
_TOP_ROWS = 1100
_MOST_FOOTER_ROWS = 10
_CELLS_AT_ONCE = 200_000


class WorkbookReader:
    def __init__(self, options: FormatOptions, schema: Struct | None) -> None:
        self._options = options
        self._schema = schema

    def chunks(
        self, member: Member, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        if not member.source.head:
            return
        if not member.source.head.startswith((b"PK", OLD_OFFICE)):
            raise BrokenFile(
                "it is no workbook, whatever its name; check source.file.format, or exclude it"
            )
        with streams.seekable(member.source, member.is_whole_file) as file:
            every = enumerate(map(_trimmed, sheet_rows(file, self._options.sheet, found)), 1)
            rows: Iterator[tuple[int, list[Any]]] = islice(every, self._options.skip_rows, None)
            rows = self._without_trailer(rows, found) if self._options.trailer else rows
            first = next((row for row in rows if row[1]), None)
            top = [first, *islice(rows, _TOP_ROWS)] if first else []
            if (below := self._below_header(top, from_path, found)) is None:
                return
            columns = self._columns(found.detected[found.member or ""], from_path, found)
            records = (Record(line, _text(cells)) for line, cells in chain(top[below:], rows))
            step = min(_CELLS_AT_ONCE // (len(columns.names) or 1) + 1, streams.MOST_ROWS)
            blocks = chain(
                [list(islice(records, step))], iter(lambda: list(islice(records, step)), [])
            )
            table_of = partial(
                self._table, columns, found.header, found.detected[found.member or ""]
            )
            yield from settled_chunks(blocks, table_of, self._conventions(columns), found)

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        found.detect(**detected)
        columns = self._columns(detected, from_path, found)
        table = self._table(columns, found.header, detected, records)
        return chunk_of(table, self._conventions(columns), detected.get("ways", {}))

    def _without_trailer(
        self, rows: Iterator[tuple[int, list[Any]]], found: Findings
    ) -> Iterator[tuple[int, list[Any]]]:
        last: deque[tuple[int, list[Any]]] = deque()
        for row in (row for row in rows if row[1]):
            last.append(row)
            yield from [last.popleft()] if len(last) > _MOST_FOOTER_ROWS else ()
        texts = [" ".join(str(cell) for cell in cells if cell is not None) for _, cells in last]
        ends = [at for at, text in enumerate(texts) if re.match(self._options.trailer or "", text)]
        if not ends:
            raise BrokenFile("none of its last rows matches source.file.csv.trailer; check both")
        found.note("trailer, not loaded", shown("\n".join(texts[ends[-1] :]), 1000))
        yield from islice(last, ends[-1])

    def _below_header(
        self, top: list[tuple[int, list[Any]]], from_path: Collection[str], found: Findings
    ) -> int | None:
        """Where the rows begin. The title and the header are told as in CSV, by its own rules."""
        known, width = self._known(from_path), max((len(cells) for _, cells in top), default=0)
        filled = (
            next(at for at, cell in enumerate(cells) if cell is not None)
            for _, cells in top
            if cells
        )
        # Empty columns at the left are a margin, unless the schema has fields for them.
        left = 0 if known and width in known.widths else min(filled, default=0)
        lines = (
            b",".join(
                b'"%s"' % cell.replace(b'"', b"'") if cell else b"" for cell in _names(cells[left:])
            )
            + b"," * (width - max(len(cells), left + 1))
            for _, cells in top
        )
        head = b"\n".join(lines)[:4_000_000]
        as_csv = replace(self._options, delimiter=",", quote='"', escape="", comment=None)
        as_csv = replace(as_csv, skip_rows=None if as_csv.skip_rows is None else 0)
        if not top or (layout := find_layout(head, as_csv, known)) is None:
            return None
        below = streams.line_count((head + b"\n")[: layout.start])
        found.header = _text(top[below - 1][1]) if layout.header else None
        found.settings["header"] = layout.header is not None
        found.detect(width=width - left, left=left)
        if layout.title:
            title = (
                str(cell) for _, cells in top[: below - 1] for cell in cells if cell is not None
            )
            found.note(
                "title, not loaded",
                f"{counted(len(layout.title), 'row')}, {shown(' '.join(title), 2000)}",
            )
        return below

    def _known(self, from_path: Collection[str]) -> Names | None:
        return Names(self._schema, from_path) if self._schema else None

    def _columns(self, detected: Detected, from_path: Collection[str], found: Findings) -> Columns:
        known = self._known(from_path)
        if found.header and not (known and self._options.by_position):
            columns = by_name(_names(json.loads(found.header)[detected["left"] :]), known)
        else:
            columns = by_position(detected["width"], known)
        found.columns = named_columns(columns.names, self._schema)
        return columns

    def _conventions(self, columns: Columns) -> Conventions:
        return Conventions(columns.fields(self._schema), self._options, has_commas=False)

    def _table(
        self, columns: Columns, header: bytes | None, detected: Detected, block: Sequence[Record]
    ) -> Table:
        records, rows, refused, passed_over = [], [], [], []
        left, width = detected["left"], len(columns.names)
        is_by_name = header is not None and not self._options.by_position
        for record in block:
            cells = json.loads(record.text)
            if not cells or record.text == header:
                passed_over.append((REPEATED_HEADERS if cells else EMPTY_ROWS, record.line))
            elif any(cells[:left]) or (
                len(cells) > left + width and not (is_by_name or self._options.is_ragged)
            ):
                reason = f"it has a cell outside its {counted(width, 'column')}"
                refused.append(Reject(record, BadRow(None, reason, Code.CELL_COUNT)))
            else:
                records.append(record)
                rows.append(cells[left:])
        names = [*columns.names, *map(unnamed, range(width, max(map(len, rows), default=0)))]
        fields, texts, exact = columns.fields(self._schema), {}, {}
        faults: Doubts = defaultdict(dict)
        for at, name in enumerate(names):
            cells = [row[at] if at < len(row) else None for row in rows]
            if (
                name == unnamed(at)
                and name not in fields
                and at
                and not any(c is not None for c in cells)
            ):
                continue
            numbers = [_number(cell, fields.get(name)) for cell in cells]
            exact[name] = pa.array(numbers, pa.string())
            texts[name] = pa.array(
                [cell if type(cell) is str else None for cell in cells], pa.string()
            )
            for position, number in enumerate(numbers):
                if type(number) is Doubtful:
                    faults[position][name] = number
        batch = with_nulls(pa.record_batch(texts), fields, self._options)
        for name in batch.schema.names:
            for position, text in enumerate(batch[name].to_pylist()):
                if text and (text == NOT_COMPUTED or _ERROR.fullmatch(text)):
                    faults[position][name] = _fault(text, _why(text), Code.ERROR_CELL)
        return Table(batch, records.__getitem__, refused, passed_over, exact, faults)


def _trimmed(row: list[Any]) -> list[Any]:
    cells = [None if cell == "" else cell for cell in row]
    while cells and (cells[-1] is None or (type(cells[-1]) is str and cells[-1].isspace())):
        cells.pop()
    return cells


def _text(cells: list[Any]) -> bytes:
    return json.dumps(cells, ensure_ascii=False, default=_spelled).encode(errors="backslashreplace")


def _spelled(moment: Any) -> str:
    if not isinstance(moment, timedelta):
        return str(moment.isoformat())
    hours, rest = divmod(abs(moment), timedelta(hours=1))
    return f"{'-' * (moment.days < 0)}{hours}{str(rest)[1:]}"


def _names(cells: list[Any]) -> list[bytes | None]:
    """A name may be wrapped over several lines."""
    texts = (
        cell
        if type(cell) is str
        else _number(cell, None) or _spelled(cell)
        if cell is not None
        else None
        for cell in cells
    )
    return [" ".join(text.split()).encode(errors="replace") if text else None for text in texts]


def _number(cell: Any, field: Field | None) -> str | None:
    """A spreadsheet shows 15 digits. Those beyond are noise, which only a double keeps."""
    if type(cell) is bool:
        return json.dumps(cell)
    if type(cell) not in (int, float):
        return None
    if field is None or field.type not in (DOUBLE, FLOAT):
        if abs(cell) >= 2**53 or (abs(cell) >= 10**15 and not cell % 10):
            why = "may have lost its last digits; have the cell typed as text, or use a double"
            return _fault(f"{cell:.15G}", why, Code.INEXACT) if field else float_text(float(cell))
        cell = cell if abs(cell) >= 10**15 else f"{cell:.15g}"
    return float_text(float(cell))


def _why(error: str) -> str:
    if error == NOT_COMPUTED:
        return "is a formula without a result; open the workbook and save it"
    return "is an error; correct it, or add it to the field's `null_values`"


def _fault(text: str, why: str, code: Code) -> Doubtful:
    cell = Doubtful(text)
    cell.reason, cell.code = f"{shown(text)} {why}", code
    return cell
