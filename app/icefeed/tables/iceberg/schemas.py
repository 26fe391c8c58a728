"""Our schemas and partitions to and from pyiceberg's, whose JSON is also what Java reads."""

import json
from collections.abc import Sequence
from contextlib import suppress

from pyiceberg import partitioning
from pyiceberg import types as iceberg
from pyiceberg.exceptions import ValidationError
from pyiceberg.schema import Schema
from pyiceberg.transforms import parse_transform

from icefeed.errors import IcefeedError
from icefeed.schema import types
from icefeed.schema.types import Array, Field, Map, Scalar, Struct, Type
from icefeed.staging.layout import PartitionField
from icefeed.tables.partitions import with_ids

_SCALARS: dict[Type, iceberg.IcebergType] = {
    types.STRING: iceberg.StringType(),
    types.INT: iceberg.IntegerType(),
    types.BIGINT: iceberg.LongType(),
    types.FLOAT: iceberg.FloatType(),
    types.DOUBLE: iceberg.DoubleType(),
    types.BOOLEAN: iceberg.BooleanType(),
    types.DATE: iceberg.DateType(),
    types.TIMESTAMP: iceberg.TimestamptzType(),
    types.TIMESTAMP_NTZ: iceberg.TimestampType(),
    types.BINARY: iceberg.BinaryType(),
    types.UUID: iceberg.UUIDType(),
}
_OURS = {str(theirs): ours for ours, theirs in _SCALARS.items()}


def from_json(text: str) -> Struct:
    try:
        return from_iceberg(Schema.model_validate_json(text))
    except (ValueError, ValidationError) as error:  # Such as a variant, which pyiceberg lacks.
        for column in json.loads(text)["fields"]:
            with suppress(ValueError, ValidationError):
                iceberg.NestedField.model_validate(column)
                continue
            raise _unwritable(column["name"], json.dumps(column["type"]).strip('"')) from error
        raise


def to_json(schema: Struct) -> str:
    return to_iceberg(with_ids(schema)).model_dump_json()


def from_iceberg(schema: Schema | iceberg.StructType) -> Struct:
    return Struct(tuple(_field(field, field.name) for field in schema.fields))


def _field(field: iceberg.NestedField, column: str) -> Field:
    type_: Type | None
    match kind := field.field_type:
        case iceberg.StructType():
            type_ = from_iceberg(kind)
        case iceberg.ListType():
            type_ = Array(_field(kind.element_field, column))
        case iceberg.MapType():
            type_ = Map(_field(kind.key_field, column), _field(kind.value_field, column))
        case iceberg.DecimalType():
            type_ = Scalar("decimal", kind.precision, kind.scale)
        case _:
            type_ = _OURS.get(str(kind))
    if type_ is None:
        raise _unwritable(column, str(kind))
    return Field(field.name, type_, field.required, field.field_id)


def _unwritable(column: str, kind: str) -> IcefeedError:
    return IcefeedError(
        f"The table's column {column!r} has the type {kind}, which icefeed cannot write. Load a "
        "table without that column."
    )


def to_iceberg(schema: Struct) -> Schema:
    """`schema` has ids."""
    fields = (
        iceberg.NestedField(f.id, f.name, iceberg_type(f.type), f.required) for f in schema.fields
    )
    return Schema(*fields)


def iceberg_type(type_: Type) -> iceberg.IcebergType:
    match type_:
        case Struct():
            return to_iceberg(type_).as_struct()
        case Array(item):
            return iceberg.ListType(item.id, iceberg_type(item.type), item.required)
        case Map(key, value):
            keys, values = iceberg_type(key.type), iceberg_type(value.type)
            return iceberg.MapType(key.id, keys, value.id, values, value.required)
        case Scalar("decimal", precision, scale):
            return iceberg.DecimalType(precision, scale)
    return _SCALARS[type_]


def to_spec(fields: Sequence[PartitionField]) -> partitioning.PartitionSpec:
    return partitioning.PartitionSpec(
        *(
            partitioning.PartitionField(
                field.source_id,
                field_id,
                parse_transform(field.transform + (f"[{field.width}]" if field.width else "")),
                field.name,
            )
            for field_id, field in enumerate(fields, partitioning.PARTITION_FIELD_ID_START)
        )
    )


def from_spec(spec: partitioning.PartitionSpec) -> tuple[PartitionField, ...]:
    fields = []
    for field in spec.fields:
        name, _, width = str(field.transform).rstrip("]").partition("[")
        fields.append(PartitionField(field.name, field.source_id, name, int(width or 0) or None))
    return tuple(fields)
