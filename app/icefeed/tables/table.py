"""What a feed needs of a table and its catalog, in either format and on either engine."""

import random
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa

from icefeed.errors import IcefeedError, TransientError
from icefeed.logs import log
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Field, Struct, plain_arrow
from icefeed.tables.commits import Commit
from icefeed.tables.marker import Marker
from icefeed.tables.staged import Staged, StagedFiles, TableInfo
from icefeed.worker.layout import TableLayout

_TRIES_IN_A_CONTEST = 20

Where = Mapping[str, Collection[Any]]
"""The rows whose columns each hold one of these values. A `range` may be of any length."""


class TableReplaced(IcefeedError):
    """The table was dropped, and perhaps made again, since it was opened."""


class RolledBack(IcefeedError):
    """The commit that set a job's marker has been undone."""

    def __init__(self, table: "Table", batch: int, undo: str) -> None:
        """`undo` is the statement that takes the rollback back."""
        super().__init__(f"{table.name} was rolled back to before batch {batch}.")
        self.table = table
        self.undo = undo


class Table(Protocol):
    """Rows, and a marker for each job that is only ever committed together with them."""

    name: str
    uuid: str
    widens: bool = True
    """Whether a column's type can be widened."""
    accepts_rollback: bool
    """While set, a rollback is no error, and the next batch that lands settles it."""

    def refresh(self) -> None: ...

    def properties(self) -> dict[str, str]:
        """Returns the table's properties as of the last refresh.

        `info`, `has_rows`, `file_count` and `row_counts` answer as of then too.
        """

    def info(self) -> TableInfo: ...

    def has_rows(self) -> bool: ...

    def file_count(self) -> int: ...

    def can_merge_on_read(self) -> bool:
        """Says whether a merge can write delete files that every reader of the format knows."""
        return False

    def undroppable_columns(self) -> set[str]:
        """Returns the columns without which some readers could not open the table."""
        return set()

    def folders(self) -> list[str]:
        """Where the table keeps its files."""

    def metadata_url(self) -> str:
        """What a reader without the catalog opens."""

    def oldest_version_millis(self) -> int | None:
        """How far back it can be rolled."""

    def commits(self) -> Iterator[Commit]:
        """Yields the commits behind the present rows, the newest first, until they have expired."""

    def row_counts(self, by: Field | None = None) -> dict[Any, int]:
        """Counts the rows for each value of a column; without one, all rows, under None."""

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        """The table as it is now, in no order. A column that it lacks is null."""

    def count_by(self, columns: Sequence[Field], where: Where) -> pa.Table:
        """Counts the rows that `scan` gives for each combination of these columns' values."""
        names = [column.name for column in columns]
        none = pa.schema(plain_arrow(Struct(tuple(columns)))).empty_table()
        pages = chain([none], self.scan(columns, where))
        counts = pa.concat_tables(
            page.group_by(names).aggregate([([], "count_all")]) for page in pages
        )
        return counts.group_by(names).aggregate([("count_all", "sum")])

    def marker(self, job: str) -> Marker:
        """Asks the table itself, never a cache. Raises RolledBack if its commit was undone."""

    def marked_jobs(self) -> list[str]: ...

    def unmarking(self, jobs: Sequence[str]) -> str | None:
        """The statement that removes these jobs' markers, if the format has one."""

    def last_surviving_batch(self, job: str) -> int | None:
        """After a rollback, the last whose rows are still there. None if history has expired."""

    def layout(self, info: TableInfo) -> TableLayout | None:
        """How workers write its files, or None if only the engine's own writer can."""

    def stage(self, rows: pa.RecordBatch, info: TableInfo) -> Staged:
        """Stages the few rows that the driver itself makes."""

    def stage_removal(self, staged: StagedFiles, keys: pa.Table) -> Staged:
        """The files that `layout` was for, without the stored rows that equal one of `keys`."""
        raise TypeError(f"{self.name} has no layout")

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        """Commit the rows and the marker together, if the table's marker is below this one's
        (and is exactly `only_after`, when given). May raise StaleStaging.

        An exception does not prove that the commit failed. Calling again is safe and tells: it
        returns True while the table still holds this attempt's marker.
        """

    def try_writing(self) -> None:
        """Writes an empty file where the data files go, and removes it."""

    def discard(self, staged: Staged) -> None:
        """Deletes staged files. Only for rows known not to be committed, now or later."""

    def delete(self, keys: pa.Table) -> None:
        """The rows that equal one of these in its columns. No marker moves."""

    def set_properties(self, properties: Mapping[str, str]) -> None: ...

    def warning_for(self, schema: Struct) -> str | None:
        """What it would cost the table's readers to evolve to this."""

    def evolve(self, schema: Struct) -> None:
        """Adds and widens fields, by name."""

    def stage_old_definition(self, job: str, surviving: int, batch: int) -> Staged | None:
        """After a rollback to the job's `surviving` batch, stages the schema and partitioning
        that the table had then, for `batch` to commit. Returns None if it has them already."""


class Draft(Protocol):
    """A table that no catalog knows. It is filled in steps, and lands on its original at once."""

    table: Table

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
    """How far back a table can be rolled."""

    seconds: float
    snapshots: int
    names_seconds: bool = False
    names_snapshots: bool = False
    """Whether the config names that limit. A mere default gives way to the table's own."""


class Maintenance(Protocol):
    """Upkeep of one table. Every step is safe beside any writer, and may lose a race to one."""

    table: Table

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        """Merges small files where a partition has this many, and returns how many went.

        The limit holds for each size of file, and favours the partitions that have the most.
        """

    def expire(self, retention: Retention, spared: Collection[str]) -> int:
        """Removes the snapshots that neither retention nor a ref keeps, and returns how many.

        The files that only they used go too, except in the `spared` folders.
        """

    def sweep(self, spared: Collection[str]) -> int:
        """Deletes the table's own unused files once they are a day old, and returns how many."""


class Catalog(Protocol):
    """The tables of one schema."""

    def full_name(self, table: str) -> str: ...

    def in_schema(self, schema: str) -> "Catalog": ...

    def find(self, table: str) -> Table | None: ...

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> Table:
        """Creates a table. If another driver creates it first, that table is returned."""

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
        """Renames a table of another schema, or raises with what a user does for that."""

    def dropping(self, *tables: str) -> str:
        """What a user does to be rid of these tables, in words."""

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        """What this table, or a new one, must set for its upkeep to work."""

    def maintenance(self, table: str) -> Maintenance | None: ...


def draft_name(table_name: str) -> str:
    return f"the draft of {table_name}"


def not_moved(old: str, new: str, why: object) -> IcefeedError:
    return IcefeedError(
        f"destination.state_schema has changed, and {old} must move. {why} Set the key back, or "
        f"run: ALTER TABLE {old} RENAME TO {new}."
    )


def contest(table: Table) -> Iterator[None]:
    """The tries of a commit that other writers may beat."""
    for attempt in range(_TRIES_IN_A_CONTEST):
        yield
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise TransientError(f"Other writers keep changing {table.name}.")


@contextmanager
def tidying() -> Iterator[None]:
    """Turns a failure to remove what no table refers to into a warning."""
    try:
        yield
    except IcefeedError as error:
        log.warning("%s It is not part of the table, and only takes space.", error)


def size_tiers(target_bytes: int) -> list[int]:
    """Files are merged with those of their own tier first, or each new crumb would have the whole
    of a nearly full file written again."""
    nearly_full = target_bytes * 3 // 4
    return [*(step for step in (1024**2, 16 * 1024**2) if step < nearly_full), nearly_full]
