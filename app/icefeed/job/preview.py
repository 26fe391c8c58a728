"""A load without a table: the same readers and conform step, without workers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from icefeed.config.settings import Settings
from icefeed.errors import BrokenFile, IcefeedError
from icefeed.formats.apart import read_apart
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.job.report import Reporter
from icefeed.job.schemas import as_configured, as_wanted_by, fields_to_load
from icefeed.job.source import Source
from icefeed.ledger.skips import SKIPS, is_set_aside
from icefeed.logs import counted, log
from icefeed.metrics import Metrics
from icefeed.schema.types import Struct, arrow_schema
from icefeed.staging.positions import POSITION, Refusal
from icefeed.staging.reading import read_piece
from icefeed.staging.receipts import FileResult, Outcome, combine, described, result_of
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import store_for

_MOST_REJECTS_SHOWN = 20
_MOST_FILES_THAT_ADD = 1000


@dataclass(frozen=True)
class Read:
    """What one file gives."""

    result: FileResult
    first_rejects: list[str]
    spool: Path

    def batches(self) -> Iterator[pa.RecordBatch]:
        """With their positions. A file that fails at its very end contributes no row."""
        if self.result.outcome == Outcome.LOADED:
            with pa.OSFile(str(self.spool)) as stream:
                yield from pa.ipc.open_stream(stream)
        self.spool.unlink(missing_ok=True)


class Preview:
    """The files' records, before any SQL."""

    def __init__(
        self, settings: Settings, spark_conf: Mapping[str, str], paths: Sequence[str], folder: Path
    ) -> None:
        """`folder` holds the rows of a file until it has been read to its end."""
        self.source = source = Source(settings, spark_conf)
        self.reporter = Reporter(settings.source.new_fields, Metrics())
        self._settings = settings
        self._folder = folder
        if paths:
            self.files = [file for path in paths for file in self._named(path)]
        else:
            self.files = self._listed()
        if not self.files:
            log.info("%s has no file to load.", source.selection.source)
        self.schema = self._schema()
        """As `new_fields` leaves it; None if there is no record to infer it from."""
        self.columns = [field.name for field in self.schema.fields] if self.schema else []

    @property
    def set_aside(self) -> bool:
        unreadable = self.schema is None and any(file.size for file in self.files)
        return unreadable or self.reporter.totals.set_aside

    def batches(self, limit: int | None) -> Iterator[pa.RecordBatch]:
        for file in self.files if self.schema else ():
            assert self.schema
            read = self.read(Piece(file), self._plan(self.schema), limit=limit)
            self.report(read)
            for batch in read.batches():
                yield batch.drop_columns(POSITION)
                limit = None if limit is None else limit - batch.num_rows
            if limit == 0:
                return

    def read(
        self,
        piece: Piece,
        plan: ReadPlan,
        refusals: Sequence[Refusal] = (),
        limit: int | None = None,
    ) -> Read:
        spool = self._folder / str(piece.rank)
        try:
            return read_apart(
                plan.options.format,
                partial(_read, piece, plan, self.source.access, refusals, limit, spool),
            )
        except BrokenFile as death:
            return Read(result_of(piece.file, death), [], spool)

    def report(self, read: Read) -> None:
        result = read.result
        self.reporter.files([result])
        for reject in read.first_rejects if result.outcome == Outcome.LOADED else ():
            log.warning("%s, %s.", result.file.url, reject)
        if (more := result.rows_rejected - len(read.first_rejects)) > 0:
            log.warning("%s has %s.", result.file.url, counted(more, "more rejected row"))

    def _listed(self) -> list[SourceFile]:
        source = self.source
        source.selection.leave_out(self._settings.destination.warehouse)
        source.check_not_a_table()
        files = list(source.selection.files(source.store, with_hidden_names=True))
        left_out = source.left_out(files)
        skipped = [FileResult(file, Outcome.SKIPPED, why) for file, why in left_out.items()]
        self.reporter.files(skipped)
        for result in (result for result in skipped if not is_set_aside(result)):
            log.info("%s is left out: %s.", result.file.url, SKIPS[result.reason or ""])
        data = (file for file in files if file not in left_out)
        return sorted(data, key=lambda file: (file.modified_micros, file.url))

    def _named(self, path: str) -> list[SourceFile]:
        """Taken as written, never as a glob: the shell has expanded those."""
        url = canonical(path)
        files = store_for(url, self.source.access).list(url, lambda _folder: True)
        if found := sorted(files, key=lambda file: file.url):
            return found
        raise IcefeedError(f"There is no file at {url}. Check the name.")

    def _plan(self, table: Struct) -> ReadPlan:
        return self.source.plan(*fields_to_load(self._settings, "the table", table))

    def _schema(self) -> Struct | None:
        settings = self._settings
        if (table := self._declared()) is None:
            return None
        table = as_configured(settings, "the table", table)
        files = self.files[:_MOST_FILES_THAT_ADD] if settings.source.new_fields == "add" else []
        while True:
            tried = (self.read(Piece(file), self._plan(table), limit=0).result for file in files)
            if (wider := as_wanted_by(tried, table, settings.destination.format)) == table:
                return table
            table = wider

    def _declared(self) -> Struct | None:
        declared = self._settings.source.declared
        if isinstance(declared, Struct):
            return declared
        if declared == "infer":
            return self.source.infer(self.files)
        from icefeed.job.inspection import inspect_destination  # Only this case needs Spark.

        return inspect_destination(self._settings).schema


def _read(
    piece: Piece,
    plan: ReadPlan,
    access: AwsAccess,
    refusals: Sequence[Refusal],
    limit: int | None,
    spool: Path,
) -> Read:
    rejects: list[str] = []
    opener = partial(store_for(piece.file.url, access).open, piece.file)
    receipt, parts = read_piece(piece, opener, Reader(plan), plan, refusals)
    schema = arrow_schema(plan.schema).append(pa.field(POSITION, pa.int64()))
    with pa.OSFile(str(spool), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for part in parts:
            rows = part.rows.append_column(POSITION, pa.array(part.positions, pa.int64()))[:limit]
            writer.write(rows)
            limit = None if limit is None else limit - rows.num_rows
            shown = part.rejects[: _MOST_REJECTS_SHOWN - len(rejects)]
            rejects += (plan.policy.told(described(one, part.member)) for one in shown)
    return Read(combine([receipt], plan), rejects, spool)
