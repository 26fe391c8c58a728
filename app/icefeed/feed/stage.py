"""Reads a batch's files on the workers, and stages its rows, rejects and record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import pyarrow as pa

from icefeed import hooks
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Engine, Staging, Writer
from icefeed.feed.plan import Plan
from icefeed.feed.schema.columns import Columns
from icefeed.feed.schema.fields import as_wanted_by, own_columns
from icefeed.feed.schema.opening import grow
from icefeed.feed.schema.sampling import computed_columns
from icefeed.feed.source import Source
from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.plan import Policy, ReadPlan
from icefeed.formats.reader import Piece
from icefeed.ledger.protocol import StagedBatch, StagedRows
from icefeed.ledger.records import BatchRecord
from icefeed.ledger.tables import Tables
from icefeed.logs import log
from icefeed.schema.growth import changes, differences
from icefeed.schema.own_columns import STAMPS
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile, is_local
from icefeed.storage.redirected import Redirected
from icefeed.storage.store import Store
from icefeed.tables.staged import Staged, StagedFiles
from icefeed.worker import rounds
from icefeed.worker.layout import TableLayout
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import ALL_ROWS_BAD, BAD_ROWS, FileResult, TaskReceipt
from icefeed.worker.rejects import BadMessage, RejectRows
from icefeed.worker.tasks import Task, pack, pieces_of, ranked
from icefeed.worker.work import Work, write_files


class DirectWriter:
    """Workers write the tables' files themselves, and no row passes through the driver."""

    def __init__(
        self, engine: Engine, staging: Staging, rows: TableLayout, rejects: TableLayout
    ) -> None:
        self._engine = engine
        self._staging = staging
        self._write = partial(write_files, work=staging.work, rows=rows, rejects=rejects)
        self._receipts: dict[str, TaskReceipt] = {}
        staging.until.callback(self._drop_all)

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
        staging, receipts, self._receipts = self._staging, self._receipts.values(), {}
        rows = StagedFiles(staging.info, [file for one in receipts for file in one.row_files])
        rejects = StagedFiles(
            staging.rejects_info, [f for one in receipts for f in one.reject_files]
        )
        staged: Staged = rows
        if keys := staging.plan.removal.keys(results):
            staged = staging.tables.destination.stage_removal(rows, keys)
        return StagedRows(
            results, staged, {staging.tables.rejects: rejects} if rejects.files else {}
        )

    def _drop_all(self) -> None:
        for receipt in list(self._receipts.values()):
            self.drop(receipt)


class Stager:
    """Reads the files again until the schemas fit them."""

    def __init__(self, engine: Engine, source: Source, tables: Tables, columns: Columns) -> None:
        self._engine = engine
        self._source = source
        self._tables = tables
        self._columns = columns
        self._settings = columns.settings
        self._added: dict[SourceFile, list[Note]] = {}
        """The fields that files brought: a second reading, or a second attempt, finds none."""

    @contextmanager
    def stage(self, plan: Plan, batch: int, now_micros: int) -> Iterator[StagedRows]:
        """Stages the plan's rows, which get the batch's start as their `_loaded_at`.

        The engine may hold the rows until the exit, since a merge may have to be run again.
        """
        hooks.reach("before_staging")
        if not (plan.files or plan.removal.groups):
            yield self.without_rows(plan.messages, batch)
            return
        pieces = ranked(list(self._pieces(plan)))
        # By the schema that the files were read with: in another, other rows fit.
        refused: dict[Struct, list[RefusedRows]] = defaultdict(list)
        with ExitStack() as until:
            while not (
                staged := self._read(self._staging(plan, batch, pieces, now_micros, refused, until))
            ):
                until.close()
                self._tables.destination.refresh()
            staged.rows.replaces_all = plan.removal.is_whole_table
            yield staged

    def with_record(
        self, staged: StagedRows, record: BatchRecord
    ) -> tuple[StagedBatch, pa.RecordBatch]:
        ledger = self._tables.ledger
        rows = record.rows((info := ledger.info()).schema)
        own = ledger.stage(rows, info)
        return StagedBatch(record.batch, record.attempt, own, staged.beside, staged.rows), rows

    def discard(self, staged: StagedRows) -> None:
        self._tables.destination.discard(staged.rows)
        for table, rows in staged.beside.items():
            table.discard(rows)

    def without_rows(self, messages: Sequence[BadMessage] = (), batch: int = 0) -> StagedRows:
        rejects, job, beside = self._tables.rejects, self._settings.job, {}
        if messages:
            rows = RejectRows((info := rejects.info()).schema, job, batch).of_messages(messages)
            beside[rejects] = rejects.stage(rows, info)
        return StagedRows([], StagedFiles(self._tables.destination.info(), []), beside)

    def _store(self, plan: Plan) -> Store:
        store = self._source.store
        return cast(Store, Redirected(store, plan.copies)) if plan.copies else store

    def _pieces(self, plan: Plan) -> Iterator[Piece]:
        for file in plan.files:
            if plan.stored and file in plan.stored:
                yield Piece(file, stored=plan.stored[file])
            else:
                yield from pieces_of(file, self._source.options, self._store(plan))

    def _staging(
        self,
        plan: Plan,
        batch: int,
        pieces: list[Piece],
        now_micros: int,
        refused: dict[Struct, list[RefusedRows]],
        until: ExitStack,
    ) -> Staging:
        tables, columns = self._tables, self._columns
        if columns.awaits_sample and pieces:
            trial = self._read_plan()
            columns.learn([computed_columns(self._engine.map, self._source, trial, pieces)])
            self._evolve_for_transform()
        info, rejects_info = tables.destination.info(), tables.rejects.info()
        read_plan = self._read_plan()
        so_far = refused[Struct((*read_plan.schema.fields, *read_plan.row_schema.fields))]
        work = Work(
            read_plan,
            self._store(plan),
            RejectRows(rejects_info.schema, self._settings.job, batch),
            tuple(column for column in own_columns(self._settings) if column in STAMPS),
            now_micros,
            tuple(so_far),
            # A second download pays only where the same content again would double rows,
            # or where a copy is to be checked.
            self._settings.source.file.on_overwrite == "append"
            or self._settings.source.after_load.action == "move"
            or is_local(self._source.selection.root),
            plan.time_micros,
        )
        return Staging(
            plan, batch, tables, columns, info, rejects_info, pieces, work, until, so_far
        )

    def _read_plan(self) -> ReadPlan:
        table = self._columns.schema_of(self._tables.destination)
        records = self._columns.records(self._tables.ledger)
        plan = self._source.plan(*self._columns.reading(table, records))
        awaited = self._columns.awaited(self._tables.destination)
        return replace(plan, policy=replace(plan.policy, awaited=awaited))

    def _read(self, staging: Staging) -> StagedRows | None:
        writer, read_plan = self._writer(staging), staging.work.plan
        results = rounds.stage(pack(staging.pieces, self._engine.cores), writer, read_plan)
        policy = read_plan.policy
        if (policy.new_fields == "add" or policy.awaited) and self._grew_for(results, policy):
            return None
        if self._columns.learn(result.computed for result in results):
            self._evolve_for_transform()
            return None
        if read_plan.policy.bad_rows == "fail":
            _refuse_bad_rows(results)
        added = self._added = {
            r.file: self._added[r.file] for r in results if r.file in self._added
        }
        return writer.staged(
            [
                replace(r, notes=(*r.notes, *added[r.file])) if r.file in added else r
                for r in results
            ]
        )

    def _writer(self, staging: Staging) -> Writer:
        tables = self._tables
        if (
            self._columns.is_plain
            and (rows := tables.destination.layout(staging.info))
            and (rejects := tables.rejects.layout(staging.rejects_info))
        ):
            return DirectWriter(self._engine, staging, rows, rejects)
        return self._engine.writer(staging)

    def _evolve_for_transform(self) -> None:
        table, records = self._tables.destination, self._columns.records(self._tables.ledger)
        grow(table, self._columns.planned(table.info().schema, records), "transform.python")

    def _grew_for(self, results: Sequence[FileResult], policy: Policy) -> bool:
        tables, columns = self._tables, self._columns
        info = tables.destination.info()
        schema = columns.schema_of(tables.destination)
        if columns.has_source_schema:
            schema = columns.source_schema(None, columns.records(tables.ledger))
        partitions = (field.name for field in info.partitions)
        wider = as_wanted_by(
            results,
            schema,
            self._settings.destination.format,
            partitions,
            tables.destination.widens,
            only=None if policy.new_fields == "add" else policy.awaited,
        )
        wanting = sorted((r for r in results if r.wanted), key=lambda r: r.file.modified_micros)
        for name in (change.name for change in differences(schema, wider) if change.old is None):
            first = next((r for r in wanting if r.wanted and r.wanted.path_to(name)), wanting[0])
            self._added.setdefault(first.file, []).append(Note(NoteKind.ADDED_FIELD, name))
        if not columns.has_source_schema:
            return grow(tables.destination, wider, "new files")
        if made := list(changes(schema, wider)):
            columns.remember(wider, tables.ledger)
            log.info("Changed the records' schema for new files: %s.", ", ".join(made))
        return bool(made)


def _refuse_bad_rows(results: Sequence[FileResult]) -> None:
    for result in results:
        if result.reason in (BAD_ROWS, ALL_ROWS_BAD):
            raise IcefeedError(
                f"{result.file.url} stops the job: {result.error}. Nothing of this batch was "
                "loaded. Correct or exclude the file, or change source.bad_rows."
            )
