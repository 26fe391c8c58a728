"""Finds the records on which the config's SQL raises an error.

Spark ends a query at its first error, and does not say which row it was. So each step of the plan
is run again from the bottom up, with its expressions inside Catalyst's own try and catch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql.functions import array, array_position, col

from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    catalyst,
    from_seq,
    java,
    scala_none,
    to_seq,
)
from icefeed.engines.spark.sql.origin import ORIGIN
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import aggregate, to_arrow
from icefeed.schema.text import Code
from icefeed.worker.positions import POSITION, RefusedRows

_Select = Callable[[list[Any]], Any]
"""Gives the plan of these expressions, after the column that names each row's record."""
_Parts = list[tuple[Any, Any]]
"""An expression that is computed, and a part of it that may be at fault."""


class SqlErrors:
    """Words a failure of the config's SQL, and looks for the records behind it."""

    def __init__(self, sql: SqlSession, own_text: str, keeps_text: bool) -> None:
        """`own_text` is the config's SQL, which is no secret."""
        self._sql = sql
        self._own_text = own_text
        self._keeps_text = keeps_text

    def refusals(self, rows: DataFrame) -> list[RefusedRows]:
        """Of the first step that raises. None are found if no single record is at fault."""
        # Spark would compute what two expressions share outside the try.
        with self._sql.setting({"spark.sql.subexpressionElimination.enabled": "false"}):
            for step in _bottom_up(rows._jdf.queryExecution().optimizedPlan()):
                for select, parts in _probes(step):
                    if parts and (found := list(self._raising(select, parts))):
                        return found
        return []

    def describe(self, failure: JavaFailure, may_quote: bool = True) -> str:
        """Without the values in it, unless text may be kept."""
        error = failure.spark_error
        if error is None or error.getErrorClass().startswith("_LEGACY"):
            return str(failure) if self._keeps_text and may_quote else failure.kind
        parameters = dict(java("java.util.HashMap")(error.getMessageParameters()))
        if not (self._keeps_text and may_quote):
            for name, value in parameters.items():
                is_own = name.endswith(("Type", "onfig", "lternative")) or value in self._own_text
                parameters[name] = value if is_own else f"<{name}>"
        as_scala = java("org.apache.spark.api.python.PythonUtils").toScalaMap(parameters)
        text = java("org.apache.spark.SparkThrowableHelper").getMessage(
            error.getErrorClass(), as_scala
        )
        return str(text).partition(" SQLSTATE")[0].rstrip(".")

    def _raising(self, select: _Select, parts: _Parts) -> Iterator[RefusedRows]:
        """Each record under the innermost part that fails, of the first expression that does."""
        both = catalyst("expressions.And")
        flags = self._frame(select([both(_fails(whole), _fails(part)) for whole, part in parts]))
        place = array_position(array(*flags.columns[1:]), True)
        found = to_arrow(flags.select(POSITION, place.alias("place")).where("place > 0"))
        positions, places = (column.to_numpy() for column in found.columns)
        for place in np.unique(places).tolist():
            own, reason = np.unique(positions[places == place]), "an error"
            try:
                self._frame(select([parts[place - 1][1]])).where(
                    col(POSITION) == int(own[0])
                ).collect()
            except JAVA_ERRORS as error:
                reason = self.describe(JavaFailure(error), may_quote=len(own) == 1)
            yield RefusedRows(None, f"the SQL raised {reason}", Code.SQL_ERROR, own.tobytes())

    def _frame(self, plan: Any) -> DataFrame:
        rows = self._sql.frame(plan)
        position = POSITION if rows.columns[0] == POSITION else f"{ORIGIN}.{POSITION}"
        return rows.select(position, *rows.columns[1:])


def _bottom_up(step: Any) -> Iterator[Any]:
    for child in from_seq(step.children()):
        yield from _bottom_up(child)
    yield step


def _probes(step: Any) -> Iterator[tuple[_Select, _Parts]]:
    """What the step computes from single rows, and then from groups."""
    expressions = [e for e in from_seq(step.expressions()) if e.nodeName() != "AttributeReference"]
    for child in from_seq(step.children()):
        for origin in _origins(child.output()):
            wholes = (whole for e in expressions for whole in _of_one_row(e, child.outputSet()))
            parts = [(whole, part) for whole in wholes for part in _inside_out(whole)]
            yield partial(_projected, child, origin), parts
    for origin in _origins(step.aggregateExpressions()) if step.nodeName() == "Aggregate" else ():
        results = (
            e.child() for e in from_seq(step.aggregateExpressions()) if e.nodeName() == "Alias"
        )
        yield partial(_grouped, step, origin), [(result, result) for result in results]


def _origins(columns: Any) -> list[Any]:
    return [column for column in from_seq(columns) if column.name() in (POSITION, ORIGIN)][:1]


def _of_one_row(expression: Any, columns: Any) -> Iterator[Any]:
    """Its largest parts that can be computed from these columns of a row."""
    if expression.nodeName() in ("AttributeReference", "Literal"):
        return
    if expression.references().subsetOf(columns) and _is_scalar(expression):
        yield expression
    elif not _is_a(expression, "ConditionalExpression"):  # It may spare its parts.
        for part in from_seq(expression.children()):
            yield from _of_one_row(part, columns)


def _is_scalar(expression: Any) -> bool:
    if _is_a(expression, "Alias", "Unevaluable", "Generator", "aggregate.AggregateFunction"):
        return expression.nodeName() == "AttributeReference" or _is_a(
            expression, "SubqueryExpression"
        )
    return all(map(_is_scalar, from_seq(expression.children())))


def _is_a(expression: Any, *kinds: str) -> bool:
    return any(
        catalyst(f"expressions.{kind}")._java_lang_class.isInstance(expression) for kind in kinds
    )


def _inside_out(expression: Any) -> Iterator[Any]:
    if not _is_a(expression, "HigherOrderFunction", "SubqueryExpression"):
        for part in from_seq(expression.children()):
            yield from () if _is_a(part, "LeafExpression") else _inside_out(part)
    yield expression


def _fails(expression: Any) -> Any:
    never_null = catalyst("expressions.CreateArray")(to_seq([expression]), False)
    return catalyst("expressions.IsNull")(catalyst("expressions.TryEval")(never_null))


def _named(origin: Any, expressions: list[Any]) -> Any:
    alias, new_id = catalyst("expressions.Alias"), catalyst("expressions.NamedExpression").newExprId
    rest = (to_seq([]), scala_none(), to_seq([]))
    aliases = (alias(e, f"e{number}", new_id(), *rest) for number, e in enumerate(expressions))
    return to_seq([origin, *aliases])


def _projected(child: Any, origin: Any, expressions: list[Any]) -> Any:
    return catalyst("plans.logical.Project")(_named(origin, expressions), child)


def _grouped(step: Any, origin: Any, expressions: list[Any]) -> Any:
    return aggregate(step.groupingExpressions(), _named(origin, expressions), step.child())
