"""Carries a hidden column through a user's query, so that each row still names its record.

The load order, lineage and the ledger's counts all depend on it, and a query should not have to
select it. So it is threaded through the analysed plan, after every `*` has been expanded.
"""

from typing import Any

from icefeed.engines.spark.jvm import from_seq, to_seq
from icefeed.engines.spark.versions import aggregate, without_ctes

ORIGIN = "_icefeed_origin"

# The plan's nodes that pass on all their child's columns.
_PASSING = {
    *("SubqueryAlias", "Filter", "Sort", "Window", "Generate", "LateralJoin", "ResolvedHint"),
    *("GlobalLimit", "LocalLimit", "Offset", "Sample", "Repartition", "RepartitionByExpression"),
    "RebalancePartitions",
}
_LEFT, _RIGHT = 0, 1
# By the type of a join, the sides from which every row of its result has a row. Others have both.
_KEPT_SIDES = {
    "LEFT OUTER": (_LEFT,),
    "RIGHT OUTER": (_RIGHT,),
    "FULL OUTER": (),
    "LEFT SEMI": (_LEFT,),
    "LEFT ANTI": (_LEFT,),
}


class Untraceable(Exception):
    """A query may give a row that has no record. The message names the construct at fault."""


def with_origin(plan: Any, parser: Any) -> Any:
    """Returns the plan with ORIGIN among its columns, or raises Untraceable.

    A row that stands for several records has the origin of the last.
    """
    inlined = without_ctes(plan)
    if not _has_origin_below(inlined):
        raise Untraceable("does not select from `batch`")
    return _Rewriter(parser).rewrite(inlined)


class _Rewriter:
    """Rewrites a plan's nodes so that each passes ORIGIN on."""

    def __init__(self, parser: Any) -> None:
        self._column = parser.parseExpression(ORIGIN)
        self._last_origin = parser.parseExpression(f"max({ORIGIN}) AS {ORIGIN}")

    def rewrite(self, node: Any) -> Any:
        if _has_origin(node):
            return node
        kind = node.nodeName()
        children = from_seq(node.children())
        if kind == "Join":
            return self._rewrite_join(node, children)
        if not all(map(_has_origin_below, children)):
            raise Untraceable(f"has a {kind.upper()} with a part that does not read `batch`")
        if kind in _PASSING or kind == "Union":
            return node.withNewChildren(to_seq([self.rewrite(child) for child in children]))
        if kind == "View":
            return self.rewrite(children[0])
        if kind == "Project":
            columns = to_seq([*from_seq(node.projectList()), self._column])
            return node.copy(columns, self.rewrite(children[0]))
        if kind == "Aggregate":
            return self._rewrite_grouping(
                node.groupingExpressions(), node.aggregateExpressions(), node
            )
        if kind == "Distinct":
            return self._rewrite_grouping(node.output(), node.output(), node)
        words = {"Expand": "ROLLUP, CUBE or UNPIVOT", "WithCTE": "a recursive WITH"}
        raise Untraceable(f"uses {words.get(kind, kind.upper())}")

    def _rewrite_grouping(self, keys: Any, columns: Any, node: Any) -> Any:
        return aggregate(
            keys, to_seq([*from_seq(columns), self._last_origin]), self.rewrite(node.child())
        )

    def _rewrite_join(self, node: Any, sides: list[Any]) -> Any:
        kind = node.joinType().sql()
        for side in _KEPT_SIDES.get(kind, (_LEFT, _RIGHT)):
            if _has_origin_below(sides[side]):
                sides[side] = self.rewrite(sides[side])
                return node.withNewChildren(to_seq(sides))
        raise Untraceable(f"has a {kind} JOIN that keeps rows without a match in `batch`")


def _has_origin(node: Any) -> bool:
    return f"{ORIGIN}#" in node.output().mkString(" ")


def _has_origin_below(node: Any) -> bool:
    return _has_origin(node) or any(map(_has_origin_below, from_seq(node.children())))
