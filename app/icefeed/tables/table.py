"""What the job needs of a table, in either format."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import quote_plus

from pyspark.sql import DataFrame

from icefeed.errors import IcefeedError, PassingFault
from icefeed.logs import log
from icefeed.schema.partitions import Partition
from icefeed.schema.text import Code
from icefeed.schema.types import Struct
from icefeed.storage.files import is_local
from icefeed.tables.jvm import translated
from icefeed.tables.marker import Marker
from icefeed.tables.sql import SqlSession
from icefeed.tables.staged import Merge, Shape, Staged

_TRIES_IN_A_CONTEST = 20
_LONGEST_LOCAL_NAME = 255
_LONGEST_PART_OF_A_KEY = 768  # Of 1,024.


class TableReplaced(IcefeedError):
    """The table was dropped, and perhaps made again, since it was opened."""


class RolledBack(IcefeedError):
    def __init__(self, table: "Table", batch: int, undo: str) -> None:
        """`undo` is the statement that takes the rollback back."""
        super().__init__(f"{table.name} was rolled back to before batch {batch}.")
        self.table = table
        self.undo = undo


@dataclass(frozen=True)
class Limit:
    """What a table cannot store."""

    condition: str
    """SQL that is true for such a row."""
    field: str | None
    reason: str
    code: str = Code.UNSTORABLE


def folder_limit(name: str, length: str, column: str, location: str) -> Limit:
    """`length` is SQL for the bytes that a partition's value takes in its folder's name."""
    most = _LONGEST_LOCAL_NAME if is_local(location) else _LONGEST_PART_OF_A_KEY
    reason = "it is too long to name a partition's folder; partition by a shorter value"
    return Limit(f"{length} > {most - len(quote_plus(name)) - 1}", column, reason)


class Table(Protocol):
    name: str
    sql_name: str
    uuid: str
    accepts_rollback: bool
    """While set, a rollback is no error, and the next batch that lands settles it."""

    def refresh(self) -> None: ...

    def properties(self) -> dict[str, str]:
        """As of the last refresh, like `shape`, `has_rows` and `file_count`."""

    def shape(self) -> Shape: ...

    def has_rows(self) -> bool: ...

    def file_count(self) -> int: ...

    def folders(self) -> list[str]:
        """Where the table keeps its files."""

    def rows(self) -> DataFrame: ...

    def rows_as_refreshed(self) -> DataFrame:
        """Those that go with the last `marker`, whatever has been committed since."""

    def marker(self, job: str) -> Marker:
        """Asks the table itself, never a cache. Raises RolledBack if its commit was undone."""

    def marked_jobs(self) -> list[str]: ...

    def unmarking(self, jobs: Sequence[str]) -> str | None:
        """The statement that removes these jobs' markers, if the format has one."""

    def last_surviving_batch(self, job: str) -> int | None:
        """After a rollback, the last whose rows are still there. None if history has expired."""

    def stage_through_spark(self, rows: DataFrame, shape: Shape, job: str, batch: int) -> Staged:
        """`rows` have the table's names and types, and may lack optional columns."""

    def stage_merge(self, merge: Merge, shape: Shape, job: str, batch: int) -> Staged:
        """`merge` may be run again, until the batch is committed or discarded."""

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        """Commit the rows and the marker together, if the table's marker is below this one's
        (and is exactly `only_after`, when given). May raise StaleStaging.

        An exception does not prove that the commit failed. Calling again is safe and tells: it
        returns True while the table still holds this attempt's marker.
        """

    def discard(self, staged: Staged) -> None:
        """Only for rows that are known not to be committed, now or later."""

    def set_properties(self, properties: Mapping[str, str]) -> None: ...

    def limits(self) -> list[Limit]:
        """What Spark's writer would fail on, or store as something else."""

    def warning_for(self, schema: Struct) -> str | None:
        """What it would cost the table's readers to grow to this."""

    def grow_to(self, schema: Struct) -> None:
        """Adds and widens fields, by name."""


@dataclass(frozen=True)
class Retention:
    seconds: float
    snapshots: int


class Keeper(Protocol):
    """Upkeep of one table. Every step is safe beside any writer, and may lose a race to one."""

    table: Table

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        """Merges small files where a partition has this many, and returns how many went.

        The limit holds for each size of file, and favours the partitions that have the most.
        """

    def expire(self, retention: Retention) -> int:
        """Returns how many snapshots went."""

    def sweep(self) -> int:
        """Deletes files that the table does not refer to, once they are a day old."""


class Catalog(Protocol):
    @property
    def sql(self) -> SqlSession:
        """A session of the job's own, in which bare names mean this catalog's tables."""

    def full_name(self, table: str) -> str: ...

    def find(self, table: str) -> Table | None: ...

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> Table:
        """If another driver creates it first, that table is returned."""

    def dropping(self, *tables: str) -> str:
        """What a user does to be rid of these tables, in words."""

    def upkeep_properties(self, retention: Retention) -> dict[str, str]:
        """What a table must set for its upkeep to work."""

    def keeper(self, table: str) -> Keeper | None: ...

    def use(self) -> None:
        """Make this the catalog and schema that a query's bare names refer to."""


def contest(table: Table) -> Iterator[None]:
    """The tries of a commit that other writers may beat."""
    for attempt in range(_TRIES_IN_A_CONTEST):
        yield
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise PassingFault(f"Other writers keep changing {table.name}.")


@contextmanager
def tidying(table: Table) -> Iterator[None]:
    try:
        with translated(f"remove what was staged for {table.name}"):
            yield
    except IcefeedError as error:
        log.warning("%s It is not part of the table, and only takes space.", error)
