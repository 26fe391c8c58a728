"""Compiles a condition's text for the columns that it will see."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from icefeed.conditions.coercion import Operand, in_common_type, literal_operand
from icefeed.conditions.expressions import (
    And,
    Comparison,
    Constant,
    Expression,
    IsIn,
    IsNull,
    Matches,
    Not,
    Or,
)
from icefeed.conditions.literals import like_regex
from icefeed.conditions.names import resolve
from icefeed.conditions.parser import parse
from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import Kind, Literal, Name, Node, NotSimple, Operation
from icefeed.errors import ConfigError
from icefeed.schema.types import BOOLEAN, NULL, STRING, UUID, Struct


def compile_condition(
    key: str, text: str, schemas: Mapping[str, Struct], session: SessionSettings
) -> Expression:
    """Returns what evaluates the condition at this key. `schemas` has each qualifier's columns.

    Raises NotSimple unless that would give Spark's answers, and ConfigError for a certain mistake.
    """
    node = parse(text)
    if session.unusual_key:
        raise NotSimple(f"depends on {session.unusual_key}")
    compiler = _Compiler(key, schemas, session)
    operand = compiler.operand(node)
    if operand.type not in (BOOLEAN, NULL):
        raise _no_boolean(key, operand)
    return compiler.boolean(node)


class _Compiler:
    def __init__(self, key: str, schemas: Mapping[str, Struct], session: SessionSettings) -> None:
        self._key = key
        self._schemas = schemas
        self._session = session

    def operand(self, node: Node) -> Operand:
        match node:
            case Name():
                column, type_ = resolve(node, self._schemas, self._key)
                return Operand(node, type_, column)
            case Literal():
                return literal_operand(node)
        return Operand(node, BOOLEAN, self._operation(node))

    def boolean(self, node: Node) -> Expression:
        operand = self.operand(node)
        if operand.type in (NULL, STRING, UUID):  # Some modes of Spark cast these.
            raise NotSimple(f"has {node} in place of a condition")
        if operand.type != BOOLEAN:
            raise _no_boolean(self._key, operand)
        (expression,) = in_common_type([operand], self._session)
        return expression

    def _operation(self, operation: Operation) -> Expression:
        nodes = operation.operands
        match operation.operator:
            case "AND":
                return And(tuple(map(self.boolean, nodes)))
            case "OR":
                return Or(tuple(map(self.boolean, nodes)))
            case "NOT":
                return Not(self.boolean(nodes[0]))
            case "IS NULL":
                operand = self.operand(nodes[0])
                return IsNull(operand.expression or in_common_type([operand], self._session)[0])
            case "IN":
                return self._is_in(nodes)
            case "LIKE":
                return self._like(nodes[0], nodes[1:])
        operands = list(map(self.operand, nodes))
        left, right = in_common_type(operands, self._session, reads_text_as_time=True)
        if operation.operator == "<=>":
            return _null_safe_equal(left, right)
        return Comparison(operation.operator, left, right)

    def _is_in(self, nodes: Sequence[Node]) -> Expression:
        """Compiles IN, which is true if any item is equal, and else unknown if any is null."""
        value, *items = in_common_type(list(map(self.operand, nodes)), self._session)
        constants = []
        others: list[Expression] = []
        for item in items:
            if isinstance(item, Constant) and item.value.is_valid:
                constants.append(item.value)
            else:
                others.append(Comparison("=", value, item))
        if not constants:
            return Or(tuple(others))
        # Spark takes -0 for 0 in a short list, and not in a long one.
        if any(pa.types.is_floating(each.type) and each.as_py() == 0 for each in constants):
            raise NotSimple(f"looks for {nodes[0]}, which may be -0, in a list with 0")
        return Or((IsIn(value, pa.array(constants)), *others))

    def _like(self, node: Node, pattern_and_escape: Sequence[Node]) -> Expression:
        operand = self.operand(node)
        if operand.type not in (STRING, UUID):
            raise NotSimple(f"has LIKE on {node} ({operand.type})")
        texts = []
        for each in pattern_and_escape:
            if not (isinstance(each, Literal) and each.kind == Kind.STRING):
                raise NotSimple(f"has {each} for a pattern")
            texts.append(each.text)
        (text,) = in_common_type([operand], self._session)
        return Matches(text, like_regex(*texts))


def _null_safe_equal(left: Expression, right: Expression) -> Expression:
    are_both_null = And((IsNull(left), IsNull(right)))
    are_equal = And((Not(IsNull(left)), Not(IsNull(right)), Comparison("=", left, right)))
    return Or((are_both_null, are_equal))


def _no_boolean(key: str, operand: Operand) -> ConfigError:
    message = f"{operand.node} is of type {operand.type}, not boolean. Compare it with a value."
    return ConfigError.at(key, message)
