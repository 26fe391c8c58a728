"""Parses a condition with sqlglot, and accepts only the simple forms.

sqlglot takes long to import, so import this module only where there is a condition.
"""

from collections import Counter
from functools import cache
from itertools import pairwise

from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError

from icefeed.conditions.syntax import Node, NotSimple, Operation
from icefeed.conditions.tokens import Outline

_COMPARISONS = {
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeEQ: "<=>",
}
_OTHER_FORM = "is not in the form of a simple condition"


@cache
def parse(text: str) -> Node:
    """Returns the tree of a simple condition. Raises NotSimple for any other, or for a mistake."""
    dialect = Spark()
    try:
        outline = Outline(text, dialect.tokenize(text))
        (tree,) = dialect.parse(outline.text)
        reader = _TreeReader(outline)
        node = reader.condition(tree)
    except (SqlglotError, RecursionError) as error:
        raise NotSimple(_OTHER_FORM) from error
    reader.check_is_all_read()
    return node


class _TreeReader:
    """Turns sqlglot's tree into ours."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._read = Counter[str]()
        """The words that the tree accounts for, among those that sqlglot may skip or supply."""

    def check_is_all_read(self) -> None:
        """Raises if sqlglot has let pass what Spark would not, such as `a IN (1,)`."""
        if ("not", "is") in pairwise(self._outline.words):
            raise NotSimple(_OTHER_FORM)
        written = Counter(self._outline.words)
        written["is"] -= written["distinct"]  # IS DISTINCT FROM is read as `<=>` is.
        for word in ("and", "is", "(", ")", ",", *self._outline.operands):
            if written[word] != self._read[word]:
                raise NotSimple(_OTHER_FORM)

    def condition(self, tree: object) -> Node:
        match tree:
            case exp.And() | exp.Or():
                operands = tuple(map(self.condition, tree.flatten(unnest=False)))
                self._read[tree.key] += len(operands) - 1
                return Operation(tree.key.upper(), operands)
            case exp.Not():
                return _negated(self.condition(tree.this))
            case exp.Is(expression=exp.Null()):
                self._read["is"] += 1
                is_null = Operation("IS NULL", (self._operand(tree.this),))
                return _negated(is_null) if tree.args.get("negate") else is_null
            case exp.In() if tree.expressions:
                self._read.update("()" + "," * (len(tree.expressions) - 1))
                return Operation("IN", tuple(map(self._operand, (tree.this, *tree.expressions))))
            case exp.Between():
                self._read["and"] += 1
                value = self._operand(tree.this)
                from_low = Operation(">=", (value, self._operand(tree.args["low"])))
                to_high = Operation("<=", (value, self._operand(tree.args["high"])))
                return Operation("AND", (from_low, to_high))
            case exp.Like():
                return self._like(tree)
            case exp.Escape(this=exp.Like()):
                return self._like(tree.this, tree.expression)
            case exp.NullSafeNEQ():
                return _negated(self._comparison("<=>", tree))
            case exp.Binary() if type(tree) in _COMPARISONS:
                return self._comparison(_COMPARISONS[type(tree)], tree)
        return self._operand(tree)

    def _comparison(self, operator: str, tree: exp.Binary) -> Operation:
        return Operation(operator, (self._operand(tree.this), self._operand(tree.expression)))

    def _like(self, tree: exp.Like, *escape: object) -> Operation:
        like = Operation("LIKE", tuple(map(self._operand, (tree.this, tree.expression, *escape))))
        return _negated(like) if tree.args.get("negate") else like

    def _operand(self, tree: object) -> Node:
        """Reads a name, a literal or what is in parentheses.

        Nothing else may be compared: sqlglot and Spark differ on what `a = b IS NULL` means.
        """
        match tree:
            case exp.Paren():
                self._read.update("()")
                return self.condition(tree.this)
            case exp.Column() | exp.Literal() if tree.name in self._outline.operands:
                self._read[tree.name] += 1
                return self._outline.operands[tree.name]
        raise NotSimple(_OTHER_FORM)


def _negated(node: Node) -> Operation:
    return Operation("NOT", (node,))
