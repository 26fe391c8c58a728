"""What workers do with a batch's records before they meet the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.engines.local.merging.spool import SortedRun, Spool, SpoolWriter
from icefeed.errors import IcefeedError
from icefeed.merge.rules import MergeRules
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import TableWriter
from icefeed.worker.positions import POSITION
from icefeed.worker.receipts import TaskReceipt
from icefeed.worker.tasks import Task
from icefeed.worker.work import Work


@dataclass(frozen=True)
class RecordReading:
    """How the tasks of a batch read their files."""

    work: Work
    schema: pa.Schema
    """The columns to spool, among those of the work's rows and POSITION."""
    keys: Sequence[str]
    folder: Path


def spool_records(
    reading: RecordReading, rejects: TableLayout, task: Task
) -> tuple[TaskReceipt, Spool]:
    """Reads a task's files, spools their records, and writes their rejects as data files."""
    receipt = TaskReceipt(task.id)
    records = SpoolWriter(reading.folder, reading.schema, reading.keys)
    reject_writer = TableWriter(rejects)
    receipt.reject_files = reject_writer.files
    try:
        with reject_writer:
            for kind, rows, positions in reading.work.output(task, receipt):
                if kind == "rejects":
                    reject_writer.write(rows)
                else:
                    records.write(rows.append_column(POSITION, _as_array(positions)))
        return receipt, records.finish()
    except IcefeedError as fault:
        receipt.fault = fault
        return receipt, Spool(reading.schema)


def newest_order(rules: MergeRules, run: SortedRun) -> pa.Scalar:
    """Returns the highest value of `order_by` among a run's records."""
    return pc.max(rules.order_of(pa.table(run.read())))


def _as_array(positions: Sequence[int]) -> pa.Array:
    if isinstance(positions, range):
        return pa.array(np.arange(positions.start, positions.stop, dtype=np.int64))
    return pa.array(positions, pa.int64())
