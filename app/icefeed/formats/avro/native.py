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

_END_MARK = 0x1CEFEED
_MOST_CELLS = 32_000_000
# For each of Avro's types: the type that pyruhvro is told, and the Arrow type that it is to have.
_PRIMITIVES = {
    "int": ("long", pa.int64()),
    "long": ("long", pa.int64()),
    "boolean": ("boolean", pa.bool_()),
    "float": ("float", pa.float64()),
    "double": ("double", pa.float64()),
    "string": ("string", pa.string()),
}
_ANNOTATIONS = {"logicalType", "spark.sql.catalyst.type"}
_TIME_TYPES = {
    ("int", "date"): pa.date32(),
    ("long", "timestamp-millis"): pa.timestamp("ms", "UTC"),
    ("long", "timestamp-micros"): pa.timestamp("us", "UTC"),
    ("long", "local-timestamp-millis"): pa.timestamp("ms"),
    ("long", "local-timestamp-micros"): pa.timestamp("us"),
}


class Unsupported(Exception):
    """The native decoder cannot be trusted with this schema, or with these values."""


class NativeDecoder:
    """Decodes the blocks of one file. Making one raises Unsupported for a schema it cannot read."""

    def __init__(self, schema: Any) -> None:
        self._named: dict[str, Any] = {}
        self._names_made = 0
        self._columns = 0
        wire, self._type = self._simplify(schema)
        if not pa.types.is_struct(self._type) or isinstance(wire, list):
            raise Unsupported
        rows = {"name": "rows", "type": {"type": "array", "items": wire}}
        self._wire_schema = json.dumps(self._wire_record([rows, {"name": "end", "type": "long"}]))
        # One byte can stand for a null in every column.
        self.most_bytes = min(MOST_VALUES, _MOST_CELLS // self._columns)

    def batch(self, blocks: list[tuple[int, bytes]]) -> pa.RecordBatch | None:
        """Decodes blocks, each a count of records and their bytes. Returns None if in any doubt.

        Each block is read as an array with a mark after it. Finding the mark shows that the block
        had just so many records.
        """
        messages = [
            b"".join([_encode_long(count), data, b"\0", _encode_long(_END_MARK)])
            for count, data in blocks
        ]
        try:
            decoded = pyruhvro.deserialize_array(messages, self._wire_schema)
            decoded.validate(full=True)
            counts = decoded["rows"].value_lengths().to_pylist()
            if counts != [count for count, _ in blocks]:
                return None
            if set(decoded["end"].to_pylist()) != {_END_MARK}:
                return None
            return pa.RecordBatch.from_struct_array(_cast_to(decoded["rows"].values, self._type))
        except (ValueError, Unsupported):
            return None

    def _simplify(self, schema: Any) -> tuple[Any, pa.DataType]:
        """Returns the plainest schema that has the same bytes, and the Arrow type of its values."""
        self._columns += 1
        match schema:
            case ["null", other] | [other, "null"]:
                wire, kind = self._simplify(other)
                return ([wire, "null"] if schema[1] == "null" else ["null", wire]), kind
            case str() if schema in _PRIMITIVES:
                return _PRIMITIVES[schema]
            case str() if schema.rpartition(".")[2] in self._named:
                return self._simplify(self._named[schema.rpartition(".")[2]])
            case {"type": "record", "name": str(name), "fields": [_, *_] as fields}:
                members = []
                arrow_fields = []
                for index, field in enumerate(fields):
                    wire, kind = self._simplify(field["type"])
                    members.append({"name": f"f{index}", "type": wire})
                    arrow_fields.append((field["name"], kind))
                self._remember(name, schema)
                return self._wire_record(members), pa.struct(arrow_fields)
            case {"type": "enum", "name": str(name), "symbols": symbols}:
                self._remember(name, schema)
                return {"type": "enum", "name": self._new_name(), "symbols": symbols}, pa.string()
            case {"type": "array", "items": items}:
                wire, kind = self._simplify(items)
                return {"type": "array", "items": wire}, pa.list_(kind)
            case {"type": "map", "values": values}:
                wire, kind = self._simplify(values)
                return {"type": "map", "values": wire}, pa.map_(pa.string(), kind)
            case {"type": str(name), "logicalType": str(logical)} if (name, logical) in _TIME_TYPES:
                return "long", _TIME_TYPES[name, logical]
            case {"type": str(name)} if _ANNOTATIONS.isdisjoint(schema):
                return self._simplify(name)
        raise Unsupported

    def _remember(self, name: str, schema: Any) -> None:
        """Keeps a named type for later references to it.

        Raises Unsupported if two namespaces have one name, or if references multiply without end.
        """
        known = self._named.setdefault(name.rpartition(".")[2], schema)
        if known is not schema or self._columns > MOST_VALUES // 100:
            raise Unsupported

    def _wire_record(self, fields: list[Any]) -> Any:
        return {"type": "record", "name": self._new_name(), "fields": fields}

    def _new_name(self) -> str:
        self._names_made += 1
        return f"n{self._names_made}"


def _encode_long(number: int) -> bytes:
    written = io.BytesIO()
    fastavro.schemaless_writer(written, "long", number)
    return written.getvalue()


def _cast_to(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Gives a decoded column its real names and types, at any depth."""
    mask = column.is_null() if column.null_count else None
    if pa.types.is_struct(kind):
        members = [_cast_to(column.field(at), field.type) for at, field in enumerate(kind)]
        return pa.StructArray.from_arrays(members, type=kind, mask=mask)
    if pa.types.is_map(kind):
        if rows_with_duplicate_keys(column.keys, column.offsets.to_numpy()):
            raise Unsupported
        items = _cast_to(column.items, kind.item_type)
        return pa.MapArray.from_arrays(column.offsets, column.keys, items, mask=mask)
    if pa.types.is_list(kind):
        items = _cast_to(column.values, kind.value_type)
        return pa.ListArray.from_arrays(column.offsets, items, mask=mask)
    if kind == pa.date32():
        column = column.cast(pa.int32())
    return column.cast(kind)
