"""Stages one batch's rows, rejects and ledger record."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa
from pyspark.sql import DataFrame

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.formats.kept import Kept
from icefeed.formats.reader import Piece
from icefeed.job.destination import grow
from icefeed.job.runners import DirectRunner, SparkRunner
from icefeed.job.schemas import as_wanted_by
from icefeed.job.session import Session
from icefeed.job.shaping import Shaping
from icefeed.job.source import Source
from icefeed.job.writers import Writers
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.schema.growth import changes
from icefeed.schema.types import Struct
from icefeed.staging import rounds
from icefeed.staging.positions import Refusal
from icefeed.staging.receipts import ALL_ROWS_BAD, BAD_ROWS, FileResult, Outcome
from icefeed.staging.rejects import BadMessage, RejectRows
from icefeed.staging.tasks import pack, pieces_of, ranked
from icefeed.staging.worker import Work
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile, storable
from icefeed.tables import merges, vetting
from icefeed.tables.jvm import translated
from icefeed.tables.staged import Shape, Staged, StagedFiles


@dataclass(frozen=True)
class Order:
    """What a batch is to do."""

    batch: int
    files: Sequence[SourceFile]
    replaces: Collection[str] = ()
    """Paths whose rows go, if their file in `files` can be read."""
    removes: Collection[str] = ()
    """Paths whose rows go in any case."""
    kept: Mapping[SourceFile, tuple[Kept, ...]] = field(default_factory=dict)
    """Those of `files` of which only these rejects are to be read."""

    def replaced(self, results: Sequence[FileResult]) -> set[str]:
        read = (r.file.url for r in results if r.outcome in (Outcome.LOADED, Outcome.EMPTY))
        return set(self.replaces).intersection(read)


@dataclass(frozen=True)
class StagedRows:
    results: list[FileResult]
    rows: Staged
    rejects: Staged | None


@dataclass
class _Attempt:
    order: Order
    until: ExitStack
    refusals: dict[Struct, list[Refusal]] = field(default_factory=lambda: defaultdict(list))
    """By the schema that the files were read with: in another, other rows fit."""


class Stager:
    def __init__(
        self, settings: Settings, session: Session, source: Source, tables: Tables
    ) -> None:
        self._settings = settings
        self._spark = session.spark
        self._source = source
        self._tables = tables
        self._shaping = Shaping(settings, tables.catalog)
        self._writers = Writers(settings, session)

    @contextmanager
    def stage_files(self, order: Order) -> Iterator[StagedRows]:
        """Spark holds the rows until the exit, since a merge may have to be run again."""
        with ExitStack() as until:
            attempt = _Attempt(order, until)
            while (staged := self._stage(attempt)) is None:
                until.close()
                self._tables.destination.refresh()
            yield staged

    def stage_messages(self, messages: Sequence[BadMessage], batch: int) -> StagedRows:
        rejects, job = self._tables.rejects, self._settings.job
        shape = rejects.shape()
        rows = RejectRows(shape.schema, job, batch).of_messages(messages)
        no_rows = StagedFiles(self._tables.destination.shape(), [])
        return StagedRows([], no_rows, self._writers.stage_on_driver(rejects, shape, rows, batch))

    def stage_record(self, record: BatchRecord) -> tuple[Staged, pa.RecordBatch]:
        ledger = self._tables.ledger
        shape = ledger.shape()
        rows = record.rows(shape.schema)
        return self._writers.stage_on_driver(ledger, shape, rows, record.batch), rows

    def ledger_access(self) -> AwsAccess | None:
        ledger = self._tables.ledger
        direct = self._writers.direct(ledger, ledger.shape(), on_driver=True)
        return direct.layout.access if direct else None

    def discard(self, staged: StagedRows) -> None:
        self._tables.destination.discard(staged.rows)
        if staged.rejects:
            self._tables.rejects.discard(staged.rejects)

    def _stage(self, attempt: _Attempt) -> StagedRows | None:
        """None if the files must be read again: a schema has grown, or records were refused."""
        tables, order, shaping = self._tables, attempt.order, self._shaping
        shape, rejects_shape = tables.destination.shape(), tables.rejects.shape()
        if not order.files:
            return StagedRows([], self._written(None, shape, order, order.removes), None)
        work = self._work(attempt, self._source_schema(shape), rejects_shape)
        pieces = ranked(list(self._pieces(order)))
        runner = self._runner(attempt, work, shape, rejects_shape)
        tasks = pack(pieces, self._spark.sparkContext.defaultParallelism)
        results = rounds.stage(tasks, runner, work.plan)
        if work.plan.policy.new_fields == "add" and self._grew_for(results):
            return None
        if work.plan.policy.bad_rows == "fail":
            _refuse_bad_rows(results)
        if isinstance(runner, DirectRunner):
            return StagedRows(results, *runner.staged(shape, rejects_shape))

        rows = runner.rows()
        if rows is not None and shaping.is_plain:
            rows = shaping.filled(rows, work.plan.schema)
        elif rows is not None:
            with translated("run the config's SQL"):
                rows = shaping.rows(rows, work.plan.schema, attempt.until)
                if not self._stand(rows, shape, attempt.refusals[work.plan.schema]):
                    return None
                results = self._less_filtered(results, rows, pieces)
                rows = vetting.in_table_types(rows, shape.schema)
        staged = self._written(rows, shape, order, {*order.removes, *order.replaced(results)})
        if (rejects := runner.rejects()) is None:
            return StagedRows(results, staged, None)
        whose = (self._settings.job, order.batch)
        return StagedRows(
            results, staged, tables.rejects.stage_through_spark(rejects, rejects_shape, *whose)
        )

    def _pieces(self, order: Order) -> Iterator[Piece]:
        for file in order.files:
            if order.kept and file in order.kept:
                yield Piece(file, kept=order.kept[file])
            else:
                yield from pieces_of(file, self._source.options, self._source.store)

    def _source_schema(self, shape: Shape) -> Struct:
        if not self._shaping.is_apart:
            return shape.schema
        return self._shaping.source_schema(None, self._shaping.records(self._tables.ledger))

    def _work(self, attempt: _Attempt, schema: Struct, rejects_shape: Shape) -> Work:
        reading = self._shaping.reading(schema)
        return Work(
            self._source.plan(reading.schema, reading.unstored),
            self._source.access,
            RejectRows(rejects_shape.schema, self._settings.job, attempt.order.batch),
            time.time_ns() // 1000 if self._settings.destination.lineage else None,
            tuple(attempt.refusals[reading.schema]),
        )

    def _runner(
        self, attempt: _Attempt, work: Work, shape: Shape, rejects_shape: Shape
    ) -> DirectRunner | SparkRunner:
        tables, order = self._tables, attempt.order
        if (
            self._shaping.is_plain
            and not (order.replaces or order.removes)
            and (rows := self._writers.direct(tables.destination, shape))
            and (rejects := self._writers.direct(tables.rejects, rejects_shape))
        ):
            runner = DirectRunner(self._spark, work, rows, rejects)
            attempt.until.callback(runner.close)
            return runner
        return SparkRunner(self._spark, work, attempt.until)

    def _grew_for(self, results: Sequence[FileResult]) -> bool:
        tables = self._tables
        schema = self._source_schema(tables.destination.shape())
        wider = as_wanted_by(results, schema, self._settings.destination.format)
        if not self._shaping.is_apart:
            return grow(tables.destination, wider, "new files")
        if made := list(changes(schema, wider)):
            self._shaping.remember(wider, tables.ledger)
            log.info("Changed the view `batch` for new files: %s.", ", ".join(made))
        return bool(made)

    def _stand(self, rows: DataFrame, shape: Shape, refusals: list[Refusal]) -> bool:
        """Whether the table can take them as it is, and as they are."""
        table = self._tables.destination
        wanted = self._shaping.fitting(rows, shape.schema)
        if wanted != shape.schema:
            grow(table, wanted, "transform.sql")
            return False
        sql, destination = self._tables.catalog.sql, self._settings.destination
        refused = vetting.refusals(sql, rows, shape.schema, destination)
        refusals += refused
        return not refused

    def _less_filtered(
        self, results: list[FileResult], rows: DataFrame, pieces: Sequence[Piece]
    ) -> list[FileResult]:
        if not self._settings.transform:
            return results
        kept = Counter[SourceFile]()
        for rank, count in vetting.surviving_records(self._tables.catalog.sql, rows).items():
            kept[pieces[rank].file] += count
        return [
            replace(r, rows_loaded=kept[r.file], rows_filtered=r.rows_loaded - kept[r.file])
            for r in results
        ]

    def _written(
        self, rows: DataFrame | None, shape: Shape, order: Order, removed: Collection[str]
    ) -> Staged:
        table, settings = self._tables.destination, self._settings
        whose = (settings.job, order.batch)
        if rows is not None and settings.destination.mode != "append":
            sql = self._tables.catalog.sql
            merge = merges.by_keys(sql, rows, shape.schema, settings.destination)
            return table.stage_merge(merge, shape, *whose)
        if rows is not None:
            rows = rows.drop(*(name for name in rows.columns if not shape.schema.find(name)))
        if removed:
            paths = set(map(storable, removed))
            merge = merges.replacing(self._tables.catalog.sql, rows, shape.schema, paths)
            return table.stage_merge(merge, shape, *whose)
        if rows is None:
            return StagedFiles(shape, [])
        return table.stage_through_spark(rows, shape, *whose)


def _refuse_bad_rows(results: Sequence[FileResult]) -> None:
    for result in results:
        if result.reason in (BAD_ROWS, ALL_ROWS_BAD):
            raise IcefeedError(
                f"{result.file.url} stops the job: {result.error}. Nothing of this batch was "
                "loaded. Correct or exclude the file, or change source.bad_rows."
            )
