"""Reads Avro container files: with the native decoder where it can, and else with fastavro.

fastavro only decodes the records. Its reader of blocks checks neither their checksums nor their
counts, and its logical types round decimals, know no nanoseconds and fail a file for one far date.
"""

import base64
import io
import json
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache, partial, reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import cramjam
import fastavro
import pyarrow as pa
from fastavro.read import HEADER_SCHEMA, LOGICAL_READERS

from icefeed.errors import BrokenFile
from icefeed.extras import install_advice
from icefeed.formats.annotations import duration_text
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.unpacking import DECOMPRESSORS
from icefeed.formats.calendars import Calendar
from icefeed.formats.plan import Chunk, Findings, Record, Reject
from icefeed.formats.typed_files import note_schema, row_record, unreadable_as
from icefeed.schema import types
from icefeed.schema.causes import BadRow, RejectCode, quote_content
from icefeed.schema.infer import merged_type
from icefeed.schema.json_text import MOST_VALUES
from icefeed.schema.text import Blob, Number, UnionBranch
from icefeed.schema.typed import float_text, time_text
from icefeed.schema.types import NULL, STRING, Field, Map, Scalar, Struct, Type, array_of

if TYPE_CHECKING:
    from icefeed.formats.avro.native import NativeDecoder

_Block = tuple[int, bytes]
"""A block's number of records, and their bytes."""
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 1024**2
_LARGEST_BLOCK_BYTES = 2 * streams.LONGEST_RECORD_BYTES
_NO_RECORD = BadRow(None, "it is not a record", RejectCode.NO_FIELDS)
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_TYPES = {
    "null": NULL,
    "boolean": types.BOOLEAN,
    "int": types.INT,
    "long": types.BIGINT,
    "float": types.FLOAT,
    "double": types.DOUBLE,
    "bytes": types.BINARY,
    "fixed": types.BINARY,
    "string": STRING,
    "enum": STRING,
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **DECOMPRESSORS,
    "deflate": partial(zlib.decompressobj, -15),  # Without zlib's header.
    "zstandard": DECOMPRESSORS["zstd"],
}
_Convert = Callable[[Any], Any]

# A logical type of our own, whose schema holds the function that fastavro is to call on each value.
_OUR_LOGICAL_TYPE = "icefeed"
LOGICAL_READERS.update(
    {
        f"{kind}-{_OUR_LOGICAL_TYPE}": lambda value, schema, _: (schema or {})["convert"](value)
        for kind in (*_TYPES, "record", "array", "map")
    }
)


def avro_chunks(source: streams.PeekedStream, findings: Findings) -> Iterator[Chunk]:
    with unreadable_as("Avro"):
        stream: Any = _FullReads(source)
        header: Any = fastavro.schemaless_reader(stream, HEADER_SCHEMA)
        metadata = {key: value.decode(errors="replace") for key, value in header["meta"].items()}
        schema = json.loads(metadata["avro.schema"])
        calendar = Calendar.from_metadata(metadata)
        decoder = _Decoder(schema, calendar)
        note_schema(decoder.type, findings)
        findings.avro_schema = metadata["avro.schema"]
        blocks = _read_blocks(stream, metadata.get("avro.codec", "null"), header["sync"])
        native = _native_decoder(schema) if calendar == Calendar() else None
        for group in _group_blocks(blocks, native.most_bytes if native else _CHUNK_BYTES):
            batch = None
            _, first_data = group[0]  # A block that is over the limit is a group by itself.
            if native and len(first_data) <= native.most_bytes:
                batch = native.batch(group)
            if batch is None:
                yield from _careful_chunks(decoder, group, findings)
            else:
                yield _native_chunk(batch, decoder, group, findings)
        yield _records_chunk([], findings)  # Even a file without blocks gives a chunk.


def _native_decoder(schema: Any) -> "NativeDecoder | None":
    if install_advice("avro"):
        return None
    from icefeed.formats.avro.native import NativeDecoder, Unsupported

    try:
        return NativeDecoder(schema)
    except Unsupported:
        return None


def _group_blocks(blocks: Iterator[_Block], most_bytes: int) -> Iterator[list[_Block]]:
    """Groups the blocks, with at most `most_bytes` and MOST_ROWS in each group of several."""
    group: list[_Block] = []
    size = rows = 0
    for count, data in blocks:
        size += len(data) + 1
        rows += count
        if group and (size > most_bytes or rows > streams.MOST_ROWS):
            yield group
            group = []
            size = len(data)
            rows = count
        group.append((count, data))
    if group:
        yield group


def _careful_chunks(
    decoder: "_Decoder", blocks: list[_Block], findings: Findings
) -> Iterator[Chunk]:
    """Decodes the blocks with fastavro, a record at a time."""
    rows = []
    size = 0
    for count, block in blocks:
        for row, row_bytes in decoder.records(block, count):
            rows.append(row)
            size += row_bytes
            if size >= _CHUNK_BYTES or len(rows) == _CHUNK_ROWS:
                yield _records_chunk(rows, findings)
                rows = []
                size = 0
    yield _records_chunk(rows, findings)


def _native_chunk(
    batch: pa.RecordBatch, decoder: "_Decoder", blocks: list[_Block], findings: Findings
) -> Chunk:
    """Makes a chunk of what the native decoder has given.

    A row that is asked for by itself is decoded again by fastavro, with its whole block.
    """
    lines = range(findings.lines + 1, findings.lines + 1 + len(batch))
    findings.lines += len(batch)
    starts = list(accumulate((count for count, _ in blocks), initial=0))

    @lru_cache(1)
    def rows_of(index: int) -> list[Any]:
        count, data = blocks[index]
        with unreadable_as("Avro"):
            return [row for row, _ in decoder.records(data, count)]

    def values(position: int) -> Any:
        index = bisect_right(starts, position) - 1
        return rows_of(index)[position - starts[index]]

    def record(position: int) -> Record:
        return row_record(lines[position], values(position))

    return Chunk(len(batch), batch, record, values, refused=[], lines=lines)


class _FullReads:
    """A stream that reads all that is asked for, and knows whether more follows.

    fastavro takes a short read for the end of the file.
    """

    def __init__(self, source: streams.PeekedStream) -> None:
        self._source = source
        self._next_byte = source.read(1)

    @property
    def has_more(self) -> bool:
        return bool(self._next_byte)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_BLOCK_BYTES:
            raise _too_large_error()
        data = self._next_byte + streams.read_fully(self._source, size)
        self._next_byte = data[size:]
        return data[:size]


def _read_blocks(stream: Any, codec: str, sync: bytes) -> Iterator[_Block]:
    while stream.has_more:
        count = fastavro.schemaless_reader(stream, "long")
        data = fastavro.schemaless_reader(stream, "bytes")
        assert isinstance(count, int)
        assert isinstance(data, bytes)
        if stream.read(len(sync)) != sync:
            raise ValueError("a block does not end with the sync marker")
        yield count, _decompress_block(data, codec)


def _decompress_block(data: bytes, codec: str) -> bytes:
    if codec == "null":
        return data
    if codec == "snappy":
        if cramjam.snappy.decompress_raw_len(data[:-4]) > _LARGEST_BLOCK_BYTES:
            raise _too_large_error()
        block = bytes(cramjam.snappy.decompress_raw(data[:-4]))
        if zlib.crc32(block) != int.from_bytes(data[-4:]):
            raise ValueError("a block does not have its checksum")
        return block
    if codec not in _DECOMPRESSORS:
        raise BrokenFile(
            f"its codec {quote_content(codec)} is not one of Avro's; write it with another"
        )
    decompressor = _DECOMPRESSORS[codec]()
    block = bytes(decompressor.decompress(data, _LARGEST_BLOCK_BYTES))
    if not decompressor.eof:
        if len(block) == _LARGEST_BLOCK_BYTES:
            raise _too_large_error()
        raise ValueError("a block is cut off")
    return block


def _too_large_error() -> BrokenFile:
    return BrokenFile(
        f"it is damaged, or has a block of over {_LARGEST_BLOCK_BYTES // 1024**2} MB or a record "
        f"of over {MOST_VALUES:,} values; write it again, with smaller ones"
    )


class _Decoder:
    """Decodes blocks with fastavro, into records as parsed JSON would hold them."""

    def __init__(self, schema: Any, calendar: Calendar) -> None:
        self._calendar = calendar
        self._named: dict[str, Type] = {}
        self._has_branches = False
        self._values_in_record = 0
        rewritten, self.type = self._rewrite(schema, is_top=True)
        self._schema = fastavro.parse_schema(rewritten)

    def records(self, block: bytes, count: int) -> Iterator[tuple[Any, int]]:
        """Yields each record of a block, with about its size in bytes."""
        if not 0 <= count <= max(len(block), MOST_VALUES):
            raise _too_large_error()
        data = io.BytesIO(block)
        for _ in range(count):
            start = data.tell()
            self._values_in_record = 0
            record = fastavro.schemaless_reader(
                data,
                self._schema,
                return_record_name=self._has_branches,
                return_record_name_override=self._has_branches,
                handle_unicode_errors="surrogateescape",
            )
            size = data.tell() - start + self._values_in_record
            if self._has_branches:
                record = _with_branches(record)
            yield record, size
        if data.tell() != len(block):
            raise ValueError("a block has more records than it states")

    def _rewrite(
        self, schema: Any, is_top: bool = False, is_item: bool = False
    ) -> tuple[Any, Type]:
        """Returns the schema with our conversions in it, and its type in a table.

        `is_item` says that it is of an array's items or a map's values, which are counted.
        """
        if isinstance(schema, list):
            return self._rewrite_union(schema, is_top, is_item)
        if isinstance(schema, str) and schema not in _TYPES:
            # A record that holds itself is not yet named here, and is kept as JSON text.
            return schema, self._named.get(schema.rpartition(".")[2], STRING)
        rewritten = dict(schema) if isinstance(schema, dict) else {"type": schema}
        type_: Type
        convert: _Convert | None = None
        match rewritten["type"]:
            case "record" | "error":
                wire_fields = []
                fields = []
                for field in rewritten["fields"]:
                    name = field["name"]
                    field_schema, field_type = self._rewrite(field["type"])
                    wire_fields.append({"name": name, "type": field_schema})
                    fields.append(Field(name, field_type))
                rewritten |= {"type": "record", "fields": wire_fields}
                type_ = Struct(tuple(fields))
                is_item = True  # A record is counted wherever it is.
            case "array":
                rewritten["items"], item = self._rewrite(rewritten["items"], is_item=True)
                type_ = array_of(item)
            case "map":
                rewritten["values"], value = self._rewrite(rewritten["values"], is_item=True)
                type_ = Map(Field("key", STRING, required=True), Field("value", value))
            case str(kind) if kind in _TYPES:
                type_, convert = self._scalar_conversion(rewritten)
            case inner:
                return self._rewrite(inner, is_top, is_item)
        rewritten.pop("logicalType", None)
        if is_item or "name" in rewritten:
            convert = partial(self._counted, convert)
        self._named[rewritten.get("name", "").rpartition(".")[2]] = type_
        if convert:
            rewritten |= {"logicalType": _OUR_LOGICAL_TYPE, "convert": convert}
        return rewritten, type_

    def _rewrite_union(self, union: list[Any], is_top: bool, is_item: bool) -> tuple[Any, Type]:
        """Rewrites each branch. A union of several records is JSON text, but for the top one."""
        branches = [self._rewrite(branch, is_item=is_item) for branch in union]
        schemas = [schema for schema, _ in branches]
        branch_types = [type_ for _, type_ in branches]
        has_several_records = sum(isinstance(type_, Struct) for type_ in branch_types) > 1
        self._has_branches |= has_several_records
        if has_several_records and not is_top:
            return schemas, STRING
        return schemas, reduce(merged_type, [NULL, *branch_types])

    def _counted(self, convert: _Convert | None, value: Any) -> Any:
        """Converts a value, and raises if its record has too many.

        An item may take no bytes at all, so a tiny file can hold more than memory does.
        """
        self._values_in_record += 1
        if self._values_in_record > MOST_VALUES:
            raise _too_large_error()
        return convert(value) if convert else value

    def _scalar_conversion(self, schema: dict[str, Any]) -> tuple[Type, _Convert | None]:
        """Returns a scalar's type in a table, and what turns its values into a record's."""
        kind = schema["type"]
        logical, _, unit = str(schema.get("logicalType")).rpartition("-")
        match kind, logical, unit:
            case "bytes" | "fixed", "", "decimal" if "precision" in schema:
                precision = int(schema["precision"])
                scale = int(schema.get("scale", 0))
                is_storable = 0 <= scale <= precision <= 38
                type_ = Scalar("decimal", precision, scale) if is_storable else STRING
                return type_, partial(_decimal_text, scale)
            case "fixed", "", "uuid" if schema["size"] == 16:
                return STRING, lambda data: str(uuid.UUID(bytes=data))
            case "fixed", "", "duration" if schema["size"] == 12:
                return STRING, duration_text
            case "int", "", "date":
                calendar = self._calendar if self._calendar.dates else None
                return types.DATE, partial(_rebased_time_text, calendar, "D", "")
            case "long", "timestamp", _ if unit in _UNITS:
                calendar = self._calendar if self._calendar.times else None
                return types.TIMESTAMP, partial(_rebased_time_text, calendar, _UNITS[unit], "Z")
            case "long", "local-timestamp", _ if unit in _UNITS:
                return types.TIMESTAMP_NTZ, partial(_rebased_time_text, None, _UNITS[unit], "")
            case "int" | "long", "time", _ if unit in _UNITS:
                return STRING, lambda n: time_text(n, _UNITS[unit]).removeprefix("1970-01-01T")
            case "int" | "long", _, _:
                if str(schema.get("spark.sql.catalyst.type")).startswith("interval"):
                    return STRING, ("P{}M" if kind == "int" else "{}us").format
                return _TYPES[kind], Number
            case "float" | "double", _, _:
                return _TYPES[kind], lambda value: Number(float_text(value))
            case "bytes" | "fixed", _, _:
                return types.BINARY, lambda data: Blob(base64.b64encode(data).decode())
        return _TYPES[kind], None


def _decimal_text(scale: int, data: bytes) -> Number:
    unscaled = int.from_bytes(data, signed=True)
    return Number(format(Decimal(f"{unscaled}E{-scale}"), "f"))


def _rebased_time_text(calendar: Calendar | None, unit: str, suffix: str, value: int) -> str:
    return time_text(calendar.gregorian(value, unit) if calendar else value, unit, suffix)


def _with_branches(value: Any) -> Any:
    """Replaces fastavro's pairs of a type's name and a value: a record becomes a UnionBranch."""
    match value:
        case tuple((name, dict(members))):
            return UnionBranch(name.rpartition(".")[2], _with_branches(members))
        case tuple((_, inner)):
            return inner
        case dict():
            return {name: _with_branches(member) for name, member in value.items()}
        case list():
            return list(map(_with_branches, value))
    return value


def _records_chunk(values: list[Any], findings: Findings) -> Chunk:
    """Makes a chunk of decoded values. Those that are no records are refused."""
    numbered = list(enumerate(values, start=findings.lines + 1))
    findings.lines += len(values)
    refused = [
        Reject(row_record(line, value), _NO_RECORD)
        for line, value in numbered
        if not isinstance(value, dict)
    ]
    lines = [line for line, value in numbered if isinstance(value, dict)]
    rows = [value for value in values if isinstance(value, dict)]

    def record(position: int) -> Record:
        return row_record(lines[position], rows[position])

    return Chunk(len(rows), None, record, rows.__getitem__, refused, lines)
