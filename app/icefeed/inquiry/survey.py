"""A job's tables and source as they stand, read beside a job that may be running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from itertools import islice
from operator import and_

from pyspark.sql import Column
from pyspark.sql import functions as sql

from icefeed.config.settings import Settings
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.naming import Naming
from icefeed.job.opening import own_places
from icefeed.job.session import NoCatalogYet, Session, open_session
from icefeed.job.source import Source
from icefeed.ledger.entries import Narrowing, everything
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.tables import Tables, find_tables
from icefeed.retry import Patience
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg.scans import reading_access
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.table import RolledBack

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

    def spanning(self, time: Column) -> Column:
        bounds = [time >= sql.lit(self.since)] if self.since else []
        bounds += [time < sql.lit(self.until)] if self.until else []
        return reduce(and_, bounds, sql.lit(True))


@dataclass(frozen=True)
class Records:
    tables: Tables
    ledger: Ledger


class Survey:
    def __init__(
        self, settings: Settings, source: Source, session: Session | None, patience: Patience
    ) -> None:
        self.settings = settings
        self.source = source
        self.patience = patience
        self.index = Index.of(settings)
        self.records: Records | None = None
        """None before the job's first start."""
        self.batch_in_doubt: int | None = None
        self.rollbacks: list[str] = []
        if session:
            source.selection.leave_out(*own_places(settings, session))
            patience.retry(lambda: self._open(session))
        self.look()

    def look(self) -> None:
        """Take in the batches that have landed since."""
        if records := self.records:
            with records.tables.explaining(self.settings.job):
                self.batch_in_doubt = self.patience.retry(records.ledger.look)

    def folders(self) -> list[str]:
        """Where files are expected. A queue's config may name none."""
        selection = self.source.selection
        return [
            one.root
            for one in (selection.folders if isinstance(selection, Inclusion) else [selection])
        ]

    def names(self, scope: Scope) -> Callable[[str], bool]:
        return self._naming(scope).names if scope.globs else lambda _url: True

    def narrowing(self, records: Records, scope: Scope) -> Narrowing:
        """By the scope's globs alone."""
        if not scope.globs:
            return everything
        naming = self._naming(scope)
        return records.ledger.entries().named(naming.hints, naming.picked)

    def predates_backfill(self, file: SourceFile) -> bool:
        queue = self.settings.source.queue
        return bool(queue and queue.backfill and queue.backfill.passes_over(file.modified_micros))

    def unrecorded(self, scope: Scope) -> list[SourceFile]:
        """The source's files that the ledger lacks."""
        names = self.names(scope)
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

    def _open(self, session: Session) -> None:
        settings, catalog = self.settings, session.catalog(self.settings)
        found = find_tables(catalog, settings.destination.table, settings.job)
        if (tables := found.tables(catalog)) is None:
            return
        self.source.selection.leave_out(*tables.folders())
        self.rollbacks = []
        # A rollback stops the job, which is just when someone asks.
        for table in (tables.destination, *tables.beside):
            try:
                table.marker(settings.job)
            except RolledBack as error:
                self.rollbacks.append(f"{error} {tables.after_rollback(error, settings.job)}")
                table.accepts_rollback = True
        name = self.source.selection.source
        access = None
        if isinstance(tables.ledger, IcebergTable) and settings.destination.writer != "spark":
            access = reading_access(tables.ledger, session.conf)
        ledger = Ledger(tables, settings.job, name, self.index, self.patience, lambda: access)
        self.records = Records(tables, ledger)


@contextmanager
def surveying(settings: Settings, patience: Patience) -> Iterator[Survey]:
    with ExitStack() as stack:
        try:
            session = stack.enter_context(open_session(settings))
        except NoCatalogYet:
            session = None
        source = Source(settings, session.conf if session else settings.spark)
        yield Survey(settings, source, session, patience)


def moment(micros: int) -> datetime:
    return datetime.fromtimestamp(micros / 1e6, UTC)
