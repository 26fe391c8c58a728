"""Stages a batch whose rows pass through Spark: for SQL, a merge, or Spark's own writer."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import col
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.engines.spark.frames import materialize, with_missing_columns, with_size_estimate
from icefeed.engines.spark.jvm import translating_errors
from icefeed.engines.spark.sql import deletes, merges, table_checks
from icefeed.engines.spark.sql.deletes import MergeKey
from icefeed.engines.spark.sql.overtaken import RetriedPieces, overtaken_records
from icefeed.engines.spark.sql.row_checks import Breach, RowChecks, raise_if_refused
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import BROKEN_CHECKS, storable_columns
from icefeed.engines.spark.table import Merge, SparkTable
from icefeed.engines.spark.tasks import spark_batches, spark_schema
from icefeed.engines.spark.types import to_spark
from icefeed.engines.spark.workers import translating_task_failures
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Refused, Staging
from icefeed.feed.schema.opening import grow
from icefeed.formats.notes import Note, NoteKind
from icefeed.ledger.entries import REBUILD
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.tables import deletes_schema
from icefeed.logs import counted
from icefeed.schema.causes import RejectCode
from icefeed.schema.growth import grown
from icefeed.storage.files import SourceFile
from icefeed.tables.marker import generation_suffix
from icefeed.tables.staged import Staged, StagedFiles
from icefeed.tables.table import Table
from icefeed.worker import rounds
from icefeed.worker.positions import POSITION, RefusedRows
from icefeed.worker.receipts import FileResult, Outcome, PieceReceipt, TaskReceipt
from icefeed.worker.tasks import Task

# Spark estimates the rows' size as their share of the frame's width, which includes the rejects'
# columns. So the frame's size is overstated by this factor.
_SIZE_MARGIN = 8


class SqlWriter:
    """Reads a batch's files into frames, and stages those for the tables.

    The executors hand their rows to Spark, which holds them until its writer or MERGE takes them.
    """

    def __init__(self, spark: SparkSession, staging: Staging) -> None:
        self._spark = spark
        self._staging = staging
        self._settings = staging.columns.settings
        self._table = cast(SparkTable, staging.tables.destination)
        self._suffix = generation_suffix(self._table.properties())
        self._notes: dict[SourceFile, list[Note]] = defaultdict(list)
        self._frames: list[DataFrame] = []
        self._receipts: dict[str, TaskReceipt] = {}

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        work = self._staging.work

        def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for index in batch["id"].to_pylist():
                    yield from spark_batches(tasks[index], work)

        schema = from_arrow_schema(spark_schema(work), prefer_timestamp_ntz=True)
        with translating_task_failures():
            indexes = self._spark.range(len(tasks), numPartitions=len(tasks))
            output = indexes.mapInArrow(read, schema)  # type: ignore[arg-type]
            frame = materialize(output, self._staging.cleanup)
            pickled = frame.select("receipt").where(col("receipt").isNotNull()).collect()
        receipts = [pickle.loads(row.receipt) for row in pickled]
        size_bytes = _SIZE_MARGIN * sum(receipt.handed_bytes for receipt in receipts)
        self._frames.append(with_size_estimate(frame, size_bytes))
        self._receipts |= {receipt.task_id: receipt for receipt in receipts}
        return receipts

    def drop(self, receipt: TaskReceipt) -> None:
        self._receipts.pop(receipt.task_id, None)

    def staged(self, results: list[FileResult]) -> StagedRows | None:
        staging = self._staging
        side_tables: dict[Table, Staged] = {}
        rows = self._records()
        if rows is not None:
            try:
                with translating_errors("run the config's SQL"):
                    rows = self._to_table_rows(rows)
                    if rows is None:
                        return None
                    results = self._count_filtered(results, rows)
            except Refused as refused:
                self._raise_if_all_fail(refused.refusals, results)
                staging.refused.extend(refused.refusals)
                return None
            side_tables |= self._stage_deletes(rows)
        staged = self._stage_rows(rows, results)
        results = [
            replace(result, notes=(*result.notes, *self._notes[result.file])) for result in results
        ]
        rejects = self._rejects()
        if rejects is not None:
            table = cast(SparkTable, staging.tables.rejects)
            side_tables[table] = table.stage_through_spark(rejects, staging.rejects_info)
        return StagedRows(results, staged, side_tables)

    def _records(self) -> DataFrame | None:
        """Returns the records that the tasks have read, with their positions, or None for none."""
        has_records = any(piece.rows_loaded for piece in self._pieces())
        # Even an empty snapshot is merged, since it deletes every key.
        if has_records or (self._frames and self._staging.plan.is_snapshot):
            return self._output("rows").select("rows.*", POSITION)
        return None

    def _rejects(self) -> DataFrame | None:
        if any(piece.rows_rejected for piece in self._pieces()):
            return self._output("rejects").select("rejects.*")
        return None

    def _pieces(self) -> list[PieceReceipt]:
        pieces = (piece for receipt in self._receipts.values() for piece in receipt.pieces)
        return [piece for piece in pieces if piece.has_output]

    def _output(self, column: str) -> DataFrame:
        """Returns the lines that fill this column, from the tasks that have not been dropped."""
        frame = reduce(lambda left, right: left.union(right), self._frames)
        return frame.where(col(column).isNotNull() & col("task").isin(*self._receipts))

    def _to_table_rows(self, records: DataFrame) -> DataFrame | None:
        """Returns the rows as the table takes them, or None if its schema had to grow for them.

        Raises Refused for the records that cannot become rows.
        """
        staging = self._staging
        table = self._table
        record_schema = staging.work.plan.row_schema
        table_schema = staging.info.schema
        row_checks = RowChecks(staging.columns, table.sql, staging.work.plan.zone)
        if staging.columns.is_plain:
            rows = row_checks.drop_unfed(records, record_schema)
        else:
            rows = row_checks.run_transform(records, record_schema, staging.cleanup)
            self._handle_breaches(row_checks.breaches(rows))
            rows = rows.drop(BROKEN_CHECKS)
            wanted = staging.columns.schema_for_rows(storable_columns(rows), table_schema)
            has_grown = grow(table, wanted, "transform.sql")
            if has_grown:
                return None
            rows = row_checks.cast_to_table(rows, table_schema)
        if limits := table.limits():
            row_checks.check_limits(rows, table_schema, limits)
        if self._settings.destination.mode in ("upsert", "insert_missing"):
            row_checks.check_update_when(rows, table.sql_name, self._merge_key)
            self._refuse_overtaken(rows)
        self._refuse_changes_without_row(rows)
        return rows

    @property
    def _merge_key(self) -> MergeKey:
        return MergeKey.of(self._staging.info.schema, self._settings.destination)

    def _handle_breaches(self, breaches: list[Breach]) -> None:
        """Stops the job, refuses the records or notes their number, as each broken check asks."""
        pieces = self._staging.pieces
        for check, records in breaches:
            if check.otherwise == "fail":
                first_file = pieces[min(records.by_rank())].file
                raise IcefeedError(
                    f"{first_file.url} stops the job: a row breaks the check {records.code}. "
                    "Nothing of this batch was loaded. Correct or exclude the file, or change the "
                    "check."
                )
        # A record gets the reason of its last refusal, so the config's first check goes last.
        raise_if_refused(
            [records for check, records in reversed(breaches) if check.otherwise == "reject"]
        )
        for _, records in breaches:
            for file, count in self._by_file(records.by_rank()).items():
                note = Note(NoteKind.BROKEN_CHECK, counted(count, "row"), check=records.code)
                self._notes[file].append(note)

    def _by_file(self, counts_by_rank: Mapping[int, int]) -> Counter[SourceFile]:
        """Adds up the counts of each file's pieces."""
        counts = Counter[SourceFile]()
        for rank, count in counts_by_rank.items():
            counts[self._staging.pieces[rank].file] += count
        return counts

    def _refuse_overtaken(self, rows: DataFrame) -> None:
        """Refuses the records that the merge would drop, although their values are nowhere else."""
        table = self._table
        plan = self._staging.plan
        pieces = self._staging.pieces
        oldest = deletes.oldest_micros(self._settings.destination)
        retried = RetriedPieces(
            files=[piece.rank for piece in pieces if piece.file in plan.retried],
            rejects=[piece.rank for piece in pieces if piece.stored],
            old_rejects=[
                piece.rank
                for piece in pieces
                if any(rejects.rejected_micros < oldest for rejects in piece.stored)
            ],
            unordered_micros=plan.unordered_micros,
        )
        deleted = self._remembered_deletes()
        raise_if_refused(
            overtaken_records(
                table.sql, rows, table.sql_name, deleted, self._merge_key, self._settings, retried
            )
        )

    def _refuse_changes_without_row(self, rows: DataFrame) -> None:
        """Refuses the change events that need values of a row which the table lacks."""
        table = self._table
        settings = self._settings
        if settings.source.changes and settings.destination.soft_delete:
            deleted = self._remembered_deletes()
            raise_if_refused(
                merges.soft_deletes_without_row(table.sql, rows, table, settings, deleted)
            )
        if settings.source.changes == "debezium":
            deleted = self._remembered_deletes()
            raise_if_refused(
                merges.events_without_stored_values(table.sql, rows, table, settings, deleted)
            )

    def _raise_if_all_fail(
        self, refusals: Sequence[RefusedRows], results: Sequence[FileResult]
    ) -> None:
        """Stops the job if the SQL raises one error on every record: then the SQL is at fault.

        Retried records do not show that, and neither does a lone record once others have loaded.
        """
        record_count = sum(result.rows_loaded for result in results)
        record_count += sum(map(len, self._staging.refused))
        if self._staging.plan.retried or (record_count == 1 and self._table.has_rows()):
            return
        for refusal in refusals:
            if refusal.code == RejectCode.SQL_ERROR and len(refusal) == record_count:
                first = next(result.file.url for result in results if result.rows_loaded)
                raise IcefeedError(
                    f"On every record of the batch, from {first} on, {refusal.reason}. Nothing "
                    "of it was loaded. Correct the SQL, or exclude the files."
                )

    def _count_filtered(self, results: list[FileResult], rows: DataFrame) -> list[FileResult]:
        """Returns the results with the records that the SQL has left out counted as filtered."""
        if not self._settings.transform.has_sql:
            return results
        left = self._by_file(table_checks.surviving_records(self._table.sql, rows))
        return [
            replace(
                result,
                rows_loaded=left[result.file],
                rows_filtered=result.rows_loaded - left[result.file],
            )
            for result in results
        ]

    def _remembered_deletes(self) -> str | None:
        """Returns the query for the remembered deletes, if the merge has any use for them.

        Their table first gets the columns that the keys need.
        """
        table = self._staging.tables.deletes
        destination = self._settings.destination
        if not (table and destination.remembers_keys and destination.order_by):
            return None
        wanted = deletes_schema(self._staging.info.schema, destination, self._suffix)
        grow(table, grown(table.info().schema, wanted), "the keys")
        batch = self._staging.batch
        if self._staging.plan.action == REBUILD:
            batch += 1  # Its steps are one batch, and each must know the deletes of those before.
        return deletes.remembered_query(
            cast(SparkTable, table),
            self._merge_key,
            destination,
            job=self._settings.job,
            batch=batch,
            suffix=self._suffix,
        )

    def _stage_deletes(self, rows: DataFrame) -> dict[Table, Staged]:
        """Stages what `<table>_deletes` is to remember of these rows, if anything."""
        if not self._remembered_deletes():
            return {}
        table = cast(SparkTable, self._staging.tables.deletes)
        with translating_errors(f"write to {table.name}"):
            info = table.info()
            new_rows = deletes.rows_to_remember(
                table.sql,
                rows,
                self._merge_key,
                self._settings.destination,
                job=self._settings.job,
                batch=self._staging.batch,
                suffix=self._suffix,
            )
            if new_rows.isEmpty():
                return {}
            new_rows = with_missing_columns(info.schema, new_rows).to(to_spark(info.schema))
        return {table: table.stage_through_spark(new_rows, info)}

    def _stage_rows(self, rows: DataFrame | None, results: Sequence[FileResult]) -> Staged:
        """Stages the destination's change: a merge by keys, a replacement of rows or an append."""
        table = self._table
        info = self._staging.info
        removed = self._staging.plan.removal.keys(results)
        if rows is not None:
            if self._settings.destination.is_keyed:
                return table.stage_merge(self._merge_by_keys(rows, results), info)
            rows = rows.drop(*(name for name in rows.columns if not info.schema.find(name)))
        if removed:
            merge = merges.replacing_merge(table.sql, rows, info.schema, removed)
            return table.stage_merge(merge, info)
        if rows is None:
            return StagedFiles(info, [])
        return table.stage_through_spark(with_missing_columns(info.schema, rows), info)

    def _merge_by_keys(self, rows: DataFrame, results: Sequence[FileResult]) -> Merge:
        snapshot = self._snapshot_delivery(rows, results)
        is_history = self._settings.destination.mode == "history"
        return merges.merge_by_keys(
            self._table.sql,
            rows,
            self._staging.info.schema,
            self._settings,
            deleted=self._remembered_deletes(),
            snapshot=snapshot,
            from_path=self._path_fields() if is_history else set(),
        )

    def _path_fields(self) -> set[str]:
        """Returns the fields that the paths of the loaded files, or of their members, fill."""
        loaded = (piece for piece in self._pieces() if piece.rows_loaded)
        return {name for piece in loaded for name in piece.findings.path_fields}

    def _snapshot_delivery(
        self, rows: DataFrame, results: Sequence[FileResult]
    ) -> merges.SnapshotDelivery | None:
        """Returns the keys that a snapshot has, or None if no missing key is to be deleted.

        A key whose record was rejected is not missing. If such a key cannot be read, no key counts
        as missing, and the file gets a note.
        """
        plan = self._staging.plan
        if not (plan.is_snapshot and plan.time_micros):
            return None
        key_names = [key.name for key in self._merge_key.keys]
        keys = rows.select(*map(quoted, key_names))
        with_rejects = {result.file for result in results if result.rows_rejected}
        if with_rejects:
            all_keys = self._read_keys(with_rejects, key_names)
            if all_keys is None:
                note = Note(NoteKind.KEPT_MISSING_KEYS, "a rejected record may have one of them")
                for file in with_rejects:
                    self._notes[file].append(note)
                return None
            keys = keys.union(all_keys)
        return merges.SnapshotDelivery(keys, plan.time_micros)

    def _read_keys(self, files: set[SourceFile], key_names: list[str]) -> DataFrame | None:
        """Reads the files again for their keys alone. Returns None unless every key can be read."""
        staging = self._staging
        transform = self._settings.transform
        if transform.sql or transform.python:  # It may compute the keys.
            return None
        plan = staging.work.plan.for_keys(key_names)
        work = replace(staging.work, plan=plan, refusals=())
        reader = SqlWriter(self._spark, replace(staging, work=work))
        tasks = [Task((piece,)) for piece in staging.pieces if piece.file in files]
        results = rounds.stage(tasks, reader, plan)
        if any(result.outcome != Outcome.LOADED or result.rows_rejected for result in results):
            return None
        records = reader._records()
        return None if records is None else records.select(*map(quoted, key_names))
