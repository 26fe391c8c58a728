"""Tells from statistics alone which files or row groups have no row that meets a condition."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from icefeed.conditions.expressions import (
    And,
    Cast,
    ColumnValue,
    Comparison,
    Constant,
    Expression,
    IsIn,
    IsNull,
    Not,
    Or,
)

_NEGATED = {"=": "<>", "<>": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"=": "=", "<>": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_CANNOT_TELL = Constant(pa.scalar(False))


class ColumnBounds(NamedTuple):
    """What statistics say of one column in some rows. None stands for unknown."""

    low: Any = None
    high: Any = None
    has_nulls: bool | None = None


def may_match(
    condition: Expression, columns: pa.Schema, parts: Sequence[Mapping[str, ColumnBounds]]
) -> NDArray[np.bool_]:
    """Returns for each part of a table whether it may have a row for which the condition is true.

    `columns` are the top-level columns whose bounds can be relied on, and each part has theirs.
    """
    if not columns.names:
        return np.ones(len(parts), bool)
    flags = pa.schema((name, pa.bool_()) for name in columns.names)
    statistics = {}
    for kind, schema in (("low", columns), ("high", columns), ("has_nulls", flags)):
        rows = [{name: getattr(bounds, kind) for name, bounds in part.items()} for part in parts]
        statistics[kind] = pa.Table.from_pylist(rows, schema)
    return ~_never(condition, True, columns).is_true(statistics)


def _never(condition: Expression, answer: bool, columns: pa.Schema) -> Expression:
    """Returns a test of a part's statistics, which is true only if no row gives this answer."""
    match condition:
        case Not(operand):
            return _never(operand, not answer, columns)
        case And(operands):
            tests = tuple(_never(operand, answer, columns) for operand in operands)
            return Or(tests) if answer else And(tests)
        case Or(operands):
            tests = tuple(_never(operand, answer, columns) for operand in operands)
            return And(tests) if answer else Or(tests)
        case IsIn(value, constants):
            equals = tuple(Comparison("=", value, Constant(each)) for each in constants)
            return _never(Or(equals), answer, columns)
        case IsNull(ColumnValue(_, (name,))) if answer and name in columns.names:
            return Not(ColumnValue("has_nulls", (name,)))
        case Comparison(operator, value, Constant() as constant):
            return _never_holds(
                operator if answer else _NEGATED[operator], value, constant, columns
            )
        case Comparison(operator, Constant() as constant, value):
            return _never(Comparison(_MIRRORED[operator], value, constant), answer, columns)
    return _CANNOT_TELL


def _never_holds(
    operator: str, value: Expression, constant: Constant, columns: pa.Schema
) -> Expression:
    """Returns a test that is true only if no value within the bounds compares so."""
    low = _bound("low", value, columns)
    high = _bound("high", value, columns)
    if not (low and high):
        return _CANNOT_TELL
    if operator == "=":
        return Or((Comparison(">", low, constant), Comparison("<", high, constant)))
    if operator == "<>":
        return And((Comparison("=", low, constant), Comparison("=", high, constant)))
    likeliest = low if operator in ("<", "<=") else high
    return Not(Comparison(operator, likeliest, constant))


def _bound(kind: str, value: Expression, columns: pa.Schema) -> Expression | None:
    """Returns the low or high bound of a column, or of its cast, which keeps the order."""
    match value:
        case ColumnValue(_, (name,)) if name in columns.names:
            return ColumnValue(kind, (name,))
        case Cast(operand) if bound := _bound(kind, operand, columns):
            return replace(value, operand=bound)
    return None
