"""Holds the config against a destination that exists."""

from icefeed.config.destination_keys import not_for_delta
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.ledger.tables import retention_of
from icefeed.logs import log
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.tables.marker import CREATED_KEY
from icefeed.tables.schemas import partition_fields, with_ids
from icefeed.tables.table import Catalog, Table


def grow(table: Table, schema: Struct, why: str) -> bool:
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


def check_partitions(settings: Settings, schema: Struct) -> None:
    """For a schema that the config alone did not tell."""
    partitions = settings.destination.partitions
    partition_fields(partitions, with_ids(schema))
    for partition in partitions if settings.destination.format == "delta" else ():
        if problem := not_for_delta(partition, schema):
            raise ConfigError(f"destination.partitions: {problem}")


def is_kept(settings: Settings, table: Table) -> bool:
    """Whether the job looks after the table in the background."""
    enabled = settings.destination.maintenance.enabled
    return CREATED_KEY in table.properties() if enabled is None else enabled


def set_up_upkeep(settings: Settings, catalog: Catalog, table: Table, is_destination: bool) -> None:
    """What the table's owner has set stands, unless the config names a retention."""
    if not is_kept(settings, table):
        return
    destination = settings.destination
    is_named = "keep_snapshots_for_seconds" in destination.maintenance.model_fields_set
    taken = {} if is_named else table.properties()
    taken |= destination.properties if is_destination else {}
    wanted = catalog.upkeep_properties(retention_of(destination))
    _set(table, {key: value for key, value in wanted.items() if key not in taken})


def _set(table: Table, properties: dict[str, str]) -> None:
    present = table.properties()
    if changed := {key: value for key, value in properties.items() if present.get(key) != value}:
        table.set_properties(changed)
        log.info("Set %s on %s.", ", ".join(changed), table.name)


def _is_protocol(key: str) -> bool:
    """These are not kept as properties, so they would be set again at every start."""
    return key in ("format-version", "delta.minReaderVersion", "delta.minWriterVersion")


def align(settings: Settings, table: Table, schema: Struct) -> None:
    """Set the config's properties, add its new fields, and point out other partitions."""
    properties = settings.destination.properties
    _set(table, {key: value for key, value in properties.items() if not _is_protocol(key)})
    grow(table, schema, "the config")
    shape = table.shape()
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
