"""What the typed formats share.

A row's number stands for its line, and its JSON for its text.
"""

import errno
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.errors import BrokenFile, IcefeedError
from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, MOST_ROWS
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings, Record, Reject
from icefeed.schema.causes import BadRow, quote_content
from icefeed.schema.json_text import DEEPEST, MOST_VALUES, json_text
from icefeed.schema.text import Blob, UnionBranch
from icefeed.schema.typed import plain_values
from icefeed.schema.types import Struct, Type, children, walk

CHUNK_BYTES = 8 * 1024**2
# A file's rows may differ a thousandfold in size, and only reading them tells.
MOST_ROWS_AT_ONCE = 2048
# In plain JSON, bytes could not be told from text, nor a union's branch from a member.
_BLOB_KEY, _BRANCH_KEY = "$base64", "$branch"
_CONVERTED_ROWS = 256


@dataclass(frozen=True)
class TypedRows:
    batch: pa.RecordBatch
    faults: dict[int, BadRow] = field(default_factory=dict)
    """Those that the format's reader cannot vouch for."""


ReadSection = Callable[[list[str] | None], Iterator[TypedRows]]
"""Reads these columns, or all, of one row group or stripe."""


def needed_columns(schema: Struct | None, found: Findings) -> list[str] | None:
    """None for all. The others are noted as unknown."""
    names = [column.name for column in children(found.own_schema or Struct(()))]
    needed = [name for name in names if schema is None or schema.reads(name)]
    # To both libraries, a dot means a member of a struct.
    if len(needed) in (0, len(names)) or any("." in name for name in names):
        return None
    found.unknown_fields.update(set(names).difference(needed))
    return needed


def section_chunks(
    read: ReadSection, columns: list[str] | None, format_: str, found: Findings
) -> Iterator[Chunk]:
    """Of a row group or a stripe. Only a reject needs the other columns."""
    whole = _WholeRows(read, format_, found.lines + 1)
    for rows in _joined(read(columns)):
        first, found.lines = found.lines + 1, found.lines + rows.batch.num_rows
        lines: Sequence[int] = range(first, found.lines + 1)
        original = _Converter(rows.batch, first).row if columns is None else whole.row
        batch = rows.batch
        refused = [
            Reject(row_record(lines[p], original(lines[p])), why)
            for p, why in sorted(rows.faults.items())
        ]
        if refused:
            kept = np.setdiff1d(np.arange(batch.num_rows), list(rows.faults))
            batch, lines = batch.take(kept), (kept + first).tolist()
        yield _chunk(batch, lines, original, refused)


def rows_at_once(rows: int, size: int, values: int = 0) -> int:
    """By the decoded size of that many rows. Raises if they are too large to read."""
    if size > max(rows, 1) * LONGEST_RECORD_BYTES or values > max(rows, 1) * MOST_VALUES:
        raise BrokenFile(
            f"a row has over {LONGEST_RECORD_BYTES // 1024**2} MB or {MOST_VALUES:,} values; "
            "write smaller rows, or leave that column out of the schema"
        )
    return min(max(rows * CHUNK_BYTES // max(size + 8 * values, 1), 1), MOST_ROWS_AT_ONCE)


def check_count(read: int, stated: int, what: str) -> None:
    if read != stated:
        raise BrokenFile(
            f"it is damaged: {what} has {read:,} rows, not the {stated:,} that it states; write "
            "and upload it again"
        )


def joined_files_error(format_: str) -> BrokenFile:
    return BrokenFile(
        f"it is damaged, or several {format_} files joined into one; upload each by itself"
    )


def row_record(line: int, row: Any) -> Record:
    return Record(line, json_text(_marked(row)).encode(errors="backslashreplace"))


def untagged(value: Any) -> Any:
    """The values of a `row_record` that has been parsed."""
    match value:
        case dict() if list(value) == [_BLOB_KEY] and isinstance(value[_BLOB_KEY], str):
            return Blob(value[_BLOB_KEY])
        case dict():
            members = {key: untagged(member) for key, member in value.items()}
            is_branch = isinstance(members.get(_BRANCH_KEY), str)
            return UnionBranch(members.pop(_BRANCH_KEY), members) if is_branch else members
        case list():
            return list(map(untagged, value))
    return value


def _marked(value: Any) -> Any:
    match value:
        case Blob():
            return {_BLOB_KEY: value}
        case dict():
            name = {_BRANCH_KEY: value.name} if isinstance(value, UnionBranch) else {}
            return name | {key: _marked(member) for key, member in value.items()}
        case list():
            return list(map(_marked, value))
    return value


def note_schema(schema: Type, found: Findings) -> None:
    if not isinstance(schema, Struct):
        raise BrokenFile(f"it holds values of type {schema}, not records")
    paths = [(), *walk(schema)]
    if len(paths) > MOST_COLUMNS + 1 or max(map(len, paths)) > DEEPEST:
        raise BrokenFile(f"it has over {MOST_COLUMNS:,} columns, or is nested over {DEEPEST} deep")
    for path in paths:
        names = Counter(field.name for field in children(path[-1].type if path else schema))
        for name in (name for name, count in names.items() if count > 1):
            raise BrokenFile(f"it has two columns named {quote_content(name)}; rename one")
    found.own_schema = found.columns = schema


@contextmanager
def unreadable_as(format_: str) -> Iterator[None]:
    """The libraries raise errors of many types for damage, even for want of memory."""
    try:
        yield
    except IcefeedError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # A wild seek.
            raise
        cause = (str(error).splitlines() or [type(error).__name__])[0].rstrip(".")
        raise BrokenFile(
            f"it cannot be read as {format_} ({quote_content(cause, 200)}); check source.file.format, or "
            "write and upload it again"
        ) from error


def _joined(reads: Iterator[TypedRows]) -> Iterator[TypedRows]:
    """Several small reads make one chunk, as each costs the conform step a while."""
    faults: dict[int, BadRow] = {}
    batches: list[pa.RecordBatch] = []
    count = size = 0
    for rows in chain(reads, [None]):
        if rows and batches and rows.batch.schema != batches[0].schema:  # Of ORC's two readers.
            yield TypedRows(pa.concat_batches(batches), faults)
            batches, faults, count, size = [], {}, 0, 0
        if rows:
            batches.append(rows.batch)
            faults |= {count + position: why for position, why in rows.faults.items()}
            count, size = count + rows.batch.num_rows, size + rows.batch.get_total_buffer_size()
        if batches and (rows is None or size >= CHUNK_BYTES or count >= MOST_ROWS):
            batch = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
            batch.validate()
            yield TypedRows(batch, faults)
            batches, faults, count, size = [], {}, 0, 0


def _chunk(
    batch: pa.RecordBatch,
    lines: Sequence[int],
    original: Callable[[int], Any],
    refused: list[Reject],
) -> Chunk:
    def record(position: int) -> Record:
        return row_record(lines[position], original(lines[position]))

    return Chunk(batch.num_rows, batch, record, _Converter(batch, 0).row, refused, lines)


class _Converter:
    """Turns rows into Python's values, a few at a time."""

    def __init__(self, batch: pa.RecordBatch, first: int) -> None:
        self.numbers = range(first, first + batch.num_rows)
        self._batch = batch
        self._page: tuple[int, list[dict[str, Any]]] = -1, []

    def row(self, number: int) -> dict[str, Any]:
        page, offset = divmod(number - self.numbers.start, _CONVERTED_ROWS)
        if page != self._page[0]:
            rows = self._batch.slice(page * _CONVERTED_ROWS, _CONVERTED_ROWS)
            self._page = page, plain_values(rows.to_struct_array())
        return self._page[1][offset]


class _WholeRows:
    """Reads all the columns, but only as far as a row is asked for."""

    def __init__(self, read: ReadSection, format_: str, first_line: int) -> None:
        self._read = read
        self._format = format_
        self._first_line = first_line
        self._rest: Iterator[TypedRows] = iter(())
        self._held: _Converter | None = None

    def row(self, line: int) -> dict[str, Any]:
        with unreadable_as(self._format):
            if self._held is None or line < self._held.numbers.start:
                self._rest = self._read(None)
                self._held = _Converter(next(self._rest).batch, self._first_line)
            while line not in self._held.numbers:
                self._held = _Converter(next(self._rest).batch, self._held.numbers.stop)
            return self._held.row(line)
