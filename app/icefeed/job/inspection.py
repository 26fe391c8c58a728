"""Looks at the destination without creating or changing anything."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from icefeed.config.settings import Settings
from icefeed.job.destination import no_table
from icefeed.job.session import NoCatalogYet, Session, open_session
from icefeed.job.shaping import Shaping
from icefeed.ledger.protocol import Protocol
from icefeed.ledger.tables import find_tables
from icefeed.retry import Patience
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.tables.table import Catalog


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
        _check_sql(settings)
        return _absent(settings, f"{settings.destination.namespace}.{settings.destination.table}")


@contextmanager
def session_for_sql(settings: Settings) -> Iterator[tuple[Settings, Session]]:
    """If need be with a warehouse that is thrown away, since only `run` creates the real one."""
    with ExitStack() as stack:
        try:
            session = stack.enter_context(open_session(settings))
        except NoCatalogYet:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="icefeed-"))
            scratch = settings.destination.model_copy(update={"warehouse": folder})
            settings = settings.model_copy(update={"destination": scratch})
            session = stack.enter_context(open_session(settings, creates=True))
        yield settings, session


def _check_sql(settings: Settings) -> None:
    destination = settings.destination
    has_sql = settings.transform or destination.update_when or destination.delete_when
    if has_sql and isinstance(settings.source.declared, Struct):
        with session_for_sql(settings) as (scratch, session):
            inspect_tables(scratch, session.catalog(scratch))


def inspect_tables(settings: Settings, catalog: Catalog) -> Inspection:
    found = find_tables(catalog, settings.destination.table, settings.job)
    table, shaping = found.destination, Shaping(settings, catalog, found.destination)
    records = shaping.records(found.ledger)
    if table is None:
        if records:
            shaping.planned(None, records)
        return _absent(settings, catalog.full_name(settings.destination.table))
    if records is None and shaping.is_apart:
        return Inspection(f"{table.name} exists; transform.sql is checked once files are sampled")
    schema = shaping.planned(table.shape().schema, records)
    summary = f"{table.name} fits the config"
    if pending := list(changes(table.shape().schema, schema)):
        summary += f"; the next run will {', '.join(pending)}"
    if warning := table.warning_for(schema):
        summary += f"; {warning}"
    if tables := found.tables(catalog):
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
