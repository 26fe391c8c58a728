"""Rewrites conditions for records that may have Debezium's placeholder in place of a value.

A comparison with such a value could come out either way. So a condition is evaluated on the
assumption that suits it best, and on the one that suits it worst. If both agree, it is decided.
"""

from dataclasses import dataclass

import pyarrow as pa

from icefeed.conditions.expressions import (
    And,
    ColumnValue,
    Comparison,
    Constant,
    Expression,
    IsIn,
    IsNull,
    Not,
    Or,
    Sources,
    Values,
    columns_in,
)
from icefeed.formats.changes.placeholders import PLACEHOLDER
from icefeed.merge.placeholders import are_placeholders


@dataclass(frozen=True)
class IsPlaceholder(Expression):
    column: ColumnValue

    def evaluate(self, sources: Sources) -> Values:
        return pa.array(are_placeholders(self.column.evaluate(sources)))


def assuming(answer: bool, condition: Expression) -> Expression:
    """Returns the condition as it is if each value that was not sent speaks for this answer."""
    match condition:
        case And(operands) | Or(operands):
            return type(condition)(tuple(assuming(answer, operand) for operand in operands))
        case Not(operand):
            return Not(assuming(not answer, operand))
        case IsNull(ColumnValue()):  # The placeholder never stands for null.
            return condition
    if _looks_for_placeholder(condition):
        return condition
    are_unsent = [IsPlaceholder(column) for column in columns_in(condition)]
    if answer:
        return Or((condition, *are_unsent))
    return And((condition, *map(Not, are_unsent)))


def is_undecided(condition: Expression) -> Expression:
    """Returns what is true where a value that was not sent decides whether the condition holds."""
    at_worst = assuming(False, condition)
    return And((assuming(True, condition), Or((Not(at_worst), IsNull(at_worst)))))


def reason_and_code(key: str) -> tuple[str, str]:
    """Returns what the rejects say of a record for which the condition at `key` is undecided."""
    reason = (
        f"{key} depends on this unchanged value, which Debezium did not send; have the "
        f"condition say what holds if the value = '{PLACEHOLDER}', and retry"
    )
    return reason, key.rpartition(".")[2]


def _looks_for_placeholder(condition: Expression) -> bool:
    match condition:
        case Comparison(_, Constant(value), _) | Comparison(_, _, Constant(value)):
            return bool(are_placeholders(pa.repeat(value, 1)).any())
        case IsIn(_, constants):
            return bool(are_placeholders(constants).any())
    return False
