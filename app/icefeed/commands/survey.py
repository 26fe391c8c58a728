"""A job's tables and source as they stand, read beside a job that may be running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice

import pyarrow.compute as pc

from icefeed.config.settings import Settings
from icefeed.discovery.deliveries.grouping import Found
from icefeed.discovery.paths.globs import Naming
from icefeed.feed.engine import Engine
from icefeed.feed.source import Source
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.tables import Tables, find_tables
from icefeed.retry import Retry
from icefeed.schema.text import moment
from icefeed.storage.files import SourceFile
from icefeed.tables.table import Catalog, RolledBack

_SIFTED_FILES = 10_000


@dataclass(frozen=True)
class Scope:
    """Which files a question is about."""

    globs: Sequence[str] = ()
    since: datetime | None = None
    until: datetime | None = None

    @property
    def is_whole(self) -> bool:
        return not (self.globs or self.since or self.until)

    def spans(self, micros: int) -> bool:
        time = moment(micros)
        return (self.since or time) <= time and (self.until is None or time < self.until)

    def spanning(self, column: str) -> pc.Expression:
        micros, within = pc.field(column), pc.scalar(True)
        within &= micros >= _micros(self.since) if self.since else True
        return within & (micros < _micros(self.until)) if self.until else within


@dataclass(frozen=True)
class Records:
    """What a job that has started has stored."""

    tables: Tables
    ledger: Ledger


class Survey:
    """What `status`, `explain` and `verify` ask their questions of. It writes nothing."""

    def __init__(
        self, settings: Settings, source: Source, engine: Engine | None, retry: Retry
    ) -> None:
        self.settings = settings
        self.source = source
        self.engine = engine
        self.retry = retry
        self.index = Index.of(settings)
        self.records: Records | None = None
        """None before the job's first start."""
        self.batch_in_doubt: int | None = None
        self.rollbacks: list[str] = []
        if engine:
            retry.call(lambda: self._open(engine.catalog))
        self.look()

    def look(self) -> None:
        """Take in the batches that have landed since."""
        if records := self.records:
            with records.tables.explaining(self.settings.job):
                self.batch_in_doubt = self.retry.call(records.ledger.look)

    @cached_property
    def deliveries(self) -> Found | None:
        layout, ledger = self.source.selection.layout, self.records.ledger if self.records else None
        return layout.held_against(self.source.store, ledger) if layout else None

    def folders(self) -> list[str]:
        """Where files are expected. A queue's config may name none."""
        return [folder.root for folder in self.source.selection.folders]

    def names(self, scope: Scope) -> Callable[[str], bool]:
        return self._naming(scope).names if scope.globs else lambda _url: True

    def named(self, records: Records, scope: Scope) -> set[str] | None:
        """By the scope's globs alone; None for all paths."""
        if not scope.globs:
            return None
        naming = self._naming(scope)
        return records.ledger.entries().named(naming.hints, naming.picked)

    def predates_backfill(self, file: SourceFile) -> bool:
        queue = self.settings.source.queue
        return bool(queue and queue.backfill and queue.backfill.passes_over(file.modified_micros))

    def unrecorded(self, scope: Scope) -> list[SourceFile]:
        """The source's files that the ledger lacks."""
        names = self.names(scope)
        if found := self.deliveries:
            parts = (part for one in found.deliveries if not one.is_settled for part in one.parts)
            waiting = self.index.unrecorded([*parts, *found.strays])
            return [
                file for file in waiting if names(file.url) and scope.spans(file.modified_micros)
            ]
        files = (
            file
            for file in self.source.selection.files(self.source.store, with_hidden_names=True)
            if names(file.url)
            and scope.spans(file.modified_micros)
            and not self.predates_backfill(file)
        )
        new: list[SourceFile] = []
        while chunk := list(islice(files, _SIFTED_FILES)):
            new += self.index.unrecorded(chunk)
        self.look()  # The job may have loaded some during the listing.
        return self.index.not_denied_before(self.index.unrecorded(new))

    def _naming(self, scope: Scope) -> Naming:
        return Naming(scope.globs, self.source.selection.root)

    def _open(self, catalog: Catalog) -> None:
        settings = self.settings
        found = find_tables(catalog, settings.destination, settings.job)
        if (tables := found.tables(catalog)) is None:
            return
        self.source.selection.places.add_written(*tables.folders())
        self.rollbacks = []
        # A rollback stops the job, which is just when someone asks.
        for table in (tables.destination, *tables.beside):
            try:
                table.marker(settings.job)
            except RolledBack as error:
                self.rollbacks.append(f"{error} {tables.after_rollback(error, settings.job)}")
                table.accepts_rollback = True
        name = self.source.selection.source
        self.records = Records(tables, Ledger(tables, settings.job, name, self.index, self.retry))


def _micros(time: datetime) -> int:
    return round(time.timestamp() * 1e6)
