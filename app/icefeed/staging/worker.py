"""The two things that an executor can do with a task: write its files, or hand rows to Spark."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.formats.plan import ReadPlan
from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE, SOURCE_MODIFIED_AT
from icefeed.schema.types import Field, plain_arrow
from icefeed.staging.bundling import Bundler
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import TableWriter
from icefeed.staging.positions import POSITION, Refusal
from icefeed.staging.receipts import PieceReceipt, TaskReceipt
from icefeed.staging.rejects import RejectRows
from icefeed.staging.tasks import Task
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import storable
from icefeed.storage.store import store_for

Output = tuple[str, pa.RecordBatch, Sequence[int]]
"""Tagged "rows", with their positions, or "rejects"."""


@dataclass(frozen=True)
class Work:
    plan: ReadPlan
    source_access: AwsAccess
    rejects: RejectRows
    stamps: tuple[Field, ...] = ()
    """Those of icefeed's own columns that tell of the row's file."""
    now_micros: int = 0
    refusals: tuple[Refusal, ...] = ()

    def output(self, task: Task, receipt: TaskReceipt) -> Iterator[Output]:
        """`receipt` is filled in on the way."""
        store = store_for(self.plan.root, self.source_access)
        for receipts, parts in Bundler(self.plan, self.refusals).read(task.pieces, store):
            receipt.pieces += receipts
            for part in parts:
                yield "rows", self._stamped(part.rows, receipts), part.positions
                if part.rejects:
                    yield "rejects", self.rejects.of(receipts[0].piece, part, self.plan.policy), ()
            for read in receipts:
                if not (read.failure or read.piece.start or read.piece.kept):
                    read.checksum = store.checksum(read.piece.file)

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
            SOURCE_MODIFIED_AT: [min(file.modified_micros, self.now_micros) for file in files],
        }
        for column in self.stamps:
            index, values = rows.schema.get_field_index(column.name), stamps[column]
            field = rows.schema.field(index)
            rows = rows.set_column(index, field, pa.array(values, field.type).take(owners))
        return rows

    @property
    def spark_schema(self) -> pa.Schema:
        """Rows, rejects and the receipt share one frame, so each task runs once for all three."""
        return pa.schema(
            {
                "task": pa.string(),
                "rows": plain_arrow(self.plan.schema),
                POSITION: pa.int64(),
                "rejects": plain_arrow(self.rejects.schema),
                "receipt": pa.binary(),
            }
        )


def write_files(task: Task, work: Work, rows: TableLayout, rejects: TableLayout) -> TaskReceipt:
    receipt = TaskReceipt(task.id)
    writers = {"rows": TableWriter(rows), "rejects": TableWriter(rejects)}
    receipt.row_files, receipt.reject_files = writers["rows"].files, writers["rejects"].files
    try:
        with writers["rows"], writers["rejects"]:
            for kind, batch, _ in work.output(task, receipt):
                writers[kind].write(batch)
    except IcefeedError as fault:
        receipt.fault = fault
    return receipt


def spark_batches(task: Task, work: Work) -> Iterator[pa.RecordBatch]:
    schema = work.spark_schema

    def tagged(kind: str, values: pa.Array, positions: Sequence[int] = ()) -> pa.RecordBatch:
        columns = {field.name: pa.nulls(len(values), field.type) for field in schema}
        columns["task"] = pa.repeat(task.id, len(values))
        columns[kind] = values.cast(schema.field(kind).type)
        if positions:
            columns[POSITION] = pa.array(np.fromiter(positions, np.int64, len(positions)))
        return pa.record_batch(columns, schema)

    receipt = TaskReceipt(task.id)
    try:
        for kind, batch, positions in work.output(task, receipt):
            receipt.handed_bytes += batch.nbytes
            yield tagged(kind, batch.to_struct_array(), positions)
    except IcefeedError as fault:
        receipt.fault = fault
    yield tagged("receipt", pa.array([pickle.dumps(receipt)]))


def write_probe(layout: TableLayout) -> str | IcefeedError:
    """Write a small file where data files go, and return its URL or why that failed."""
    url = layout.new_url(suffix=".probe")
    try:
        store = store_for(url, layout.access)
        draft = store.draft(url)
        draft.write_bytes(b"icefeed")
        store.publish(draft, url)
    except IcefeedError as error:
        return error
    except OSError as error:
        return IcefeedError(f"Cannot write {url}: {error.strerror}.")
    return url
