"""Schemas and partition specs to and from Iceberg's JSON."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from icefeed.errors import ConfigError, IcefeedError
from icefeed.schema import types
from icefeed.schema.partitions import Partition, source_of
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type, walk
from icefeed.staging.layout import PartitionField

_SCALARS = {
    "string": types.STRING,
    "int": types.INT,
    "long": types.BIGINT,
    "float": types.FLOAT,
    "double": types.DOUBLE,
    "boolean": types.BOOLEAN,
    "date": types.DATE,
    "timestamptz": types.TIMESTAMP,
    "timestamp": types.TIMESTAMP_NTZ,
    "binary": types.BINARY,
    "uuid": types.UUID,
}
_NAMES = {scalar: name for name, scalar in _SCALARS.items()}
_DECIMAL = re.compile(r"decimal\((\d+), ?(\d+)\)")
_TRANSFORM = re.compile(r"(\w+)(?:\[(\d+)\])?")
_FIRST_PARTITION_ID = 1000


def schema_from_json(node: dict[str, Any]) -> Struct:
    return Struct(
        tuple(
            Field(f["name"], _type_from_json(f["type"], f["name"]), f["required"], f["id"])
            for f in node["fields"]
        )
    )


def _type_from_json(node: Any, column: str) -> Type:
    def child(role: str) -> Field:
        required = node.get(f"{role}-required", True)
        return Field(role, _type_from_json(node[role], column), required, node[f"{role}-id"])

    match node:
        case {"type": "struct"}:
            return schema_from_json(node)
        case {"type": "list"}:
            return Array(child("element"))
        case {"type": "map"}:
            return Map(child("key"), child("value"))
    if decimal := _DECIMAL.fullmatch(node):
        return Scalar("decimal", int(decimal[1]), int(decimal[2]))
    if node not in _SCALARS:
        raise IcefeedError(
            f"The table's column {column!r} has the type {node}, which icefeed cannot write. "
            "Load a table without that column."
        )
    return _SCALARS[node]


def schema_to_json(schema: Struct) -> dict[str, Any]:
    return dict(_type_to_json(schema, count(1)))


def with_ids(schema: Struct) -> Struct:
    return schema_from_json(schema_to_json(schema))


def _type_to_json(type_: Type, ids: Iterator[int]) -> Any:
    def child(field: Field) -> dict[str, Any]:
        return {
            f"{field.name}-id": next(ids),
            field.name: _type_to_json(field.type, ids),
            f"{field.name}-required": field.required,
        }

    def member(field: Field) -> dict[str, Any]:
        head = {"id": next(ids), "name": field.name, "required": field.required}
        return head | {"type": _type_to_json(field.type, ids)}

    match type_:
        case Struct(fields):
            return {"type": "struct", "fields": [member(field) for field in fields]}
        case Array(item):
            return {"type": "list"} | child(item)
        case Map(key, value):
            return {"type": "map"} | child(key) | child(value)
    return _NAMES.get(type_, str(type_))


def partition_fields(partitions: Sequence[Partition], schema: Struct) -> list[PartitionField]:
    """Named as Spark would name them. `schema` has ids."""
    columns = {path[-1].id: ".".join(field.name for field in path) for path in walk(schema)}
    fields = []
    for partition in partitions:
        try:
            source = source_of(partition, schema)
        except ValueError as error:
            raise ConfigError(f"destination.partitions: {error}") from error
        suffix = {"identity": "", "truncate": "_trunc"}.get(
            partition.transform, f"_{partition.transform}"
        )
        name = columns[source.id] + suffix
        fields.append(PartitionField(name, source.id or 0, partition.transform, partition.width))
    return fields


def spec_to_json(fields: Sequence[PartitionField]) -> dict[str, Any]:
    entries = [
        {
            "name": field.name,
            "transform": field.transform + (f"[{field.width}]" if field.width else ""),
            "source-id": field.source_id,
            "field-id": field_id,
        }
        for field_id, field in enumerate(fields, start=_FIRST_PARTITION_ID)
    ]
    return {"spec-id": 0, "fields": entries}


def spec_from_json(node: dict[str, Any]) -> tuple[PartitionField, ...]:
    fields = []
    for entry in node["fields"]:
        call = _TRANSFORM.fullmatch(entry["transform"])
        transform, width = call.groups() if call else (entry["transform"], None)
        fields.append(
            PartitionField(
                entry["name"], entry["source-id"], transform, int(width) if width else None
            )
        )
    return tuple(fields)
