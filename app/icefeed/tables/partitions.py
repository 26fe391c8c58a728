"""Converts between the config's partitions and a table's partition fields, which use ids."""

from collections.abc import Sequence
from itertools import count

from icefeed.errors import ConfigError
from icefeed.schema.partitions import Partition, partition_source
from icefeed.schema.types import Field, Struct, map_fields, walk
from icefeed.worker.layout import PartitionField

_NAME_SUFFIXES = {"identity": "", "truncate": "_trunc"}


def with_ids(schema: Struct) -> Struct:
    """Returns the schema as a table would hold it: numbered, and without the config's options."""
    ids = count(1)
    return map_fields(
        schema, lambda f: Field(f.name, f.type, f.required, next(ids), default=f.default)
    )


def to_partitions(fields: Sequence[PartitionField], schema: Struct) -> list[Partition]:
    """Returns a table's partitions as the config would spell them. `schema` has ids."""
    columns = _names_by_id(schema)
    return [
        Partition(columns[field.source_id], field.transform, field.width)
        for field in fields
        if field.transform != "void"
    ]


def _names_by_id(schema: Struct) -> dict[int | None, str]:
    return {path[-1].id: ".".join(field.name for field in path) for path in walk(schema)}


def partition_fields(partitions: Sequence[Partition], schema: Struct) -> list[PartitionField]:
    """Returns a table's fields for these partitions, with Spark's names. `schema` has ids."""
    columns = _names_by_id(schema)
    fields = []
    for partition in partitions:
        try:
            source = partition_source(partition, schema)
        except ValueError as error:
            raise ConfigError.at("destination.partitions", str(error)) from error
        suffix = _NAME_SUFFIXES.get(partition.transform, f"_{partition.transform}")
        name = columns[source.id] + suffix
        fields.append(PartitionField(name, source.id or 0, partition.transform, partition.width))
    return fields
