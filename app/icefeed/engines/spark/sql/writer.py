"""Stages a batch whose rows pass through Spark: for SQL, a merge, or Spark's own writer."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import col
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.engines.spark.frames import materialize, with_missing_columns, with_size_estimate
from icefeed.engines.spark.jvm import translated
from icefeed.engines.spark.sql import deletes, merges, table_checks
from icefeed.engines.spark.sql.deletes import MergeKey
from icefeed.engines.spark.sql.overtaken import RetriedPieces, overtaken_records
from icefeed.engines.spark.sql.row_checks import Refused, RowChecks, raise_if_refused
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import BROKEN_CHECKS, storable_columns
from icefeed.engines.spark.table import SparkTable
from icefeed.engines.spark.tasks import spark_batches, spark_schema
from icefeed.engines.spark.types import to_spark
from icefeed.engines.spark.workers import translating_task_failures
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Staging
from icefeed.feed.schema.opening import grow
from icefeed.formats.notes import Note, NoteKind
from icefeed.ledger.entries import REBUILD
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.tables import deletes_schema
from icefeed.logs import counted
from icefeed.schema.growth import grown
from icefeed.schema.text import Code
from icefeed.storage.files import SourceFile
from icefeed.tables.marker import generation_suffix
from icefeed.tables.staged import Staged, StagedFiles
from icefeed.tables.table import Table
from icefeed.worker import rounds
from icefeed.worker.positions import POSITION, RefusedRows
from icefeed.worker.receipts import (
    FileResult,
    Outcome,
    PieceReceipt,
    TaskReceipt,
)
from icefeed.worker.tasks import Task

# Spark takes the rows for only their share of the frame's width, the rejects' columns included.
_SIZE_MARGIN = 8


class SqlWriter:
    """Executors hand their rows to Spark, which holds them until its own writer takes them."""

    def __init__(self, spark: SparkSession, staging: Staging) -> None:
        self._spark = spark
        self._staging = staging
        self._settings = staging.columns.settings
        self._table = cast(SparkTable, staging.tables.destination)
        self._whose = self._settings.job, staging.batch
        self._suffix = generation_suffix(self._table.properties())
        self._notes: dict[SourceFile, list[Note]] = defaultdict(list)
        self._frames: list[DataFrame] = []
        self._receipts: dict[str, TaskReceipt] = {}

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        work = self._staging.work

        def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for index in (index for batch in batches for index in batch["id"].to_pylist()):
                yield from spark_batches(tasks[index], work)

        schema = from_arrow_schema(spark_schema(work), prefer_timestamp_ntz=True)
        with translating_task_failures():
            indexes = self._spark.range(0, len(tasks), 1, len(tasks))
            frame = materialize(indexes.mapInArrow(read, schema), self._staging.until)  # type: ignore[arg-type]
            found = frame.select("receipt").where(col("receipt").isNotNull()).collect()
        receipts = [pickle.loads(row.receipt) for row in found]
        self._frames.append(
            with_size_estimate(frame, _SIZE_MARGIN * sum(r.handed_bytes for r in receipts))
        )
        self._receipts |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt: TaskReceipt) -> None:
        self._receipts.pop(receipt.task_id, None)

    def staged(self, results: list[FileResult]) -> StagedRows | None:
        staging = self._staging
        beside: dict[Table, Staged] = {}
        if (rows := self._rows()) is not None:
            try:
                with translated("run the config's SQL"):
                    if (rows := self._vetted(rows)) is None:
                        return None
                    results = self._less_filtered(results, rows)
            except Refused as refused:
                self._check_not_all_raise(refused.refusals, results)
                staging.refused.extend(refused.refusals)
                return None
            beside |= self._staged_deletes(rows)
        staged = self._written(rows, results)
        results = [replace(r, notes=(*r.notes, *self._notes[r.file])) for r in results]
        if (rejects := self._rejects()) is not None:
            table = cast(SparkTable, staging.tables.rejects)
            beside[table] = table.stage_through_spark(rejects, staging.rejects_info)
        return StagedRows(results, staged, beside)

    def _rows(self) -> DataFrame | None:
        """With their positions."""
        has_any = any(piece.rows_loaded for piece in self._pieces())
        has_any |= bool(self._frames and self._staging.plan.is_snapshot)  # It may delete all.
        return self._only("rows").select("rows.*", POSITION) if has_any else None

    def _rejects(self) -> DataFrame | None:
        has_any = any(piece.rows_rejected for piece in self._pieces())
        return self._only("rejects").select("rejects.*") if has_any else None

    def _pieces(self) -> list[PieceReceipt]:
        return [p for receipt in self._receipts.values() for p in receipt.pieces if p.has_output]

    def _only(self, kind: str) -> DataFrame:
        frame = reduce(lambda left, right: left.union(right), self._frames)
        return frame.where(col(kind).isNotNull() & col("task").isin(*self._receipts))

    def _vetted(self, records: DataFrame) -> DataFrame | None:
        """The rows as the table takes them, or None if it had to grow. May raise Refused."""
        staging, table, destination = self._staging, self._table, self._settings.destination
        schema, stored = staging.work.plan.row_schema, staging.info.schema
        row_checks = RowChecks(staging.columns, table.sql, staging.work.plan.zone)
        if staging.columns.is_plain:
            rows = row_checks.filled(records, schema)
        else:
            rows = row_checks.transformed(records, schema, staging.until)
            rows = self._checked(row_checks, rows)
            if grow(
                table, staging.columns.fitting(storable_columns(rows), stored), "transform.sql"
            ):
                return None
            rows = row_checks.typed(rows, stored)
        if limits := table.limits():
            row_checks.check_limits(rows, stored, limits)
        if destination.mode in ("upsert", "insert_missing"):
            merge_key, pieces = MergeKey.of(stored, destination), staging.pieces
            row_checks.check_update_when(rows, table.sql_name, merge_key)
            oldest = deletes.oldest_micros(destination)
            retried = RetriedPieces(
                [piece.rank for piece in pieces if piece.file in staging.plan.retried],
                [piece.rank for piece in pieces if piece.stored],
                [p.rank for p in pieces if any(one.rejected_micros < oldest for one in p.stored)],
                staging.plan.unordered_micros,
            )
            raise_if_refused(
                overtaken_records(
                    table.sql,
                    rows,
                    table.sql_name,
                    self._deleted(),
                    merge_key,
                    self._settings,
                    retried,
                )
            )
        if self._settings.source.changes and destination.soft_delete:
            raise_if_refused(
                merges.soft_deletes_without_row(
                    table.sql, rows, table, self._settings, self._deleted()
                )
            )
        if self._settings.source.changes == "debezium":
            raise_if_refused(
                merges.events_without_stored_values(
                    table.sql, rows, table, self._settings, self._deleted()
                )
            )
        return rows

    def _checked(self, row_checks: RowChecks, rows: DataFrame) -> DataFrame:
        breaches, pieces = row_checks.breaches(rows), self._staging.pieces
        for check, some in breaches:
            if check.otherwise == "fail":
                raise IcefeedError(
                    f"{pieces[min(some.by_rank())].file.url} stops the job: a row breaks the check "
                    f"{some.code}. Nothing of this batch was loaded. Correct or exclude the file, "
                    "or change the check."
                )
        # Of two that refuse a record, the last gives the reason.
        raise_if_refused(
            [some for check, some in reversed(breaches) if check.otherwise == "reject"]
        )
        for _, some in breaches:
            by_file = Counter[SourceFile]()
            for rank, count in some.by_rank().items():
                by_file[pieces[rank].file] += count
            for file, count in by_file.items():
                self._notes[file].append(
                    Note(NoteKind.BROKEN_CHECK, counted(count, "row"), check=some.code)
                )
        return rows.drop(BROKEN_CHECKS)

    def _snapshot(
        self, rows: DataFrame, results: Sequence[FileResult]
    ) -> merges.SnapshotDelivery | None:
        """A key whose record was rejected is not missing. If it cannot be read, none counts so."""
        staging, transform = self._staging, self._settings.transform
        if not (staging.plan.is_snapshot and (micros := staging.plan.time_micros)):
            return None
        keys = [
            key.name for key in MergeKey.of(staging.info.schema, self._settings.destination).keys
        ]
        present = rows.select(*map(quoted, keys))
        if not (files := {result.file for result in results if result.rows_rejected}):
            return merges.SnapshotDelivery(present, micros)
        if not (transform.sql or transform.python):
            plan = staging.work.plan.for_keys(keys)
            again = SqlWriter(
                self._spark, replace(staging, work=replace(staging.work, plan=plan, refusals=()))
            )
            tasks = [Task((p,)) for p in staging.pieces if p.file in files]
            read = rounds.stage(tasks, again, plan)
            is_whole = all(r.outcome == Outcome.LOADED and not r.rows_rejected for r in read)
            if is_whole and (records := again._rows()) is not None:
                return merges.SnapshotDelivery(
                    present.union(records.select(*map(quoted, keys))), micros
                )
        for file in files:
            self._notes[file].append(
                Note(NoteKind.KEPT_MISSING_KEYS, "a rejected record may have one of them")
            )
        return None

    def _check_not_all_raise(
        self, new: Sequence[RefusedRows], results: Sequence[FileResult]
    ) -> None:
        """Then the SQL is at fault. A lone record does not show it, once others have loaded."""
        records = sum(result.rows_loaded for result in results) + sum(
            map(len, self._staging.refused)
        )
        is_excused = self._staging.plan.retried or (records == 1 and self._table.has_rows())
        for refusal in () if is_excused else new:
            if refusal.code == Code.SQL_ERROR and len(refusal) == records:
                first = next(result.file.url for result in results if result.rows_loaded)
                raise IcefeedError(
                    f"On every record of the batch, from {first} on, {refusal.reason}. Nothing "
                    "of it was loaded. Correct the SQL, or exclude the files."
                )

    def _deleted(self) -> str | None:
        """The query for the deletes that are remembered, if the upsert has any use for them."""
        table, destination = self._staging.tables.deletes, self._settings.destination
        if not (table and destination.remembers_keys and destination.order_by):
            return None
        stored = self._staging.info.schema
        wanted = deletes_schema(stored, destination, self._suffix)
        grow(table, grown(table.info().schema, wanted), "the keys")
        job, batch = self._whose
        if self._staging.plan.action == REBUILD:
            batch += 1  # Its steps are one batch, and each must know the deletes of those before.
        merge_key = MergeKey.of(stored, destination)
        return deletes.remembered_query(
            cast(SparkTable, table), merge_key, destination, job, batch, self._suffix
        )

    def _staged_deletes(self, rows: DataFrame) -> dict[Table, Staged]:
        if not self._deleted():
            return {}
        table = cast(SparkTable, self._staging.tables.deletes)
        with translated(f"write to {table.name}"):
            merge_key, own = (
                MergeKey.of(self._staging.info.schema, self._settings.destination),
                table.info(),
            )
            found = deletes.rows_to_remember(
                table.sql, rows, merge_key, self._settings.destination, *self._whose, self._suffix
            )
            if found.isEmpty():
                return {}
            found = with_missing_columns(own.schema, found).to(to_spark(own.schema))
        return {table: table.stage_through_spark(found, own)}

    def _less_filtered(self, results: list[FileResult], rows: DataFrame) -> list[FileResult]:
        if not self._settings.transform.has_sql:
            return results
        left = Counter[SourceFile]()
        for rank, count in table_checks.surviving_records(self._table.sql, rows).items():
            left[self._staging.pieces[rank].file] += count
        return [
            replace(r, rows_loaded=left[r.file], rows_filtered=r.rows_loaded - left[r.file])
            for r in results
        ]

    def _from_path(self) -> set[str]:
        """Returns the fields that the paths of the loaded files, or of their members, fill."""
        loaded = (piece for piece in self._pieces() if piece.rows_loaded)
        return {name for piece in loaded for name in piece.found.path_fields}

    def _written(self, rows: DataFrame | None, results: Sequence[FileResult]) -> Staged:
        table, info, destination = self._table, self._staging.info, self._settings.destination
        removed = self._staging.plan.removal.keys(results)
        if rows is not None and destination.is_keyed:
            snapshot = self._snapshot(rows, results)
            from_path = self._from_path() if destination.mode == "history" else set()
            merge = merges.merge_by_keys(
                table.sql, rows, info.schema, self._settings, self._deleted(), snapshot, from_path
            )
            return table.stage_merge(merge, info)
        if rows is not None:
            rows = rows.drop(*(name for name in rows.columns if not info.schema.find(name)))
        if removed:
            return table.stage_merge(
                merges.replacing_merge(table.sql, rows, info.schema, removed), info
            )
        if rows is None:
            return StagedFiles(info, [])
        return table.stage_through_spark(with_missing_columns(info.schema, rows), info)
