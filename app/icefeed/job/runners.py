"""Runs staging tasks on Spark, in either way of writing."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import col
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.errors import IcefeedError
from icefeed.staging import rounds
from icefeed.staging.layout import TableLayout
from icefeed.staging.positions import POSITION
from icefeed.staging.receipts import PieceReceipt, TaskReceipt
from icefeed.staging.tasks import Task
from icefeed.staging.worker import Work, spark_batches, write_files
from icefeed.tables.frames import held, sized
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure, translated
from icefeed.tables.staged import Shape, Staged, StagedFiles

_DEATHS = ("Python worker exited unexpectedly", "ExecutorLostFailure")
# Spark takes the rows for only their share of the frame's width, the rejects' columns included.
_SIZE_MARGIN = 8


@dataclass(frozen=True)
class Direct:
    table: IcebergTable
    layout: TableLayout


class DirectRunner:
    """Executors write the tables' files, and no row enters the JVM."""

    def __init__(self, spark: SparkSession, work: Work, rows: Direct, rejects: Direct) -> None:
        self._spark = spark
        self._rows, self._rejects = rows.table, rejects.table
        self._write = partial(write_files, work=work, rows=rows.layout, rejects=rejects.layout)
        self._kept: dict[str, TaskReceipt] = {}

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        with task_failures():
            receipts = (
                self._spark.sparkContext.parallelize(tasks, len(tasks)).map(self._write).collect()
            )
        self._kept |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt: TaskReceipt) -> None:
        self._kept.pop(receipt.task_id, None)
        self._rows.delete_files(receipt.row_files)
        self._rejects.delete_files(receipt.reject_files)

    def staged(self, rows: Shape, rejects: Shape) -> tuple[Staged, Staged | None]:
        """The rows and the rejects of every task that was not dropped."""
        receipts, self._kept = self._kept.values(), {}
        reject_files = [file for receipt in receipts for file in receipt.reject_files]
        return (
            StagedFiles(rows, [file for receipt in receipts for file in receipt.row_files]),
            StagedFiles(rejects, reject_files) if reject_files else None,
        )

    def close(self) -> None:
        """Deletes whatever `staged` has not handed over."""
        for receipt in list(self._kept.values()):
            self.drop(receipt)


class SparkRunner:
    """Executors hand their rows to Spark, which holds them until its own writer takes them."""

    def __init__(self, spark: SparkSession, work: Work, until: ExitStack) -> None:
        self._spark = spark
        self._until = until
        self._work = work
        self._frames: list[DataFrame] = []
        self._kept: dict[str, TaskReceipt] = {}

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        work = self._work

        def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for index in (index for batch in batches for index in batch["id"].to_pylist()):
                yield from spark_batches(tasks[index], work)

        schema = from_arrow_schema(work.spark_schema, prefer_timestamp_ntz=True)
        with task_failures():
            indexes = self._spark.range(0, len(tasks), 1, len(tasks))
            frame = held(indexes.mapInArrow(read, schema), self._until)  # type: ignore[arg-type]
            found = frame.select("receipt").where(col("receipt").isNotNull()).collect()
        receipts = [pickle.loads(row.receipt) for row in found]
        self._frames.append(sized(frame, _SIZE_MARGIN * sum(r.handed_bytes for r in receipts)))
        self._kept |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt: TaskReceipt) -> None:
        self._kept.pop(receipt.task_id, None)

    def rows(self) -> DataFrame | None:
        """With their positions."""
        has_any = any(piece.rows_loaded for piece in self._pieces())
        return self._only("rows").select("rows.*", POSITION) if has_any else None

    def rejects(self) -> DataFrame | None:
        has_any = any(piece.rows_rejected for piece in self._pieces())
        return self._only("rejects").select("rejects.*") if has_any else None

    def _pieces(self) -> list[PieceReceipt]:
        return [p for receipt in self._kept.values() for p in receipt.pieces if p.has_output]

    def _only(self, kind: str) -> DataFrame:
        frame = reduce(lambda left, right: left.union(right), self._frames)
        return frame.where(col(kind).isNotNull() & col("task").isin(*self._kept))


@contextmanager
def task_failures() -> Iterator[None]:
    with translated("read files on the executors"):
        try:
            yield
        except JAVA_ERRORS as error:
            failure = JavaFailure(error)
            if failure.says(*_DEATHS):
                raise rounds.WorkerDied(str(failure)) from error
            if "PythonException" in failure.classes and str(failure).startswith("ModuleNotFound"):
                raise IcefeedError(
                    f"The executors' Python lacks a package: {failure}. Install icefeed there, or "
                    "point PYSPARK_PYTHON at a Python that has it."
                ) from error
            raise
