"""Chooses who writes a table's files: Python where the table allows it, else Spark."""

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, PassingFault
from icefeed.job.catalog_choice import is_local_master
from icefeed.job.runners import Direct, task_failures
from icefeed.job.session import Session
from icefeed.logs import log
from icefeed.schema.types import plain_arrow
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import TableWriter
from icefeed.staging.worker import write_probe
from icefeed.tables.iceberg.direct import NotDirect, direct_layout, takes_probe
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import translated
from icefeed.tables.staged import Shape, Staged, StagedFiles
from icefeed.tables.table import Table


class Writers:
    def __init__(self, settings: Settings, session: Session) -> None:
        self._settings = settings
        self._session = session
        self._probed: dict[tuple[object, ...], str | None] = {}
        self._explained: set[str] = set()

    def stage_on_driver(
        self, table: Table, shape: Shape, rows: pa.RecordBatch, batch: int
    ) -> Staged:
        if direct := self.direct(table, shape, on_driver=True):
            with TableWriter(direct.layout) as writer:
                writer.write(rows)
            return StagedFiles(shape, writer.files)
        plain = pa.schema(plain_arrow(shape.schema))
        with translated(f"write to {table.name}"):
            frame = self._session.spark.createDataFrame(
                pa.table(rows).cast(plain), from_arrow_schema(plain)
            )
        return table.stage_through_spark(frame.coalesce(1), shape, self._settings.job, batch)

    def direct(self, table: Table, shape: Shape, on_driver: bool = False) -> Direct | None:
        if self._settings.destination.writer == "spark" or not isinstance(table, IcebergTable):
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
        return Direct(table, layout)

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
