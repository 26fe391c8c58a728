"""Stages one batch's rows, rejects and ledger record, directly where the tables allow it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, PassingFault
from icefeed.job.catalog_choice import is_local_master
from icefeed.job.destination import grow
from icefeed.job.runners import DirectRunner, Runner, SparkRunner, task_failures
from icefeed.job.schemas import as_wanted_by, fields_to_load
from icefeed.job.session import Session
from icefeed.job.source import Source
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.schema.types import plain_arrow
from icefeed.staging import rounds
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import TableWriter
from icefeed.staging.receipts import ALL_ROWS_BAD, BAD_ROWS, FileResult
from icefeed.staging.rejects import BadMessage, RejectRows
from icefeed.staging.tasks import pack, pieces_of
from icefeed.staging.worker import Work, write_probe
from icefeed.storage.files import SourceFile
from icefeed.tables.direct import NotDirect, direct_layout, takes_probe
from icefeed.tables.iceberg import IcebergTable
from icefeed.tables.jvm import translated
from icefeed.tables.staged import Shape, Staged, StagedFiles


@dataclass(frozen=True)
class StagedRows:
    results: list[FileResult]
    rows: Staged
    rejects: Staged | None


class Stager:
    def __init__(
        self, settings: Settings, session: Session, source: Source, tables: Tables
    ) -> None:
        self._settings = settings
        self._session = session
        self._source = source
        self._tables = tables
        self._probed: dict[tuple[object, ...], str | None] = {}
        self._explained: set[str] = set()

    def stage_files(self, files: Sequence[SourceFile], batch: int) -> StagedRows:
        """If the files make the table grow, they are staged again with its new schema."""
        while (staged := self._stage(files, batch)) is None:
            self._tables.destination.refresh()
        return staged

    def _stage(self, files: Sequence[SourceFile], batch: int) -> StagedRows | None:
        tables, source, spark = self._tables, self._source, self._session.spark
        shape, rejects_shape = tables.destination.shape(), tables.rejects.shape()
        if not files:
            return StagedRows([], StagedFiles(shape, []), None)
        plan = source.plan(*fields_to_load(self._settings, tables.destination.name, shape.schema))
        work = Work(
            plan, source.access, RejectRows(rejects_shape.schema, self._settings.job, batch)
        )
        pieces = [p for file in files for p in pieces_of(file, plan.options, source.store)]
        tasks = pack(pieces, spark.sparkContext.defaultParallelism)

        runner: Runner = SparkRunner(spark, tables, work)
        if (rows := self._layout(tables.destination, shape)) and (
            rejects := self._layout(tables.rejects, rejects_shape)
        ):
            runner = DirectRunner(spark, tables, work, rows, rejects)
        with closing(runner):
            results = rounds.stage(tasks, runner, plan)
            if plan.policy.new_fields == "add":
                wider = as_wanted_by(results, tables.destination.shape().schema)
                if grow(tables.destination, wider, "new files"):
                    return None
            if plan.policy.bad_rows == "fail":
                _refuse_bad_rows(results)
            return StagedRows(results, *runner.staged(shape, rejects_shape))

    def stage_messages(self, messages: Sequence[BadMessage], batch: int) -> StagedRows:
        rejects = self._tables.rejects
        shape = rejects.shape()
        rows = RejectRows(shape.schema, self._settings.job, batch).of_messages(messages)
        no_rows = StagedFiles(self._tables.destination.shape(), [])
        return StagedRows([], no_rows, self._stage_on_driver(rejects, shape, rows))

    def stage_record(self, record: BatchRecord) -> tuple[Staged, pa.RecordBatch]:
        shape = self._tables.ledger.shape()
        rows = record.rows(shape.schema)
        return self._stage_on_driver(self._tables.ledger, shape, rows), rows

    def discard(self, staged: StagedRows) -> None:
        self._tables.destination.discard(staged.rows)
        if staged.rejects:
            self._tables.rejects.discard(staged.rejects)

    def _stage_on_driver(self, table: IcebergTable, shape: Shape, rows: pa.RecordBatch) -> Staged:
        if layout := self._layout(table, shape, on_driver=True):
            with TableWriter(layout) as writer:
                writer.write(rows)
            return StagedFiles(shape, writer.files)
        plain = pa.schema(plain_arrow(shape.schema))
        with translated(f"write to {table.name}"):
            frame = self._session.spark.createDataFrame(
                pa.table(rows).cast(plain), from_arrow_schema(plain)
            )
        return table.stage_through_spark(frame.coalesce(1), shape)

    def _layout(
        self, table: IcebergTable, shape: Shape, on_driver: bool = False
    ) -> TableLayout | None:
        if self._settings.destination.writer == "spark":
            return None
        try:
            layout = direct_layout(table, shape, self._session.conf)
            place = (on_driver, *table.folders())
            if place not in self._probed:
                self._probed[place] = self._probe(table, layout, on_driver)
            if obstacle := self._probed[place]:
                raise NotDirect(obstacle)
        except NotDirect as reason:
            if table.name not in self._explained:
                self._explained.add(table.name)
                log.info(
                    "%s is written through Spark, which is slower, because %s.", table.name, reason
                )
            return None
        return layout

    def _probe(self, table: IcebergTable, layout: TableLayout, on_driver: bool) -> str | None:
        """Python may lack the JVM's credentials, or see another disk under the same path."""
        context = self._session.spark.sparkContext
        if on_driver or is_local_master(str(context.master)):
            written = write_probe(layout)
        else:
            with task_failures():
                written = context.parallelize([layout], 1).map(write_probe).collect()[0]
        if isinstance(written, PassingFault):
            raise written
        if isinstance(written, IcefeedError):
            return f"Python cannot write there: {str(written).rstrip('.')}"
        return (
            None if takes_probe(table, written) else "Spark does not see what Python writes there"
        )


def _refuse_bad_rows(results: Sequence[FileResult]) -> None:
    for result in results:
        if result.reason in (BAD_ROWS, ALL_ROWS_BAD):
            raise IcefeedError(
                f"{result.file.url} stops the job: {result.error}. Nothing of this batch was "
                "loaded. Correct or exclude the file, or change source.bad_rows."
            )
