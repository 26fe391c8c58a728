"""Opens a feed's tables, creates them on its first start, and fits them to the config."""

import logging
from collections.abc import Iterable, Mapping

from icefeed.conditions.session import SessionSettings
from icefeed.config.destination_keys import why_not_for_delta
from icefeed.config.settings import DELETES, Settings
from icefeed.errors import ConfigError, IcefeedError, NeedsSpark
from icefeed.feed.engine import Engine
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.inferred import inferred_properties, record_inferred
from icefeed.feed.schema.merged_by import check_merge_config
from icefeed.feed.schema.sampling import Sampler, computed_columns
from icefeed.feed.source import Source
from icefeed.formats.isolation import close_isolated_reader
from icefeed.formats.pgp.keys import check_key
from icefeed.formats.reader import Piece
from icefeed.ledger.tables import (
    FoundTables,
    Tables,
    complete_tables,
    configured_retention,
    create_destination,
    create_state_table,
    deletes_schema,
    find_tables,
)
from icefeed.logs import log
from icefeed.schema.growth import describe_changes
from icefeed.schema.types import STRING, Struct
from icefeed.storage.files import SourceFile, is_in_table_bucket
from icefeed.tables.marker import CREATED_KEY, generation_suffix
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.table import Catalog, Table
from icefeed.worker.layout import PartitionField

_MERGE_MODE = "write.merge.mode"
# A table does not keep these as properties, so they would be set again at every start.
_PROTOCOL_KEYS = ("format-version", "delta.minReaderVersion", "delta.minWriterVersion")


def columns_for(settings: Settings, engine: Engine, table: Table | None) -> Columns:
    """Returns the feed's `Columns` on this engine. `table` is None until it has been created."""
    name = engine.catalog.full_name(settings.destination.table)
    if not engine.sql:
        return columns_without_spark(settings, engine.conf, name, table)
    session = SessionSettings.of(engine.conf, is_on_spark=True)
    return Columns(settings, name, table, engine.sql.planned_schema, session)


def columns_without_spark(
    settings: Settings, conf: Mapping[str, str], name: str, table: Table | None
) -> Columns:
    """Returns `Columns` that raise NeedsSpark for a condition which only seemed to be simple."""

    def hand_over(columns: Columns, records: Struct, table: Struct) -> Struct:
        raise NeedsSpark(columns.reason_for_any_sql(records, table))

    # A config that is known to need Spark comes here only for a question, which runs no SQL.
    sql = None if settings.reason_for_any_sql else hand_over
    return Columns(settings, name, table, sql, SessionSettings.of(conf, is_on_spark=False))


def open_tables(
    settings: Settings, engine: Engine, source: Source, sampler: Sampler
) -> tuple[Tables, Columns]:
    """Opens the tables of a job that starts: creates what is missing, and applies the config."""
    source.check()
    if source.options.pgp:
        check_key(source.options.pgp)
    catalog = engine.catalog
    existing = find_tables(catalog, settings.destination, settings.job, moves=True)
    destination = existing.destination
    columns = columns_for(settings, engine, destination)
    records = columns.records(existing.ledger)
    if destination is None and settings.source.declared == "table":
        raise no_table_error(catalog.full_name(settings.destination.table))
    if records is None and (destination is None or columns.has_source_schema):
        records = sampler.schema(source.infer)
        close_isolated_reader()
    if destination is None:
        if columns.awaits_sample:
            _sample_function(engine, source, sampler, columns, records)
        destination = _create_destination(settings, catalog, columns, records)
    _fit_destination(settings, destination, columns, records, existing)
    tables = complete_tables(catalog, settings.destination, destination, existing)
    _fit_side_tables(columns, tables)
    if records:
        columns.remember(records, tables.ledger)
    _turn_on_merge_on_read(settings, destination)
    for table in tables:
        _set_upkeep_properties(settings, catalog, table, is_destination=table is destination)
    return tables, columns


def find_existing(settings: Settings, catalog: Catalog) -> Tables:
    """Returns the feed's tables for a command, or raises. It creates nothing."""
    tables = find_tables(catalog, settings.destination, settings.job).tables(catalog)
    if tables is None:
        raise IcefeedError(
            f"Nothing has been loaded into {catalog.full_name(settings.destination.table)} yet. "
            "`icefeed run` does that; otherwise check the destination."
        )
    return tables


def fit_tables_to_config(columns: Columns, tables: Tables) -> None:
    """Applies the present config to tables that exist, before a command writes to them."""
    records = columns.records(tables.ledger)
    if records is None and columns.has_source_schema:
        raise IcefeedError("The files' schema has not been inferred yet. Run the job first.")
    _fit_destination(columns.settings, tables.destination, columns, records, tables)
    _fit_side_tables(columns, tables)


def grow(table: Table, schema: Struct, why: str) -> bool:
    """Evolves the table to this schema. Returns whether there was anything to change.

    `why` completes "Changed the table for ..." in the log.
    """
    info = table.info()
    made = list(describe_changes(info.schema, schema))
    if made:
        info.check_no_foreign_column(schema)
        record_inferred(table, schema)  # First, so that no crash leaves a column unrecorded.
        table.evolve(schema)
        log.info("Changed %s for %s: %s.", table.name, why, ", ".join(made))
    record_inferred(table, schema)
    return bool(made)


def no_table_error(table_name: str) -> ConfigError:
    """Returns the error for `source.schema = table` without a table."""
    return ConfigError(
        f"source.schema is `table`, but {table_name} does not exist. Create it, or set "
        "source.schema to `infer` or a field list."
    )


def check_partitions(settings: Settings, schema: Struct) -> None:
    """Raises if `destination.partitions` does not fit a schema that the config did not tell."""
    partitions = settings.destination.partitions
    partition_fields(partitions, with_ids(schema))  # It raises for a partition that cannot be.
    if settings.destination.format == "delta":
        for partition in partitions:
            if problem := why_not_for_delta(partition, schema):
                raise ConfigError.at("destination.partitions", problem)


def check_order(settings: Settings, schema: Struct, records: Struct | None) -> None:
    """Raises if a new table would be ordered by text that may not sort as its values do."""
    name = settings.destination.order_by or ""
    sampled = records.path_to(name) if records else None
    planned = schema.path_to(name)  # A transform may have given it another type.
    if sampled and sampled[-1].missorts and planned and planned[-1].type == STRING:
        raise ConfigError.at(
            "destination.order_by",
            f"the files' values of {name!r} show no type but text, and as text an older record "
            "could sort last. Give the field a type in source.fields, such as timestamp, bigint, "
            "or date with a `format`, and add texts that mean null to its `null_values`. If the "
            "values do sort as text, give it the type string.",
        )


def is_maintained(settings: Settings, table: Table) -> bool:
    """Whether the job looks after the table in the background."""
    enabled = settings.destination.maintenance.enabled
    if enabled is None:
        return CREATED_KEY in table.properties() and not is_in_table_bucket(table.folders()[0])
    return enabled


def set_config_properties(settings: Settings, table: Table) -> None:
    """Sets `destination.properties` on the table."""
    properties = settings.destination.properties
    settable = {key: value for key, value in properties.items() if key not in _PROTOCOL_KEYS}
    _set_properties(table, settable)


def _sample_function(
    engine: Engine, source: Source, sampler: Sampler, columns: Columns, records: Struct | None
) -> None:
    """Runs `transform.python` on the first rows, so that `columns` learns what it gives."""
    plan = source.plan(*columns.reading(None, records))

    def columns_of(files: list[SourceFile]) -> Struct | None:
        return computed_columns(engine.map, source, plan, [Piece(file) for file in files])

    columns.learn([sampler.schema(columns_of)])


def _create_destination(
    settings: Settings, catalog: Catalog, columns: Columns, records: Struct | None
) -> Table:
    schema = columns.planned_schema(None, records)
    check_partitions(settings, schema)
    check_order(settings, schema, records)
    properties = settings.destination.properties | inferred_properties(schema, records)
    with_properties = settings.destination.model_copy(update={"properties": properties})
    return create_destination(catalog, with_properties, schema)


def _fit_destination(
    settings: Settings,
    table: Table,
    columns: Columns,
    records: Struct | None,
    existing: Tables | FoundTables,
) -> None:
    """Sets the config's properties, adds its new fields, and warns of another partitioning."""
    schema = columns.planned_schema(columns.schema_of(table), records)
    check_merge_config(columns.settings, existing)
    set_config_properties(settings, table)
    grow(table, schema, "the config")
    info = table.info()
    configured = _partitioning(partition_fields(settings.destination.partitions, info.schema))
    if configured and configured != _partitioning(info.partitions):
        log.warning(
            "%s is not partitioned as destination.partitions says. The table's own partitioning "
            "is used; `icefeed rebuild` changes it.",
            table.name,
        )


def _partitioning(fields: Iterable[PartitionField]) -> list[object]:
    """Returns what matters when two partitionings are compared: neither names nor void fields."""
    return [(f.source_id, f.transform, f.width) for f in fields if f.transform != "void"]


def _fit_side_tables(columns: Columns, tables: Tables) -> None:
    """Brings the ledger and the rejects up to this release, and creates the deletes if needed."""
    tables.migrate()
    settings = columns.settings.destination
    if tables.deletes is None and settings.remembers_keys and settings.order_by:
        suffix = generation_suffix(tables.destination.properties())
        schema = deletes_schema(tables.destination.info().schema, settings, suffix)
        tables.deletes = create_state_table(
            tables.catalog, settings, tables.destination, DELETES, schema
        )


def _turn_on_merge_on_read(settings: Settings, table: Table) -> None:
    """Turns on merge-on-read, but only for tables that icefeed created and compacts.

    A merge then writes only its own rows, and it takes upkeep to fold the deletes in.
    """
    properties = table.properties()
    can_use_it = settings.destination.mode in ("upsert", "history") and table.can_merge_on_read()
    if can_use_it and CREATED_KEY in properties and is_maintained(settings, table):
        wanted = {_MERGE_MODE: properties.get(_MERGE_MODE, "merge-on-read")}
        _set_properties(table, wanted, logging.INFO if table.has_rows() else logging.DEBUG)


def _set_upkeep_properties(
    settings: Settings, catalog: Catalog, table: Table, is_destination: bool
) -> None:
    """Sets the properties that upkeep needs, on a table that the job looks after.

    What the table's owner has set stays, unless the config names a retention.
    """
    if not is_maintained(settings, table):
        return
    destination = settings.destination
    names_retention = "keep_snapshots_for_seconds" in destination.maintenance.model_fields_set
    kept = {} if names_retention else table.properties()
    if is_destination:
        kept |= destination.properties
    wanted = catalog.upkeep_properties(configured_retention(destination), table)
    if missing := {key: value for key, value in wanted.items() if key not in kept}:
        _set_properties(table, missing, logging.INFO if table.has_rows() else logging.DEBUG)


def _set_properties(table: Table, properties: dict[str, str], level: int = logging.INFO) -> None:
    """Sets those of the properties that differ, and logs them at this level."""
    present = table.properties()
    if changed := {key: value for key, value in properties.items() if present.get(key) != value}:
        table.set_properties(changed)
        log.log(level, "Set %s on %s.", ", ".join(changed), table.name)
