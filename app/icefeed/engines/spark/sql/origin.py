"""Carries a hidden column through a user's query, so that each row still names its record.

The load order, lineage and the ledger's counts all hang on it, and a query should not have to
select it. So it is threaded through the analysed plan, after every `*` has been expanded.
"""

from typing import Any

from icefeed.engines.spark.jvm import from_seq, to_seq
from icefeed.engines.spark.versions import aggregate, without_ctes

ORIGIN = "_icefeed_origin"

_PASSING = {
    *("SubqueryAlias", "Filter", "Sort", "Window", "Generate", "LateralJoin", "ResolvedHint"),
    *("GlobalLimit", "LocalLimit", "Offset", "Sample", "Repartition", "RepartitionByExpression"),
    "RebalancePartitions",
}
_KEPT_SIDES = {"LEFT OUTER": (0,), "RIGHT OUTER": (1,), "FULL OUTER": ()}
_KEPT_SIDES |= {"LEFT SEMI": (0,), "LEFT ANTI": (0,)}


class Untraceable(Exception):
    """The message names the construct behind which a row may have no record."""


def with_origin(plan: Any, parser: Any) -> Any:
    """A row that stands for several records has the origin of the last."""
    inlined = without_ctes(plan)
    if not _has_origin_below(inlined):
        raise Untraceable("does not select from `batch`")
    return _Threader(parser).threaded(inlined)


class _Threader:
    def __init__(self, parser: Any) -> None:
        self._column = parser.parseExpression(ORIGIN)
        self._last = parser.parseExpression(f"max({ORIGIN}) AS {ORIGIN}")

    def threaded(self, node: Any) -> Any:
        if _has_origin(node):
            return node
        kind, children = node.nodeName(), from_seq(node.children())
        if kind == "Join":
            return self._join(node, children)
        if not all(map(_has_origin_below, children)):
            raise Untraceable(f"has a {kind.upper()} with a part that does not read `batch`")
        if kind in _PASSING or kind == "Union":
            return node.withNewChildren(to_seq([self.threaded(child) for child in children]))
        if kind == "View":
            return self.threaded(children[0])
        if kind == "Project":
            columns = to_seq([*from_seq(node.projectList()), self._column])
            return node.copy(columns, self.threaded(children[0]))
        if kind == "Aggregate":
            return self._grouped(node.groupingExpressions(), node.aggregateExpressions(), node)
        if kind == "Distinct":
            return self._grouped(node.output(), node.output(), node)
        words = {"Expand": "ROLLUP, CUBE or UNPIVOT", "WithCTE": "a recursive WITH"}
        raise Untraceable(f"uses {words.get(kind, kind.upper())}")

    def _grouped(self, keys: Any, columns: Any, node: Any) -> Any:
        return aggregate(
            keys, to_seq([*from_seq(columns), self._last]), self.threaded(node.child())
        )

    def _join(self, node: Any, sides: list[Any]) -> Any:
        kind = node.joinType().sql()
        for side in _KEPT_SIDES.get(kind, (0, 1)):
            if _has_origin_below(sides[side]):
                sides[side] = self.threaded(sides[side])
                return node.withNewChildren(to_seq(sides))
        raise Untraceable(f"has a {kind} JOIN that keeps rows without a match in `batch`")


def _has_origin(node: Any) -> bool:
    return f"{ORIGIN}#" in node.output().mkString(" ")


def _has_origin_below(node: Any) -> bool:
    return _has_origin(node) or any(map(_has_origin_below, from_seq(node.children())))
