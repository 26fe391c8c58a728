"""Has the workers read a batch's files, and holds on to what they have spooled."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from icefeed.engines.local.merging.new_files import NewFiles
from icefeed.engines.local.merging.records import RecordReading, spool_records
from icefeed.engines.local.merging.spool import Spool
from icefeed.engines.local.table import LocalTable
from icefeed.feed.engine import Engine, Staging
from icefeed.tables.staged import StagedFiles
from icefeed.worker.receipts import PieceReceipt, TaskReceipt
from icefeed.worker.tasks import Task


class RecordReader:
    """The `Runner` of a merge. The files of rejects go with the batch, unless they are kept."""

    def __init__(self, engine: Engine, staging: Staging, reading: RecordReading) -> None:
        assert isinstance(staging.tables.rejects, LocalTable)
        self._engine = engine
        self._staging = staging
        self._reading = reading
        self._rejects = staging.tables.rejects
        self._receipts: dict[str, TaskReceipt] = {}
        self._spools: dict[str, Spool] = {}
        self._reject_files: list[NewFiles] = []
        """The files of each round in which no worker has died."""

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        files = NewFiles(self._reading.folder, self._rejects.remove)
        self._staging.cleanup.enter_context(closing(files))
        layout = files.through(self._rejects.layout(self._staging.rejects_info))
        outputs = self._engine.map(partial(spool_records, self._reading, layout), tasks)
        self._reject_files.append(files)
        for receipt, spool in outputs:
            self._receipts[receipt.task_id] = receipt
            self._spools[receipt.task_id] = spool
        return [receipt for receipt, _ in outputs]

    def drop(self, receipt: TaskReceipt) -> None:
        self._receipts.pop(receipt.task_id, None)
        if spool := self._spools.pop(receipt.task_id, None):
            spool.delete()
        self._rejects.discard(StagedFiles(self._staging.rejects_info, receipt.reject_files))

    def pieces(self) -> list[PieceReceipt]:
        """Returns the receipts of the pieces of all tasks that have not been dropped."""
        return [piece for receipt in self._receipts.values() for piece in receipt.pieces]

    def records(self) -> Spool:
        return Spool.joined(self._reading.schema, list(self._spools.values()))

    def hand_over_rejects(self) -> StagedFiles:
        """Returns the files of rejects, which the batch's `cleanup` then no longer deletes."""
        for files in self._reject_files:
            files.keep()
        kept = [file for receipt in self._receipts.values() for file in receipt.reject_files]
        return StagedFiles(self._staging.rejects_info, kept)
