"""AWS DMS: its files on S3, and its records for Kinesis and Kafka.

A full load is older than any change, whenever its file comes: DMS writes the changes that it meets
during a load after it, with their earlier times. Changes are in the order of their files' names.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.changes.deletes import Blanker
from icefeed.formats.changes.orders import sortable_path
from icefeed.formats.changes.repeated_hours import repeated_hour
from icefeed.formats.changes.tables import OneTable
from icefeed.formats.csv.dialect import Cells, Dialect
from icefeed.formats.csv.header import NULL_WORDS, UNNAMED, Names, unnamed
from icefeed.formats.csv.layout import configured
from icefeed.formats.plan import Chunk, Findings, FormatOptions
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER
from icefeed.schema.text import BadRow, Code, moment, shown
from icefeed.schema.types import STRING, Field, Scalar, Struct
from icefeed.schema.values import fits
from icefeed.storage.files import SourceFile

HEAD_BYTES = 256 * 1024
OP, UNNAMED_OP = "Op", unnamed(0)
FULL_LOAD = re.compile(r"LOAD[0-9A-F]+\b")
CHANGES = re.compile(r"(\d{8})-(\d{9,})\b")

_FIRST = "0"
_TRANSACTIONS = "CDC_TXN-"
_OPS = ("I", "U", "D")
_STREAMED = {"load": "I", "insert": "I", "update": "U", "delete": "D"}
_FIRST_CELL = re.compile(rb'"?(Op|[IUD])"?([,;|\t])')
_SAMPLED_ROWS = 50


def op_cell(head: bytes, file_name: str, options: FormatOptions, names: Names | None) -> str | None:
    """The name of a CSV file's first column, if that is the operation."""
    marks = re.escape((options.delimiter or "").encode())
    start = re.compile(rb'"?(Op|[IUD])"?(%s)' % marks) if marks else _FIRST_CELL
    if not (first := start.match(head)):
        # A damaged first row must not make a full load of a file of changes.
        lines = head.split(b"\n")[1:_SAMPLED_ROWS] if CHANGES.match(file_name) else []
        return UNNAMED_OP if 2 * sum(bool(start.match(one)) for one in lines) > len(lines) else None
    if first[1] == OP.encode():
        return OP
    if not FULL_LOAD.match(file_name):
        return UNNAMED_OP
    dialect = configured(options, Dialect(first[2].decode()))
    return UNNAMED_OP if _load_has_op(_rows(head, dialect), names) else None


def _rows(head: bytes, dialect: Dialect) -> Iterator[Cells]:
    text = head + b"\n"
    at = 0
    while (row := dialect.record.match(text, at)) and row[1]:
        yield dialect.cells(row[1])
        at = row.end()


def _load_has_op(rows: Iterator[Cells], names: Names | None) -> bool:
    """Whether a full load without a header has the operation's cell. Raises if that is in doubt."""
    top = list(islice(rows, _SAMPLED_ROWS))
    if not all(cells[0] == b"I" for cells in top):
        return False
    if names is None or any(len(cells) - 1 in names.widths for cells in top):
        return True
    # Either the table's own first column is all I, or it has gained columns since the load.
    fields = names.fields_in_file
    if not top or any(cells[0] != b"I" for cells in rows):
        return False
    if len(top) > 1 and [field for field in fields if field.demanded] == fields[:1]:
        return True  # No two rows have one key.
    fits_with_op = _fit([cells[1:] for cells in top], fields)
    if fits_with_op != _fit(top, fields):
        return fits_with_op
    raise BrokenFile(
        "each of its rows begins with I, which may be DMS's Op or a value of the table; give the "
        "file a header, with Op or without, as DMS does with AddColumnName"
    )


def _fit(rows: list[Cells], fields: list[Field]) -> bool:
    """Whether each cell is one that the field at its position takes."""
    for cells in rows:
        for cell, field in zip(cells, fields, strict=False):
            text = (cell or b"").decode(errors="replace")
            if not text or text in NULL_WORDS or field.type == STRING:
                continue
            if isinstance(field.type, Scalar) and not fits(text, field.type, field.format):
                return False
    return True


class Dms:
    def __init__(self, file: SourceFile, found: Findings, blanker: Blanker) -> None:
        self._blanker = blanker
        self._found = found
        path = f"{file.url}/{found.member}" if found.member else file.url
        name = path.rpartition("/")[2]
        if name.startswith(_TRANSACTIONS):
            raise BrokenFile(
                "it mixes the changes of all tables; turn off the endpoint's PreserveTransactions"
            )
        self._is_load = bool(FULL_LOAD.match(name))
        self._is_named = named = CHANGES.match(name)
        modified = moment(file.modified_micros)
        time = _order(f"{modified:%Y%m%d%H%M%S%f}")
        # The + sorts before a line's number, which follows the time in earlier releases' orders.
        self._time = f"{time} +{sortable_path(path)}"
        self._one_table = OneTable()
        if named:
            digits = "".join(named.groups())
            if hour := repeated_hour(digits, modified):
                self._time = f"{_order(hour)} {time} {_order(digits)}"
            else:
                self._time = _order(digits)
        self._columns: Struct | None = None

    def describe(self) -> None:
        found = self._found
        if found.columns and found.columns is not self._columns:
            names = self._names([field.name for field in found.columns.fields])
            pairs = zip(found.columns.fields, names, strict=True)
            own = Struct(tuple(replace(f, name=n) for f, n in pairs if n != CHANGE_OP.name))
            found.columns = self._columns = own
            found.own_schema = found.own_schema and own

    def batch(self, chunk: Chunk) -> pa.RecordBatch | None:
        if chunk.batch is None:
            return None
        batch = chunk.batch.rename_columns(self._names(chunk.batch.schema.names))
        if has_op := CHANGE_OP.name in batch.schema.names:
            ops = batch[CHANGE_OP.name]
            is_text = ops.type in (pa.string(), pa.large_string())
            known = ("I",) if self._is_load else _OPS
            if not is_text or pc.is_in(ops, pa.array(known, ops.type)).false_count:
                return None
            batch = self._blanker.batch(batch)
        else:
            batch = batch.append_column(CHANGE_OP.name, pa.repeat("I", chunk.length))
        orders = (
            pa.repeat(_FIRST, chunk.length)
            if self._comes_first(has_op)
            else pa.array(map(self._order_of, map(chunk.line, range(chunk.length))), pa.string())
        )
        return batch.append_column(CHANGE_ORDER.name, orders)

    def row(self, record: dict[str, Any], line: int) -> dict[str, Any] | None:
        about = record.get("metadata")
        if isinstance(about, dict) and "record-type" in about:
            return self._streamed(record, about, line)
        row = dict(zip(self._names(list(record)), record.values(), strict=True))
        order = _FIRST if self._comes_first(CHANGE_OP.name in row) else self._order_of(line)
        op = row.get(CHANGE_OP.name, "I") or ("I" if self._is_load else "")
        if self._is_load and op != "I":
            reason = (
                f"{shown(str(op))} is not I, as in each row of a full load; if the table's own "
                "first column is named Op, have DMS load it with IncludeOpForFullLoad"
            )
            raise BadRow(OP, reason, Code.BAD_VALUE)
        if op not in _OPS:
            raise BadRow(OP, f"{shown(str(op))} is none of I, U and D", Code.BAD_VALUE)
        if op == "D":
            row = self._blanker.row(row)
        return row | {CHANGE_OP.name: str(op), CHANGE_ORDER.name: order}

    def tombstone_fault(self) -> None:
        """Returns None, since DMS sends each delete as a record."""

    def finish(self) -> None:
        """Does nothing, since the whole file shows no more than its records."""

    def _streamed(
        self, record: dict[str, Any], about: dict[str, Any], line: int
    ) -> dict[str, Any] | None:
        operation, data = str(about.get("operation")), record.get("data")
        if about["record-type"] == "control" and operation not in ("truncate-table", "drop-table"):
            return None
        if operation not in _STREAMED or not isinstance(data, dict):
            reason = f"{shown(operation)} is no change of one row; apply it to the table yourself"
            raise BadRow(None, reason, Code.BAD_VALUE)
        table = {"schema": about.get("schema-name"), "table": about.get("table-name")}
        self._one_table.check(table, data, (), operation == "delete")
        time = "".join(re.findall(r"\d", str(about.get("timestamp") or "")))
        order = _order(time) if time else self._order_of(line)
        if time and (number := about.get("transaction-record-id")) is not None:
            order += f" {number!s:0>10}"  # The changes of one transaction may have one time.
        if operation == "delete":
            data = self._blanker.row(data)
        return data | {
            CHANGE_OP.name: _STREAMED[operation],
            CHANGE_ORDER.name: _FIRST if operation == "load" else order,
        }

    def _comes_first(self, has_op: bool) -> bool:
        return self._is_load or not (has_op or self._is_named)

    def _order_of(self, line: int) -> str:
        return f"{self._time} {line:010d}"

    def _names(self, names: list[str]) -> list[str]:
        """The table's, which do not count the operation's cell."""
        op = self._found.detected.get(self._found.member or "", {}).get("op")
        if CHANGE_OP.name in names:
            return names
        if op != UNNAMED_OP:
            # A load may lack the operation, and the table may have a column of that name.
            if OP not in (names[:1] if self._is_load else names):
                return names
            at = names.index(OP)
            return [*names[:at], CHANGE_OP.name, *names[at + 1 :]]
        shifted = (unnamed(int(n[2:]) - 1) if UNNAMED.fullmatch(n) else n for n in names)
        return [CHANGE_OP.name if name == unnamed(-1) else name for name in shifted]


def _order(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:14]}.{digits[14:20]:0<6}"
