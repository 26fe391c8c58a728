"""The two things that an executor can do with a task: write its files, or hand rows to Spark."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.formats.plan import ReadPlan
from icefeed.schema.types import plain_arrow
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import TableWriter
from icefeed.staging.reading import read_pieces
from icefeed.staging.receipts import TaskReceipt
from icefeed.staging.rejects import RejectRows
from icefeed.staging.tasks import Task
from icefeed.storage.access import AwsAccess
from icefeed.storage.store import store_for


@dataclass(frozen=True)
class Work:
    plan: ReadPlan
    source_access: AwsAccess
    rejects: RejectRows

    def output(self, task: Task, receipt: TaskReceipt) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Batches tagged "rows" or "rejects". `receipt` is filled in on the way."""
        store = store_for(self.plan.root, self.source_access)
        for piece_receipt, parts in read_pieces(task.pieces, self.plan, store):
            receipt.pieces.append(piece_receipt)
            for part in parts:
                yield "rows", part.rows
                if part.rejects:
                    file, header = piece_receipt.piece.file, part.header
                    yield "rejects", self.rejects.of(file, header, part.rejects)

    @property
    def spark_schema(self) -> pa.Schema:
        """Rows, rejects and the receipt share one frame, so each task runs once for all three."""
        return pa.schema(
            {
                "task": pa.string(),
                "rows": plain_arrow(self.plan.schema),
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
            for kind, batch in work.output(task, receipt):
                writers[kind].write(batch)
    except IcefeedError as fault:
        receipt.fault = fault
    return receipt


def spark_batches(task: Task, work: Work) -> Iterator[pa.RecordBatch]:
    schema = work.spark_schema

    def tagged(kind: str, values: pa.Array) -> pa.RecordBatch:
        columns = {field.name: pa.nulls(len(values), field.type) for field in schema}
        columns["task"] = pa.repeat(task.id, len(values))
        columns[kind] = values.cast(schema.field(kind).type)
        return pa.record_batch(columns, schema)

    receipt = TaskReceipt(task.id)
    try:
        for kind, batch in work.output(task, receipt):
            yield tagged(kind, batch.to_struct_array())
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
