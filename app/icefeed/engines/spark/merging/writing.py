"""What the executors' Python workers do in a merge whose files they write themselves.

One step merges, and gives each part of the change an ADDRESS: a new row that of its partition, and
a removed row that of its data file. Spark brings each address to one task, which writes its files.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from icefeed.engines.spark.merging.tasks import (
    FILE_URL,
    ROW_NUMBER,
    Batches,
    MergeTask,
    chunks,
    padded,
    rows_in,
)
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

# The columns of a parcel. It has an address and one of the others.
ADDRESS = "address"
_ROW = "new_row"
_REMOVED = "removed_positions"
_RECEIPT = "receipt"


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

    @property
    def parcel_schema(self) -> pa.Schema:
        return pa.schema(
            {
                ADDRESS: pa.string(),
                _ROW: pa.struct(self.task.rules.row_schema),
                _REMOVED: pa.list_(pa.int64()),
                _RECEIPT: pa.binary(),
            }
        )

    @property
    def receipt_schema(self) -> pa.Schema:
        return pa.schema({_RECEIPT: pa.binary()})

    def parcels(self, lines: Batches) -> Batches:
        """Merges the lines, and yields the change. It writes nothing, so Spark may repeat it."""
        for chunk in chunks(lines):
            stored, change = self.task.merge_chunk(chunk)
            for parcels in self._parcels_of(change, stored):
                yield from padded(parcels, self.parcel_schema).to_batches()

    def write(self, parcels: Batches) -> Batches:
        """Writes the parcels' files, and yields pickled WriteReceipts."""
        writer = TableWriter(self.layout)
        receipt = WriteReceipt(WrittenChange(writer.files))
        removed: dict[str, list[np.ndarray]] = defaultdict(list)
        try:
            with writer:
                for batch in parcels:
                    yield batch.select([_RECEIPT]).drop_null().cast(self.receipt_schema)
                    writer.write_plain(rows_in(pa.table(batch), _ROW, self.task.rules.row_schema))
                    removals = batch.select([ADDRESS, _REMOVED]).drop_null()
                    for url, positions in zip(*removals.columns, strict=True):
                        removed[url.as_py()].append(positions.values.to_numpy())
            for url, parts in removed.items():
                self._write_deletes(url, parts, receipt.written)
        except IcefeedError as fault:
            receipt.fault = fault
        yield pa.record_batch({_RECEIPT: [pickle.dumps(receipt)]})

    def _parcels_of(self, change: Change, stored: pa.Table) -> Iterator[pa.Table]:
        partitioner = Partitioner(self.layout)
        for batch in change.rows_with_copies().to_batches():
            for partition, rows in partitioner.split(batch):
                addresses = pa.repeat(partition.folders, len(rows))
                yield pa.table({ADDRESS: addresses, _ROW: rows.to_struct_array()})

        places = stored.select([FILE_URL.name, ROW_NUMBER.name]).take(change.removed)
        by_file = places.group_by(FILE_URL.name, use_threads=False)
        removals = by_file.aggregate([(ROW_NUMBER.name, "list")])
        yield removals.rename_columns({FILE_URL.name: ADDRESS, f"{ROW_NUMBER.name}_list": _REMOVED})

        receipt = WriteReceipt(counts=[MergeCounts.of(change)], refusals=list(change.refusals))
        yield pa.table({ADDRESS: [""], _RECEIPT: [pickle.dumps(receipt)]})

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
