"""What `check --connect` tries. It leaves nothing behind."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from icefeed.commands.survey import Survey
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue.announcement import Announcement
from icefeed.discovery.queue.queue import Queue
from icefeed.errors import AccessDenied, BrokenFile, FileGone, IcefeedError, Problem
from icefeed.feed.engine import Engine
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.opening import check_partitions, columns_for, no_table
from icefeed.feed.source import Source
from icefeed.ledger.protocol import Committer
from icefeed.ledger.tables import find_tables
from icefeed.logs import counted, redacted
from icefeed.retry import Retry
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.storage.store import Store
from icefeed.worker.receipts import DENIED

Probe = Callable[[], str]
"""Says what it found, or raises with the remedy."""


@dataclass(frozen=True)
class Inspection:
    """What the next run would find of the destination."""

    summary: str
    schema: Struct | None = None
    """As the next run would leave it; None while there is no table."""
    exists: bool = True


def problems_of(
    probes: Mapping[str, Probe], on_pass: Callable[[str, str], object]
) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for name, probe in probes.items():
        if name == "rule" and "queue" in problems:
            continue
        try:
            on_pass(name, redacted(probe()))
        except IcefeedError as error:
            problems[name] = Problem(name, redacted(str(error)))
    return list(problems.values())


def probe_source(source: Source) -> str:
    selection = source.selection
    folders = {f.source: f for f in (*selection.folders, selection.backfill) if f}
    try:
        found = [_folder(source, folder) for folder in folders.values()]
    except IcefeedError as error:
        if not selection.is_guessing:
            raise
        return f"not checked, because source.file.path may be only a placeholder: {error}"
    return "; ".join(found) or "not checked, because the config names no folder"


def probe_queue(source: Source) -> str:
    queue = source.open_queue()
    queue.visibility_seconds()
    read_announced(queue, source.selection, source.store)
    depth = queue.depth()
    waiting = f", and holds {counted(depth.total, 'message')}" if depth else ""
    return f"{source.selection.source} can be consumed{waiting}"


def read_announced(queue: Queue, selection: Selection, store: Store) -> None:
    """The file of one message, which stays in the queue."""
    messages = queue.receive(1, 0, most=1)
    events = [event for message in messages for event in queue.parse(message.body).events]
    for event in [event for event in events if event.kind == "created"][:1]:
        one = Announcement.of(lambda _seconds: None, event, 0, 0)
        if selection.skip_reason(one.file.url):
            return
        one.look_up(store)
        if one.failure and one.failure.reason == DENIED:
            raise AccessDenied(f"{one.failure.error}.")
        if not one.failure and one.file.size:
            # Those two are the file's own affair, and the job would record them.
            with suppress(FileGone, BrokenFile), store.open(one.file) as stream:
                stream.read(1)


def _folder(source: Source, folder: Folder) -> str:
    file = next((f for f in folder.files(source.store) if f.size), None)
    if file is None:
        return f"{folder.source} can be listed, and has no file to load yet"
    with source.store.open(file) as stream:
        stream.read(1)
    return f"{folder.source} can be listed and read"


def inspect_tables(settings: Settings, engine: Engine | None, writes: bool = False) -> Inspection:
    """Without an engine, there is no catalog yet."""
    to = settings.destination
    if engine is None:
        return _absent(settings, f"{to.namespace}.{to.table}")
    catalog = engine.catalog
    found = find_tables(catalog, to, settings.job)
    table, columns = found.destination, columns_for(settings, engine, found.destination)
    records = columns.records(found.ledger)
    if table is None:
        if records:
            check_partitions(settings, columns.planned(None, records))
        return _absent(settings, catalog.full_name(to.table))
    for one in filter(None, (table, found.ledger, found.rejects, found.deletes)) if writes else ():
        one.try_writing()
    if records is None and columns.has_source_schema:
        return Inspection(f"{table.name} exists; the transform is checked once files are sampled")
    schema = columns.planned(columns.schema_of(table), records)
    summary = f"{table.name} fits the config"
    if pending := list(changes(table.info().schema, schema)):
        summary += f"; the next run will {', '.join(pending)}"
    if warning := table.warning_for(schema):
        summary += f"; {warning}"
    if tables := found.tables(catalog):
        with tables.explaining(settings.job):
            last, decided = Committer(tables, settings.job, Retry()).markers()
        if last > decided.batch:
            summary += (
                f"; batch {last} is in doubt: it is being committed, or the next run voids it"
            )
        elif last:
            summary += f"; its last batch is {last}"
    return Inspection(summary, schema)


def try_start(survey: Survey) -> None:
    """Raises what would fail a feed before it can note that in a ledger."""
    settings, source, engine = survey.settings, survey.source, survey.engine
    source.check()
    if survey.records or settings.transform.sql or settings.transform.python:
        return
    to = settings.destination
    table = engine.catalog.find(to.table) if engine else None
    columns = Columns(settings, name := f"{to.namespace}.{to.table}", table, None)
    if table:
        columns.planned(table.info().schema, columns.records(None))
    elif settings.source.declared == "table":
        raise no_table(name)
    elif records := columns.records(None) or source.infer(
        list(source.selection.files(source.store))
    ):
        check_partitions(settings, columns.planned(None, records))


def _absent(settings: Settings, name: str) -> Inspection:
    if settings.source.declared == "table":
        raise no_table(name)
    return Inspection(f"{name} does not exist yet; the first run creates it", exists=False)
