"""A read-only view of a job's tables and source, which is safe while the job is running."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice

import pyarrow.compute as pc

from icefeed.config.settings import Settings
from icefeed.discovery.deliveries.grouping import DeliveryListing
from icefeed.discovery.paths.globs import GlobMatcher
from icefeed.feed.engine import Engine
from icefeed.feed.source import Source
from icefeed.ledger.index import Index
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.tables import Tables, find_tables
from icefeed.retry import Retry
from icefeed.schema.times import micros_to_datetime
from icefeed.storage.files import SourceFile
from icefeed.tables.table import Catalog, RolledBack

_FILES_PER_LOOKUP = 10_000


@dataclass(frozen=True)
class Scope:
    """Which files a question is about: those that match a glob, from `since` up to `until`."""

    globs: Sequence[str] = ()
    since: datetime | None = None
    until: datetime | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it takes in every file."""
        return not (self.globs or self.since or self.until)

    def includes_time(self, micros: int) -> bool:
        time = micros_to_datetime(micros)
        if self.since and time < self.since:
            return False
        return self.until is None or time < self.until

    def time_filter(self, column: str) -> pc.Expression:
        """Returns the filter for rows whose `column`, in microseconds, is in the time span."""
        condition = pc.scalar(True)
        if self.since:
            condition &= pc.field(column) >= _micros(self.since)
        if self.until:
            condition &= pc.field(column) < _micros(self.until)
        return condition


@dataclass(frozen=True)
class StoredJob:
    """The tables and the ledger of a job that has started at least once."""

    tables: Tables
    ledger: Ledger


class Survey:
    """A job's source and stored state, for `status`, `rejects`, `explain` and `verify`."""

    def __init__(
        self, settings: Settings, source: Source, engine: Engine | None, retry: Retry
    ) -> None:
        self.settings = settings
        self.source = source
        self.engine = engine
        self.retry = retry
        self.index = Index.of(settings)
        self.stored: StoredJob | None = None
        """The job's tables and ledger, or None before its first start."""
        self.batch_in_doubt: int | None = None
        self.rollbacks: list[str] = []
        """A message, with the next step, for each table that has been rolled back."""
        if engine:
            retry.call(lambda: self._open_tables(engine.catalog))
        self.refresh()

    def refresh(self) -> None:
        """Takes in the batches that have landed since the last call."""
        if stored := self.stored:
            with stored.tables.explaining_errors(self.settings.job):
                self.batch_in_doubt = self.retry.call(stored.ledger.catch_up_read_only)

    @cached_property
    def deliveries(self) -> DeliveryListing | None:
        """The source's deliveries and their states, or None if the feed loads single files."""
        layout = self.source.selection.layout
        if not layout:
            return None
        ledger = self.stored.ledger if self.stored else None
        return layout.find_with_states(self.source.store, ledger)

    def source_folders(self) -> list[str]:
        """Returns the folders in which files are expected. A queue's config may name none."""
        return [folder.root for folder in self.source.selection.folders]

    def url_filter(self, scope: Scope) -> Callable[[str], bool]:
        """Returns the test of whether a URL matches the scope's globs."""
        if not scope.globs:
            return lambda _url: True
        return self._matcher(scope).matches

    def recorded_urls(self, stored: StoredJob, scope: Scope) -> set[str] | None:
        """Returns the ledger's URLs that match the scope's globs, or None to stand for all."""
        if not scope.globs:
            return None
        matcher = self._matcher(scope)
        return stored.ledger.entries().matching_urls(matcher.hints, matcher.select_matching)

    def predates_backfill(self, file: SourceFile) -> bool:
        """Whether the queue's backfill passes over the file, as older than `modified_after`."""
        queue = self.settings.source.queue
        return bool(queue and queue.backfill and queue.backfill.is_too_old(file.modified_micros))

    def unrecorded_files(self, scope: Scope) -> list[SourceFile]:
        """Returns the source's files that the ledger lacks, by the scope's globs and times."""
        is_named = self.url_filter(scope)

        def is_in_scope(file: SourceFile) -> bool:
            return is_named(file.url) and scope.includes_time(file.modified_micros)

        if listing := self.deliveries:
            unsettled = (delivery for delivery in listing.deliveries if not delivery.is_settled)
            parts = (part for delivery in unsettled for part in delivery.parts)
            return list(
                filter(is_in_scope, self.index.new_if_listed([*parts, *listing.unassigned]))
            )
        files = (
            file
            for file in self.source.selection.files(self.source.store, with_hidden_names=True)
            if is_in_scope(file) and not self.predates_backfill(file)
        )
        new: list[SourceFile] = []
        while chunk := list(islice(files, _FILES_PER_LOOKUP)):
            new += self.index.new_if_listed(chunk)
        self.refresh()  # The job may have loaded some during the listing.
        return self.index.not_denied_before(self.index.new_if_listed(new))

    def _matcher(self, scope: Scope) -> GlobMatcher:
        return GlobMatcher(scope.globs, self.source.selection.root)

    def _open_tables(self, catalog: Catalog) -> None:
        settings = self.settings
        tables = find_tables(catalog, settings.destination, settings.job).tables(catalog)
        if tables is None:
            return
        self.source.selection.places.add_written(*tables.folders())
        self.rollbacks = []
        # A rollback stops the job, and that is just when someone asks. So it must not stop this.
        for table in (tables.destination, *tables.side_tables):
            try:
                table.marker(settings.job)
            except RolledBack as error:
                self.rollbacks.append(f"{error} {tables.after_rollback(error, settings.job)}")
                table.accepts_rollback = True
        ledger = Ledger(tables, settings.job, self.source.selection.source, self.index, self.retry)
        self.stored = StoredJob(tables, ledger)


def _micros(time: datetime) -> int:
    return round(time.timestamp() * 1e6)
