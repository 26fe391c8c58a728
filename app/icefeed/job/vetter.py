"""Runs the config's SQL on a batch's records, and refuses those that cannot become rows."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import tzinfo
from functools import cached_property
from typing import TypeVar

from pyspark.sql import DataFrame

from icefeed.errors import IcefeedError
from icefeed.job.shaping import Shaping
from icefeed.schema.types import Struct
from icefeed.staging.positions import POSITION, Refusal
from icefeed.tables import vetting
from icefeed.tables.deletes import Keying
from icefeed.tables.frames import held, with_columns_of
from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure
from icefeed.tables.sql import ZONE_KEY, SqlSession, enclosed
from icefeed.tables.sql_errors import SqlErrors
from icefeed.tables.table import Limit
from icefeed.tables.transform import DELETES, columns_of

_T = TypeVar("_T")


class Refused(Exception):
    """The files must be read again, to reject these records with their text and line."""

    def __init__(self, refusals: list[Refusal]) -> None:
        self.refusals = refusals


def refuse(refusals: list[Refusal]) -> None:
    if refusals:
        raise Refused(refusals)


class Vetter:
    def __init__(self, shaping: Shaping, sql: SqlSession, zone: tzinfo) -> None:
        self._shaping = shaping
        self._settings = shaping.settings
        self._sql = sql
        self._zone = zone

    def transformed(self, records: DataFrame, schema: Struct, until: ExitStack) -> DataFrame:
        rows = self._shaping.rows(records, schema)
        if not (self._settings.transform or self._settings.destination.delete_when):
            return rows
        # A joined table may change and rand() will, but every count must be of the same rows.
        return self._computed(rows, lambda: held(rows, until))

    def typed(self, rows: DataFrame, table: Struct) -> DataFrame:
        """In the table's types, with a time that has no zone in that of the source."""
        sql = self._sql
        limits = list(vetting.schema_limits(columns_of(rows), table, self._settings))
        with sql.view(rows) as view:
            refuse(vetting.refusals(sql, f"{view} t", limits))
        with sql.setting({ZONE_KEY: str(self._zone)}):
            return vetting.in_table_types(rows, table)

    def check_limits(self, rows: DataFrame, table: Struct, limits: Sequence[Limit]) -> None:
        """Of a merge, only the values that a record has are known."""
        destination = self._settings.destination
        if destination.mode != "append":
            rows = rows.where(f"NOT {DELETES}") if destination.removes_rows else rows
            is_whole = not destination.partial and all(f.name in rows.columns for f in table.fields)
            limits = [one for one in limits if one.field or is_whole]
        if limits:
            with self._sql.view(with_columns_of(table, rows)) as view:
                refuse(vetting.refusals(self._sql, view, limits))

    def check_update_when(self, rows: DataFrame, target: str, keying: Keying) -> None:
        """Inside the merge, its error could only stop the job."""
        if when := self._settings.destination.update_when:
            with self._sql.view(rows) as view:
                answers = self._sql(f"""
                    SELECT {POSITION}, {enclosed(when)} AS answer FROM {view} `new`
                    JOIN {target} `old` ON {keying.same_key("`old`", "`new`")}
                    WHERE NOT {DELETES}""")
            self._computed(answers, lambda: answers.write.format("noop").mode("append").save())

    @cached_property
    def _errors(self) -> SqlErrors:
        transform, destination = self._settings.transform, self._settings.destination
        texts = (transform.where, transform.sql, destination.delete_when, destination.update_when)
        return SqlErrors(self._sql, "\n".join(filter(None, texts)), self._settings.keeps_text)

    def _computed(self, rows: DataFrame, compute: Callable[[], _T]) -> _T:
        errors = self._errors
        try:
            return compute()
        except JAVA_ERRORS as error:
            if (failure := JavaFailure(error)).is_passing:
                raise
        try:
            refuse(errors.refusals(rows))
        except JAVA_ERRORS as error:  # The plan itself fails, or cannot be taken apart.
            if JavaFailure(error).is_passing:
                raise
        raise IcefeedError(
            f"The config's SQL raised {errors.described(failure)}. No single record is at fault, "
            "and nothing of this batch was loaded. Correct the SQL."
        )
