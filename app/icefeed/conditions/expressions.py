"""A compiled condition: a tree that can be pickled, and that is evaluated on Arrow."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Sources = Mapping[str, pa.RecordBatch | pa.Table]
"""The rows that a condition reads, by their qualifier, such as `batch`. All are of one length."""
Values: TypeAlias = pa.Array | pa.ChunkedArray | pa.Scalar

_COMPARISONS = {
    "=": "equal",
    "<>": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}


class Expression(ABC):
    """A value for each row. In a condition, null stands for SQL's unknown."""

    @abstractmethod
    def evaluate(self, sources: Sources) -> Values: ...

    def is_true(self, sources: Sources) -> NDArray[np.bool_]:
        """Returns for each row whether the condition is true, and so neither false nor unknown."""
        answers = self.evaluate(sources)
        if isinstance(answers, pa.Scalar):
            some_rows = next(iter(sources.values()))
            return np.full(len(some_rows), answers.as_py() is True)
        return np.array(answers.fill_null(False), bool)


@dataclass(frozen=True)
class ColumnValue(Expression):
    """A column, or a member of it."""

    source: str
    path: tuple[str, ...]

    def evaluate(self, sources: Sources) -> Values:
        return member_of(sources[self.source][self.path[0]], self.path[1:])


@dataclass(frozen=True)
class Constant(Expression):
    value: pa.Scalar

    def evaluate(self, sources: Sources) -> Values:
        return self.value


@dataclass(frozen=True)
class Cast(Expression):
    """A value in the type in which it is compared. A long becomes the nearest double."""

    operand: Expression
    type: pa.DataType

    def evaluate(self, sources: Sources) -> Values:
        return self.operand.evaluate(sources).cast(self.type, safe=False)


@dataclass(frozen=True)
class Comparison(Expression):
    """Compares two values of one type. NaN equals itself, and is above every other number."""

    operator: str
    left: Expression
    right: Expression

    def evaluate(self, sources: Sources) -> Values:
        left = self.left.evaluate(sources)
        right = self.right.evaluate(sources)
        function = _COMPARISONS[self.operator]
        answers = pc.call_function(function, [left, right])
        if not pa.types.is_floating(left.type):
            return answers
        are_nan = [pc.is_nan(left), pc.is_nan(right)]
        return pc.if_else(pc.or_(*are_nan), pc.call_function(function, are_nan), answers)


@dataclass(frozen=True)
class IsIn(Expression):
    """Whether a value is one of some constants, none of which is null."""

    operand: Expression
    constants: pa.Array

    def evaluate(self, sources: Sources) -> Values:
        values = self.operand.evaluate(sources)
        return pc.if_else(pc.is_valid(values), pc.is_in(values, self.constants), None)


@dataclass(frozen=True)
class Matches(Expression):
    """Whether a regular expression, in RE2's syntax, is found in a text."""

    operand: Expression
    pattern: str

    def evaluate(self, sources: Sources) -> Values:
        return pc.match_substring_regex(self.operand.evaluate(sources), self.pattern)


@dataclass(frozen=True)
class IsNull(Expression):
    operand: Expression

    def evaluate(self, sources: Sources) -> Values:
        return pc.is_null(self.operand.evaluate(sources))


@dataclass(frozen=True)
class IsNan(Expression):
    operand: Expression

    def evaluate(self, sources: Sources) -> Values:
        return pc.is_nan(self.operand.evaluate(sources))


@dataclass(frozen=True)
class Not(Expression):
    operand: Expression

    def evaluate(self, sources: Sources) -> Values:
        return pc.invert(self.operand.evaluate(sources))


@dataclass(frozen=True)
class And(Expression):
    operands: tuple[Expression, ...]

    def evaluate(self, sources: Sources) -> Values:
        return reduce(pc.and_kleene, (operand.evaluate(sources) for operand in self.operands))


@dataclass(frozen=True)
class Or(Expression):
    operands: tuple[Expression, ...]

    def evaluate(self, sources: Sources) -> Values:
        return reduce(pc.or_kleene, (operand.evaluate(sources) for operand in self.operands))


def member_of(values: Values, path: Sequence[str]) -> Values:
    """Returns the field at this path inside structs. It is null where a struct is."""
    for name in path:
        values = pc.struct_field(values, values.type.get_field_index(name))
    return values


def columns_in(expression: Expression) -> list[ColumnValue]:
    """Returns the columns that an expression reads, each once."""
    if isinstance(expression, ColumnValue):
        return [expression]
    operands: list[Expression] = []
    for member in vars(expression).values():
        if isinstance(member, Expression):
            operands.append(member)
        elif isinstance(member, tuple):
            operands += member
    return list(dict.fromkeys(column for operand in operands for column in columns_in(operand)))
