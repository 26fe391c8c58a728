"""Runs the config's SQL on a batch's records, and refuses those that cannot become rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import tzinfo
from functools import cached_property
from typing import NamedTuple

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import LongType

from icefeed.config.settings import CheckSettings
from icefeed.engines.spark.erasing import without_erased
from icefeed.engines.spark.frames import materialize, with_missing_columns
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure
from icefeed.engines.spark.process import process_spark
from icefeed.engines.spark.sql import table_checks
from icefeed.engines.spark.sql.errors import SqlErrors
from icefeed.engines.spark.sql.session import ZONE_KEY, SqlSession
from icefeed.engines.spark.sql.transform import (
    BROKEN_CHECKS,
    Transform,
    check_update_when,
    storable_columns,
)
from icefeed.engines.spark.table import Limit
from icefeed.engines.spark.types import to_spark
from icefeed.engines.spark.versions import to_arrow
from icefeed.errors import IcefeedError
from icefeed.feed.engine import Refused
from icefeed.feed.schema.columns import Columns
from icefeed.schema.types import Struct
from icefeed.worker.positions import IS_DELETE, POSITION, RefusedRows


class Breach(NamedTuple):
    """A check of `transform.checks`, and the records that break it."""

    check: CheckSettings
    records: RefusedRows


def raise_if_refused(refusals: list[RefusedRows]) -> None:
    if refusals:
        raise Refused(refusals)


class RowChecks:
    """The steps from a batch's records to its table's rows. Each may raise Refused for some."""

    def __init__(self, columns: Columns, sql: SqlSession, zone: tzinfo) -> None:
        self._columns = columns
        self._settings = columns.settings
        self._sql = sql
        self._zone = zone

    def planned_schema(self, schema: Struct, table: Struct) -> Struct:
        """Returns the table's schema with what the SQL adds for records of this schema."""
        empty = self._sql.spark.createDataFrame([], to_spark(schema).add(POSITION, LongType()))
        rows = self._new_transform().apply(self.drop_unfed(empty, schema))
        wanted = self._columns.schema_for_rows(storable_columns(rows), table)
        if condition := self._settings.destination.update_when:
            check_update_when(self._sql, rows, wanted, condition)
        return wanted

    def drop_unfed(self, records: DataFrame, schema: Struct) -> DataFrame:
        """Drops the table's columns that the files do not fill, which an update must not touch."""
        filled = {field.name for field in self._columns.filled(schema)}
        unfed = set(records.columns) - filled - {POSITION}
        return records.drop(*unfed) if unfed else records

    def run_transform(self, records: DataFrame, schema: Struct, until: ExitStack) -> DataFrame:
        """Runs the config's SQL once, and keeps its result until `until` closes."""
        transform = self._new_transform()
        rows = transform.apply(self.drop_unfed(records, schema))
        if not (self._settings.transform.has_sql or self._settings.destination.delete_when):
            return rows
        # A joined table may change and rand() will, but every count must be of the same rows.
        rows = self.compute(rows, until)
        rows = without_erased(rows, self._columns.erased(), self._settings.destination)
        for seen, limits in transform.undecided.values():
            with self._sql.view(seen) as view:
                raise_if_refused(table_checks.find_refusals(self._sql, view, limits))
        return rows

    def breaches(self, rows: DataFrame) -> list[Breach]:
        """Returns the checks that some records break, in the config's order."""
        checks = self._settings.transform.checks
        if not checks:
            return []
        flags = rows.selectExpr(POSITION, f"posexplode({BROKEN_CHECKS})")
        broken = to_arrow(flags.where("col").distinct())
        breaches = []
        for index, (name, check) in enumerate(checks.items()):
            positions = broken.filter(pc.field("pos") == index)[POSITION]
            if len(positions):
                reason = f"it breaks the check {name}"
                records = RefusedRows(None, reason, name, positions.to_numpy().tobytes())
                breaches.append(Breach(check, records))
        return breaches

    def cast_to_table(self, rows: DataFrame, table: Struct) -> DataFrame:
        """Casts the rows to the table's types, and refuses those that do not fit.

        A time without a zone is taken to be in the source's.
        """
        sql = self._sql
        limits = list(table_checks.schema_limits(storable_columns(rows), table, self._settings))
        with sql.view(rows) as view:
            raise_if_refused(table_checks.find_refusals(sql, f"{view} t", limits))
        with sql.setting({ZONE_KEY: str(self._zone)}):
            return table_checks.in_table_types(rows, table)

    def check_limits(self, rows: DataFrame, table: Struct, limits: Sequence[Limit]) -> None:
        """Refuses the rows that the table cannot store.

        In a merge only the values that a record has are known, so a limit on the whole row is
        checked only if the records have all columns.
        """
        destination = self._settings.destination
        if destination.is_keyed:
            if destination.removes_rows:
                rows = rows.where(f"NOT {IS_DELETE}")
            has_all_columns = all(field.name in rows.columns for field in table.fields)
            if destination.partial or not has_all_columns:
                limits = [limit for limit in limits if limit.field]
        if limits:
            with self._sql.view(with_missing_columns(table, rows)) as view:
                raise_if_refused(table_checks.find_refusals(self._sql, view, limits))

    def compute(self, rows: DataFrame, until: ExitStack) -> DataFrame:
        """Materializes a frame with the config's SQL. If that raises, refuses those at fault."""
        if not self._settings.keeps_text:
            until.enter_context(process_spark.hiding_values_from_log())
        try:
            return materialize(rows, until)
        except JAVA_ERRORS as error:
            failure = JavaFailure(error)
            if failure.is_transient:
                raise
        try:
            raise_if_refused(self._errors.find_refusals(rows))
        except JAVA_ERRORS as error:  # The plan itself fails, or cannot be taken apart.
            if JavaFailure(error).is_transient:
                raise
        raise IcefeedError(
            f"The config's SQL raised {self._errors.describe(failure)}. No single record is at "
            "fault, and nothing of this batch was loaded. Correct the SQL."
        )

    def _new_transform(self) -> Transform:
        return Transform(self._sql, self._settings, self._columns.carried)

    @cached_property
    def _errors(self) -> SqlErrors:
        transform, destination = self._settings.transform, self._settings.destination
        texts = [transform.where, transform.sql, destination.delete_when, destination.update_when]
        texts += [check.sql for check in transform.checks.values()]
        config_sql = "\n".join(text for text in texts if text)
        return SqlErrors(self._sql, config_sql, keeps_text=self._settings.keeps_text)
