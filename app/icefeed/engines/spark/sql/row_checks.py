"""Runs the config's SQL on a batch's records, and refuses those that cannot become rows."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from datetime import tzinfo
from functools import cached_property
from typing import TypeVar

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import LongType

from icefeed.config.settings import CheckSettings
from icefeed.engines.spark.frames import materialize, with_missing_columns
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure
from icefeed.engines.spark.process import process_spark
from icefeed.engines.spark.sql import merges, table_checks
from icefeed.engines.spark.sql.deletes import MergeKey
from icefeed.engines.spark.sql.errors import SqlErrors
from icefeed.engines.spark.sql.session import ZONE_KEY, SqlSession, parenthesized
from icefeed.engines.spark.sql.transform import (
    BROKEN_CHECKS,
    IS_DELETE,
    Transform,
    storable_columns,
)
from icefeed.engines.spark.table import Limit
from icefeed.engines.spark.types import to_spark
from icefeed.engines.spark.versions import to_arrow
from icefeed.errors import IcefeedError
from icefeed.feed.schema.columns import Columns
from icefeed.schema.types import Struct
from icefeed.worker.positions import POSITION, RefusedRows

_T = TypeVar("_T")


class Refused(Exception):
    """The files must be read again, to reject these records with their text and line."""

    def __init__(self, refusals: list[RefusedRows]) -> None:
        self.refusals = refusals


def raise_if_refused(refusals: list[RefusedRows]) -> None:
    if refusals:
        raise Refused(refusals)


class RowChecks:
    """Each check raises Refused for the records that fail it."""

    def __init__(self, columns: Columns, sql: SqlSession, zone: tzinfo) -> None:
        self._columns = columns
        self._settings = columns.settings
        self._sql = sql
        self._zone = zone

    def planned(self, schema: Struct, table: Struct) -> Struct:
        """The table's schema with what the SQL adds for records of this schema."""
        none = self._sql.spark.createDataFrame([], to_spark(schema).add(POSITION, LongType()))
        rows = self.rows(none, schema)
        wanted = self._columns.fitting(storable_columns(rows), table)
        if condition := self._settings.destination.update_when:
            merges.check_update_when(self._sql, rows, wanted, condition)
        return wanted

    def rows(self, records: DataFrame, schema: Struct) -> DataFrame:
        return Transform(self._sql, self._settings, self._columns.carried).apply(
            self.filled(records, schema)
        )

    def filled(self, records: DataFrame, schema: Struct) -> DataFrame:
        unfed = set(records.columns) - {POSITION, *(f.name for f in self._columns.filled(schema))}
        return records.drop(*unfed) if unfed else records

    def transformed(self, records: DataFrame, schema: Struct, until: ExitStack) -> DataFrame:
        rows = self.rows(records, schema)
        if not (self._settings.transform.has_sql or self._settings.destination.delete_when):
            return rows
        # A joined table may change and rand() will, but every count must be of the same rows.
        if not self._settings.keeps_text:
            until.enter_context(process_spark.hiding_values_from_log())
        return self._computed(rows, lambda: materialize(rows, until))

    def breaches(self, rows: DataFrame) -> list[tuple[CheckSettings, RefusedRows]]:
        """The checks that some records break, in the config's order."""
        if not (checks := self._settings.transform.checks):
            return []
        broken = rows.selectExpr(POSITION, f"posexplode({BROKEN_CHECKS})").where("col").distinct()
        found, breaches = to_arrow(broken), []
        for index, (name, check) in enumerate(checks.items()):
            if len(positions := found.filter(pc.field("pos") == index)[POSITION]):
                reason = f"it breaks the check {name}"
                breaches.append(
                    (check, RefusedRows(None, reason, name, positions.to_numpy().tobytes()))
                )
        return breaches

    def typed(self, rows: DataFrame, table: Struct) -> DataFrame:
        """In the table's types, with a time that has no zone in that of the source."""
        sql = self._sql
        limits = list(table_checks.schema_limits(storable_columns(rows), table, self._settings))
        with sql.view(rows) as view:
            raise_if_refused(table_checks.find_refusals(sql, f"{view} t", limits))
        with sql.setting({ZONE_KEY: str(self._zone)}):
            return table_checks.in_table_types(rows, table)

    def check_limits(self, rows: DataFrame, table: Struct, limits: Sequence[Limit]) -> None:
        """Of a merge, only the values that a record has are known."""
        destination = self._settings.destination
        if destination.is_keyed:
            rows = rows.where(f"NOT {IS_DELETE}") if destination.removes_rows else rows
            is_whole = not destination.partial and all(f.name in rows.columns for f in table.fields)
            limits = [one for one in limits if one.field or is_whole]
        if limits:
            with self._sql.view(with_missing_columns(table, rows)) as view:
                raise_if_refused(table_checks.find_refusals(self._sql, view, limits))

    def check_update_when(self, rows: DataFrame, target: str, merge_key: MergeKey) -> None:
        """Inside the merge, its error could only stop the job."""
        if when := self._settings.destination.update_when:
            with self._sql.view(rows) as view:
                answers = self._sql(f"""
                    SELECT {POSITION}, {parenthesized(when)} AS answer FROM {view} `new`
                    JOIN {target} `old` ON {merge_key.same_key("`old`", "`new`")}
                    WHERE NOT {IS_DELETE}""")
            with (
                nullcontext()
                if self._settings.keeps_text
                else process_spark.hiding_values_from_log()
            ):
                self._computed(answers, answers.write.format("noop").mode("append").save)

    @cached_property
    def _errors(self) -> SqlErrors:
        transform, destination = self._settings.transform, self._settings.destination
        texts: tuple[str | None, ...] = (
            transform.where,
            transform.sql,
            destination.delete_when,
            destination.update_when,
        )
        texts += tuple(check.sql for check in transform.checks.values())
        return SqlErrors(self._sql, "\n".join(filter(None, texts)), self._settings.keeps_text)

    def _computed(self, rows: DataFrame, compute: Callable[[], _T]) -> _T:
        errors = self._errors
        try:
            return compute()
        except JAVA_ERRORS as error:
            if (failure := JavaFailure(error)).is_transient:
                raise
        try:
            raise_if_refused(errors.refusals(rows))
        except JAVA_ERRORS as error:  # The plan itself fails, or cannot be taken apart.
            if JavaFailure(error).is_transient:
                raise
        raise IcefeedError(
            f"The config's SQL raised {errors.describe(failure)}. No single record is at fault, "
            "and nothing of this batch was loaded. Correct the SQL."
        )
