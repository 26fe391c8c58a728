"""The steps of an erasure. Each is safe to repeat, so one that was cut short is just run again.

1. store the hashes, and overtake each job's batch in hand     no such record loads any more
2. change the ledger, and then delete the rows
3. write the files again that still show deleted rows
4. overtake each job's batch again                             no older file can be committed
5. remove the older snapshots, and the unused files that hold the values
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from icefeed import hooks
from icefeed.commands.erase.bookkeeping import Bookkeeper
from icefeed.commands.erase.findings import Finder, FoundRejects, Row
from icefeed.commands.erase.sources import search_files
from icefeed.commands.erase.values import NamedValues
from icefeed.commands.status import Finding
from icefeed.errors import IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.schema.erased import is_key, record_erased
from icefeed.feed.stage import present_read_plan
from icefeed.feed.upkeep import Upkeep
from icefeed.formats.plan import Record
from icefeed.ledger.rejects import original_bytes
from icefeed.ledger.tables import configured_retention
from icefeed.logs import log
from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE, VALID_TO
from icefeed.schema.types import STRING, Field, arrow_schema
from icefeed.tables.purging import RowMatch
from icefeed.worker.rejects import without_text

_JOB = Field("job", STRING)


@dataclass(frozen=True)
class Erased:
    """What `erase` has removed or, in a dry run, would remove."""

    job: str
    table: str
    rows: int
    """The table's rows, with every version of a history."""
    rejects: int
    remembered_deletes: int
    messages: int
    """The entries of the ledger whose messages quoted a value."""
    kept: list[Finding]
    """The records that may be someone else's, and the keys of a merge that may come back."""
    files: list[Finding]
    """The source's and the archive's files that hold the values, or could not be searched."""


@dataclass(frozen=True)
class _Found:
    """What the tables hold of the values at present."""

    match: RowMatch
    rows: pa.Table
    """How many rows match, by `_source_file` and `_loaded_at`."""
    remembered_deletes: int
    rejects: FoundRejects
    with_messages: list[tuple[str, int]]


class Eraser:
    """Erases some values of one column from a feed's tables."""

    def __init__(self, feed: OpenFeed, column: str, values: Sequence[str | int]) -> None:
        tables = feed.tables
        self._feed = feed
        self._tables = tables
        self._call = feed.retry.call
        self._named = NamedValues.parse(tables.destination, column, values)
        self._values = self._named.hashed
        self._plan = present_read_plan(feed.source, tables, feed.columns)
        self._finder = Finder(feed, self._named, self._plan)
        self._bookkeeper = Bookkeeper(feed)
        self._upkeep = Upkeep(feed.settings, feed.engine, tables, feed.source.selection.places)
        purgers = self._call(lambda: list(self._upkeep.maintenances(feed.engine.catalog)))
        self._purgers = {purger.table.name: purger for purger in purgers}

    def dry_run(self) -> Erased:
        """Says what would go. It writes nothing."""
        self._check()
        return self._with_files(self._report(self._call(self._find)))

    def erase(self, confirm: Callable[[Erased], bool] | None) -> Erased:
        """Takes all the steps, unless `confirm` says no to what would go."""
        self._check()
        if confirm and not confirm(self._report(self._call(self._find))):
            raise IcefeedError("Nothing was erased.")
        started_micros = time.time_ns() // 1000
        with self._tables.explaining_errors(self._feed.ledger.job):
            self._call(partial(record_erased, self._tables.destination, self._values))
            hooks.reach("erase_recorded")
            self._bookkeeper.overtake_batches()
            found = self._call(self._find)
            report = self._report(found)
            current_rows = self._call(partial(self._count_current_rows, found))
            self._remove(found)
            self._bookkeeper.lower_newest_delivery(current_rows, started_micros)
            places = self._purge(started_micros)
        if self._call(partial(self._count_rows, found.match)):
            places.append(f"Another writer has added such rows to {report.table} meanwhile.")
        if places:
            raise IcefeedError(
                "The rows are deleted and stay out, but the values are still stored. Once these "
                "places are dealt with, run the same command again:\n  " + "\n  ".join(places)
            )
        return self._with_files(report)

    def _check(self) -> None:
        """Raises after a rollback, which could then no longer be reversed."""
        feed = self._feed
        with self._tables.explaining_errors(feed.ledger.job):
            self._call(feed.ledger.catch_up_read_only)
        destination = feed.settings.destination
        if destination.is_keyed and not is_key(self._values, destination):
            log.warning(
                "%s is not a key, so a key's versions and records with another value there stay. "
                "To remove those too, erase the key.",
                self._values.column,
            )

    def _find(self) -> _Found:
        finder = self._finder
        match = finder.rows()
        destination = self._purgers[self._tables.destination.name]
        remembered = 0
        if self._tables.deletes and (keys := finder.remembered_deletes()).paths:
            counts = self._purgers[self._tables.deletes.name].count_matching(keys, [_JOB])
            remembered = _total(counts)
        return _Found(
            match,
            destination.count_matching(match, [SOURCE_FILE, LOADED_AT]),
            remembered,
            finder.rejects(),
            finder.batches_with_messages(),
        )

    def _count_rows(self, match: RowMatch) -> int:
        destination = self._purgers[self._tables.destination.name]
        return _total(destination.count_matching(match, [SOURCE_FILE]))

    def _count_current_rows(self, found: _Found) -> int:
        """Counts the rows to erase, without a history's earlier versions."""
        if self._feed.settings.destination.mode != "history":
            return _total(found.rows)
        table = self._tables.destination
        valid_to = table.info().schema.by_name[VALID_TO]
        counts = self._purgers[table.name].count_matching(found.match, [valid_to])
        return _total(counts.filter(counts[0].is_null()))

    def _remove(self, found: _Found) -> None:
        """Takes step 2. The user has named these rows, by their values."""
        tables = self._tables
        purgers = self._purgers
        self._call(
            lambda: self._bookkeeper.record(
                purgers[tables.ledger.name],
                self._values,
                found.rows,
                found.rejects.erased,
                found.with_messages,
            )
        )
        hooks.reach("erase_counted")
        if len(found.rows):
            self._call(partial(purgers[tables.destination.name].delete_matching, found.match))
        hooks.reach("erase_deleted")
        if tables.deletes and found.remembered_deletes:
            keys = self._finder.remembered_deletes()
            self._call(partial(purgers[tables.deletes.name].delete_matching, keys))
        for keys_of_rejects, _ in _by_kind(found.rejects.erased):
            self._call(partial(tables.rejects.delete, keys_of_rejects))
        for keys_of_rejects, rejects in _by_kind(found.rejects.unproven):
            self._call(partial(self._remove_texts, keys_of_rejects, rejects))

    def _remove_texts(self, keys: pa.Table, rejects: Sequence[Row]) -> None:
        """Writes these rejects again without their text, which `retry` then reads from the file."""
        table = self._tables.rejects
        rows = []
        for row in rejects:
            record = Record(row["line"], original_bytes(row, "record") or b"")
            rows.append(without_text(row, record, self._values.blank))
        batch = pa.RecordBatch.from_pylist(rows, arrow_schema(table.info().schema))
        self._purgers[table.name].replace_rows(keys, batch)

    def _purge(self, started_micros: int) -> list[str]:
        """Takes steps 3 to 5, and returns where the values had to stay."""
        catalog = self._feed.engine.catalog
        retention = configured_retention(self._feed.settings.destination)
        purgers = self._purgers.values()
        cleaned = [self._call(partial(purger.clean, retention)) for purger in purgers]
        hooks.reach("erase_cleaned")
        self._bookkeeper.overtake_batches()
        places = []
        for purger, files in zip(purgers, cleaned, strict=True):
            traces = self._finder.traces(purger.table, started_micros)
            spared = self._call(partial(self._upkeep.spared, catalog, purger.table))
            places += self._call(partial(purger.purge, files, traces, retention, spared))
        return places

    def _report(self, found: _Found) -> Erased:
        name = self._tables.destination.name
        unread_rows = self._call(partial(self._finder.unread_rows, self._purgers[name]))
        keys = self._call(partial(self._finder.keys, self._purgers[name], found.match))
        return Erased(
            self._feed.ledger.job,
            name,
            _total(found.rows),
            len(found.rejects.erased),
            found.remembered_deletes,
            len(found.with_messages),
            kept=[*found.rejects.kept, *unread_rows, *keys],
            files=[],
        )

    def _with_files(self, report: Erased) -> Erased:
        files = self._call(partial(search_files, self._feed, self._plan, self._values))
        return replace(report, files=files)


def _by_kind(rejects: Sequence[Row]) -> Iterator[tuple[pa.Table, list[Row]]]:
    """Yields the rejected rows and then the messages, each after what tells them from others."""
    columns = {
        "row": ("job", "batch", "path", "line", "record"),
        "message": ("job", "batch", "message_id"),
    }
    for kind, names in columns.items():
        if rows := [row for row in rejects if row["kind"] == kind]:
            yield pa.Table.from_pylist([{name: row[name] for name in names} for row in rows]), rows


def _total(counts: pa.Table) -> int:
    return sum(counts.columns[-1].to_pylist())
