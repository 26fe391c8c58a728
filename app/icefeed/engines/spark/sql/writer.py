"""Stages a batch whose rows pass through Spark: for SQL, a merge, or Spark's own writer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from pyspark.sql import DataFrame, SparkSession

from icefeed.engines.spark.frames import with_missing_columns
from icefeed.engines.spark.jvm import translating_errors
from icefeed.engines.spark.merging.merger import SparkMerger
from icefeed.engines.spark.reading import FrameReader
from icefeed.engines.spark.sql import table_checks
from icefeed.engines.spark.sql.replacing import replacing_merge
from icefeed.engines.spark.sql.row_checks import Breach, RowChecks, raise_if_refused
from icefeed.engines.spark.sql.transform import BROKEN_CHECKS, storable_columns
from icefeed.engines.spark.table import SparkTable
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Refused, Staging
from icefeed.feed.merging import needs_merge, stage_merge
from icefeed.feed.schema.opening import grow
from icefeed.formats.notes import Note, NoteKind
from icefeed.ledger.protocol import StagedRows
from icefeed.logs import counted
from icefeed.schema.causes import RejectCode
from icefeed.storage.files import SourceFile
from icefeed.tables.staged import Staged, StagedFiles
from icefeed.worker.positions import RefusedRows
from icefeed.worker.receipts import FileResult, TaskReceipt
from icefeed.worker.tasks import Task


class SqlWriter:
    """Reads a batch's files into frames, and stages those for the tables.

    The executors hand their rows to Spark, which holds them until its writer or MERGE takes them.
    """

    def __init__(self, spark: SparkSession, staging: Staging) -> None:
        self._staging = staging
        self._settings = staging.columns.settings
        self._table = cast(SparkTable, staging.tables.destination)
        self._reader = FrameReader(spark, staging.work, staging.cleanup)
        self._row_checks = RowChecks(staging.columns, self._table.sql, staging.work.plan.zone)
        self._notes: dict[SourceFile, list[Note]] = defaultdict(list)

    def run(self, tasks: Sequence[Task]) -> list[TaskReceipt]:
        return self._reader.run(tasks)

    def drop(self, receipt: TaskReceipt) -> None:
        self._reader.drop(receipt)

    def staged(self, results: list[FileResult]) -> StagedRows | None:
        staging = self._staging
        try:
            staged = self._stage_records(results)
        except Refused as refused:
            self._raise_if_all_fail(refused.refusals, results)
            staging.refused.extend(refused.refusals)
            return None
        if staged is None or not any(result.rows_rejected for result in results):
            return staged
        table = cast(SparkTable, staging.tables.rejects)
        rejects = table.stage_through_spark(self._reader.rejects(), staging.rejects_info)
        return replace(staged, side_tables={**staged.side_tables, table: rejects})

    def _stage_records(self, results: list[FileResult]) -> StagedRows | None:
        """Stages all but the rejects. Returns None if the table had to grow. May raise Refused."""
        staging = self._staging
        pieces = self._reader.pieces()
        is_keyed = self._settings.destination.is_keyed
        has_records = any(result.rows_loaded for result in results)
        if not (needs_merge(staging, results, pieces) if is_keyed else has_records):
            return StagedRows(results, self._stage_append(None, results), {})
        with translating_errors("run the config's SQL"):
            rows = self._to_table_rows(self._reader.records())
            if rows is None:
                return None
            results = self._count_filtered(results, rows)
        results = [
            replace(result, notes=(*result.notes, *self._notes[result.file])) for result in results
        ]
        if not is_keyed:
            return StagedRows(results, self._stage_append(rows, results), {})
        with translating_errors(f"merge into {self._table.name}"):
            merger = SparkMerger(staging, rows, self._reader, self._row_checks)
            return stage_merge(staging, merger, rows.columns, results, pieces)

    def _to_table_rows(self, records: DataFrame) -> DataFrame | None:
        """Returns the rows as the table takes them, or None if its schema had to grow for them.

        Raises Refused for the records that cannot become rows.
        """
        staging = self._staging
        row_checks = self._row_checks
        record_schema = staging.work.plan.row_schema
        table_schema = staging.info.schema
        if staging.work.conditions is None:
            rows = row_checks.run_transform(records, record_schema, staging.cleanup)
            self._handle_breaches(row_checks.breaches(rows))
            rows = rows.drop(BROKEN_CHECKS)
            wanted = staging.columns.schema_for_rows(storable_columns(rows), table_schema)
            has_grown = grow(self._table, wanted, "transform.sql")
            if has_grown:
                return None
            rows = row_checks.cast_to_table(rows, table_schema)
        elif self._settings.destination.is_keyed:
            rows = records
        else:
            rows = row_checks.drop_unfed(records, record_schema)
        if limits := self._table.limits():
            row_checks.check_limits(rows, table_schema, limits)
        return rows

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
        if self._staging.work.conditions:
            return results
        left = self._by_file(table_checks.surviving_records(self._table.sql, rows))
        return [
            replace(
                result,
                rows_loaded=left[result.file],
                rows_filtered=result.rows_filtered + result.rows_loaded - left[result.file],
            )
            for result in results
        ]

    def _stage_append(self, rows: DataFrame | None, results: Sequence[FileResult]) -> Staged:
        """Stages new rows, if there are any, and the removal of those that they replace."""
        table = self._table
        info = self._staging.info
        if rows is not None:
            rows = rows.drop(*(name for name in rows.columns if not info.schema.find(name)))
        if removed := self._staging.plan.removal.keys(results):
            return table.stage_merge(replacing_merge(table.sql, rows, info.schema, removed), info)
        if rows is None:
            return StagedFiles(info, [])
        return table.stage_through_spark(with_missing_columns(info.schema, rows), info)
