"""Finds the records on which the config's SQL raises an error.

Spark ends a query at its first error, and does not say which row it was. So each step of the plan
is run again from the bottom up, with its expressions inside Catalyst's own try and catch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql.functions import array, array_position, col

from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    catalyst,
    from_seq,
    is_instance,
    java,
    scala_none,
    to_seq,
)
from icefeed.engines.spark.sql.origin import ORIGIN
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import aggregate, to_arrow
from icefeed.schema.causes import RejectCode
from icefeed.worker.positions import POSITION, RefusedRows

# The endings of the parameters of Spark's messages that never hold a row's value: a type, a
# setting (`config`, `ansiConfig`) or an `alternative`.
_HARMLESS_PARAMETERS = ("Type", "onfig", "lternative")

_Select = Callable[[list[Any]], Any]
"""Returns a plan whose columns are the one that names each row's record, and these expressions."""


class _Suspect(NamedTuple):
    """An expression that a step computes, and a part of it that may be at fault."""

    whole: Any
    part: Any


class SqlErrors:
    """Describes a failure of the config's SQL, and looks for the records behind it."""

    def __init__(self, sql: SqlSession, config_sql: str, keeps_text: bool) -> None:
        """A message may quote `config_sql`, which is no secret, even without `keeps_text`."""
        self._sql = sql
        self._config_sql = config_sql
        self._keeps_text = keeps_text

    def find_refusals(self, rows: DataFrame) -> list[RefusedRows]:
        """Returns the records on which the first failing step of the frame's plan raises.

        The list is empty if no single record is at fault.
        """
        # Spark would compute what two expressions share outside the try.
        with self._sql.setting({"spark.sql.subexpressionElimination.enabled": "false"}):
            for step in _bottom_up(rows._jdf.queryExecution().optimizedPlan()):
                for select, suspects in _probes(step):
                    if not suspects:
                        continue
                    if refusals := list(self._failing_records(select, suspects)):
                        return refusals
        return []

    def describe(self, failure: JavaFailure, may_quote: bool = True) -> str:
        """Returns the failure's message, without the values in it unless text may be kept."""
        shows_values = self._keeps_text and may_quote
        error = failure.spark_error
        if error is None or error.getErrorClass().startswith("_LEGACY"):
            return str(failure) if shows_values else failure.innermost_class
        parameters = dict(java("java.util.HashMap")(error.getMessageParameters()))
        if not shows_values:
            for name, value in parameters.items():
                if not (name.endswith(_HARMLESS_PARAMETERS) or value in self._config_sql):
                    parameters[name] = f"<{name}>"
        as_scala = java("org.apache.spark.api.python.PythonUtils").toScalaMap(parameters)
        text = java("org.apache.spark.SparkThrowableHelper").getMessage(
            error.getErrorClass(), as_scala
        )
        return str(text).partition(" SQLSTATE")[0].rstrip(".")

    def _failing_records(self, select: _Select, suspects: list[_Suspect]) -> Iterator[RefusedRows]:
        """Yields the records that fail, grouped by the first suspect that each fails on.

        That is the innermost part that fails, of the first expression that does.
        """
        both = catalyst("expressions.And")
        flags = self._frame(select([both(_fails(whole), _fails(part)) for whole, part in suspects]))
        first_failing = array_position(array(*flags.columns[1:]), True)  # It counts from 1.
        failures = to_arrow(flags.select(POSITION, first_failing.alias("place")).where("place > 0"))
        all_positions, places = (column.to_numpy() for column in failures.columns)
        for place in np.unique(places).tolist():
            positions = np.unique(all_positions[places == place])
            reason = "an error"
            try:  # One record is run without the try, to get the error itself.
                unguarded = self._frame(select([suspects[place - 1].part]))
                unguarded.where(col(POSITION) == int(positions[0])).collect()
            except JAVA_ERRORS as error:
                reason = self.describe(JavaFailure(error), may_quote=len(positions) == 1)
            yield RefusedRows(
                None, f"the SQL raised {reason}", RejectCode.SQL_ERROR, positions.tobytes()
            )

    def _frame(self, plan: Any) -> DataFrame:
        """Returns the frame of a `_Select`'s plan, with POSITION as its first column."""
        rows = self._sql.frame(plan)
        position = POSITION if rows.columns[0] == POSITION else f"{ORIGIN}.{POSITION}"
        return rows.select(position, *rows.columns[1:])


def _bottom_up(step: Any) -> Iterator[Any]:
    for child in from_seq(step.children()):
        yield from _bottom_up(child)
    yield step


def _probes(step: Any) -> Iterator[tuple[_Select, list[_Suspect]]]:
    """Yields what a step computes from single rows, then from groups, with a way to run each."""
    expressions = [
        expression
        for expression in from_seq(step.expressions())
        if expression.nodeName() != "AttributeReference"
    ]
    for child in from_seq(step.children()):
        origin = _origin_column(child.output())
        if origin is not None:
            suspects = [
                _Suspect(whole, part)
                for expression in expressions
                for whole in _row_level_parts(expression, child.outputSet())
                for part in _inside_out(whole)
            ]
            yield partial(_select_from_rows, child, origin), suspects
    if step.nodeName() == "Aggregate":
        origin = _origin_column(step.aggregateExpressions())
        if origin is not None:
            columns = from_seq(step.aggregateExpressions())
            results = [column.child() for column in columns if column.nodeName() == "Alias"]
            suspects = [_Suspect(result, result) for result in results]
            yield partial(_select_from_groups, step, origin), suspects


def _origin_column(columns: Any) -> Any:
    """Returns the column that names each row's record, or None if there is none."""
    for column in from_seq(columns):
        if column.name() in (POSITION, ORIGIN):
            return column
    return None


def _row_level_parts(expression: Any, columns: Any) -> Iterator[Any]:
    """Yields the expression's largest parts that can be computed from these columns of one row."""
    if expression.nodeName() in ("AttributeReference", "Literal"):
        return
    if expression.references().subsetOf(columns) and _is_scalar(expression):
        yield expression
    elif not _is_a(expression, "ConditionalExpression"):  # A condition may never run its parts.
        for part in from_seq(expression.children()):
            yield from _row_level_parts(part, columns)


def _is_scalar(expression: Any) -> bool:
    """Whether the expression gives one value for one row, with no aggregate or generator in it."""
    if _is_a(expression, "Alias", "Unevaluable", "Generator", "aggregate.AggregateFunction"):
        is_column = expression.nodeName() == "AttributeReference"
        return is_column or _is_a(expression, "SubqueryExpression")
    return all(map(_is_scalar, from_seq(expression.children())))


def _is_a(expression: Any, *kinds: str) -> bool:
    return any(is_instance(expression, catalyst(f"expressions.{kind}")) for kind in kinds)


def _inside_out(expression: Any) -> Iterator[Any]:
    """Yields the expression's parts that can run alone, the innermost first, and then itself."""
    if not _is_a(expression, "HigherOrderFunction", "SubqueryExpression"):
        for part in from_seq(expression.children()):
            if not _is_a(part, "LeafExpression"):
                yield from _inside_out(part)
    yield expression


def _fails(expression: Any) -> Any:
    """Returns an expression that is true where this one raises."""
    # TryEval gives null for an error. Inside an array, a null result is not mistaken for one.
    never_null = catalyst("expressions.CreateArray")(to_seq([expression]), False)
    return catalyst("expressions.IsNull")(catalyst("expressions.TryEval")(never_null))


def _output_columns(origin: Any, expressions: list[Any]) -> Any:
    alias = catalyst("expressions.Alias")
    new_id = catalyst("expressions.NamedExpression").newExprId
    scala_defaults = (to_seq([]), scala_none(), to_seq([]))
    aliases = (
        alias(expression, f"e{number}", new_id(), *scala_defaults)
        for number, expression in enumerate(expressions)
    )
    return to_seq([origin, *aliases])


def _select_from_rows(child: Any, origin: Any, expressions: list[Any]) -> Any:
    return catalyst("plans.logical.Project")(_output_columns(origin, expressions), child)


def _select_from_groups(step: Any, origin: Any, expressions: list[Any]) -> Any:
    return aggregate(step.groupingExpressions(), _output_columns(origin, expressions), step.child())
