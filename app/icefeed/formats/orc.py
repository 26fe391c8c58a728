"""Reads ORC files, with Arrow, and with pyorc where a time is out of Arrow's range."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
from pyarrow import orc

from icefeed.errors import BrokenFile
from icefeed.extras import install_advice
from icefeed.formats.annotations import (
    ColumnPath,
    apply_annotation,
    field_annotation,
    leaves,
    map_leaves,
    stated_type,
)
from icefeed.formats.calendars import Calendar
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

# The numbers of the fields in ORC's Protocol Buffers messages that Arrow does not pass on.
_TAIL_FOOTER = 2
_FOOTER_STATISTICS = 7
_FOOTER_CALENDAR = 11
_COLUMN_VALUES = 1
_COLUMN_STRINGS = 4
_COLUMN_BINARIES = 8
_STRINGS_TOTAL_BYTES = 3
_BINARIES_TOTAL_BYTES = 1

_JULIAN_CALENDAR = 1
# The wire types of Protocol Buffers.
_VARINT = 0
_FIXED_64_BITS = 1
_LENGTH_PREFIXED = 2
# Writers differ on whether the content includes the first bytes.
_SLACK_BYTES = 16


def orc_chunks(file: Any, schema: Struct | None, findings: Findings) -> Iterator[Chunk]:
    with unreadable_as("ORC"):
        reader = orc.ORCFile(file)
        _check_single_file(reader)
        tail = _parse_protobuf(reader.reader.serialized_file_tail())
        footer = _parse_protobuf(tail[_TAIL_FOOTER][0])
        calendar = footer[_FOOTER_CALENDAR]
        is_julian = calendar == [_JULIAN_CALENDAR] or (not calendar and reader.writer == "ORC_JAVA")
        annotations = {path: field_annotation(field) for path, field in leaves(reader.schema)}
        needs_converting = is_julian or any(annotations.values())

        def convert_leaf(column: pa.Array, path: ColumnPath) -> pa.Array:
            if is_julian and (pa.types.is_date32(column.type) or _is_from_pyorc(column.type)):
                return Calendar().rebased(column)
            return apply_annotation(column, annotations.get(path))

        def read(batch_rows: int, stripe: int, columns: list[str] | None) -> Iterator[TypedRows]:
            for batch in _stripe_batches(file, reader, batch_rows, stripe, columns, findings):
                yield TypedRows(map_leaves(batch, convert_leaf) if needs_converting else batch)

        note_schema(
            stated_type(reader.schema, convert_leaf if needs_converting else None), findings
        )
        batch_rows = rows_at_once(reader.nrows, *_decoded_size(footer))
        columns = needed_columns(schema, findings)
        for stripe in range(reader.nstripes):
            yield from section_chunks(partial(read, batch_rows, stripe), columns, "ORC", findings)
        check_count(findings.lines, reader.nrows, "the file")


def _check_single_file(reader: orc.ORCFile) -> None:
    """Raises if the file is longer than its footer accounts for, as when two were joined."""
    tail = reader.stripe_statistics_length + reader.file_footer_length
    accounted_for = reader.content_length + tail + reader.file_postscript_length
    if reader.content_length and reader.file_length > accounted_for + _SLACK_BYTES:
        raise joined_files_error("ORC")


def _stripe_batches(
    file: Any,
    reader: orc.ORCFile,
    batch_rows: int,
    stripe: int,
    columns: list[str] | None,
    findings: Findings,
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of one stripe.

    Arrow reads times as nanoseconds, which cover only the years 1677 to 2262. From the first time
    outside them on, pyorc takes over.
    """
    rows_read = 0
    try:
        for batch in reader.iter_batches(batch_rows, [stripe], columns):
            rows_read += batch.num_rows
            yield batch
    except pa.ArrowInvalid as error:
        if "nanosecond" not in str(error):
            raise
        if remedy := install_advice("orc"):
            raise BrokenFile(f"a time outside the years 1677 to 2262 {remedy}") from error
        stripe_rows = _open_with_pyorc(file, stripe, columns, findings)
        stripe_rows.seek(rows_read)
        schema = pa.schema(_in_micros(f) for f in reader.schema if not columns or f.name in columns)
        while rows := stripe_rows.read(batch_rows):
            yield pa.RecordBatch.from_pylist(rows, schema)


def _open_with_pyorc(file: Any, stripe: int, columns: list[str] | None, findings: Findings) -> Any:
    """Returns a reader of a stripe's rows as dicts, with times in microseconds, dates in days."""
    import pyorc

    def micros(seconds: int, nanos: int, _zone: object) -> int:
        if nanos % 1000:
            findings.note_times_cut("in a stripe with a far time")
        return seconds * 10**6 + nanos // 1000

    kinds = {pyorc.TypeKind.TIMESTAMP: micros, pyorc.TypeKind.DATE: int}
    converters = {kind: SimpleNamespace(from_orc=f, to_orc=None) for kind, f in kinds.items()}
    options = {"struct_repr": pyorc.StructRepr.DICT, "converters": converters}
    return pyorc.Reader(file, column_names=columns, **options).read_stripe(stripe)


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


def _is_from_pyorc(kind: pa.DataType) -> bool:
    """Whether it is a time in microseconds, which only pyorc gives."""
    return bool(pa.types.is_timestamp(kind) and kind.unit == "us")


def _decoded_size(footer: dict[int, list[Any]]) -> tuple[int, int]:
    """Returns the bytes of all of a file's strings and binaries, and the number of its values."""
    totals = ((_COLUMN_STRINGS, _STRINGS_TOTAL_BYTES), (_COLUMN_BINARIES, _BINARIES_TOTAL_BYTES))
    size = values = 0
    for column in map(_parse_protobuf, footer[_FOOTER_STATISTICS]):
        values += sum(column[_COLUMN_VALUES])
        for kind, total in totals:
            for statistics in map(_parse_protobuf, column[kind]):
                size += sum(zigzag // 2 for zigzag in statistics[total])
    return size, values


def _parse_protobuf(data: bytes) -> dict[int, list[Any]]:
    """Returns the values of a Protocol Buffers message by field: numbers, or else their bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    position = 0

    def read_varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value

    while position < len(data):
        field, wire_type = divmod(read_varint(), 8)
        if wire_type == _VARINT:
            fields[field].append(read_varint())
            continue
        if wire_type == _LENGTH_PREFIXED:
            size = read_varint()
        else:
            size = 8 if wire_type == _FIXED_64_BITS else 4
        fields[field].append(data[position : position + size])
        position += size
    return fields
