"""The functions that only Spark's executors run. Those of both engines are in `worker`."""

import pickle
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.schema.types import plain_arrow
from icefeed.storage.store import write_file
from icefeed.worker.layout import TableLayout
from icefeed.worker.positions import POSITION
from icefeed.worker.receipts import TaskReceipt
from icefeed.worker.tasks import Task
from icefeed.worker.work import Work


def spark_schema(work: Work) -> pa.Schema:
    """Returns the schema of a task's output, in which a line holds a row, a reject or a receipt.

    The three share one frame, so that each task runs once for all of them.
    """
    return pa.schema(
        {
            "task": pa.string(),
            "rows": pa.struct(work.output_schema),
            POSITION: pa.int64(),
            "rejects": plain_arrow(work.rejects.schema),
            "receipt": pa.binary(),
        }
    )


def spark_batches(task: Task, work: Work) -> Iterator[pa.RecordBatch]:
    """Runs a task, and yields its output in `spark_schema`, with the pickled receipt last."""
    schema = spark_schema(work)

    def in_column(kind: str, values: pa.Array, positions: Sequence[int] = ()) -> pa.RecordBatch:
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
            yield in_column(kind, batch.to_struct_array(), positions)
    except IcefeedError as fault:
        receipt.fault = fault
    yield in_column("receipt", pa.array([pickle.dumps(receipt)]))


def write_probe(layout: TableLayout) -> str | IcefeedError:
    """Writes a small file where data files go, and returns its URL or why that failed."""
    url = layout.new_url(suffix=".probe")
    try:
        write_file(layout.store, url, b"icefeed")
    except IcefeedError as error:
        return error
    return url
