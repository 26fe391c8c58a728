"""Opens the job's tables, and creates them on its first start."""

from icefeed.config.settings import Settings
from icefeed.job.destination import align, no_table
from icefeed.job.finder import Finder
from icefeed.job.source import Source
from icefeed.ledger.tables import Tables, complete_tables, create_destination, find_tables
from icefeed.logs import log
from icefeed.retry import Patience
from icefeed.schema.types import Struct
from icefeed.tables.catalog import Catalog


class NothingToInfer(Exception):
    """`--once` found neither a table nor a record to make one from."""

    def __init__(self, has_content: bool) -> None:
        self.has_content = has_content


class Sampler:
    """Infers a schema. With `poll_seconds`, it waits until there is a record to infer it from."""

    def __init__(
        self, source: Source, finder: Finder, patience: Patience, poll_seconds: float | None
    ) -> None:
        self._source = source
        self._finder = finder
        self._patience = patience
        self._poll_seconds = poll_seconds

    def schema(self) -> Struct:
        files = self._finder.sample()
        if schema := self._source.infer(files):
            return schema
        if self._poll_seconds is None:
            raise NothingToInfer(any(file.size for file in files))
        log.info("Waiting for a file to infer the schema from.")
        while True:
            self._patience.pause(self._poll_seconds)
            sampled, files = files, self._finder.sample()
            if files != sampled and (schema := self._source.infer(files)):
                return schema


def open_tables(settings: Settings, catalog: Catalog, source: Source, sampler: Sampler) -> Tables:
    source.check()
    name, declared = settings.destination.table, settings.source.declared
    found = find_tables(catalog, name)
    destination = found.destination
    if destination is None:
        if declared == "table":
            raise no_table(catalog.full_name(name))
        schema = declared if isinstance(declared, Struct) else sampler.schema()
        destination = create_destination(catalog, settings.destination, schema)
    align(settings, destination)
    return complete_tables(catalog, settings.destination, destination, found)
