"""What a feed needs of a table and its catalog, in either format and on either engine.

Rows reach a table in two steps. *Staging* writes files that no reader sees yet. A *commit* makes
them part of the table, together with the job's marker: the number of its last batch there.
`ledger/protocol.py` builds exactly-once loading on that promise, and `tests/engines/test_seams.py`
holds every implementation to it.

Any method may raise TransientError, after which it can be called again. On the local engine, any
may raise NeedsSpark for a table that the engine does not fully understand.
"""

import random
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from icefeed.errors import IcefeedError, TransientError
from icefeed.logs import log
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Field, Struct, plain_arrow
from icefeed.tables.commits import Commit
from icefeed.tables.marker import Marker
from icefeed.tables.staged import Staged, StagedFiles, TableInfo
from icefeed.worker.layout import TableLayout

if TYPE_CHECKING:
    from icefeed.tables.purging import Purger

_MOST_COMMIT_ATTEMPTS = 20

Where = Mapping[str, Collection[Any]]
"""A filter that gives some columns their allowed values. A row must match in every such column.

A `range` may be of any length, since only its ends are looked at.
"""


class TableReplaced(IcefeedError):
    """The table was dropped, and perhaps made again, since it was opened."""


class RolledBack(IcefeedError):
    """The commit that set a job's marker has been undone."""

    def __init__(self, table: "Table", batch: int, undo: str) -> None:
        """Keeps the table, and in `undo` the SQL statement that takes the rollback back."""
        super().__init__(f"{table.name} was rolled back to before batch {batch}.")
        self.table = table
        self.undo = undo


class Table(Protocol):
    """A table's rows, and for each job a marker that is only ever committed together with them.

    The object holds one version of the table's metadata. Methods that only describe the table
    answer for that version, until `refresh` reads the present one. `marker`, `scan`, `commit` and
    `delete` refresh by themselves. Other writers may change the table at any time.
    """

    name: str
    """The full name, for messages and for the statements that they advise."""
    uuid: str
    """The table's identity. A table that is dropped and created again has another."""
    widens: bool = True
    """Whether a column's type can be widened."""
    accepts_rollback: bool
    """While this is set, a rollback is no error, and the next batch that lands settles it."""

    def refresh(self) -> None:
        """Reads the table's present metadata. Raises TableReplaced if the table was dropped."""

    def properties(self) -> dict[str, str]:
        """Returns the table's properties, as of the last refresh."""

    def info(self) -> TableInfo:
        """Returns the schema and partitioning to stage rows for, as of the last refresh."""

    def has_rows(self) -> bool:
        """Whether the table may have rows, as of the last refresh. It reads only metadata."""

    def file_count(self) -> int:
        """Returns the number of data files that the metadata states, as of the last refresh."""

    def can_merge_on_read(self) -> bool:
        """Whether a merge can write delete files that every reader of the format knows."""
        return False

    def undroppable_columns(self) -> set[str]:
        """Returns the columns without which some readers could not open the table."""
        return set()

    def folders(self) -> list[str]:
        """Returns the folders where the table keeps its files, with that for data files first."""

    def metadata_url(self) -> str:
        """Returns what a reader without the catalog opens: a metadata file, or Delta's log."""

    def oldest_version_millis(self) -> int | None:
        """Returns the earliest time to which the table can be rolled back, if there is any."""

    def commits(self) -> Iterator[Commit]:
        """Yields the commits behind the present rows, the newest first, until they have expired."""

    def row_count(self) -> int:
        """Counts the rows, as of the last refresh."""

    def counts_by(self, column: Field) -> Iterator[pa.Table]:
        """Yields a column's values with their numbers of rows, in pages, as of the last refresh.

        A value may be in several pages.
        """

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        """Yields these columns of the table's present rows that match, in pages and in no order.

        A column that the table lacks is null.
        """

    def count_by(self, columns: Sequence[Field], where: Where) -> pa.Table:
        """Counts the rows that `scan` gives for each combination of these columns' values.

        The result has these columns, and then the count.
        """
        names = [column.name for column in columns]
        empty = pa.schema(plain_arrow(Struct(tuple(columns)))).empty_table()
        pages = chain([empty], self.scan(columns, where))
        counts = pa.concat_tables(
            page.group_by(names).aggregate([([], "count_all")]) for page in pages
        )
        return counts.group_by(names).aggregate([("count_all", "sum")])

    def marker(self, job: str) -> Marker:
        """Returns the job's present marker, which has batch 0 if the job has never committed.

        It asks the table itself, never a cache. It raises RolledBack if the marker's commit was
        undone, unless `accepts_rollback` is set.
        """

    def marked_jobs(self) -> list[str]:
        """Returns the sorted names of the jobs that have a marker, as of the last refresh."""

    def unmark_statement(self, jobs: Sequence[str]) -> str | None:
        """Returns the SQL with which a user removes these jobs' markers, if the format has any."""

    def last_surviving_batch(self, job: str) -> int | None:
        """Returns the job's last batch whose rows a rollback has left in the table.

        That is 0 if it has left none, and None if the history does not tell, as after expiry.
        """

    def layout(self, info: TableInfo) -> TableLayout | None:
        """Returns how workers write the table's files, or None if only Spark's writer can."""

    def stage(self, rows: pa.RecordBatch, info: TableInfo) -> Staged:
        """Stages the few rows that the driver itself makes, such as the ledger's."""

    def stage_removal(self, staged: StagedFiles, keys: pa.Table) -> Staged:
        """Adds to staged files the removal of the stored rows that equal one of `keys`.

        One commit then does both. The files must have been written by this table's `layout`.
        """
        raise TypeError(f"{self.name} has no layout")

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        """Commits the staged rows and the marker together, and returns whether they have landed.

        It commits only if the job's marker in the table has a lower batch than `marker` and, if
        `only_after` is given, exactly that batch. The check and the commit are one atomic step, so
        of two writers of a batch only one succeeds. Without `staged`, only the marker moves.

        It tries again by itself if another writer's commit gets in first, and raises StaleStaging
        if the rows no longer fit the table.

        An exception does not prove that the commit failed. Calling again is safe and tells: it
        returns True while the table still holds this attempt's marker.
        """

    def check_can_write(self) -> None:
        """Writes an empty file where the data files go, and removes it. Raises if it cannot."""

    def discard(self, staged: Staged) -> None:
        """Deletes staged files. A failure to do so is only a warning.

        The caller must know that they are not committed, and never will be.
        """

    def delete(self, keys: pa.Table) -> None:
        """Deletes the rows that equal a row of `keys` in all its columns, and commits at once.

        No marker moves, and it is safe to repeat.
        """

    def set_properties(self, properties: Mapping[str, str]) -> None:
        """Sets these properties, and commits at once. The others stay as they are."""

    def why_no_variant(self) -> str | None:
        """Returns why the table cannot get a variant column, with the remedy, or None if it can."""
        return None

    def evolution_warning(self, schema: Struct) -> str | None:
        """Returns what evolving to this schema would cost the table's readers, if anything."""

    def evolve(self, schema: Struct) -> None:
        """Adds and widens fields, by name, until the table holds `schema`, and commits at once.

        It drops nothing. If the schema changes, rows that were staged before are stale.
        """

    def stage_old_definition(self, job: str, surviving: int, batch: int) -> Staged | None:
        """Stages the schema and partitioning that the table had after the job's `surviving` batch.

        It is called after a rollback to that batch, and `batch` is the one that will commit them.
        It returns None if the table has them already.
        """


class Draft(Protocol):
    """A table that no catalog knows. It is filled in steps, and lands on its original at once."""

    table: Table
    """The draft itself, to stage rows for and to read. No reader of the original sees it."""

    def add(self, staged: Staged) -> None:
        """Commits to the draft what was staged for its `table`."""

    def stage_replacement(self, job: str, batch: int) -> Staged:
        """Stages the draft's rows and definition in place of the original's.

        The commit raises StaleStaging if the original has changed since the draft was started.
        """

    def stage_addition(self) -> Staged:
        """Stages the draft's rows and new columns, to be added to the original's."""

    def close(self) -> None:
        """Deletes the draft's files, except those that have been staged for the original."""


@dataclass(frozen=True)
class Retention:
    """The limits on a table's history, and so on how far it can be rolled back."""

    seconds: float
    """How long a snapshot is kept."""
    snapshots: int
    """How many snapshots are kept at most."""
    names_seconds: bool = False
    """Whether the config sets `seconds`. A mere default gives way to the table's own setting."""
    names_snapshots: bool = False
    """Whether the config sets `snapshots`, with the same effect."""


class Maintenance(Protocol):
    """The upkeep of one table.

    No step changes the table's rows or markers. Each is safe while any writer commits. It may
    lose a race to one and raise, and can then be run again.
    """

    table: Table

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        """Merges small files, and returns how many fewer files the table has for it.

        A partition is merged if it has at least `fewest_files` small files. `most_partitions`
        limits the work for each of the `size_tiers`, and favours the partitions with the most
        files. None means no limit.

        On Iceberg, a file is also written again once delete files have removed a tenth of its rows
        or, if there is no limit, any.
        """

    def expire(self, retention: Retention, spared: Collection[str]) -> int:
        """Removes the snapshots that neither retention nor a ref keeps, and returns how many.

        The files that only they used go too, except in the `spared` folders. On Delta this does
        nothing, since Delta trims its own log.
        """

    def sweep(self, spared: Collection[str]) -> int:
        """Deletes the table's own unused files once they are a day old, and returns how many.

        A crashed writer leaves such files. Any file in the `spared` folders stays, and so does one
        that `tables/unused.py` cannot prove to be the table's own.
        """


class Catalog(Protocol):
    """The tables of one schema, in the sense of a namespace. Their names come without it."""

    def full_name(self, table: str) -> str:
        """Returns the name that messages and SQL use for the table, which need not exist."""

    def in_schema(self, schema: str) -> "Catalog":
        """Returns the same catalog's view of another schema, which need not exist."""

    def list_schemas(self, parent: Sequence[str]) -> list[str]:
        """Returns the catalog's schemas right below the one with these levels, or its top ones."""

    def list_tables(self) -> list[str]:
        """Returns the names of the schema's tables, or none if it does not exist."""

    def find(self, table: str) -> Table | None:
        """Opens the table as it is now, or returns None if it or its schema does not exist.

        It creates nothing, and each call returns an object of its own.
        """

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> Table:
        """Creates an empty table, and its namespace if that is missing.

        If another driver creates the table first, that table is returned, whatever its columns.
        Without a `location`, the catalog chooses the folder.
        """

    def draft(
        self,
        table: Table,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
    ) -> Draft:
        """Starts an empty draft of the table as last refreshed, with this definition.

        `properties` are those that describe the columns, and so go and come back with them.
        """

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        """Renames the table `old_name` of another schema to `table` in this one.

        A catalog that cannot do so raises an error that tells the user how to move it.
        """

    def drop_instruction(self, *tables: str) -> str:
        """Returns the words that tell a user how to be rid of these tables. It drops nothing."""

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        """Returns the properties that a table must set for its upkeep to work. It sets none.

        None stands for a table that is about to be created.
        """

    def maintenance(self, table: str) -> "Purger | None":
        """Opens the table for upkeep or an erasure, or returns None if it does not exist."""


def draft_name(table_name: str) -> str:
    return f"the draft of {table_name}"


def not_moved_error(old: str, new: str, why: object) -> IcefeedError:
    """Returns the error for a table that the catalog has failed to move to another schema."""
    return IcefeedError(
        f"destination.state_schema has changed, and {old} must move. {why} Set the key back, or "
        f"run: ALTER TABLE {old} RENAME TO {new}."
    )


def commit_attempts(table: Table) -> Iterator[None]:
    """Yields once for each attempt at a commit that other writers may beat, with pauses between.

    The caller leaves the loop when its commit is decided. After the last attempt this raises
    TransientError, so the loop never just ends.
    """
    for attempt in range(_MOST_COMMIT_ATTEMPTS):
        yield
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise TransientError(f"Other writers keep changing {table.name}.")


@contextmanager
def best_effort_cleanup() -> Iterator[None]:
    """Turns a failure to remove what no table refers to into a warning."""
    try:
        yield
    except IcefeedError as error:
        log.warning("%s It is not part of the table, and only takes space.", error)


def size_tiers(target_bytes: int) -> list[int]:
    """Returns the rising sizes below which compaction merges files, in one pass for each.

    Files are merged with those of their own tier first. Otherwise a nearly full file would be
    written again for each tiny one that joins it.
    """
    nearly_full = target_bytes * 3 // 4
    return [*(step for step in (1024**2, 16 * 1024**2) if step < nearly_full), nearly_full]
