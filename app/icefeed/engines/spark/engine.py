"""The Spark engine: every feature, on a cluster or on this machine."""

import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import UTC, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import pyarrow as pa
from py4j.protocol import Py4JError

from icefeed.config.settings import Settings
from icefeed.discovery.candidates import Candidates
from icefeed.engines.catalogs import checkpoint_location, own_places
from icefeed.engines.spark.delta.catalog import DeltaCatalog
from icefeed.engines.spark.delta.one_writer import Guard
from icefeed.engines.spark.frames import materialize, with_missing_columns
from icefeed.engines.spark.iceberg.catalog import IcebergCatalog
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, translated
from icefeed.engines.spark.session import Session
from icefeed.engines.spark.sql.deletes import forget_old
from icefeed.engines.spark.sql.keys import keys_not_in
from icefeed.engines.spark.sql.row_checks import Refused, RowChecks, raise_if_refused
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.writer import SqlWriter
from icefeed.engines.spark.stream import LoadingQuery
from icefeed.engines.spark.table import SparkTable
from icefeed.engines.spark.versions import activate, from_arrow, to_arrow
from icefeed.engines.spark.workers import run_tasks, warming_workers
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Staging
from icefeed.feed.schema.columns import Columns
from icefeed.ledger.tables import locations_of
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.schema.types import Struct
from icefeed.tables.table import Table
from icefeed.worker.positions import POSITION, RefusedRows

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
Turn = Callable[[], AbstractContextManager[object]]
_POOL = "spark.scheduler.pool"
_SUBSTITUTION = "spark.sql.variable.substitute"


class SparkEngine:
    """It is its own `sql`. What it starts ends with `until`."""

    def __init__(
        self,
        settings: Settings,
        session: Session,
        until: ExitStack,
        guard: Guard | None,
        turn: Turn | None = None,
    ) -> None:
        """Without a `guard`, it only reads. One of several feeds waits for its `turn`."""
        self._turn = turn
        self._guard = guard
        self.sql = self
        self.conf = session.conf
        self.own_places = own_places(settings, session.choice, session.conf)
        self.session = session
        self._settings = settings
        self._context = session.spark.sparkContext
        self._until = until
        self._upkeep_tag = f"icefeed-upkeep-{uuid.uuid4().hex}"
        # This thread's jobs have them, and so have those of a query that it starts.
        self._tag = f"icefeed-{uuid.uuid4().hex}"
        self._context.addJobTag(self._tag)
        until.callback(self._untag)
        if turn:
            self._pool_before: Any = self._context.getLocalProperty(_POOL)
            self._context.setLocalProperty(_POOL, self._pool_before or settings.job)

    @property
    def cores(self) -> int:
        return self._context.defaultParallelism

    @cached_property
    def catalog(self) -> IcebergCatalog | DeltaCatalog:
        return self._open_catalog()

    def warm(self, *modules: str) -> None:
        if not self._turn:
            self._until.enter_context(warming_workers(self._context, modules))

    def map(self, function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        return run_tasks(self._context, function, tasks)

    def progress(self) -> tuple[int, int]:
        try:
            tracker = self._context.statusTracker()
            own = set(self._context._jsc.sc().statusTracker().getJobIdsForTag(self._tag)) & {
                *tracker.getActiveJobsIds()
            }
            ids = {stage for job in map(tracker.getJobInfo, own) if job for stage in job.stageIds}
            active = ids.intersection(tracker.getActiveStageIds())
            stages = list(filter(None, map(tracker.getStageInfo, active)))
        except (Py4JError, OSError, AttributeError):
            log.debug("Spark's tasks cannot be seen; the job will say why.", exc_info=True)
            return 0, 0
        return sum(s.numCompletedTasks for s in stages), sum(s.numTasks for s in stages)

    def writer(self, staging: Staging) -> SqlWriter:
        if self._turn:
            staging.until.enter_context(self._turn())
        return SqlWriter(self.session.spark, staging)

    @contextmanager
    def repeating(
        self, load: Callable[[Candidates], None], retry: Retry
    ) -> Iterator[Callable[[Candidates | None], None]]:
        session, job = self.session, self._settings.job
        checkpoint = checkpoint_location(self._settings, session.choice, session.conf)
        with (
            tempfile.TemporaryDirectory(prefix="icefeed-spool-") as folder,
            closing(
                LoadingQuery(
                    session.spark, job, checkpoint, Path(folder), load, retry, not self._turn
                )
            ) as query,
        ):
            yield query.trigger

    def upkeep_catalog(self) -> IcebergCatalog | DeltaCatalog:
        activate(self.session.spark)
        self._context.addJobTag(self._upkeep_tag)
        return self._open_catalog()

    def cancel_upkeep(self) -> None:
        self._context.cancelJobsWithTag(self._upkeep_tag)

    def planned(self, columns: Columns, records: Struct, table: Struct) -> Struct:
        return RowChecks(columns, self.catalog.sql, UTC).planned(records, table)

    def forget_old_deletes(self, deletes: Table) -> None:
        table = cast(SparkTable, deletes)
        with translated(f"delete from {table.name}", may_conflict=True):
            forget_old(table.sql, table, self._settings.destination)

    def keys_not_in(self, table: Table, other: Table) -> list[str]:
        keys = self._settings.destination.keys
        with translated(f"read {table.name}"):
            return keys_not_in(cast(SparkTable, table), cast(SparkTable, other), keys)

    def query(self, text: str) -> pa.Table | None:
        spark = self.session.spark
        if (to := self._settings.destination).state_schema:  # Delta's folders need their names.
            self.catalog.in_schema(to.state_in()[0]).use()
        self.catalog.use()
        if _SUBSTITUTION not in self.conf:  # A ${...} in a path or a value stays text.
            spark.conf.set(_SUBSTITUTION, "false")
        try:
            names = (frame := spark.sql(text)).columns
            # Spark's Arrow refuses two columns of one name, as a join may give.
            found = to_arrow(frame.toDF(*map(str, range(len(names))))) if names else None
        except JAVA_ERRORS as error:
            raise IcefeedError(f"The query failed: {JavaFailure(error)}.") from error
        return None if found is None else found.rename_columns(names)

    def transformed(
        self, columns: Columns, schema: Struct, table: Struct, records: pa.Table, zone: tzinfo
    ) -> pa.Table | list[RefusedRows]:
        row_checks = RowChecks(columns, self.catalog.sql, zone)
        try:
            with translated("run the config's SQL"), ExitStack() as until:
                # Held, or the optimiser would run the SQL, and raise in planning.
                frame = materialize(from_arrow(self.session.spark, records), until)
                rows = row_checks.transformed(frame, schema, until)
                breaches = row_checks.breaches(rows)
                raise_if_refused(
                    [some for check, some in reversed(breaches) if check.otherwise != "warn"]
                )
                for _, some in breaches:
                    log.warning(
                        "%s would break the check %s.", counted(len(some), "row"), some.code
                    )
                rows = row_checks.typed(rows, table).orderBy(POSITION)
                names = (quoted(field.name) for field in table.fields)
                return to_arrow(with_missing_columns(table, rows).select(*names))
        except Refused as refused:
            return refused.refusals

    def _untag(self) -> None:
        with suppress(Py4JError, ConnectionError):  # The session says so, if the JVM has ended.
            self._context.removeJobTag(self._tag)
            if self._turn:
                self._context.setLocalProperty(_POOL, self._pool_before)

    def _open_catalog(self) -> IcebergCatalog | DeltaCatalog:
        session, to = self.session, self._settings.destination
        if to.format == "iceberg":
            return IcebergCatalog(session, to)
        return DeltaCatalog(
            session.spark, to.namespace, session.choice.delta_folder, locations_of(to), self._guard
        )
