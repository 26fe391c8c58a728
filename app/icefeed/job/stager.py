"""Stages one batch's rows, rejects and ledger record."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
from pyspark.sql import DataFrame

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.formats.kept import Kept
from icefeed.formats.reader import Piece
from icefeed.job.destination import grow
from icefeed.job.runners import DirectRunner, SparkRunner
from icefeed.job.schemas import as_wanted_by, own_columns
from icefeed.job.session import Session
from icefeed.job.shaping import Shaping
from icefeed.job.source import Source
from icefeed.job.vetter import Refused, Vetter, refuse
from icefeed.job.writers import Writers
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.schema.growth import changes, grown
from icefeed.schema.own_columns import STAMPS
from icefeed.schema.text import Code
from icefeed.schema.types import Struct
from icefeed.staging import rounds
from icefeed.staging.positions import POSITION, Refusal
from icefeed.staging.receipts import ALL_ROWS_BAD, BAD_ROWS, FileResult, Outcome
from icefeed.staging.rejects import BadMessage, RejectRows
from icefeed.staging.tasks import pack, pieces_of, ranked
from icefeed.staging.worker import Work
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile, storable
from icefeed.tables import deletes, merges, vetting
from icefeed.tables.deletes import Keying
from icefeed.tables.jvm import translated
from icefeed.tables.overtaken import Retried, overtaken
from icefeed.tables.spark_types import to_spark
from icefeed.tables.staged import Shape, Staged, StagedFiles
from icefeed.tables.table import Table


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
    retried: Collection[SourceFile] = ()
    """Those of `files` whose records came before, and may have been overtaken since."""
    unordered_micros: int = 0

    def replaced(self, results: Sequence[FileResult]) -> set[str]:
        read = (r.file.url for r in results if r.outcome in (Outcome.LOADED, Outcome.EMPTY))
        return set(self.replaces).intersection(read)


@dataclass(frozen=True)
class StagedRows:
    results: list[FileResult]
    rows: Staged
    beside: Mapping[Table, Staged]
    """The rejects and the remembered deletes, if there are any."""


@dataclass
class _Attempt:
    order: Order
    until: ExitStack
    now_micros: int
    refusals: dict[Struct, list[Refusal]] = field(default_factory=lambda: defaultdict(list))
    """By the schema that the files were read with: in another, other rows fit."""


class Stager:
    def __init__(
        self, settings: Settings, session: Session, source: Source, tables: Tables
    ) -> None:
        self._shaping = Shaping(settings, tables.catalog, tables.destination)
        self.settings = self._shaping.settings
        self._spark = session.spark
        self._source = source
        self._tables = tables
        self._writers = Writers(settings, session)

    @cached_property
    def _vetter(self) -> Vetter:
        return Vetter(self._shaping, self._tables.catalog.sql, self._source.zone)

    @contextmanager
    def stage_files(self, order: Order) -> Iterator[StagedRows]:
        """Spark holds the rows until the exit, since a merge may have to be run again."""
        with ExitStack() as until:
            attempt = _Attempt(order, until, time.time_ns() // 1000)
            while (staged := self._stage(attempt)) is None:
                until.close()
                self._tables.destination.refresh()
            yield staged

    def stage_messages(self, messages: Sequence[BadMessage], batch: int) -> StagedRows:
        rejects, job = self._tables.rejects, self.settings.job
        shape = rejects.shape()
        rows = RejectRows(shape.schema, job, batch).of_messages(messages)
        no_rows = StagedFiles(self._tables.destination.shape(), [])
        return StagedRows(
            [], no_rows, {rejects: self._writers.stage_on_driver(rejects, shape, rows, batch)}
        )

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
        for table, rows in staged.beside.items():
            table.discard(rows)

    def _stage(self, attempt: _Attempt) -> StagedRows | None:
        """None if the files must be read again: a schema has grown, or records were refused."""
        tables, order = self._tables, attempt.order
        shape, rejects_shape = tables.destination.shape(), tables.rejects.shape()
        if not order.files:
            return StagedRows([], self._written(None, shape, order, order.removes), {})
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
            files, reject_files = runner.staged(shape, rejects_shape)
            return StagedRows(
                results, files, {tables.rejects: reject_files} if reject_files else {}
            )
        beside: dict[Table, Staged] = {}
        if (rows := runner.rows()) is not None:
            try:
                with translated("run the config's SQL"):
                    if (
                        rows := self._vetted(rows, work.plan.schema, shape, attempt, pieces)
                    ) is None:
                        return None
                    results = self._less_filtered(results, rows, pieces)
            except Refused as refused:
                earlier = attempt.refusals[work.plan.schema]
                self._check_not_all_raise(refused.refusals, earlier, results, order)
                earlier += refused.refusals
                return None
            beside |= self._staged_deletes(rows, shape, order)
        staged = self._written(rows, shape, order, {*order.removes, *order.replaced(results)})
        if (rejects := runner.rejects()) is not None:
            whose = (self.settings.job, order.batch)
            beside[tables.rejects] = tables.rejects.stage_through_spark(
                rejects, rejects_shape, *whose
            )
        return StagedRows(results, staged, beside)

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
            RejectRows(rejects_shape.schema, self.settings.job, attempt.order.batch),
            tuple(column for column in own_columns(self.settings) if column in STAMPS),
            attempt.now_micros,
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
        schema = self._source_schema(shape := tables.destination.shape())
        partitions = (field.name for field in shape.partitions)
        wider = as_wanted_by(results, schema, self.settings.destination.format, partitions)
        if not self._shaping.is_apart:
            return grow(tables.destination, wider, "new files")
        if made := list(changes(schema, wider)):
            self._shaping.remember(wider, tables.ledger)
            log.info("Changed the view `batch` for new files: %s.", ", ".join(made))
        return bool(made)

    def _vetted(
        self,
        records: DataFrame,
        schema: Struct,
        shape: Shape,
        attempt: _Attempt,
        pieces: Sequence[Piece],
    ) -> DataFrame | None:
        """The rows as the table takes them, or None if it had to grow. May raise Refused."""
        table, shaping, destination = (
            self._tables.destination,
            self._shaping,
            self.settings.destination,
        )
        if shaping.is_plain:
            rows = shaping.filled(records, schema, POSITION)
        else:
            rows = self._vetter.transformed(records, schema, attempt.until)
            if grow(table, shaping.fitting(rows, shape.schema), "transform.sql"):
                return None
            rows = self._vetter.typed(rows, shape.schema)
        if limits := table.limits():
            self._vetter.check_limits(rows, shape.schema, limits)
        if destination.mode != "append":
            keying, order = Keying.of(shape.schema, destination), attempt.order
            self._vetter.check_update_when(rows, table.sql_name, keying)
            oldest = deletes.oldest_micros(destination)
            retried = Retried(
                [piece.rank for piece in pieces if piece.file in order.retried],
                [piece.rank for piece in pieces if piece.kept],
                [p.rank for p in pieces if any(kept.rejected_micros < oldest for kept in p.kept)],
                order.unordered_micros,
            )
            sql, deleted = self._tables.catalog.sql, self._deleted(shape, order)
            refuse(overtaken(sql, rows, table.sql_name, deleted, keying, destination, retried))
        return rows

    def _check_not_all_raise(
        self,
        new: Sequence[Refusal],
        earlier: Sequence[Refusal],
        results: Sequence[FileResult],
        order: Order,
    ) -> None:
        """Then the SQL is at fault. A lone record does not show it, once others have loaded."""
        records = sum(result.rows_loaded for result in results) + sum(map(len, earlier))
        is_excused = order.retried or (records == 1 and self._tables.destination.has_rows())
        for refusal in () if is_excused else new:
            if refusal.code == Code.SQL_ERROR and len(refusal) == records:
                first = next(result.file.url for result in results if result.rows_loaded)
                raise IcefeedError(
                    f"On every record of the batch, from {first} on, {refusal.reason}. Nothing "
                    "of it was loaded. Correct the SQL, or exclude the files."
                )

    def _deleted(self, shape: Shape, order: Order) -> str | None:
        """The query for the deletes that are remembered, if the upsert has any use for them."""
        table, destination = self._tables.deletes, self.settings.destination
        if not (table and destination.removes_rows and destination.order_by):
            return None
        grow(
            table,
            grown(table.shape().schema, deletes.deletes_schema(shape.schema, destination)),
            "the keys",
        )
        keying = Keying.of(shape.schema, destination)
        return deletes.remembered(table, keying, destination, self.settings.job, order.batch)

    def _staged_deletes(self, rows: DataFrame, shape: Shape, order: Order) -> dict[Table, Staged]:
        table, settings, sql = self._tables.deletes, self.settings, self._tables.catalog.sql
        if not (table and self._deleted(shape, order)):
            return {}
        with translated(f"write to {table.name}"):
            keying, own = Keying.of(shape.schema, settings.destination), table.shape()
            found = deletes.deletes_among(sql, rows, keying, settings.job, order.batch)
            if found.isEmpty():
                return {}
            found = found.to(to_spark(own.schema))
        return {table: table.stage_through_spark(found, own, settings.job, order.batch)}

    def _less_filtered(
        self, results: list[FileResult], rows: DataFrame, pieces: Sequence[Piece]
    ) -> list[FileResult]:
        if not self.settings.transform:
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
        table, settings = self._tables.destination, self.settings
        whose = (settings.job, order.batch)
        if rows is not None and settings.destination.mode != "append":
            sql, deleted = self._tables.catalog.sql, self._deleted(shape, order)
            merge = merges.by_keys(sql, rows, shape.schema, settings.destination, deleted)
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
