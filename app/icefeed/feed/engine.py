"""What a feed needs of an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from datetime import tzinfo
from typing import ClassVar, Protocol, TypeVar

import pyarrow as pa

from icefeed.conditions.expressions import Expression
from icefeed.config.settings import FileSettings
from icefeed.discovery.candidates import BatchLimit, Candidates
from icefeed.feed.plan import Plan
from icefeed.feed.schema.columns import Columns
from icefeed.formats.reader import Piece
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.tables import Tables
from icefeed.retry import Retry
from icefeed.schema.types import Struct
from icefeed.tables.staged import TableInfo
from icefeed.tables.table import Catalog, Table
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import FileResult
from icefeed.worker.rounds import Runner
from icefeed.worker.work import Work

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


class Refused(Exception):
    """Some records were refused. The files must be read again, to reject them with their text."""

    def __init__(self, refusals: list[RefusedRows]) -> None:
        self.refusals = refusals


@dataclass(frozen=True)
class Staging:
    """All that a `Writer` needs for one reading of a batch's files."""

    plan: Plan
    batch: int
    tables: Tables
    columns: Columns
    info: TableInfo
    """The destination as it was when this reading began."""
    rejects_info: TableInfo
    pieces: Sequence[Piece]
    work: Work
    cleanup: ExitStack
    """Holds what is to be cleaned up when the batch is committed or given up."""
    refused: list[RefusedRows]
    """The records that the next reading is to reject."""


@dataclass(frozen=True)
class RowFilter:
    """A simple condition on a table's rows, as it was written and as it is compiled."""

    ROWS: ClassVar[str] = ""
    """The qualifier of the columns, which nobody writes."""

    text: str
    condition: Expression

    def apply(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.filter(self.condition.is_true({self.ROWS: rows}))


class Writer(Runner, Protocol):
    """Runs a batch's tasks, and makes of their output what the tables can commit."""

    def staged(self, results: list[FileResult]) -> StagedRows | None:
        """Returns the staged rows, or None if the files must be read again.

        They must if the table has grown, or if records were refused.
        """


class Sql(Protocol):
    """What only an engine with SQL can do."""

    def planned_schema(self, columns: Columns, records: Struct, table: Struct) -> Struct:
        """Returns the table's schema with what the config's SQL adds. Raises for bad SQL."""

    def query(self, text: str) -> pa.Table | None:
        """Runs a user's statement in the feed's catalog and schema."""

    def transformed(
        self, columns: Columns, schema: Struct, table: Struct, records: pa.Table, zone: tzinfo
    ) -> pa.Table | list[RefusedRows]:
        """Returns the rows that these records give in a preview, or those to reject first."""


class Engine(Protocol):
    """Runs one feed's tasks and opens its tables."""

    @property
    def conf(self) -> Mapping[str, str]:
        """Spark's settings, which name the time zone and S3's keys on either engine."""

    @property
    def own_places(self) -> list[str]:
        """The folders that it writes to besides the tables, which are never a source."""

    @property
    def cores(self) -> int: ...

    @property
    def default_batch_bytes(self) -> int:
        """The size of a full batch, unless the config sets one. It may change at any time."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def sql(self) -> Sql | None: ...

    def warm(self, *modules: str) -> None:
        """Starts workers, while the driver opens the tables and looks for files."""

    def map(self, function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        """Runs the function for each task on the workers. May raise WorkerDied."""

    def progress(self) -> tuple[int, int]:
        """Returns the numbers of ended and of all tasks in hand. Any thread may ask."""

    def writer(self, staging: Staging) -> Writer:
        """Returns a writer for a batch that needs more than the direct writer's new files."""

    def some_keys_not_in(self, table: Table, other: Table) -> list[str]:
        """Returns a few of the table's keys that the other lacks, as text."""

    def stream_rows(self, table: Table, row_filter: RowFilter | None) -> Iterator[pa.RecordBatch]:
        """Yields the rows of one version of the table, in pages with the types of `plain_arrow`."""

    def triggering(
        self, load: Callable[[Candidates], None], retry: Retry
    ) -> AbstractContextManager[Callable[[Candidates | None], None]]:
        """Gives a running job a function that hands each trigger's candidates to `load`."""

    def upkeep_catalog(self) -> Catalog:
        """Returns a catalog for the calling thread, which shares nothing with a batch in hand."""

    def cancel_upkeep(self) -> None:
        """Asks the step of upkeep that is under way to stop."""


def batch_limit(settings: FileSettings, engine: Engine) -> BatchLimit:
    """Returns the room in the next batch."""
    most_bytes = settings.max_bytes_per_trigger or engine.default_batch_bytes
    return BatchLimit(settings.max_files_per_trigger, most_bytes)
