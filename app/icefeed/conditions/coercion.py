"""Brings the values that a condition compares to one type, as Spark does.

Where versions of Spark differ, or its ANSI mode matters, or Arrow would round otherwise, it raises
NotSimple.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from decimal import Decimal

import pyarrow as pa

from icefeed.conditions.expressions import Cast, Constant, Expression
from icefeed.conditions.literals import TIME_TYPES, session_zone, time_value
from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import Kind, Literal, Node, NotSimple
from icefeed.schema.types import (
    BIGINT,
    BINARY,
    BOOLEAN,
    DATE,
    DOUBLE,
    FLOAT,
    INT,
    NULL,
    NUMBERS,
    STRING,
    TIMES,
    TIMESTAMP,
    TIMESTAMP_NTZ,
    UUID,
    Scalar,
    Type,
    scalar_to_arrow,
)

_MOST_DIGITS = 38
_WHOLE_DIGITS = {INT: 10, BIGINT: 20}
_LARGEST_EXACT_FLOAT = 2**24


@dataclass(frozen=True)
class Operand:
    """Something that is compared. A literal gets its expression only with the common type."""

    node: Node
    type: Type
    expression: Expression | None = None


def literal_operand(literal: Literal) -> Operand:
    if literal.kind == Kind.NUMBER:
        return Operand(literal, _number_type(literal))
    types = {Kind.NULL: NULL, Kind.BOOLEAN: BOOLEAN, Kind.STRING: STRING, **TIME_TYPES}
    return Operand(literal, types[literal.kind])


def in_common_type(
    operands: Sequence[Operand], session: SessionSettings, *, reads_text_as_time: bool = False
) -> list[Expression]:
    """Returns the operands in the type in which Spark compares them.

    `reads_text_as_time` is for a comparison. In an IN, Spark may make text of the time instead.
    """
    known = [operand for operand in operands if operand.type != NULL]
    common = _common_type(known, session, reads_text_as_time)
    if common is None:
        described = (f"{operand.node} ({operand.type})" for operand in known)
        raise NotSimple(f"compares {' with '.join(described)}")
    return [_converted(operand, common, session) for operand in operands]


def _number_type(literal: Literal) -> Scalar:
    if "e" in literal.text.lower():
        number = float(literal.text)
        if math.isinf(number) or (number == 0 and Decimal(literal.text) != 0):
            raise NotSimple(f"has {literal}, which is out of range")
        return DOUBLE
    whole, point, fraction = literal.text.lstrip("-").partition(".")
    precision = max(len(whole.lstrip("0")) + len(fraction), 1)
    if precision > _MOST_DIGITS:
        raise NotSimple(f"has {literal}, which is out of range")
    if not point and -(2**31) <= int(literal.text) < 2**31:
        return INT
    if not point and -(2**63) <= int(literal.text) < 2**63:
        return BIGINT
    return Scalar("decimal", precision, len(fraction))


def _common_type(
    operands: Sequence[Operand], session: SessionSettings, reads_text_as_time: bool
) -> Scalar | None:
    """Returns the type in which operands that are not NULL are compared, if it is certain."""
    types = [STRING if operand.type == UUID else operand.type for operand in operands]
    scalars = {type_ for type_ in types if isinstance(type_, Scalar)}
    if scalars != set(types):
        return None
    if not scalars:
        return BOOLEAN
    if scalars in ({STRING}, {BOOLEAN}, {BINARY}):
        return scalars.pop()
    names = {scalar.name for scalar in scalars}
    if names <= NUMBERS and scalars & {FLOAT, DOUBLE}:
        is_certain = all(_becomes_double(operand, FLOAT in scalars) for operand in operands)
        return DOUBLE if is_certain else None
    if names <= NUMBERS:
        if scalars & {INT, BIGINT} and any(map(_is_beyond_bigint, operands)):
            return None  # Spark then answers true or false, even for null.
        return _common_exact_type(scalars)
    if names <= (TIMES | {"string"} if reads_text_as_time else TIMES):
        return _common_time_type(operands, scalars, session)
    return None


def _is_beyond_bigint(operand: Operand) -> bool:
    node = operand.node
    return isinstance(node, Literal) and not -(2**63) <= Decimal(node.text) <= 2**63 - 1


def _becomes_double(operand: Operand, meets_float: bool) -> bool:
    """Whether comparing the number as Arrow's double gives Spark's answer."""
    node = operand.node
    if operand.type in (INT, BIGINT) and meets_float:  # Without ANSI, Spark makes a float of it.
        return isinstance(node, Literal) and abs(int(node.text)) <= _LARGEST_EXACT_FLOAT
    # Arrow does not always turn a decimal into the nearest double.
    return isinstance(node, Literal) or operand.type in (INT, BIGINT, FLOAT, DOUBLE)


def _common_exact_type(types: set[Scalar]) -> Scalar | None:
    """Returns a type that holds them all. Where there is none, Spark would drop digits."""
    if types <= {INT, BIGINT}:
        return BIGINT if BIGINT in types else INT
    scale = max(type_.scale for type_ in types)
    whole_digits = max(_WHOLE_DIGITS.get(type_, type_.precision - type_.scale) for type_ in types)
    precision = whole_digits + scale
    return Scalar("decimal", precision, scale) if precision <= _MOST_DIGITS else None


def _common_time_type(
    operands: Sequence[Operand], types: set[Scalar], session: SessionSettings
) -> Scalar | None:
    """Returns the widest of the times' types, if only literals need a cast to it."""
    widest = next(type_ for type_ in (TIMESTAMP, TIMESTAMP_NTZ, DATE) if type_ in types)
    to_cast = {operand.type for operand in operands if operand.expression} - {widest}
    if not to_cast:
        return widest
    is_cast_as_it_is = to_cast == {TIMESTAMP_NTZ} and session_zone(session) == UTC
    return widest if is_cast_as_it_is else None


def _converted(operand: Operand, common: Scalar, session: SessionSettings) -> Expression:
    arrow_type = scalar_to_arrow(common)
    if operand.expression:
        is_same = operand.type in (common, UUID)
        return operand.expression if is_same else Cast(operand.expression, arrow_type)
    assert isinstance(operand.node, Literal)
    return Constant(pa.scalar(_value(operand.node, common, session), arrow_type))


def _value(literal: Literal, type_: Scalar, session: SessionSettings) -> object:
    if literal.kind == Kind.NULL:
        return None
    if type_.name in TIMES:
        return time_value(literal, type_, session)
    if type_ == BOOLEAN:
        return literal.text == "true"
    if type_ == DOUBLE:
        return float(literal.text)
    if type_ in (INT, BIGINT):
        return int(literal.text)
    return Decimal(literal.text) if type_.name == "decimal" else literal.text
