"""Avro container files.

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
from icefeed.extras import lacking
from icefeed.formats.annotations import Calendar, duration_text
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import DECOMPRESSORS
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
"""Its number of records, and their bytes."""
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 1024**2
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

# A logical type of our own, whose schema holds its conversion.
_OWN = "icefeed"
LOGICAL_READERS.update(
    {
        f"{kind}-{_OWN}": lambda value, schema, _: (schema or {})["convert"](value)
        for kind in (*_TYPES, "record", "array", "map")
    }
)


def avro_chunks(source: streams.Peeked, found: Findings) -> Iterator[Chunk]:
    with unreadable_as("Avro"):
        stream: Any = _Exact(source)
        header: Any = fastavro.schemaless_reader(stream, HEADER_SCHEMA)
        metadata = {key: value.decode(errors="replace") for key, value in header["meta"].items()}
        schema, calendar = json.loads(metadata["avro.schema"]), Calendar.of(metadata)
        decoder = _Decoder(schema, calendar)
        note_schema(decoder.type, found)
        found.avro_schema = metadata["avro.schema"]
        blocks = _blocks(stream, metadata.get("avro.codec", "null"), header["sync"])
        native = _native(schema) if calendar == Calendar() else None
        for run in _runs(blocks, native.most_bytes if native else _CHUNK_BYTES):
            is_small = native and len(run[0][1]) <= native.most_bytes
            batch = native.batch(run) if native and is_small else None
            if batch is None:
                yield from _careful_chunks(decoder, run, found)
            else:
                yield _native_chunk(batch, decoder, run, found)
        yield _chunk([], found)


def _native(schema: Any) -> "NativeDecoder | None":
    if lacking("avro"):
        return None
    from icefeed.formats.avro.native import NativeDecoder, Unsupported

    try:
        return NativeDecoder(schema)
    except Unsupported:
        return None


def _runs(blocks: Iterator[_Block], most_bytes: int) -> Iterator[list[_Block]]:
    run: list[_Block] = []
    size = rows = 0
    for count, data in blocks:
        size, rows = size + len(data) + 1, rows + count
        if run and (size > most_bytes or rows > streams.MOST_ROWS):
            yield run
            run, size, rows = [], len(data), count
        run.append((count, data))
    yield from filter(None, [run])


def _careful_chunks(decoder: "_Decoder", blocks: list[_Block], found: Findings) -> Iterator[Chunk]:
    rows, size = [], 0
    for count, block in blocks:
        for row, row_bytes in decoder.records(block, count):
            rows.append(row)
            if (size := size + row_bytes) >= _CHUNK_BYTES or len(rows) == _CHUNK_ROWS:
                yield _chunk(rows, found)
                rows, size = [], 0
    yield _chunk(rows, found)


def _native_chunk(
    batch: pa.RecordBatch, decoder: "_Decoder", blocks: list[_Block], found: Findings
) -> Chunk:
    """A row that is asked for by itself is decoded again, with its block."""
    lines = range(found.lines + 1, found.lines + 1 + len(batch))
    found.lines += len(batch)
    starts = list(accumulate((count for count, _ in blocks), initial=0))

    @lru_cache(1)
    def rows_of(index: int) -> list[Any]:
        with unreadable_as("Avro"):
            return [row for row, _ in decoder.records(blocks[index][1], blocks[index][0])]

    def values(position: int) -> Any:
        index = bisect_right(starts, position) - 1
        return rows_of(index)[position - starts[index]]

    return Chunk(len(batch), batch, lambda at: row_record(lines[at], values(at)), values, [], lines)


class _Exact:
    """fastavro takes a short read for the end of the file."""

    def __init__(self, source: streams.Peeked) -> None:
        self._source = source
        self._next = source.read(1)

    @property
    def has_more(self) -> bool:
        return bool(self._next)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_BLOCK_BYTES:
            raise _too_large()
        data = self._next + streams.read_fully(self._source, size)
        self._next = data[size:]
        return data[:size]


def _blocks(stream: Any, codec: str, sync: bytes) -> Iterator[_Block]:
    while stream.has_more:
        count, data = (fastavro.schemaless_reader(stream, kind) for kind in ("long", "bytes"))
        assert isinstance(count, int)
        assert isinstance(data, bytes)
        if stream.read(len(sync)) != sync:
            raise ValueError("a block does not end with the sync marker")
        yield count, _unpacked(data, codec)


def _unpacked(data: bytes, codec: str) -> bytes:
    if codec == "null":
        return data
    if codec == "snappy":
        if cramjam.snappy.decompress_raw_len(data[:-4]) > _LARGEST_BLOCK_BYTES:
            raise _too_large()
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
        raise (
            _too_large() if len(block) == _LARGEST_BLOCK_BYTES else ValueError("a block is cut off")
        )
    return block


def _too_large() -> BrokenFile:
    return BrokenFile(
        f"it is damaged, or has a block of over {_LARGEST_BLOCK_BYTES // 1024**2} MB or a record "
        f"of over {MOST_VALUES:,} values; write it again, with smaller ones"
    )


class _Decoder:
    """Gives records as JSON would hold them."""

    def __init__(self, schema: Any, calendar: Calendar) -> None:
        self._calendar = calendar
        self._named: dict[str, Type] = {}
        self._has_branches = False
        self._values = 0
        own, self.type = self._rewritten(schema, is_top=True)
        self._schema = fastavro.parse_schema(own)

    def records(self, block: bytes, count: int) -> Iterator[tuple[Any, int]]:
        """Each with about its size."""
        if not 0 <= count <= max(len(block), MOST_VALUES):
            raise _too_large()
        data = io.BytesIO(block)
        for _ in range(count):
            start, self._values = data.tell(), 0
            record = fastavro.schemaless_reader(
                data,
                self._schema,
                return_record_name=self._has_branches,
                return_record_name_override=self._has_branches,
                handle_unicode_errors="surrogateescape",
            )
            size = data.tell() - start + self._values
            yield _with_branches(record) if self._has_branches else record, size
        if data.tell() != len(block):
            raise ValueError("a block has more records than it states")

    def _rewritten(
        self, schema: Any, is_top: bool = False, is_item: bool = False
    ) -> tuple[Any, Type]:
        """The schema with our conversions in it, and its type in a table."""
        type_: Type
        if isinstance(schema, list):
            branches = [self._rewritten(branch, is_item=is_item) for branch in schema]
            kinds = [type_ for _, type_ in branches]
            has_several = sum(isinstance(type_, Struct) for type_ in kinds) > 1
            self._has_branches |= has_several
            type_ = STRING if has_several and not is_top else reduce(merged_type, [NULL, *kinds])
            return [branch for branch, _ in branches], type_
        if isinstance(schema, str) and schema not in _TYPES:
            # A record that holds itself is not yet named here, and is kept as JSON text.
            return schema, self._named.get(schema.rpartition(".")[2], STRING)
        own = dict(schema) if isinstance(schema, dict) else {"type": schema}
        convert: _Convert | None = None
        match own["type"]:
            case "record" | "error":
                pairs = [
                    (field["name"], *self._rewritten(field["type"])) for field in own["fields"]
                ]
                own |= {"type": "record", "fields": [{"name": n, "type": s} for n, s, _ in pairs]}
                type_, is_item = Struct(tuple(Field(name, kind) for name, _, kind in pairs)), True
            case "array":
                own["items"], item = self._rewritten(own["items"], is_item=True)
                type_ = array_of(item)
            case "map":
                own["values"], value = self._rewritten(own["values"], is_item=True)
                type_ = Map(Field("key", STRING, required=True), Field("value", value))
            case str(kind) if kind in _TYPES:
                type_, convert = self._scalar(own)
            case inner:
                return self._rewritten(inner, is_top, is_item)
        own.pop("logicalType", None)
        if is_item or "name" in own:
            convert = partial(self._counted, convert)
        self._named[own.get("name", "").rpartition(".")[2]] = type_
        return own | ({"logicalType": _OWN, "convert": convert} if convert else {}), type_

    def _counted(self, convert: _Convert | None, value: Any) -> Any:
        """An item may take no bytes at all, so a tiny file can hold more than memory does."""
        self._values += 1
        if self._values > MOST_VALUES:
            raise _too_large()
        return convert(value) if convert else value

    def _scalar(self, schema: dict[str, Any]) -> tuple[Type, _Convert | None]:
        calendar, kind = self._calendar, schema["type"]
        logical, _, unit = str(schema.get("logicalType")).rpartition("-")
        match kind, logical, unit:
            case "bytes" | "fixed", "", "decimal" if "precision" in schema:
                precision, scale = int(schema["precision"]), int(schema.get("scale", 0))
                type_ = (
                    Scalar("decimal", precision, scale) if 0 <= scale <= precision <= 38 else STRING
                )
                return type_, partial(_decimal, scale)
            case "fixed", "", "uuid" if schema["size"] == 16:
                return STRING, lambda data: str(uuid.UUID(bytes=data))
            case "fixed", "", "duration" if schema["size"] == 12:
                return STRING, duration_text
            case "int", "", "date":
                return types.DATE, partial(_moment, calendar if calendar.dates else None, "D", "")
            case "long", "timestamp", _ if unit in _UNITS:
                return types.TIMESTAMP, partial(
                    _moment, calendar if calendar.times else None, _UNITS[unit], "Z"
                )
            case "long", "local-timestamp", _ if unit in _UNITS:
                return types.TIMESTAMP_NTZ, partial(_moment, None, _UNITS[unit], "")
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


def _decimal(scale: int, data: bytes) -> Number:
    return Number(f"{Decimal(f'{int.from_bytes(data, signed=True)}E{-scale}'):f}")


def _moment(calendar: Calendar | None, unit: str, suffix: str, value: int) -> str:
    return time_text(calendar.gregorian(value, unit) if calendar else value, unit, suffix)


def _with_branches(value: Any) -> Any:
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


def _chunk(values: list[Any], found: Findings) -> Chunk:
    numbered = list(enumerate(values, start=found.lines + 1))
    found.lines += len(values)
    refused = [
        Reject(row_record(*pair), _NO_RECORD) for pair in numbered if not isinstance(pair[1], dict)
    ]
    lines = [line for line, value in numbered if isinstance(value, dict)]
    rows = [value for value in values if isinstance(value, dict)]

    def record(position: int) -> Record:
        return row_record(lines[position], rows[position])

    return Chunk(len(rows), None, record, rows.__getitem__, refused, lines)
