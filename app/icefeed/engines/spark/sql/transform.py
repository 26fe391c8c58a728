"""Builds the query that takes a batch's records through `transform` and `delete_when`.

Nothing is computed here, so it also serves to find mistakes in that SQL before a job starts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pyspark.sql import DataFrame

from icefeed.config.settings import Settings
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, analyzed_plan, translating_errors
from icefeed.engines.spark.sql.origin import ORIGIN, Untraceable, with_origin
from icefeed.engines.spark.sql.placeholders import placeholder_tests
from icefeed.engines.spark.sql.session import SqlSession, parenthesized, quoted
from icefeed.engines.spark.table import Limit
from icefeed.engines.spark.types import UnknownType, from_spark, to_spark
from icefeed.errors import ConfigError
from icefeed.merge.undecided import reason_and_code
from icefeed.schema.own_columns import CHANGE_COLUMN_NAMES, CHANGE_OP, SOURCE_MODIFIED_AT
from icefeed.schema.types import Struct, fold_name
from icefeed.worker.positions import IS_DELETE, POSITION

BROKEN_CHECKS = "_icefeed_breaks"
"""The column that says for each check, in an array, whether the row breaks it."""

# A query's * does not see these.
_HIDDEN = (POSITION, IS_DELETE, SOURCE_MODIFIED_AT.name, *CHANGE_COLUMN_NAMES)
_DELETE_KEY = "destination.delete_when"


class Transform:
    """Applies `where`, then `sql`, `delete_when` and the checks."""

    def __init__(self, sql: SqlSession, settings: Settings, carried: Sequence[str]) -> None:
        """`carried` are icefeed's own columns, which pass whatever the query selects."""
        self._sql = sql
        self._where = settings.transform.where
        self._deletes_pass_where = settings.deletes_pass_where
        self._query = settings.transform.sql
        self._delete_when = settings.destination.delete_when
        self._reads_changes = bool(settings.source.changes)
        self._checks = settings.transform.checks
        self._carried = carried
        self._has_placeholders = (
            settings.source.changes == "debezium" and settings.destination.is_keyed
        )
        self.undecided: dict[str, tuple[DataFrame, list[Limit]]] = {}
        """By a condition's key: the rows that it sees, and limits for those it cannot judge."""

    def apply(self, records: DataFrame) -> DataFrame:
        """Returns the records' rows, with IS_DELETE and, if there are checks, BROKEN_CHECKS.

        The records have POSITION, and so do the rows. Raises ConfigError for a mistake in the SQL.
        """
        rows = self._transform(records)
        flags = []
        for name, check in self._checks.items():
            with checking_user_sql(f"transform.checks.{name}"):
                filtered = self._filter(rows, check.sql)  # This raises unless it is a condition.
            passes = [IS_DELETE, *self._placeholder_tests(filtered, check.sql).values()]
            flags.append(f"IF({' OR '.join(passes)}, false, {parenthesized(check.sql)} IS FALSE)")
        if not flags:
            return rows
        with checking_user_sql("transform.checks"):
            return self._sql.select(
                rows, f"*, array({', '.join(flags)}) AS {BROKEN_CHECKS}", alias="batch"
            )

    def _transform(self, records: DataFrame) -> DataFrame:
        self._sql.use_feeds_schema()
        if self._where:
            with checking_user_sql("transform.where"):
                wanted = self._filter(records, self._where)  # This raises unless it is a condition.
                self._note_undecided("transform.where", records, wanted, self._where)
                if self._deletes_pass_where:
                    or_delete = f"{CHANGE_OP.name} = 'D' OR {parenthesized(self._where)}"
                    wanted = self._filter(records, or_delete)
                records = wanted
        if self._query is None:
            return self._flag_deletes(records)
        try:
            return self._flag_deletes(self._apply_query(records, self._query))
        except ConfigError:
            # `delete_when` may read a field that the query leaves out, such as the operation of a
            # change file. Then it goes first.
            with suppress(ConfigError):
                return self._apply_query(self._flag_deletes(records), self._query)
            raise

    def _filter(self, rows: DataFrame, condition: str) -> DataFrame:
        """Applies a user's condition. It is parsed alone first, so it cannot end the WHERE."""
        self._sql.parser.parseExpression(condition)
        return self._sql.select(rows, "*", f"WHERE {parenthesized(condition)}", alias="batch")

    def _placeholder_tests(self, filtered: DataFrame, condition: str) -> dict[str, str]:
        return placeholder_tests(filtered, condition) if self._has_placeholders else {}

    def _note_undecided(
        self, key: str, rows: DataFrame, filtered: DataFrame, condition: str
    ) -> None:
        """Notes the limits for the rows on which the condition reads Debezium's placeholder."""
        limits = [
            Limit(f"{test} AND {CHANGE_OP.name} <> 'D'", name, *reason_and_code(key))
            for name, test in self._placeholder_tests(filtered, condition).items()
        ]
        if limits:
            self.undecided[key] = rows, limits

    def _flag_deletes(self, rows: DataFrame) -> DataFrame:
        """Adds IS_DELETE, which is true for a delete of `source.changes` or of `delete_when`."""
        deletes = f"{CHANGE_OP.name} = 'D'" if self._reads_changes else "false"
        with checking_user_sql(_DELETE_KEY):
            if self._delete_when:
                # Only in a WHERE must it be a boolean.
                filtered = self._filter(rows, self._delete_when)
                self._note_undecided(_DELETE_KEY, rows, filtered, self._delete_when)
                deletes += f" OR {parenthesized(self._delete_when)}"
            return self._sql.select(rows, f"*, ({deletes}) IS TRUE AS {IS_DELETE}", alias="batch")

    def _apply_query(self, records: DataFrame, query: str) -> DataFrame:
        """Runs `transform.sql` on the records as `batch`, and keeps icefeed's own columns."""
        sql = self._sql
        hidden = [name for name in _HIDDEN if name in records.columns]
        passing = list(dict.fromkeys([*hidden, *self._carried]))
        visible = [name for name in records.columns if name not in hidden]
        with_origins = sql.select(records, f"*, struct({_column_list(passing)}) AS {ORIGIN}")
        batch = sql.select(with_origins, _column_list(visible))
        with checking_user_sql("transform.sql"), sql.view(batch, "batch"):
            query = query.strip().rstrip(";")
            sql.parser.parsePlan(query)
            # Only a query parses inside WITH. `sql` would run any statement, and Iceberg's
            # parseQuery takes any too.
            sql.parser.parsePlan(f"WITH only_a_query AS {parenthesized(query)} SELECT 1")
            result = sql(query)
            _check_unique_names(result.columns)
            try:
                plan = with_origin(analyzed_plan(result), sql.parser)
            except Untraceable as construct:
                raise ConfigError.at(
                    "transform.sql",
                    f"it {construct}, so a row could not be traced to its file. "
                    "Select from `batch`, and join other tables to it.",
                ) from None
            passing_names = set(map(fold_name, passing))
            columns = _column_list(
                [name for name in result.columns if fold_name(name) not in passing_names]
            )
            traced = f"WHERE {ORIGIN} IS NOT NULL"  # An aggregate gives a row even for no record.
            return sql.select(sql.frame(plan), f"{columns}, {ORIGIN}.*".lstrip(", "), traced)


def storable_columns(rows: DataFrame) -> Struct:
    """Returns the columns of a transform's result that a table could store."""
    try:
        schema = from_spark(rows.schema, keeps_required=False)
    except UnknownType as error:
        raise ConfigError.at("transform.sql", str(error)) from error
    working_columns = (POSITION, IS_DELETE, BROKEN_CHECKS, CHANGE_OP.name)
    return Struct(tuple(field for field in schema.fields if field.name not in working_columns))


def check_update_when(sql: SqlSession, rows: DataFrame, table: Struct, condition: str) -> None:
    """Raises ConfigError for a mistake in `update_when`, without running it."""
    stored = sql.spark.createDataFrame([], to_spark(table))
    with (
        checking_user_sql("destination.update_when"),
        sql.view(stored) as old,
        sql.view(rows) as new,
    ):
        sql.parser.parseExpression(condition)
        pairs = f"{old} AS `old` CROSS JOIN {new} AS `new`"
        sql(f"SELECT 1 FROM {pairs} WHERE {parenthesized(condition)}")


@contextmanager
def checking_user_sql(key: str) -> Iterator[None]:
    """Turns a mistake that Spark finds in a user's SQL into a ConfigError at this key."""
    with translating_errors(f"check {key}"):
        try:
            yield
        except JAVA_ERRORS as error:
            failure = JavaFailure(error)
            if "AnalysisException" not in failure.classes:
                raise
            mistake = failure.messages[0].strip().partition("\n")[0].partition(" SQLSTATE")[0]
            raise ConfigError.at(key, mistake.rstrip(".;")) from error


def _check_unique_names(names: Sequence[str]) -> None:
    for name, count in Counter(map(fold_name, names)).items():
        if count > 1:
            raise ConfigError.at(
                "transform.sql",
                f"it gives {count} columns named {name!r}. Rename one with AS, or "
                "list the columns in place of *.",
            )


def _column_list(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names))
