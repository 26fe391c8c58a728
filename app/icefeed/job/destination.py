"""Holds the config against a destination that exists."""

from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.job.schemas import as_configured
from icefeed.logs import log
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.tables.iceberg import IcebergTable
from icefeed.tables.schemas import partition_fields


def grow(table: IcebergTable, schema: Struct, why: str) -> bool:
    """Whether there was anything to change."""
    if made := list(changes(table.shape().schema, schema)):
        table.grow_to(schema)
        log.info("Changed %s for %s: %s.", table.name, why, ", ".join(made))
    return bool(made)


def no_table(table_name: str) -> ConfigError:
    return ConfigError(
        f"source.schema is `table`, but {table_name} does not exist. Create it, or set "
        "source.schema to `infer` or a field list."
    )


def align(settings: Settings, table: IcebergTable) -> None:
    """Add the config's new fields, set its properties, and point out other partitions."""
    grow(table, as_configured(settings, table.name, table.shape().schema), "the config")
    shape = table.shape()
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
