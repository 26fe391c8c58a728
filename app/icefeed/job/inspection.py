"""Looks at the destination without creating or changing anything."""

from dataclasses import dataclass

from icefeed.config.settings import Settings
from icefeed.job.destination import no_table
from icefeed.job.schemas import as_configured
from icefeed.job.session import NoCatalogYet, open_session
from icefeed.ledger.protocol import Protocol
from icefeed.ledger.tables import Tables, find_tables
from icefeed.retry import Patience
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.tables.catalog import Catalog


@dataclass(frozen=True)
class Inspection:
    summary: str
    schema: Struct | None = None
    """As the next run would leave it; None while there is no table."""


def inspect_destination(settings: Settings) -> Inspection:
    try:
        with open_session(settings) as session:
            return inspect_tables(settings, session.catalog(settings))
    except NoCatalogYet:
        return _absent(settings, f"{settings.destination.namespace}.{settings.destination.table}")


def inspect_tables(settings: Settings, catalog: Catalog) -> Inspection:
    found = find_tables(catalog, settings.destination.table)
    table = found.destination
    if table is None:
        return _absent(settings, catalog.full_name(settings.destination.table))
    schema = as_configured(settings, table.name, table.shape().schema)
    summary = f"{table.name} fits the config"
    if pending := list(changes(table.shape().schema, schema)):
        summary += f"; the next run will {', '.join(pending)}"
    if found.ledger and found.rejects:
        tables = Tables(table, found.ledger, found.rejects)
        with tables.explaining(settings.job):
            last, decided = Protocol(tables, settings.job, Patience()).markers()
        if last > decided.batch:
            summary += (
                f"; batch {last} is in doubt: it is being committed, or the next run voids it"
            )
        elif last:
            summary += f"; its last batch is {last}"
    return Inspection(summary, schema)


def _absent(settings: Settings, name: str) -> Inspection:
    if settings.source.declared == "table":
        raise no_table(name)
    return Inspection(f"{name} does not exist yet; the first run creates it")
