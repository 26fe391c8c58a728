"""Reads a batch's files on the workers, and stages its rows, its rejects and its ledger rows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import pyarrow as pa

from icefeed import hooks
from icefeed.config.schemes import cloud_of
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.feed.engine import Engine, Staging, Writer
from icefeed.feed.plan import Plan
from icefeed.feed.read_loop import ReadLoop
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.fields import grown_for_files, own_columns
from icefeed.feed.schema.opening import grow
from icefeed.feed.schema.sampling import computed_columns
from icefeed.feed.shards import has_shards, has_unrecorded_rows
from icefeed.feed.source import Source
from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece
from icefeed.ledger.protocol import StagedBatch, StagedRows
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.schema.growth import describe_changes, differences
from icefeed.schema.own_columns import STAMPS
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Store
from icefeed.tables.staged import Staged, StagedFiles, TableInfo
from icefeed.worker import rounds
from icefeed.worker.contents import Excerpt
from icefeed.worker.layout import TableLayout
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import ALL_ROWS_BAD, BAD_ROWS, FileResult, TaskReceipt
from icefeed.worker.redirected import RedirectedStore
from icefeed.worker.rejects import RejectRows
from icefeed.worker.tasks import Task, pack, rank_pieces, split_file
from icefeed.worker.work import Work, write_files


def present_read_plan(source: Source, tables: Tables, columns: Columns) -> ReadPlan:
    """Returns how files are parsed, with the tables' schemas as they are now."""
    table = columns.schema_of(tables.destination)
    return source.plan(*columns.reading(table, columns.records(tables.ledger)))


class DirectWriter:
    """Has the workers write the tables' files themselves, so no row passes through the driver."""

    def __init__(
        self, engine: Engine, staging: Staging, rows: TableLayout, rejects: TableLayout
    ) -> None:
        self._engine = engine
        self._staging = staging
        self._write = partial(write_files, work=staging.work, rows=rows, rejects=rejects)
        self._receipts: dict[str, TaskReceipt] = {}
        staging.cleanup.callback(self._drop_all)

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        receipts = self._engine.map(self._write, tasks)
        self._receipts |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt: TaskReceipt) -> None:
        self._receipts.pop(receipt.task_id, None)
        staging = self._staging
        staging.tables.destination.discard(StagedFiles(staging.info, receipt.row_files))
        staging.tables.rejects.discard(StagedFiles(staging.rejects_info, receipt.reject_files))

    def staged(self, results: list[FileResult]) -> StagedRows:
        """Hands the written files over to the batch, so that `cleanup` no longer deletes them."""
        staging = self._staging
        receipts = self._receipts.values()
        self._receipts = {}
        row_files = [file for receipt in receipts for file in receipt.row_files]
        reject_files = [file for receipt in receipts for file in receipt.reject_files]
        new_rows = StagedFiles(staging.info, row_files)
        rejects = StagedFiles(staging.rejects_info, reject_files)
        rows: Staged = new_rows
        if removed_keys := staging.plan.removal.keys(results):
            rows = staging.tables.destination.stage_removal(new_rows, removed_keys)
        side_tables = {staging.tables.rejects: rejects} if reject_files else {}
        return StagedRows(results, rows, side_tables)

    def _drop_all(self) -> None:
        for receipt in list(self._receipts.values()):
            self.drop(receipt)


class Stager:
    """Stages a feed's batches: it writes all that a batch is to commit, and commits none of it."""

    def __init__(self, engine: Engine, source: Source, tables: Tables, columns: Columns) -> None:
        self._engine = engine
        self._source = source
        self._tables = tables
        self._columns = columns
        self._settings = columns.settings
        self._added_field_notes: dict[SourceFile, list[Note]] = {}
        """Says which file brought each new field. A second pass or attempt finds none new."""

    @contextmanager
    def stage(self, plan: Plan, batch: int, now_micros: int) -> Iterator[StagedRows]:
        """Stages the plan's rows, which get the batch's start as their `_loaded_at`.

        The engine may hold the rows until the context ends, since a merge may have to run again.
        """
        hooks.reach("before_staging")
        if not (plan.files or plan.removal.groups):
            yield self.stage_without_rows(plan, batch)
            return
        with ExitStack() as cleanup:
            loop = _BatchLoop(
                self._engine,
                self._source,
                self._tables,
                self._columns,
                _Batch(plan, batch, now_micros, cleanup),
                self._added_field_notes,
            )
            staged = loop.run()
            staged.rows.replaces_all = plan.removal.is_whole_table
            yield staged

    def stage_record(
        self, staged: StagedRows, record: BatchRecord
    ) -> tuple[StagedBatch, pa.RecordBatch]:
        """Stages the batch's ledger rows. Returns the whole staged batch, and those rows."""
        ledger = self._tables.ledger
        info = ledger.info()
        ledger_rows = record.rows(info.schema)
        staged_record = ledger.stage(ledger_rows, info)
        batch = StagedBatch(
            record.batch, record.attempt, staged_record, staged.side_tables, staged.rows
        )
        return batch, ledger_rows

    def discard(self, staged: StagedRows) -> None:
        """Deletes the files that were staged for a batch which will not commit them."""
        self._tables.destination.discard(staged.rows)
        for table, rows in staged.side_tables.items():
            table.discard(rows)

    def stage_without_rows(self, plan: Plan | None = None, batch: int = 0) -> StagedRows:
        """Stages a batch that adds no rows to the table, with the rejects that its plan brings."""
        rejects = self._tables.rejects
        side_tables = {}
        if plan and (plan.messages or plan.kept_rejects):
            info = rejects.info()
            builder = RejectRows(info.schema, self._settings.job, batch)
            if plan.kept_rejects:
                rows = builder.for_kept(plan.kept_rejects)
            else:
                rows = builder.for_messages(plan.messages)
            side_tables[rejects] = rejects.stage(rows, info)
        return StagedRows([], StagedFiles(self._tables.destination.info(), []), side_tables)


@dataclass(frozen=True)
class _Batch:
    """The batch that is being staged."""

    plan: Plan
    number: int
    started_micros: int
    cleanup: ExitStack
    """Holds what a pass has staged, until the pass is discarded or the batch ends."""


class _BatchLoop(ReadLoop[StagedRows]):
    """The read loop of a load: it reads on the workers, alters the table, and stages the rows."""

    # These belong to the pass in hand.
    _info: TableInfo
    _rejects_info: TableInfo
    _writer: Writer

    def __init__(
        self,
        engine: Engine,
        source: Source,
        tables: Tables,
        columns: Columns,
        batch: _Batch,
        added_field_notes: dict[SourceFile, list[Note]],
    ) -> None:
        super().__init__(columns)
        self._engine = engine
        self._source = source
        self._tables = tables
        self._settings = columns.settings
        self._batch = batch
        self._added_field_notes = added_field_notes
        self._store = source.store
        if batch.plan.copies:
            self._store = cast(
                Store, RedirectedStore(source.store, batch.plan.copies, source.options)
            )
        self._pieces = rank_pieces(list(self._split_files()))

    def _plan_pass(self) -> ReadPlan:
        if self._columns.awaits_sample and self._pieces:
            trial = self._read_plan()
            computed = computed_columns(self._engine.map, self._source, trial, self._pieces)
            self._columns.learn([computed])
            self._add_computed_columns()
        self._info = self._tables.destination.info()
        self._rejects_info = self._tables.rejects.info()
        plan = self._read_plan()
        if not self._engine.sql and (reason := self._columns.reason_for_sql(plan.row_schema)):
            raise NeedsSpark(reason)  # A column has got another type since the job started.
        return plan

    def _read(self, plan: ReadPlan, refusals: list[RefusedRows]) -> list[FileResult]:
        staging = Staging(
            self._batch.plan,
            self._batch.number,
            self._tables,
            self._columns,
            self._info,
            self._rejects_info,
            self._pieces,
            self._work(plan, refusals),
            self._batch.cleanup,
            refusals,
        )
        self._writer = self._choose_writer(staging)
        return rounds.stage(pack(self._pieces, self._engine.cores), self._writer, plan)

    def _add_fields(self, results: Sequence[FileResult], only: Collection[str] | None) -> bool:
        tables = self._tables
        columns = self._columns
        info = tables.destination.info()
        schema = columns.schema_of(tables.destination)
        if columns.has_source_schema:
            schema = columns.source_schema(None, columns.records(tables.ledger))
        partition_names = (field.name for field in info.partitions)
        wider = grown_for_files(
            results,
            schema,
            self._settings.destination.format,
            partition_names,
            tables.destination.widens,
            only=only,
        )
        self._note_added_fields(results, schema, wider)
        if not columns.has_source_schema:
            return grow(tables.destination, wider, "new files")
        schema_changes = list(describe_changes(schema, wider))
        if schema_changes:
            columns.remember(wider, tables.ledger)
            log.info("Changed the records' schema for new files: %s.", ", ".join(schema_changes))
        return bool(schema_changes)

    def _add_computed_columns(self) -> None:
        table = self._tables.destination
        records = self._columns.records(self._tables.ledger)
        grow(table, self._columns.planned_schema(table.info().schema, records), "transform.python")

    def _finish(self, results: list[FileResult], refusals: list[RefusedRows]) -> StagedRows | None:
        _fail_on_broken_check(results, self._settings.transform.checks)
        if self._settings.source.bad_rows == "fail":
            _fail_on_bad_rows(results)
        # The writer appends to `refusals` through its Staging. It may also grow the table for SQL.
        return self._writer.staged(self._with_added_field_notes(results))

    def _discard_pass(self) -> None:
        self._batch.cleanup.close()
        self._tables.destination.refresh()

    def _split_files(self) -> Iterator[Piece]:
        plan = self._batch.plan
        for file in plan.files:
            is_streamed = bool(file.increment) or isinstance(plan.copies.get(file), Excerpt)
            if plan.stored and file in plan.stored:
                yield Piece(file, stored=plan.stored[file], is_streamed=is_streamed)
            elif is_streamed:
                yield Piece(file, is_streamed=True)
            else:
                yield from split_file(file, self._source.options, self._store)

    def _read_plan(self) -> ReadPlan:
        plan = present_read_plan(self._source, self._tables, self._columns)
        deletes = plan.options.deletes
        if deletes and plan.options.changes == "debezium":
            deletes = replace(
                deletes,
                has_shards=has_shards(self._tables.ledger),
                may_have_shards=has_unrecorded_rows(self._tables),
            )
            plan = replace(plan, options=replace(plan.options, deletes=deletes))
        awaited = self._columns.awaited(self._tables.destination)
        return replace(plan, policy=replace(plan.policy, awaited=awaited))

    def _work(self, plan: ReadPlan, refusals: Sequence[RefusedRows]) -> Work:
        settings = self._settings
        # A second download pays only where the same content again would double rows,
        # or where a copy is to be checked.
        checks_large_files = (
            settings.source.file.on_overwrite == "append"
            or settings.source.after_load.action == "move"
            or not cloud_of(self._source.selection.root)
        )
        return Work(
            plan,
            self._store,
            RejectRows(self._rejects_info.schema, settings.job, self._batch.number),
            stamps=tuple(column for column in own_columns(settings) if column in STAMPS),
            now_micros=self._batch.started_micros,
            refusals=tuple(refusals),
            checks_large_files=checks_large_files,
            time_micros=self._batch.plan.time_micros,
            conditions=self._columns.conditions(plan.row_schema, self._info.schema),
        )

    def _choose_writer(self, staging: Staging) -> Writer:
        """Returns the direct writer if each record is simply a new row and both tables allow it."""
        only_appends = staging.work.conditions and not self._settings.destination.is_keyed
        if only_appends and (rows := self._tables.destination.layout(staging.info)):
            rejects = self._tables.rejects.layout(staging.rejects_info)
            if rejects:
                return DirectWriter(self._engine, staging, rows, rejects)
        return self._engine.writer(staging)

    def _note_added_fields(self, results: Sequence[FileResult], old: Struct, new: Struct) -> None:
        """Notes each added field on the oldest file that has it."""
        asking = sorted((r for r in results if r.wanted), key=lambda r: r.file.modified_micros)
        added_names = (change.name for change in differences(old, new) if change.old is None)
        for name in added_names:
            first = next((r for r in asking if r.wanted and r.wanted.path_to(name)), asking[0])
            note = Note(NoteKind.ADDED_FIELD, name)
            self._added_field_notes.setdefault(first.file, []).append(note)

    def _with_added_field_notes(self, results: list[FileResult]) -> list[FileResult]:
        """Gives each result its file's notes, and forgets those of files in other batches."""
        notes = self._added_field_notes
        for file in notes.keys() - {result.file for result in results}:
            del notes[file]
        return [
            replace(r, notes=(*r.notes, *notes[r.file])) if r.file in notes else r for r in results
        ]


def _fail_on_broken_check(results: Sequence[FileResult], checks: Iterable[str]) -> None:
    """Stops the job for the first check with `otherwise = fail` that a row breaks."""
    for name in checks:
        files = [result.file for result in results if result.stopping_check == name]
        if files:
            first = min(files, key=lambda file: (file.modified_micros, file.url))
            raise IcefeedError(
                f"{first.url} stops the job: a row breaks the check {name}. Nothing of this batch "
                "was loaded. Correct or exclude the file, or change the check."
            )


def _fail_on_bad_rows(results: Sequence[FileResult]) -> None:
    for result in results:
        if result.reason in (BAD_ROWS, ALL_ROWS_BAD):
            raise IcefeedError(
                f"{result.file.url} stops the job: {result.error}. Nothing of this batch was "
                "loaded. Correct or exclude the file, or change source.bad_rows."
            )
