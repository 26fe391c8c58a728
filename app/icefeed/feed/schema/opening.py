"""Opens a feed's tables, creates them on its first start, and holds the config against them."""

import logging
from functools import partial

from icefeed.config.destination_keys import not_for_delta
from icefeed.config.settings import DELETES, Settings
from icefeed.errors import ConfigError, IcefeedError
from icefeed.feed.engine import Engine
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.inferred import inferred_properties, record_inferred
from icefeed.feed.schema.sampling import Sampler, computed_columns
from icefeed.feed.source import Source
from icefeed.formats.isolation import end_reader
from icefeed.formats.reader import Piece
from icefeed.ledger.tables import (
    Tables,
    complete_tables,
    create_beside,
    create_destination,
    deletes_schema,
    find_tables,
    retention_of,
)
from icefeed.logs import log
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.storage.files import is_in_table_bucket
from icefeed.tables.marker import CREATED_KEY, generation_suffix
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.table import Catalog, Table

_MERGE_MODE = "write.merge.mode"


def columns_for(settings: Settings, engine: Engine, table: Table | None) -> Columns:
    name = engine.catalog.full_name(settings.destination.table)
    return Columns(settings, name, table, engine.sql.planned if engine.sql else None)


def open_tables(
    settings: Settings, engine: Engine, source: Source, sampler: Sampler
) -> tuple[Tables, Columns]:
    source.check()
    catalog, name = engine.catalog, settings.destination.table
    found = find_tables(catalog, settings.destination, settings.job, moves=True)
    columns = columns_for(settings, engine, found.destination)
    destination, records = found.destination, columns.records(found.ledger)
    if destination is None and settings.source.declared == "table":
        raise no_table(catalog.full_name(name))
    if records is None and (destination is None or columns.has_source_schema):
        records = sampler.schema(source.infer)
        end_reader()
    if destination is None:
        if columns.awaits_sample:
            tried = partial(
                computed_columns, engine.map, source, source.plan(*columns.reading(None, records))
            )
            columns.learn([sampler.schema(lambda files: tried(list(map(Piece, files))))])
        schema = columns.planned(None, records)
        check_partitions(settings, schema)
        properties = settings.destination.properties | inferred_properties(schema, records)
        to = settings.destination.model_copy(update={"properties": properties})
        destination = create_destination(catalog, to, schema)
    _align(settings, destination, columns.planned(columns.schema_of(destination), records))
    tables = complete_tables(catalog, settings.destination, destination, found)
    _complete(columns, tables)
    if records:
        columns.remember(records, tables.ledger)
    _merge_on_read(settings, destination)
    for table in tables:
        _set_up_upkeep(settings, catalog, table, table is destination)
    return tables, columns


def find_existing(settings: Settings, catalog: Catalog) -> Tables:
    """For a command, which creates nothing."""
    name = settings.destination.table
    if (tables := find_tables(catalog, settings.destination, settings.job).tables(catalog)) is None:
        raise IcefeedError(
            f"Nothing has been loaded into {catalog.full_name(name)} yet. `icefeed run` does "
            "that; otherwise check the destination."
        )
    return tables


def ready_to_load(columns: Columns, tables: Tables) -> None:
    """For a command that loads files, with the present config."""
    records, destination = columns.records(tables.ledger), tables.destination
    if records is None and columns.has_source_schema:
        raise IcefeedError("The files' schema has not been inferred yet. Run the job first.")
    _align(columns.settings, destination, columns.planned(columns.schema_of(destination), records))
    _complete(columns, tables)


def _complete(columns: Columns, tables: Tables) -> None:
    tables.migrate()
    settings = columns.settings.destination
    if tables.deletes is None and settings.remembers_keys and settings.order_by:
        suffix = generation_suffix(tables.destination.properties())
        schema = deletes_schema(tables.destination.info().schema, settings, suffix)
        tables.deletes = create_beside(
            tables.catalog, settings, tables.destination, DELETES, schema
        )


def grow(table: Table, schema: Struct, why: str) -> bool:
    """Whether there was anything to change."""
    info = table.info()
    if made := list(changes(info.schema, schema)):
        info.check_leaves_alone(schema)
        record_inferred(table, schema)  # First, so that no crash leaves a column unrecorded.
        table.evolve(schema)
        log.info("Changed %s for %s: %s.", table.name, why, ", ".join(made))
    record_inferred(table, schema)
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
            raise ConfigError.at("destination.partitions", problem)


def is_maintained(settings: Settings, table: Table) -> bool:
    """Whether the job looks after the table in the background."""
    enabled = settings.destination.maintenance.enabled
    if enabled is None:
        return CREATED_KEY in table.properties() and not is_in_table_bucket(table.folders()[0])
    return enabled


def _merge_on_read(settings: Settings, table: Table) -> None:
    """Then a merge writes only its own rows. It takes upkeep to fold the deletes in."""
    to, present = settings.destination, table.properties()
    is_fit = to.mode in ("upsert", "history") and table.can_merge_on_read()
    if is_fit and CREATED_KEY in present and is_maintained(settings, table):
        wanted = {_MERGE_MODE: present.get(_MERGE_MODE, "merge-on-read")}
        _set(table, wanted, logging.INFO if table.has_rows() else logging.DEBUG)


def _set_up_upkeep(
    settings: Settings, catalog: Catalog, table: Table, is_destination: bool
) -> None:
    """What the table's owner has set stands, unless the config names a retention."""
    if not is_maintained(settings, table):
        return
    destination = settings.destination
    is_named = "keep_snapshots_for_seconds" in destination.maintenance.model_fields_set
    taken = {} if is_named else table.properties()
    taken |= destination.properties if is_destination else {}
    wanted = catalog.upkeep_properties(retention_of(destination), table)
    if missing := {key: value for key, value in wanted.items() if key not in taken}:
        _set(table, missing, logging.INFO if table.has_rows() else logging.DEBUG)


def _set(table: Table, properties: dict[str, str], level: int = logging.INFO) -> None:
    present = table.properties()
    if changed := {key: value for key, value in properties.items() if present.get(key) != value}:
        table.set_properties(changed)
        log.log(level, "Set %s on %s.", ", ".join(changed), table.name)


def _is_protocol(key: str) -> bool:
    """These are not kept as properties, so they would be set again at every start."""
    return key in ("format-version", "delta.minReaderVersion", "delta.minWriterVersion")


def set_config_properties(settings: Settings, table: Table) -> None:
    properties = settings.destination.properties
    _set(table, {key: value for key, value in properties.items() if not _is_protocol(key)})


def _align(settings: Settings, table: Table, schema: Struct) -> None:
    """Set the config's properties, add its new fields, and point out other partitions."""
    set_config_properties(settings, table)
    grow(table, schema, "the config")
    info = table.info()
    wanted = partition_fields(settings.destination.partitions, info.schema)
    ours, theirs = (
        [(f.source_id, f.transform, f.width) for f in fields if f.transform != "void"]
        for fields in (wanted, info.partitions)
    )
    if ours and ours != theirs:
        log.warning(
            "%s is not partitioned as destination.partitions says. The table's own partitioning "
            "is used; `icefeed rebuild` changes it.",
            table.name,
        )
