"""What the readers of Parquet, ORC and Avro share.

These files have no lines and no text. A row's number stands for its line, and its JSON for its
text. A "section" is a row group of Parquet or a stripe of ORC.
"""

import errno
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.errors import BrokenFile, IcefeedError
from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, MOST_ROWS
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings, Record, Reject
from icefeed.schema.causes import BadRow, quote_content
from icefeed.schema.json_text import DEEPEST, MOST_VALUES, json_text
from icefeed.schema.text import Blob, JsonText, NotJsonText, UnionBranch
from icefeed.schema.typed import plain_values
from icefeed.schema.types import Struct, Type, children, walk

CHUNK_BYTES = 8 * 1024**2
# A file's rows may differ a thousandfold in size, and only reading them tells.
MOST_ROWS_AT_ONCE = 2048
# In plain JSON, these could not be told from other text, nor a union's branch from a member.
_KEYS_BY_CLASS = {Blob: "$base64", JsonText: "$json", NotJsonText: "$string"}
_CLASSES_BY_KEY = {key: class_ for class_, key in _KEYS_BY_CLASS.items()}
_BRANCH_KEY = "$branch"
# A row's own member with such a name gets one `$` more.
_LIKE_A_TAG = re.compile(r"\$+(base64|json|string|branch)")
_ROWS_IN_A_PAGE = 256


@dataclass(frozen=True)
class TypedRows:
    """The rows that one read of a section has given."""

    batch: pa.RecordBatch
    faults: dict[int, BadRow] = field(default_factory=dict)
    """A cause for each row that the format's reader cannot vouch for, by its position."""


ReadSection = Callable[[list[str] | None], Iterator[TypedRows]]
"""Reads these columns, or all, of one section."""


def needed_columns(schema: Struct | None, findings: Findings) -> list[str] | None:
    """Returns the names of the columns to read, or None for all of them.

    The columns that are left out are noted as unknown.
    """
    names = [column.name for column in children(findings.stated_schema or Struct(()))]
    needed = [name for name in names if schema is None or schema.reads(name)]
    # To both libraries, a dot means a member of a struct.
    if len(needed) in (0, len(names)) or any("." in name for name in names):
        return None
    findings.unknown_fields.update(set(names).difference(needed))
    return needed


def section_chunks(
    read: ReadSection, columns: list[str] | None, format_: str, findings: Findings
) -> Iterator[Chunk]:
    """Yields the chunks of one section, with only these columns.

    The other columns are read only if a reject needs its whole row.
    """
    whole_rows = _WholeRows(read, format_, findings.lines + 1)
    for rows in _coalesced(read(columns)):
        batch = rows.batch
        first = findings.lines + 1
        findings.lines += batch.num_rows
        lines: Sequence[int] = range(first, findings.lines + 1)
        original = _RowConverter(batch, first).row if columns is None else whole_rows.row
        refused = [
            Reject(row_record(lines[position], original(lines[position])), cause)
            for position, cause in sorted(rows.faults.items())
        ]
        if refused:
            kept = np.setdiff1d(np.arange(batch.num_rows), list(rows.faults))
            batch = batch.take(kept)
            lines = (kept + first).tolist()
        yield _make_chunk(batch, lines, original, refused)


def rows_at_once(rows: int, size: int, values: int = 0) -> int:
    """Returns how many rows to read at a time, given the decoded size of so many rows.

    `values` is how many values they hold. Raises BrokenFile if the rows are too large to read.
    """
    if size > max(rows, 1) * LONGEST_RECORD_BYTES or values > max(rows, 1) * MOST_VALUES:
        raise BrokenFile(
            f"a row has over {LONGEST_RECORD_BYTES // 1024**2} MB or {MOST_VALUES:,} values; "
            "write smaller rows, or leave that column out of the schema"
        )
    rows_in_a_chunk = rows * CHUNK_BYTES // max(size + 8 * values, 1)
    return min(max(rows_in_a_chunk, 1), MOST_ROWS_AT_ONCE)


def check_count(read: int, stated: int, what: str) -> None:
    """Raises BrokenFile unless as many rows were read as the file states."""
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
    """Returns the record that stands for a row: its number, and its values as JSON."""
    return Record(line, json_text(_tagged(row)).encode(errors="backslashreplace"))


def untagged(value: Any) -> Any:
    """Restores the kinds of text, and the union branches, in the parsed JSON of a `row_record`."""
    match value:
        case dict():
            if len(value) == 1:
                ((key, text),) = value.items()
                if key in _CLASSES_BY_KEY and isinstance(text, str):
                    return _CLASSES_BY_KEY[key](text)
            if isinstance(branch := value.get(_BRANCH_KEY), str):
                members = {key: member for key, member in value.items() if key != _BRANCH_KEY}
                return UnionBranch(branch, _untagged_members(members))
            return _untagged_members(value)
        case list():
            return list(map(untagged, value))
    return value


def _untagged_members(members: dict[str, Any]) -> dict[str, Any]:
    return {_unescaped(key): untagged(member) for key, member in members.items()}


def _escaped(key: str) -> str:
    return f"${key}" if _LIKE_A_TAG.fullmatch(key) else key


def _unescaped(key: str) -> str:
    return key[1:] if key.startswith("$$") and _LIKE_A_TAG.fullmatch(key) else key


def _tagged(value: Any) -> Any:
    match value:
        case Blob() | JsonText() | NotJsonText():
            return {_KEYS_BY_CLASS[type(value)]: str(value)}
        case dict():
            name = {_BRANCH_KEY: value.name} if isinstance(value, UnionBranch) else {}
            return name | {_escaped(key): _tagged(member) for key, member in value.items()}
        case list():
            return list(map(_tagged, value))
    return value


def note_schema(schema: Type, findings: Findings) -> None:
    """Records the schema that a file states. Raises BrokenFile if no table could take it."""
    if not isinstance(schema, Struct):
        raise BrokenFile(f"it holds values of type {schema}, not records")
    paths = [(), *walk(schema)]
    if len(paths) > MOST_COLUMNS + 1 or max(map(len, paths)) > DEEPEST:
        raise BrokenFile(f"it has over {MOST_COLUMNS:,} columns, or is nested over {DEEPEST} deep")
    for path in paths:
        names = Counter(field.name for field in children(path[-1].type if path else schema))
        for name, count in names.items():
            if count > 1:
                raise BrokenFile(f"it has two columns named {quote_content(name)}; rename one")
    findings.stated_schema = findings.columns = schema


@contextmanager
def unreadable_as(format_: str) -> Iterator[None]:
    """Turns the errors of a format's library into BrokenFile, but for those of the disk.

    The libraries raise errors of many types for damage, even for want of memory.
    """
    try:
        yield
    except IcefeedError:
        raise
    except Exception as error:
        # EINVAL is from a wild seek in a damaged file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = (str(error).splitlines() or [type(error).__name__])[0].rstrip(".")
        raise BrokenFile(
            f"it cannot be read as {format_} ({quote_content(cause, 200)}); check "
            "source.file.format, or write and upload it again"
        ) from error


def _coalesced(reads: Iterator[TypedRows]) -> Iterator[TypedRows]:
    """Joins small reads into larger ones, since each chunk costs the conform step a while."""
    pending = _PendingRows()
    for rows in reads:
        if pending.batches and rows.batch.schema != pending.batches[0].schema:
            # ORC's second reader has taken over.
            yield TypedRows(pa.concat_batches(pending.batches), pending.faults)
            pending = _PendingRows()
        pending.add(rows)
        if pending.size >= CHUNK_BYTES or pending.count >= MOST_ROWS:
            yield pending.validated()
            pending = _PendingRows()
    if pending.batches:
        yield pending.validated()


class _PendingRows:
    """Reads that are to become one chunk."""

    def __init__(self) -> None:
        self.batches: list[pa.RecordBatch] = []
        self.faults: dict[int, BadRow] = {}
        self.count = 0
        self.size = 0

    def add(self, rows: TypedRows) -> None:
        self.batches.append(rows.batch)
        self.faults |= {self.count + position: cause for position, cause in rows.faults.items()}
        self.count += rows.batch.num_rows
        self.size += rows.batch.get_total_buffer_size()

    def validated(self) -> TypedRows:
        """Returns all the rows in one batch. Raises if Arrow finds that batch malformed."""
        batch = pa.concat_batches(self.batches) if len(self.batches) > 1 else self.batches[0]
        batch.validate()
        return TypedRows(batch, self.faults)


def _make_chunk(
    batch: pa.RecordBatch,
    lines: Sequence[int],
    original: Callable[[int], Any],
    refused: list[Reject],
) -> Chunk:
    def record(position: int) -> Record:
        return row_record(lines[position], original(lines[position]))

    return Chunk(batch.num_rows, batch, record, _RowConverter(batch, 0).row, refused, lines)


class _RowConverter:
    """Turns a batch's rows, which are numbered from `first`, into records, a page at a time."""

    def __init__(self, batch: pa.RecordBatch, first: int) -> None:
        self.numbers = range(first, first + batch.num_rows)
        self._batch = batch
        self._page_index = -1
        self._page: list[dict[str, Any]] = []

    def row(self, number: int) -> dict[str, Any]:
        page_index, offset = divmod(number - self.numbers.start, _ROWS_IN_A_PAGE)
        if page_index != self._page_index:
            rows = self._batch.slice(page_index * _ROWS_IN_A_PAGE, _ROWS_IN_A_PAGE)
            self._page = plain_values(rows.to_struct_array())
            self._page_index = page_index
        return self._page[offset]


class _WholeRows:
    """Reads a section again with all its columns, but only as far as a row is asked for."""

    def __init__(self, read: ReadSection, format_: str, first_line: int) -> None:
        self._read = read
        self._format = format_
        self._first_line = first_line
        self._reads: Iterator[TypedRows] = iter(())
        self._converter: _RowConverter | None = None

    def row(self, line: int) -> dict[str, Any]:
        with unreadable_as(self._format):
            if self._converter is None or line < self._converter.numbers.start:
                self._reads = self._read(None)
                self._converter = _RowConverter(next(self._reads).batch, self._first_line)
            while line not in self._converter.numbers:
                self._converter = _RowConverter(
                    next(self._reads).batch, self._converter.numbers.stop
                )
            return self._converter.row(line)
