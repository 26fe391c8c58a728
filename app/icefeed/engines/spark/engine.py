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
from icefeed.discovery.candidates import DEFAULT_BATCH_BYTES, Candidates
from icefeed.engines.catalogs import checkpoint_location, own_places
from icefeed.engines.spark.conf import check_has_variant
from icefeed.engines.spark.delta.catalog import DeltaCatalog
from icefeed.engines.spark.delta.one_writer import WriterGuard
from icefeed.engines.spark.frames import (
    materialize,
    with_missing_columns,
    with_parsed_variants,
    with_variants_as_json,
)
from icefeed.engines.spark.iceberg.catalog import IcebergCatalog
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, translating_errors
from icefeed.engines.spark.scanning import stream_rows
from icefeed.engines.spark.session import Session
from icefeed.engines.spark.sql.keys import some_keys_not_in
from icefeed.engines.spark.sql.row_checks import Breach, RowChecks, raise_if_refused
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.writer import SqlWriter
from icefeed.engines.spark.stream import LoadingQuery
from icefeed.engines.spark.table import SparkTable
from icefeed.engines.spark.versions import activate, from_arrow, to_arrow
from icefeed.engines.spark.workers import run_tasks, warming_workers
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Refused, RowFilter, Staging
from icefeed.feed.schema.columns import Columns
from icefeed.ledger.tables import configured_locations
from icefeed.logs import counted, log
from icefeed.retry import Retry
from icefeed.schema.types import Struct
from icefeed.tables.table import Table
from icefeed.worker.positions import POSITION, RefusedRows

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
Slot = Callable[[], AbstractContextManager[object]]
"""Waits for one of the slots that the feeds of a process share, and holds it."""
_BATCH_BYTES_PER_CORE = 1024**3
_POOL = "spark.scheduler.pool"
_SUBSTITUTION = "spark.sql.variable.substitute"


class SparkEngine:
    """Runs one feed's tasks and SQL on Spark. It implements both `Engine` and `Sql`."""

    def __init__(
        self,
        settings: Settings,
        session: Session,
        until: ExitStack,
        guard: WriterGuard | None,
        slot: Slot | None = None,
    ) -> None:
        """What the engine starts ends when `until` closes.

        `guard` keeps other writers off a Delta table, and is not given if that is only read. `slot`
        is given only to one of several feeds, which holds it while Spark has a batch's rows.
        """
        check_has_variant(settings, session.spark.version)
        self._slot = slot
        self._guard = guard
        self.sql = self
        self.conf = session.conf
        self.own_places = own_places(settings, session.choice, session.conf)
        self.session = session
        self._settings = settings
        self._context = session.spark.sparkContext
        self._until = until
        self._upkeep_tag = f"icefeed-upkeep-{uuid.uuid4().hex}"
        # This thread's Spark jobs get the tag and the pool, as do those of a query that it starts.
        self._tag = f"icefeed-{uuid.uuid4().hex}"
        self._context.addJobTag(self._tag)
        until.callback(self._untag)
        if slot:
            self._pool_before: Any = self._context.getLocalProperty(_POOL)
            self._context.setLocalProperty(_POOL, self._pool_before or settings.job)

    @property
    def cores(self) -> int:
        return self._context.defaultParallelism

    @property
    def default_batch_bytes(self) -> int:
        """Grows with the cluster, whose executors would otherwise mostly wait for the driver."""
        return max(DEFAULT_BATCH_BYTES, self.cores * _BATCH_BYTES_PER_CORE)

    @cached_property
    def catalog(self) -> IcebergCatalog | DeltaCatalog:
        return self._open_catalog()

    def warm(self, *modules: str) -> None:
        if not self._slot:
            self._until.enter_context(warming_workers(self._context, modules))

    def map(self, function: Callable[[_Task], _Result], tasks: Sequence[_Task]) -> list[_Result]:
        return run_tasks(self._context, function, tasks)

    def progress(self) -> tuple[int, int]:
        try:
            tracker = self._context.statusTracker()
            tagged_ids = set(self._context._jsc.sc().statusTracker().getJobIdsForTag(self._tag))
            jobs = map(tracker.getJobInfo, tagged_ids.intersection(tracker.getActiveJobsIds()))
            stage_ids = {stage_id for job in jobs if job for stage_id in job.stageIds}
            active_ids = stage_ids.intersection(tracker.getActiveStageIds())
            stages = [stage for stage in map(tracker.getStageInfo, active_ids) if stage]
        except (Py4JError, OSError, AttributeError):
            log.debug("Spark's tasks cannot be seen; the job will say why.", exc_info=True)
            return 0, 0
        completed = sum(stage.numCompletedTasks for stage in stages)
        return completed, sum(stage.numTasks for stage in stages)

    def writer(self, staging: Staging) -> SqlWriter:
        if self._slot:
            staging.cleanup.enter_context(self._slot())
        return SqlWriter(self.session.spark, staging)

    @contextmanager
    def triggering(
        self, load: Callable[[Candidates], None], retry: Retry
    ) -> Iterator[Callable[[Candidates | None], None]]:
        session = self.session
        checkpoint = checkpoint_location(self._settings, session.choice, session.conf)
        with tempfile.TemporaryDirectory(prefix="icefeed-spool-") as folder:
            query = LoadingQuery(
                session.spark,
                self._settings.job,
                checkpoint,
                spool_folder=Path(folder),
                load=load,
                retry=retry,
                is_alone=not self._slot,
            )
            with closing(query):
                yield query.trigger

    def upkeep_catalog(self) -> IcebergCatalog | DeltaCatalog:
        activate(self.session.spark)
        self._context.addJobTag(self._upkeep_tag)
        return self._open_catalog()

    def cancel_upkeep(self) -> None:
        self._context.cancelJobsWithTag(self._upkeep_tag)

    def planned_schema(self, columns: Columns, records: Struct, table: Struct) -> Struct:
        return RowChecks(columns, self.catalog.sql, UTC).planned_schema(records, table)

    def some_keys_not_in(self, table: Table, other: Table) -> list[str]:
        keys = self._settings.destination.keys
        with translating_errors(f"read {table.name}"):
            return some_keys_not_in(cast(SparkTable, table), cast(SparkTable, other), keys)

    def stream_rows(self, table: Table, row_filter: RowFilter | None) -> Iterator[pa.RecordBatch]:
        return stream_rows(cast(SparkTable, table), row_filter)

    def query(self, text: str) -> pa.Table | None:
        spark = self.session.spark
        destination = self._settings.destination
        if destination.state_schema:  # Delta tables in folders have no names until then.
            state_schema, _ = destination.state_schema_and_stem()
            self.catalog.in_schema(state_schema).use()
        self.catalog.use()
        if _SUBSTITUTION not in self.conf:  # A ${...} in a path or a value stays text.
            spark.conf.set(_SUBSTITUTION, "false")
        try:
            frame = spark.sql(text)
            names = frame.columns
            if not names:
                return None
            # Spark's Arrow refuses two columns of one name, as a join may give.
            numbered = to_arrow(with_variants_as_json(frame.toDF(*map(str, range(len(names))))))
        except JAVA_ERRORS as error:
            raise IcefeedError(f"The query failed: {JavaFailure(error)}.") from error
        return numbered.rename_columns(names)

    def transformed(
        self, columns: Columns, schema: Struct, table: Struct, records: pa.Table, zone: tzinfo
    ) -> pa.Table | list[RefusedRows]:
        row_checks = RowChecks(columns, self.catalog.sql, zone)
        try:
            with translating_errors("run the config's SQL"), ExitStack() as until:
                # Unless they are materialized, the optimiser runs the SQL and raises in planning.
                frame = materialize(from_arrow(self.session.spark, records), until)
                rows = row_checks.run_transform(with_parsed_variants(frame, schema), schema, until)
                _preview_checks(row_checks.breaches(rows))
                rows = row_checks.cast_to_table(rows, table).orderBy(POSITION)
                names = (quoted(field.name) for field in table.fields)
                rows = with_missing_columns(table, rows).select(*names)
                return to_arrow(with_variants_as_json(rows))
        except Refused as refused:
            return refused.refusals

    def _untag(self) -> None:
        with suppress(Py4JError, ConnectionError):  # `open_session` reports an ended JVM.
            self._context.removeJobTag(self._tag)
            if self._slot:
                self._context.setLocalProperty(_POOL, self._pool_before)

    def _open_catalog(self) -> IcebergCatalog | DeltaCatalog:
        session = self.session
        destination = self._settings.destination
        if destination.format == "iceberg":
            return IcebergCatalog(session, destination)
        return DeltaCatalog(
            session.spark,
            destination.namespace,
            schema_folder=session.choice.delta_folder,
            locations=configured_locations(destination),
            guard=self._guard,
        )


def _preview_checks(breaches: list[Breach]) -> None:
    """Refuses the records that a check would reject or stop the job for, and warns of the rest."""
    # A record gets the reason of its last refusal, so the config's first check goes last.
    raise_if_refused([rows for check, rows in reversed(breaches) if check.otherwise != "warn"])
    for _, rows in breaches:
        log.warning("%s would break the check %s.", counted(len(rows), "row"), rows.code)
