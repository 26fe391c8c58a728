"""ORC."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
from pyarrow import orc

from icefeed.errors import BrokenFile
from icefeed.extras import lacking
from icefeed.formats.annotations import (
    Calendar,
    ColumnPath,
    apply_annotation,
    field_annotation,
    leaves,
    map_leaves,
    stated_type,
)
from icefeed.formats.plan import Chunk, Findings
from icefeed.formats.typed_files import (
    TypedRows,
    check_count,
    joined_files_error,
    needed_columns,
    note_schema,
    rows_at_once,
    section_chunks,
    unreadable_as,
)
from icefeed.schema.types import Struct

# The numbers of the fields in ORC's messages that Arrow does not pass on.
_FOOTER, _STATISTICS, _CALENDAR = 2, 7, 11
_VALUES, _STRINGS, _STRING_BYTES, _BINARIES, _BINARY_BYTES = 1, 4, 3, 8, 1
_JULIAN = 1
# Writers differ on whether the content includes the first bytes.
_SLACK_BYTES = 16


def orc_chunks(file: Any, schema: Struct | None, found: Findings) -> Iterator[Chunk]:
    with unreadable_as("ORC"):
        reader = orc.ORCFile(file)
        tail = reader.stripe_statistics_length + reader.file_footer_length
        known = reader.content_length + tail + reader.file_postscript_length
        if reader.content_length and reader.file_length > known + _SLACK_BYTES:
            raise joined_files_error("ORC")
        footer = _message(_message(reader.reader.serialized_file_tail())[_FOOTER][0])
        is_julian = footer[_CALENDAR] == [_JULIAN] or (
            not footer[_CALENDAR] and reader.writer == "ORC_JAVA"
        )
        annotations = {path: field_annotation(field) for path, field in leaves(reader.schema)}

        def as_meant(column: pa.Array, path: ColumnPath) -> pa.Array:
            if is_julian and (pa.types.is_date32(column.type) or _is_far(column.type)):
                return Calendar().rebased(column)
            return apply_annotation(column, annotations.get(path))

        def read(step: int, stripe: int, columns: list[str] | None) -> Iterator[TypedRows]:
            for batch in _batches(file, reader, step, stripe, columns, found):
                yield TypedRows(map_leaves(batch, as_meant) if has_changes else batch)

        has_changes = is_julian or any(annotations.values())
        note_schema(stated_type(reader.schema, as_meant if has_changes else None), found)
        step, columns = rows_at_once(reader.nrows, *_decoded(footer)), needed_columns(schema, found)
        for stripe in range(reader.nstripes):
            yield from section_chunks(partial(read, step, stripe), columns, "ORC", found)
        check_count(found.lines, reader.nrows, "the file")


def _batches(
    file: Any,
    reader: orc.ORCFile,
    step: int,
    stripe: int,
    columns: list[str] | None,
    found: Findings,
) -> Iterator[pa.RecordBatch]:
    """Arrow reads times as nanoseconds, which end in 2262. From such a one on, pyorc takes over."""
    done = 0
    try:
        for batch in reader.iter_batches(step, [stripe], columns):
            done += batch.num_rows
            yield batch
    except pa.ArrowInvalid as error:
        if "nanosecond" not in str(error):
            raise
        if remedy := lacking("orc"):
            raise BrokenFile(f"a time outside the years 1677 to 2262 {remedy}") from error
        import pyorc

        def micros(seconds: int, nanos: int, _zone: object) -> int:
            if nanos % 1000:
                found.note_times_cut("in a stripe with a far time")
            return seconds * 10**6 + nanos // 1000

        kinds = {pyorc.TypeKind.TIMESTAMP: micros, pyorc.TypeKind.DATE: int}
        converters = {kind: SimpleNamespace(from_orc=f, to_orc=None) for kind, f in kinds.items()}
        options = {"struct_repr": pyorc.StructRepr.DICT, "converters": converters}
        rows = pyorc.Reader(file, column_names=columns, **options).read_stripe(stripe)
        rows.seek(done)
        schema = pa.schema(_in_micros(f) for f in reader.schema if not columns or f.name in columns)
        while some := rows.read(step):
            yield pa.RecordBatch.from_pylist(some, schema)


def _in_micros(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz)
    elif pa.types.is_map(kind):
        kind = pa.map_(_in_micros(kind.key_field), _in_micros(kind.item_field))
    elif pa.types.is_list(kind):
        kind = pa.list_(_in_micros(kind.value_field))
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_in_micros, kind))
    return field.with_type(kind)


def _is_far(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.unit == "us")


def _decoded(footer: dict[int, list[Any]]) -> tuple[int, int]:
    """The bytes of all strings, and the number of all values."""
    size = values = 0
    for column in map(_message, footer[_STATISTICS]):
        values += sum(column[_VALUES])
        for kind, total in ((_STRINGS, _STRING_BYTES), (_BINARIES, _BINARY_BYTES)):
            size += sum(zigzag // 2 for one in column[kind] for zigzag in _message(one)[total])
    return size, values


def _message(data: bytes) -> dict[int, list[Any]]:
    """The values of a Protocol Buffers message, by field."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0

    def number() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte, position = data[position], position + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while position < len(data):
        field, kind = divmod(number(), 8)
        if kind == 0:
            fields[field].append(number())
        else:
            size = number() if kind == 2 else 8 if kind == 1 else 4
            fields[field].append(data[position : position + size])
            position += size
    return fields
