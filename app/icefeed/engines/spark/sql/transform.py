"""A batch's records through `transform` and `delete_when`. Nothing is computed here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pyspark.sql import DataFrame

from icefeed.config.settings import Settings
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, translated
from icefeed.engines.spark.sql.origin import ORIGIN, Untraceable, with_origin
from icefeed.engines.spark.sql.session import SqlSession, parenthesized, quoted
from icefeed.engines.spark.types import UnknownType, from_spark
from icefeed.errors import ConfigError
from icefeed.schema.own_columns import CHANGE_OP, OF_CHANGES, SOURCE_MODIFIED_AT
from icefeed.schema.types import Struct, folded
from icefeed.worker.positions import POSITION

IS_DELETE = "_icefeed_deletes"
BROKEN_CHECKS = "_icefeed_breaks"
"""For each check, whether the row breaks it."""

# A query's * does not see these.
_HIDDEN = (POSITION, IS_DELETE, SOURCE_MODIFIED_AT.name, *OF_CHANGES)
_DELETE_KEY = "destination.delete_when"


class Transform:
    """Applies `where`, then `sql`, `delete_when` and the checks."""

    def __init__(self, sql: SqlSession, settings: Settings, carried: Sequence[str]) -> None:
        """`carried` are icefeed's own columns, which pass whatever the query selects."""
        self._sql = sql
        self._where, self._query = settings.transform.where, settings.transform.sql
        self._delete_when = settings.destination.delete_when
        self._checks = settings.transform.checks
        self._carried = carried

    def apply(self, records: DataFrame) -> DataFrame:
        """`records` have POSITION. So has the result, with DELETES, BREAKS. Raises ConfigError."""
        rows, flags = self._transformed(records), []
        for name, check in self._checks.items():
            with checking_user_sql(f"transform.checks.{name}"):
                self._sql.parser.parseExpression(check.sql)
                self._sql.select(rows, "*", f"WHERE {parenthesized(check.sql)}", "batch")
            flags.append(f"IF({IS_DELETE}, false, {parenthesized(check.sql)} IS FALSE)")
        if not flags:
            return rows
        with checking_user_sql("transform.checks"):
            return self._sql.select(
                rows, f"*, array({', '.join(flags)}) AS {BROKEN_CHECKS}", alias="batch"
            )

    def _transformed(self, records: DataFrame) -> DataFrame:
        sql = self._sql
        sql.use_bare_names()
        if self._where:
            with checking_user_sql("transform.where"):
                sql.parser.parseExpression(self._where)
                records = sql.select(records, "*", f"WHERE {parenthesized(self._where)}", "batch")
        if self._query is None:
            return self._marked(records)
        try:
            return self._marked(self._queried(records, self._query))
        except ConfigError:
            # It may read a field that the query leaves out, such as the operation of a change file.
            with suppress(ConfigError):
                return self._queried(self._marked(records), self._query)
            raise

    def _marked(self, rows: DataFrame) -> DataFrame:
        if self._delete_when is None:
            return self._sql.select(rows, f"*, false AS {IS_DELETE}")
        with checking_user_sql(_DELETE_KEY):
            self._sql.parser.parseExpression(self._delete_when)
            # Only as a condition is it held to be a boolean.
            self._sql.select(rows, "*", f"WHERE {parenthesized(self._delete_when)}", "batch")
            deletes = f"{parenthesized(self._delete_when)} IS TRUE AS {IS_DELETE}"
            return self._sql.select(rows, f"*, {deletes}", alias="batch")

    def _queried(self, records: DataFrame, query: str) -> DataFrame:
        sql = self._sql
        hidden = [name for name in _HIDDEN if name in records.columns]
        passing = list(dict.fromkeys([*hidden, *self._carried]))
        shown = _listed([name for name in records.columns if name not in hidden])
        batch = sql.select(sql.select(records, f"*, struct({_listed(passing)}) AS {ORIGIN}"), shown)
        with checking_user_sql("transform.sql"), sql.view(batch, "batch"):
            query = query.strip().rstrip(";")
            sql.parser.parsePlan(query)
            # `sql` would run any statement, and Iceberg's parseQuery takes any too.
            sql.parser.parsePlan(f"WITH only_a_query AS {parenthesized(query)} SELECT 1")
            result = sql(query)
            _check_names(result.columns)
            try:
                plan = with_origin(result._jdf.queryExecution().analyzed(), sql.parser)
            except Untraceable as construct:
                raise ConfigError.at(
                    "transform.sql",
                    f"it {construct}, so a row could not be traced to its file. "
                    "Select from `batch`, and join other tables to it.",
                ) from None
            own = set(map(folded, passing))
            columns = _listed([name for name in result.columns if folded(name) not in own])
            traced = f"WHERE {ORIGIN} IS NOT NULL"  # An aggregate gives a row even for no record.
            return sql.select(sql.frame(plan), f"{columns}, {ORIGIN}.*".lstrip(", "), traced)


def storable_columns(rows: DataFrame) -> Struct:
    """Those of a transform's result that a table could store."""
    try:
        found = from_spark(rows.schema, keeps_required=False)
    except UnknownType as error:
        raise ConfigError.at("transform.sql", str(error)) from error
    return Struct(
        tuple(
            field
            for field in found.fields
            if field.name not in (POSITION, IS_DELETE, BROKEN_CHECKS, CHANGE_OP.name)
        )
    )


@contextmanager
def checking_user_sql(key: str) -> Iterator[None]:
    with translated(f"check {key}"):
        try:
            yield
        except JAVA_ERRORS as error:
            failure = JavaFailure(error)
            if "AnalysisException" not in failure.classes:
                raise
            mistake = failure.messages[0].strip().partition("\n")[0].partition(" SQLSTATE")[0]
            raise ConfigError.at(key, f"{mistake.rstrip('.;')}") from error


def _check_names(names: Sequence[str]) -> None:
    for name, count in Counter(map(folded, names)).items():
        if count > 1:
            raise ConfigError.at(
                "transform.sql",
                f"it gives {count} columns named {name!r}. Rename one with AS, or "
                "list the columns in place of *.",
            )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names))
