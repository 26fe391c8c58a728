"""Avro container files, a record at a time."""

import base64
import struct
import uuid
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial, reduce
from itertools import islice
from typing import Any

import fastavro
import numpy as np
from fastavro.read import LOGICAL_READERS

from icefeed.formats import streams
from icefeed.formats.plan import Chunk, Findings, Record
from icefeed.formats.typed_files import note_schema, row_record, unreadable_as
from icefeed.schema import types
from icefeed.schema.infer import merged
from icefeed.schema.text import Blob, Number
from icefeed.schema.types import NULL, STRING, Field, Map, Scalar, Struct, Type, array_of

_CHUNK_ROWS = 4096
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
    **dict.fromkeys(("string", "enum", "uuid", "duration", "time-millis", "time-micros"), STRING),
    **{f"timestamp-{unit}": types.TIMESTAMP for unit in _UNITS},
    **{f"local-timestamp-{unit}": types.TIMESTAMP_NTZ for unit in _UNITS},
    "date": types.DATE,
}


def _time(unit: str, suffix: str, value: int, *_: Any) -> str:
    text = str(np.datetime64(value, unit))  # type: ignore[call-overload]
    whole, _dot, fraction = text.partition(".")
    return (text if fraction.strip("0") else whole) + suffix


def _duration(data: bytes, *_: Any) -> str:
    months, days, millis = struct.unpack("<III", data)
    return f"P{months}M{days}DT{millis // 1000}.{millis % 1000:03}S"


# fastavro's own readers fail on a whole file for one far date, know no nanoseconds, and take a
# month for a number of days.
_READERS: dict[str, Callable[..., Any]] = {
    **{f"long-timestamp-{name}": partial(_time, unit, "Z") for name, unit in _UNITS.items()},
    **{f"long-local-timestamp-{name}": partial(_time, unit, "") for name, unit in _UNITS.items()},
    "int-date": partial(_time, "D", ""),
    "string-uuid": lambda text, *_: text,
    "fixed-uuid": lambda data, *_: str(uuid.UUID(bytes=data)),
    "fixed-duration": _duration,
}
LOGICAL_READERS.update(_READERS)


class _Exact:
    """fastavro takes a short read for the end of the file."""

    def __init__(self, source: streams.Peeked) -> None:
        self.read = partial(streams.read_fully, source)


def avro_chunks(source: streams.Peeked, found: Findings) -> Iterator[Chunk]:
    with unreadable_as("Avro"):
        reader = fastavro.reader(_Exact(source))  # type: ignore[arg-type]
        note_schema(_table_type(reader.writer_schema, {}), found)
        while rows := [_plain(record) for record in islice(reader, _CHUNK_ROWS)]:
            yield Chunk.of_rows(rows, partial(_record, rows, found.lines + 1), [])
            found.lines += len(rows)


def _record(rows: list[dict[str, Any]], first_line: int, position: int) -> Record:
    return row_record(first_line + position, rows[position])


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | str():
            return value
        case float() if 2**53 <= abs(value) < 1e38:  # Its shortest spelling is another integer.
            return Number(int(value))
        case int() | float():
            return Number(value)
        case dict():
            return {name: _plain(member) for name, member in value.items()}
        case list():
            return [_plain(item) for item in value]
        case bytes():
            return Blob(base64.b64encode(value).decode())
        case Decimal():
            return Number(f"{value:f}")
    return str(value)


def _table_type(schema: Any, named: dict[str, Type]) -> Type:
    if isinstance(schema, list):
        return reduce(merged, (_table_type(branch, named) for branch in schema), NULL)  # type: ignore[arg-type]
    if isinstance(schema, str):
        # A record that holds itself is not yet named here, and is kept as JSON text.
        return _TYPES.get(schema) or named.get(schema, STRING)
    type_: Type
    match schema:
        case {"logicalType": "decimal", "precision": int(precision)}:
            type_ = (
                Scalar("decimal", precision, schema.get("scale", 0)) if precision <= 38 else STRING
            )
        case {"logicalType": str(logical)} if logical in _TYPES:
            type_ = _TYPES[logical]
        case {"type": "record" | "error", "fields": fields}:
            type_ = Struct(tuple(Field(f["name"], _table_type(f["type"], named)) for f in fields))
        case {"type": "array", "items": items}:
            type_ = array_of(_table_type(items, named))
        case {"type": "map", "values": values}:
            type_ = Map(
                Field("key", STRING, required=True), Field("value", _table_type(values, named))
            )
        case _:
            type_ = _table_type(schema["type"], named)
    named[schema.get("name", "")] = type_
    return type_
