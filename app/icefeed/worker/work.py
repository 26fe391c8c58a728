"""What a worker does with a task: read its files, and write their rows and rejects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.formats.plan import ReadPlan
from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE, SOURCE_MODIFIED_AT
from icefeed.schema.types import Field
from icefeed.storage.files import storable
from icefeed.storage.store import Store
from icefeed.worker.bundling import Bundler
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import TableWriter
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import PieceReceipt, TaskReceipt
from icefeed.worker.rejects import RejectRows
from icefeed.worker.tasks import Task
from icefeed.worker.threaded import ThreadedWriter

Output = tuple[str, pa.RecordBatch, Sequence[int]]
"""Tagged "rows", with their positions, or "rejects"."""


@dataclass(frozen=True)
class Work:
    """What all the tasks of a batch share."""

    plan: ReadPlan
    store: Store
    rejects: RejectRows
    stamps: tuple[Field, ...] = ()
    """Those of icefeed's own columns that tell of the row's file."""
    now_micros: int = 0
    refusals: tuple[RefusedRows, ...] = ()
    checks_large_files: bool = True
    """Whether one that is read in pieces is read once more, for its checksum."""
    time_micros: int | None = None
    """That of a delivery, which counts for all its files."""

    def output(self, task: Task, receipt: TaskReceipt) -> Iterator[Output]:
        """`receipt` is filled in on the way."""
        for receipts, parts in Bundler(self.plan, self.refusals).read(task.pieces, self.store):
            receipt.pieces += receipts
            for part in parts:
                yield "rows", self._stamped(part.rows, receipts), part.positions
                if part.rejects:
                    yield "rejects", self.rejects.of(receipts[0].piece, part, self.plan.policy), ()
            for read in receipts:
                piece = read.piece
                is_worth_it = piece.end is None or self.checks_large_files
                if is_worth_it and not (
                    read.checksum or read.failure or piece.start or piece.stored
                ):
                    read.checksum = self.store.checksum(piece.file)

    def _stamped(self, rows: pa.RecordBatch, receipts: list[PieceReceipt]) -> pa.RecordBatch:
        if not self.stamps:
            return rows
        counts = [r.rows_loaded for r in receipts] if len(receipts) > 1 else [len(rows)]
        owners = np.repeat(np.arange(len(receipts)), counts)
        files = [receipt.piece.file for receipt in receipts]
        stamps: dict[Field, list[str] | list[int]] = {
            SOURCE_FILE: [storable(file.url) for file in files],
            LOADED_AT: [self.now_micros] * len(files),
            # A file dated in the future must not outrank all that follow it.
            SOURCE_MODIFIED_AT: [
                self.time_micros or min(file.modified_micros, self.now_micros) for file in files
            ],
        }
        for column in self.stamps:
            index, values = rows.schema.get_field_index(column.name), stamps[column]
            field = rows.schema.field(index)
            rows = rows.set_column(index, field, pa.array(values, field.type).take(owners))
        return rows


def write_files(task: Task, work: Work, rows: TableLayout, rejects: TableLayout) -> TaskReceipt:
    receipt = TaskReceipt(task.id)
    spare = max((piece.spare_cores for piece in task.pieces), default=0)
    writers: dict[str, TableWriter | ThreadedWriter] = {
        "rows": ThreadedWriter(rows, 1 + spare) if spare else TableWriter(rows),
        "rejects": TableWriter(rejects),
    }
    receipt.row_files, receipt.reject_files = writers["rows"].files, writers["rejects"].files
    try:
        with writers["rows"], writers["rejects"]:
            for kind, batch, _ in work.output(task, receipt):
                writers[kind].write(batch)
    except IcefeedError as fault:
        receipt.fault = fault
    return receipt
