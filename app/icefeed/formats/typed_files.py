"""ORC, and what the typed formats share.

A row's number stands for its line, and its JSON for its text.
"""

import errno
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile, IcefeedError
from icefeed.formats.plan import MOST_COLUMNS, Chunk, Findings, Record, Reject
from icefeed.schema.json_text import DEEPEST, json_text
from icefeed.schema.text import Blob, Misfit, shown
from icefeed.schema.typed import plain_values, table_type
from icefeed.schema.types import Struct, Type, children, walk

UNFIT_INT96 = "its int96 time is outside the years 1 to 9999, or finer than a microsecond"

# As a plain string, bytes could not be told from text when a reject is tried again.
_BLOB_KEY = "$base64"
# Rows are turned into Python's values this many at a time.
_CONVERTED_ROWS = 1024
_MOST_CHUNK_ROWS = 65_536
_CHUNK_BYTES = 16 * 1024**2


def orc_chunks(file: Any, found: Findings) -> Iterator[Chunk]:
    from pyarrow import orc

    with unreadable_as("ORC"):
        reader = orc.ORCFile(file)
        note_schema(table_type(pa.struct(reader.schema)), found)
        for index in range(reader.nstripes):
            stripe = reader.read_stripe(index)
            step = chunk_rows(stripe.num_rows, stripe.nbytes)
            for start in range(0, stripe.num_rows, step):
                yield from typed_chunks(stripe.slice(start, step), found, {})


def chunk_rows(rows: int, size: int) -> int:
    return min(max(rows * _CHUNK_BYTES // max(size, 1), 1), _MOST_CHUNK_ROWS)


def typed_chunks(
    batch: pa.RecordBatch, found: Findings, faults: dict[int, Misfit]
) -> Iterator[Chunk]:
    """`faults` are rows that the format's reader cannot vouch for."""
    first_line, found.lines = found.lines + 1, found.lines + batch.num_rows
    lines: Sequence[int] = range(first_line, found.lines + 1)
    if faults:
        whole = _chunk(batch, lines)
        yield Chunk.of_refused(
            [Reject(whole.record(p), fault) for p, fault in sorted(faults.items())]
        )
        positions = pa.array(range(batch.num_rows), pa.int64())
        kept = positions.filter(pc.invert(pc.is_in(positions, pa.array(faults, pa.int64()))))
        batch, lines = batch.take(kept), [first_line + position for position in kept.to_pylist()]
    yield _chunk(batch, lines)


def row_record(line: int, row: dict[str, Any]) -> Record:
    return Record(line, json_text(_marked(row)).encode(errors="backslashreplace"))


def with_blobs(value: Any) -> Any:
    """The values of a `row_record` that has been parsed."""
    match value:
        case dict() if list(value) == [_BLOB_KEY] and isinstance(value[_BLOB_KEY], str):
            return Blob(value[_BLOB_KEY])
        case dict():
            return {key: with_blobs(member) for key, member in value.items()}
        case list():
            return list(map(with_blobs, value))
    return value


def _marked(value: Any) -> Any:
    match value:
        case Blob():
            return {_BLOB_KEY: value}
        case dict():
            return {key: _marked(member) for key, member in value.items()}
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
            raise BrokenFile(f"it has two columns named {shown(name)}; rename one")
    found.own_schema = schema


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
        cause = (str(error).splitlines() or [type(error).__name__])[0][:200].rstrip(".")
        raise BrokenFile(
            f"it cannot be read as {format_} ({cause}); check source.file.format, or write and "
            "upload it again"
        ) from error


def _chunk(batch: pa.RecordBatch, lines: Sequence[int]) -> Chunk:
    converted: dict[int, list[dict[str, Any]]] = {}

    def row(position: int) -> dict[str, Any]:
        page, offset = divmod(position, _CONVERTED_ROWS)
        if page not in converted:
            converted.clear()
            rows = batch.slice(page * _CONVERTED_ROWS, _CONVERTED_ROWS)
            converted[page] = plain_values(rows.to_struct_array())
        return converted[page][offset]

    return Chunk(
        batch.num_rows,
        batch,
        lambda position: row_record(lines[position], row(position)),
        row,
    )
