"""Decodes Avro's blocks to Arrow with the extra `avro`. It gives fastavro's answer or none.

pyruhvro wraps an int that is too large, checks no text and lacks some types. So it is given only
the plainest schema that has the same bytes, and its result is checked.
"""

import io
import json
from typing import Any

import fastavro
import pyarrow as pa
import pyruhvro

from icefeed.schema.conform import rows_with_duplicate_keys
from icefeed.schema.json_text import MOST_VALUES

_END = 0x1CEFEED
_MOST_CELLS = 32_000_000
_PLAIN = {
    "int": ("long", pa.int64()),
    "long": ("long", pa.int64()),
    "boolean": ("boolean", pa.bool_()),
    "float": ("float", pa.float64()),
    "double": ("double", pa.float64()),
    "string": ("string", pa.string()),
}
_MOMENTS = {
    ("int", "date"): pa.date32(),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
}


class Unsupported(Exception):
    pass


class NativeDecoder:
    """Raises Unfit for a schema that it cannot read."""

    def __init__(self, schema: Any) -> None:
        self._named: dict[str, Any] = {}
        self._names = self._columns = 0
        wire, self._type = self._plain(schema)
        if not pa.types.is_struct(self._type) or isinstance(wire, list):
            raise Unsupported
        rows = {"name": "rows", "type": {"type": "array", "items": wire}}
        self._wire = json.dumps(self._record([rows, {"name": "end", "type": "long"}]))
        # One byte can stand for a null in every column.
        self.most_bytes = min(MOST_VALUES, _MOST_CELLS // self._columns)

    def batch(self, blocks: list[tuple[int, bytes]]) -> pa.RecordBatch | None:
        """Each is read as an array, whose end shows that it had just so many records."""
        messages = [b"".join([_long(count), data, b"\0", _long(_END)]) for count, data in blocks]
        try:
            read = pyruhvro.deserialize_array(messages, self._wire)
            read.validate(full=True)
            counts = read["rows"].value_lengths().to_pylist()
            if counts != [n for n, _ in blocks] or set(read["end"].to_pylist()) != {_END}:
                return None
            return pa.RecordBatch.from_struct_array(_as(read["rows"].values, self._type))
        except (ValueError, Unsupported):
            return None

    def _plain(self, schema: Any) -> tuple[Any, pa.DataType]:
        self._columns += 1
        match schema:
            case ["null", other] | [other, "null"]:
                wire, kind = self._plain(other)
                return ([wire, "null"] if schema[1] == "null" else ["null", wire]), kind
            case str() if schema in _PLAIN:
                return _PLAIN[schema]
            case str() if schema.rpartition(".")[2] in self._named:
                return self._plain(self._named[schema.rpartition(".")[2]])
            case {"type": "record", "name": str(name), "fields": [_, *_] as fields}:
                own = [(field["name"], *self._plain(field["type"])) for field in fields]
                self._remember(name, schema)
                members = [{"name": f"f{at}", "type": one[1]} for at, one in enumerate(own)]
                return self._record(members), pa.struct([(n, kind) for n, _, kind in own])
            case {"type": "enum", "name": str(name), "symbols": symbols}:
                self._remember(name, schema)
                return {"type": "enum", "name": self._name(), "symbols": symbols}, pa.string()
            case {"type": "array", "items": items}:
                wire, kind = self._plain(items)
                return {"type": "array", "items": wire}, pa.list_(kind)
            case {"type": "map", "values": values}:
                wire, kind = self._plain(values)
                return {"type": "map", "values": wire}, pa.map_(pa.string(), kind)
            case {"type": str(name), "logicalType": str(logical)} if (name, logical) in _MOMENTS:
                return "long", _MOMENTS[name, logical]
            case {"type": str(name)} if not {"logicalType", "spark.sql.catalyst.type"} & set(
                schema
            ):
                return self._plain(name)
        raise Unsupported

    def _remember(self, name: str, schema: Any) -> None:
        """Two namespaces may have one name, and references may multiply without end."""
        is_other = self._named.setdefault(name.rpartition(".")[2], schema) is not schema
        if is_other or self._columns > MOST_VALUES // 100:
            raise Unsupported

    def _record(self, fields: list[Any]) -> Any:
        return {"type": "record", "name": self._name(), "fields": fields}

    def _name(self) -> str:
        self._names += 1
        return f"n{self._names}"


def _long(number: int) -> bytes:
    fastavro.schemaless_writer(written := io.BytesIO(), "long", number)
    return written.getvalue()


def _as(column: pa.Array, kind: pa.DataType) -> pa.Array:
    mask = column.is_null() if column.null_count else None
    if pa.types.is_struct(kind):
        members = [_as(column.field(at), field.type) for at, field in enumerate(kind)]
        return pa.StructArray.from_arrays(members, type=kind, mask=mask)
    if pa.types.is_map(kind):
        if rows_with_duplicate_keys(column.keys, column.offsets.to_numpy()):
            raise Unsupported
        items = _as(column.items, kind.item_type)
        return pa.MapArray.from_arrays(column.offsets, column.keys, items, mask=mask)
    if pa.types.is_list(kind):
        items = _as(column.values, kind.value_type)
        return pa.ListArray.from_arrays(column.offsets, items, mask=mask)
    return (column.cast(pa.int32()) if kind == pa.date32() else column).cast(kind)
