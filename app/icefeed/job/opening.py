"""Opens the job's tables, and creates them on its first start."""

from collections.abc import Callable

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.formats.apart import end_reader
from icefeed.job.checkpoint import checkpoint_location
from icefeed.job.destination import align, check_partitions, no_table, set_up_upkeep
from icefeed.job.session import Session
from icefeed.job.shaping import Shaping
from icefeed.job.source import Source
from icefeed.ledger.tables import (
    DELETES,
    Tables,
    complete_tables,
    create_beside,
    create_destination,
    find_tables,
)
from icefeed.logs import log
from icefeed.retry import Patience
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.tables.deletes import deletes_schema
from icefeed.tables.table import Catalog


class NothingToInfer(Exception):
    """`--once` found neither a table nor a record to make one from."""

    def __init__(self, has_content: bool) -> None:
        self.has_content = has_content


class Sampler:
    """Infers a schema. With `poll_seconds`, it waits until there is a record to infer it from."""

    def __init__(
        self,
        source: Source,
        sample: Callable[[], list[SourceFile]],
        patience: Patience,
        poll_seconds: float | None,
    ) -> None:
        self._source = source
        self._find = sample
        self._patience = patience
        self._poll_seconds = poll_seconds

    def _sample(self) -> list[SourceFile]:
        left_out = self._source.left_out(files := self._find())
        return [file for file in files if file not in left_out]

    def schema(self) -> Struct:
        files = self._sample()
        if schema := self._source.infer(files):
            return schema
        if self._poll_seconds is None:
            raise NothingToInfer(any(file.size for file in files))
        log.info("Waiting for a file to infer the schema from.")
        while True:
            self._patience.rest(self._poll_seconds)
            sampled, files = files, self._sample()
            if files != sampled and (schema := self._source.infer(files)):
                return schema


def own_places(settings: Settings, session: Session) -> list[str]:
    """What the job writes besides its tables, which is never a source."""
    places = [checkpoint_location(settings, session)]
    if warehouse := session.choice.warehouse:
        places.append(str(warehouse))
    if database := session.choice.embedded_database:
        places += [str(database), f"{database}-journal"]
    return places


def open_tables(settings: Settings, catalog: Catalog, source: Source, sampler: Sampler) -> Tables:
    source.check()
    name = settings.destination.table
    found = find_tables(catalog, name, settings.job)
    shaping = Shaping(settings, catalog, found.destination)
    destination, records = found.destination, shaping.records(found.ledger)
    if destination is None and settings.source.declared == "table":
        raise no_table(catalog.full_name(name))
    if records is None and (destination is None or shaping.is_apart):
        records = sampler.schema()
        end_reader()
    if destination is None:
        schema = shaping.planned(None, records)
        check_partitions(settings, schema)
        destination = create_destination(catalog, settings.destination, schema)
    align(settings, destination, shaping.planned(destination.shape().schema, records))
    tables = complete_tables(catalog, settings.destination, destination, found)
    _complete(shaping, tables)
    if records:
        shaping.remember(records, tables.ledger)
    for table in tables:
        set_up_upkeep(settings, catalog, table, table is destination)
    return tables


def find_existing(settings: Settings, catalog: Catalog) -> Tables:
    """For a command, which creates nothing."""
    name = settings.destination.table
    if (tables := find_tables(catalog, name, settings.job).tables(catalog)) is None:
        raise IcefeedError(
            f"Nothing has been loaded into {catalog.full_name(name)} yet. `icefeed run` does "
            "that; otherwise check the destination."
        )
    return tables


def ready_to_load(settings: Settings, tables: Tables) -> None:
    """For a command that loads files, with the present config."""
    shaping = Shaping(settings, tables.catalog, tables.destination)
    records, destination = shaping.records(tables.ledger), tables.destination
    if records is None and shaping.is_apart:
        raise IcefeedError("The files' schema has not been inferred yet. Run the job first.")
    align(settings, destination, shaping.planned(destination.shape().schema, records))
    _complete(shaping, tables)


def _complete(shaping: Shaping, tables: Tables) -> None:
    tables.migrate()
    settings = shaping.settings.destination
    if tables.deletes is None and settings.removes_rows and settings.order_by:
        schema = deletes_schema(tables.destination.shape().schema, settings)
        tables.deletes = create_beside(
            tables.catalog, settings, tables.destination, DELETES, schema
        )
