"""Holds the config against a destination that exists."""

from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import log, printable
from icefeed.schema.binding import bind
from icefeed.schema.types import Struct
from icefeed.tables.iceberg import IcebergTable
from icefeed.tables.schemas import partition_fields


def schema_to_load(settings: Settings, table_name: str, table_schema: Struct) -> Struct:
    """An inferred schema is fixed by creating the table, so from then on it is the table's."""
    declared = settings.source.declared
    if not isinstance(declared, Struct):
        return table_schema
    problems: list[str] = []
    bound = bind(declared, table_schema, problems)
    if problems:
        lines = "".join(f"\n  {printable(problem)}" for problem in problems)
        raise ConfigError(f"source.schema does not fit {table_name}:{lines}")
    return bound


def no_table(table_name: str) -> ConfigError:
    return ConfigError(
        f"source.schema is `table`, but {table_name} does not exist. Create it, or set "
        "source.schema to `infer` or a field list."
    )


def align(settings: Settings, table: IcebergTable) -> None:
    """Refuse a schema that does not fit, set the properties, and point out other partitions."""
    shape = table.shape()
    schema_to_load(settings, table.name, shape.schema)
    present = table.properties()
    changed = {
        key: value
        for key, value in settings.destination.properties.items()
        # Iceberg takes format-version at creation, and does not keep it as a property.
        if present.get(key) != value and key != "format-version"
    }
    if changed:
        table.set_properties(changed)
        log.info("Set %s on %s.", ", ".join(changed), table.name)
    wanted = partition_fields(settings.destination.partitions, shape.schema)
    ours, theirs = (
        [(f.source_id, f.transform, f.width) for f in fields if f.transform != "void"]
        for fields in (wanted, shape.partitions)
    )
    if ours and ours != theirs:
        log.warning(
            "%s is not partitioned as destination.partitions says. The table's own partitioning "
            "is used; ALTER TABLE changes it.",
            table.name,
        )
