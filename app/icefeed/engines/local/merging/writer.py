"""The local engine's `Writer` for the modes that have keys."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from icefeed.engines.local.merging.folder import merge_folder
from icefeed.engines.local.merging.merger import LocalMerger, explaining_deaths
from icefeed.engines.local.merging.reader import RecordReader
from icefeed.engines.local.merging.records import RecordReading
from icefeed.feed.engine import Engine, Refused, Staging
from icefeed.feed.merging import needs_merge, stage_merge
from icefeed.ledger.protocol import StagedRows
from icefeed.tables.staged import StagedFiles
from icefeed.worker.positions import POSITION
from icefeed.worker.receipts import FileResult, TaskReceipt
from icefeed.worker.tasks import Task


class MergeWriter:
    """Spools a batch's records, and stages their merge. The spools last until the batch ends."""

    def __init__(self, engine: Engine, staging: Staging) -> None:
        """Raises NeedsSpark, before any file is read, if the merge is not one for this engine."""
        self._staging = staging
        schema = staging.work.output_schema.append(pa.field(POSITION, pa.int64()))
        table = staging.info.schema
        key_fields = map(table.find, staging.columns.settings.destination.keys)
        keys = [field.name for field in key_fields if field]
        folder = staging.cleanup.enter_context(merge_folder())
        reading = RecordReading(staging.work, schema, keys, folder)
        self._reader = RecordReader(engine, staging, reading)
        self._merger = LocalMerger(engine, staging, reading, self._reader)

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        return self._reader.run(tasks)

    def drop(self, receipt: TaskReceipt) -> None:
        self._reader.drop(receipt)

    def staged(self, results: list[FileResult]) -> StagedRows | None:
        staging = self._staging
        pieces = self._reader.pieces()
        if needs_merge(staging, results, pieces):
            columns = staging.work.output_schema.names
            try:
                with explaining_deaths():
                    staged = stage_merge(staging, self._merger, columns, results, pieces)
            except Refused as refused:
                staging.refused.extend(refused.refusals)
                return None
            self._merger.hand_over_files()
        else:
            staged = StagedRows(results, StagedFiles(staging.info, []), {})

        rejects = self._reader.hand_over_rejects()
        if not rejects.files:
            return staged
        return replace(staged, side_tables={**staged.side_tables, staging.tables.rejects: rejects})
