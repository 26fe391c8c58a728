"""What the executors' Python workers do in a merge whose files they write themselves.

One step merges, and packs the change into parcels. The ADDRESS of new rows is their partition, and
that of removed rows their data file. Spark brings each address to one task, which writes its files.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from icefeed.engines.spark.merging.tasks import FILE_URL, ROW_NUMBER, Batches, MergeTask, chunks
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.logs import log
from icefeed.merge.change import Change
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.position_deletes import (
    OwnDeletes,
    WrittenChange,
    write_position_deletes,
)
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.merge_counts import MergeCounts
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import TableWriter
from icefeed.worker.partitioning import Partitioner
from icefeed.worker.positions import RefusedRows

# A parcel has an address and one of the other columns. Its content is bytes, which Spark moves far
# faster than rows.
ADDRESS = "address"
_ROWS = "new_rows"
_POSITIONS = "removed_positions"
_RECEIPT = "receipt"
PARCEL_SCHEMA = pa.schema(
    {ADDRESS: pa.string(), _ROWS: pa.binary(), _POSITIONS: pa.binary(), _RECEIPT: pa.binary()}
)
RECEIPT_SCHEMA = pa.schema({_RECEIPT: pa.binary()})
_Parcel = dict[str, str | bytes]

# Spark 3.5 hands a worker 10,000 parcels at a time, and fails if they exceed 2 GB.
_PARCEL_BYTES = 128 * 1024


@dataclass
class WriteReceipt:
    """What the driver learns of a merge, or of a part of it."""

    written: WrittenChange = field(default_factory=WrittenChange)
    counts: list[MergeCounts] = field(default_factory=list)
    refusals: list[RefusedRows] = field(default_factory=list)
    fault: IcefeedError | None = None
    """The error that stopped a task. Raised there, it would reach the driver as a stack trace."""

    @classmethod
    def joined(cls, parts: Iterable["WriteReceipt"]) -> "WriteReceipt":
        whole = cls()
        for part in parts:
            whole.written.files += part.written.files
            whole.written.deletes += part.written.deletes
            whole.written.folded |= part.written.folded
            whole.counts += part.counts
            whole.refusals += part.refusals
            whole.fault = whole.fault or part.fault
        return whole


@dataclass(frozen=True)
class ChangeWriter:
    """The two steps of such a merge. The task must read the places of the stored rows."""

    task: MergeTask
    layout: TableLayout
    own_deletes: OwnDeletes

    def parcels(self, lines: Batches) -> Batches:
        """Merges the lines, and yields the change. It writes nothing, so Spark may repeat it."""
        for chunk in chunks(lines):
            stored, change = self.task.merge_chunk(chunk)
            receipt = WriteReceipt(counts=[MergeCounts.of(change)], refusals=list(change.refusals))
            parcels = [
                *self._new_rows(change),
                *_removed_positions(change, stored),
                {ADDRESS: "", _RECEIPT: pickle.dumps(receipt)},
            ]
            yield pa.RecordBatch.from_pylist(parcels, PARCEL_SCHEMA)

    def write(self, parcels: Batches) -> Batches:
        """Writes the parcels' files, and yields pickled WriteReceipts."""
        schema = self.task.rules.row_schema
        writer = TableWriter(self.layout)
        receipt = WriteReceipt(WrittenChange(writer.files))
        removed: dict[str, list[np.ndarray]] = defaultdict(list)
        try:
            with writer:
                for parcel in (parcel for batch in parcels for parcel in batch.to_pylist()):
                    if rows := parcel[_ROWS]:
                        writer.write_plain(pa.table(pa.ipc.read_record_batch(rows, schema)))
                    elif positions := parcel[_POSITIONS]:
                        removed[parcel[ADDRESS]].append(np.frombuffer(positions, np.int64))
                    else:
                        yield pa.RecordBatch.from_pylist([parcel], RECEIPT_SCHEMA)
            for url, parts in removed.items():
                self._write_deletes(url, parts, receipt.written)
        except IcefeedError as fault:
            receipt.fault = fault
        yield pa.record_batch([[pickle.dumps(receipt)]], RECEIPT_SCHEMA)

    def _new_rows(self, change: Change) -> Iterator[_Parcel]:
        partitioner = Partitioner(self.layout)
        for batch in change.rows_with_copies().cast(self.task.rules.row_schema).to_batches():
            for partition, rows in partitioner.split(batch):
                step = max(len(rows) * _PARCEL_BYTES // max(rows.nbytes, 1), 1)
                for start in range(0, len(rows), step):
                    serialized = rows.slice(start, step).serialize().to_pybytes()
                    yield {ADDRESS: partition.folders, _ROWS: serialized}

    def _write_deletes(self, url: str, removed: list[np.ndarray], written: WrittenChange) -> None:
        """Writes a data file's delete file. It takes in the earlier ones, lest they pile up."""
        if earlier := self.own_deletes.get(url):
            try:
                file = TableFile(url, size=0, deletes=earlier)
                removed = [*removed, reading.deleted_positions(file, lambda _: self.layout.store)]
                written.folded.add(url)
            except NeedsSpark as reason:
                log.debug("The delete files of %s stay, since %s.", url, reason)
        files = write_position_deletes(self.layout, url, reading.united(removed))
        written.deletes += [(url, file) for file in files]


def _removed_positions(change: Change, stored: pa.Table) -> Iterator[_Parcel]:
    places = stored.select([FILE_URL.name, ROW_NUMBER.name]).take(change.removed)
    files = places.group_by(FILE_URL.name, use_threads=False).aggregate([(ROW_NUMBER.name, "list")])
    for url, positions in zip(files[FILE_URL.name], files[f"{ROW_NUMBER.name}_list"], strict=True):
        yield {ADDRESS: url.as_py(), _POSITIONS: positions.values.to_numpy().tobytes()}
