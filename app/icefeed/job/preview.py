"""A load without a table: the same readers and conform step, run in this process."""

import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece
from icefeed.job.report import Reporter
from icefeed.job.schemas import as_configured, as_wanted_by, fields_to_load
from icefeed.job.source import Source
from icefeed.logs import counted, log
from icefeed.metrics import Metrics
from icefeed.schema.types import Struct, arrow_schema
from icefeed.staging.reading import read_pieces
from icefeed.staging.receipts import FileResult, Outcome, combine, described
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import store_for

_MOST_REJECTS_SHOWN = 20
_MOST_FILES_THAT_ADD = 1000
_HELD_IN_MEMORY_BYTES = 64 * 1024**2


class Preview:
    def __init__(
        self, settings: Settings, spark_conf: Mapping[str, str], paths: Sequence[str]
    ) -> None:
        self._source = source = Source(settings, spark_conf)
        self._reporter = Reporter(settings.source.new_fields, Metrics())
        if paths:
            self._files = [file for path in paths for file in self._named(path)]
        else:
            source.selection.leave_out(settings.destination.warehouse)
            listed = source.selection.files(source.store)
            self._files = sorted(listed, key=lambda file: (file.modified_micros, file.url))
        self._plan = self._plan_for(settings)
        self.columns = [field.name for field in self._plan.schema.fields] if self._plan else []
        if not self._files:
            log.info("%s has no file to load.", source.selection.source)

    @property
    def set_aside(self) -> bool:
        unreadable = self._plan is None and any(file.size for file in self._files)
        return unreadable or self._reporter.totals.set_aside

    def batches(self, limit: int | None) -> Iterator[pa.RecordBatch]:
        """Files are read to their end, since one that fails there contributes no row."""
        for file in self._files if self._plan else ():
            for batch in self._rows_of(file, limit):
                yield batch
                limit = None if limit is None else limit - batch.num_rows
            if limit == 0:
                return

    def _rows_of(self, file: SourceFile, limit: int | None) -> Iterator[pa.RecordBatch]:
        assert self._plan
        store = store_for(file.url, self._source.access)
        rejects: list[str] = []
        with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY_BYTES) as held:
            with pa.ipc.new_stream(held, arrow_schema(self._plan.schema)) as writer:
                for receipt, parts in read_pieces([Piece(file)], self._plan, store):
                    for part in parts:
                        rows = part.rows[:limit]
                        writer.write(rows)
                        limit = None if limit is None else limit - rows.num_rows
                        rejects += map(
                            described, part.rejects[: _MOST_REJECTS_SHOWN - len(rejects)]
                        )
                    result = combine([receipt], self._plan)
            self._reporter.files([result])
            if result.outcome != Outcome.LOADED:
                return
            for reject in rejects:
                log.warning("%s, %s.", file.url, reject)
            if more := result.rows_rejected - len(rejects):
                log.warning("%s has %s.", file.url, counted(more, "more rejected row"))
            held.seek(0)
            yield from pa.ipc.open_stream(held)

    def _named(self, path: str) -> list[SourceFile]:
        """Taken as written, never as a glob: the shell has expanded those."""
        url = canonical(path)
        files = store_for(url, self._source.access).list(url, lambda _folder: True)
        if found := sorted(files, key=lambda file: file.url):
            return found
        raise IcefeedError(f"There is no file at {url}. Check the name.")

    def _plan_for(self, settings: Settings) -> ReadPlan | None:
        if (table := self._table_for(settings)) is None:
            return None
        table = as_configured(settings, "the table", table)
        while True:
            plan = self._source.plan(*fields_to_load(settings, "the table", table))
            files = self._files[:_MOST_FILES_THAT_ADD] if plan.policy.new_fields == "add" else []
            tried = (self._tried(file, plan) for file in files)
            if (wider := as_wanted_by(tried, table, settings.destination.format)) == table:
                return plan
            table = wider

    def _tried(self, file: SourceFile, plan: ReadPlan) -> FileResult:
        store = store_for(file.url, self._source.access)
        receipts = []
        for receipt, parts in read_pieces([Piece(file)], plan, store):
            deque(parts, maxlen=0)
            receipts.append(receipt)
        return combine(receipts, plan)

    def _table_for(self, settings: Settings) -> Struct | None:
        declared = settings.source.declared
        if isinstance(declared, Struct):
            return declared
        if declared == "infer":
            return self._source.infer(self._files)
        from icefeed.job.inspection import inspect_destination  # Only this case needs Spark.

        return inspect_destination(settings).schema
