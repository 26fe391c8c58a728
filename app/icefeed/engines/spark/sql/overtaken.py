"""Finds the records that a merge would drop, although their values are nowhere else.

A whole record that is late loses nothing, since the row would have ended the same. A retried one is
the only copy of a reject, and a partial one may hold what no newer record has.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pyspark.sql import DataFrame

from icefeed.config.settings import DestinationSettings, Settings
from icefeed.engines.spark.sql import change_orders
from icefeed.engines.spark.sql.deletes import DELETED_AS_OF, MergeKey
from icefeed.engines.spark.sql.session import SqlSession, parenthesized, quoted
from icefeed.engines.spark.sql.table_checks import find_refusals
from icefeed.engines.spark.sql.transform import IS_DELETE, storable_columns
from icefeed.engines.spark.table import Limit
from icefeed.formats.changes.orders import INCOMPLETE
from icefeed.schema.causes import RejectCode
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.schema.types import Field, Struct, walk
from icefeed.worker.positions import POSITION, ROW_BITS, RefusedRows

# Columns that are computed over the records of one key in the batch.
_NUMBER = "_icefeed_number"  # The record's place among them, from 1.
_EARLIER = "_icefeed_earlier"  # The highest order among those before it.
_DELETED_EARLIER = "_icefeed_deleted"  # The same among the deletes before it.
_NEWEST = "_icefeed_newest"  # The highest order among all.
_OVERTAKEN = "a newer record of its key has overtaken it"
_ADVICE = "if its values are to apply, send them again"


@dataclass(frozen=True)
class RetriedPieces:
    """The ranks of the batch's pieces whose records came before, and are now retried."""

    files: Collection[int]
    """The pieces of all the files that are retried."""
    rejects: Collection[int]
    """The pieces that hold stored rejects."""
    old_rejects: Collection[int]
    """The pieces with rejects that are older than the deletes which are still remembered."""
    unordered_micros: int
    """No row without a `_source_modified_at` is newer than this."""


def overtaken_records(
    sql: SqlSession,
    rows: DataFrame,
    target: str,
    deleted: str | None,
    merge_key: MergeKey,
    settings: Settings,
    retried: RetriedPieces,
) -> list[RefusedRows]:
    """Returns the records to refuse. `deleted` is the query from `deletes.remembered_query`."""
    destination = settings.destination
    cases: list[tuple[str, str]] = []
    if retried.files:
        cases += _retried_cases(bool(deleted), merge_key, destination, retried)
    if destination.partial and merge_key.order:
        cases.append(_partial_case(storable_columns(rows), merge_key, destination))
    if change_orders.are_in_use(settings):
        cases += _event_cases(bool(deleted), merge_key, retried)
    limits = [Limit(when, None, f"{why}; {_ADVICE}", RejectCode.OVERTAKEN) for when, why in cases]
    if not limits:
        return []
    window = f"PARTITION BY {', '.join(merge_key.key_columns('t'))} ORDER BY {POSITION}"
    window_columns = f"row_number() OVER ({window}) AS {_NUMBER}"
    if merge_key.order:
        order = merge_key.order_column("t")
        above = f"OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        window_columns += f", max({order}) {above} AS {_EARLIER}"
        of_all = f"OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)"
        window_columns += f", max({order}) {of_all} AS {_NEWEST}"
        window_columns += f", max(IF({IS_DELETE}, {order}, NULL)) {above} AS {_DELETED_EARLIER}"
    with sql.view(rows) as view:
        joined = f"""(SELECT *, {window_columns} FROM {view} t) `new`
            LEFT JOIN {target} `old` ON {merge_key.same_key("`old`", "`new`")}"""
        if deleted:
            joined += f" LEFT JOIN ({deleted}) gone ON {merge_key.same_key('gone', '`new`')}"
        return find_refusals(sql, joined, limits)


def _retried_cases(
    has_deleted: bool, merge_key: MergeKey, destination: DestinationSettings, retried: RetriedPieces
) -> Iterator[tuple[str, str]]:
    """Yields the conditions and reasons for retried records."""
    is_retried = _is_from_pieces(retried.files)
    is_stored = f"{merge_key.key_columns('`old`')[0]} IS NOT NULL"
    if destination.mode == "insert_missing":
        yield f"{is_retried} AND ({is_stored} OR {_NUMBER} > 1)", "its key has a row already"
    elif merge_key.order:
        order, stored = merge_key.order_column("`new`"), merge_key.order_column("`old`")
        if destination.order_by == SOURCE_MODIFIED_AT.name:
            stored = f"coalesce({stored}, timestamp_micros({retried.unordered_micros:d}))"
        latest = f"IF({is_stored}, {stored}, {DELETED_AS_OF if has_deleted else 'NULL'})"
        is_known = f"({is_stored} OR {latest} IS NOT NULL)"
        # A record that ties with it may have come after it.
        is_behind = f"{order} <= {latest} OR ({order} IS NULL AND {is_known})"
        yield f"{is_retried} AND ({is_behind} OR {_is_before(order, _EARLIER)})", _OVERTAKEN
        if has_deleted and retried.old_rejects:
            reason = "it is older than destination.keep_deletes_for, so its key may be deleted"
            yield f"{_is_from_pieces(retried.old_rejects)} AND NOT {is_known}", reason
    elif retried.rejects:
        reason = "without destination.order_by, a newer record may have overtaken it"
        yield (
            f"{_is_from_pieces(retried.rejects)} AND ({is_stored} OR {destination.removes_rows})",
            reason,
        )
    if when := destination.update_when:
        is_kept = f"{is_stored} AND NOT {IS_DELETE} AND {parenthesized(when)} IS NOT TRUE"
        yield f"{is_retried} AND {is_kept}", "destination.update_when keeps the stored row"


def _event_cases(
    has_deleted: bool, merge_key: MergeKey, retried: RetriedPieces
) -> Iterator[tuple[str, str]]:
    """Yields the conditions and reasons for Debezium's events."""
    order = merge_key.order_column("`new`")
    stored = merge_key.order_column("`old`")
    latest = f"coalesce({stored}, {DELETED_AS_OF})" if has_deleted else stored
    if retried.files:
        is_behind = change_orders.is_before_bare(order, latest, or_ties=True)
        yield f"{_is_from_pieces(retried.files)} AND {is_behind}", _OVERTAKEN
    is_late = f"({order} < {stored} OR {change_orders.is_before_bare(order, stored)})"
    yield (
        f"{is_late} AND endswith({stored}, '{INCOMPLETE}') AND NOT {IS_DELETE}",
        "it came after a newer event, which may have left out its values",
    )
    yield from change_orders.doubts(order, f"greatest({latest}, {_NEWEST})")


def _partial_case(
    columns: Struct, merge_key: MergeKey, destination: DestinationSettings
) -> tuple[str, str]:
    """Returns the condition and the reason for a late partial record whose values may be lost."""
    order, stored = merge_key.order_column("`new`"), merge_key.order_column("`old`")
    conditions = [
        f"({_is_before(order, _EARLIER)} OR {_is_before(order, stored)})",
        f"NOT {IS_DELETE}",
    ]
    if destination.removes_rows:
        conditions.append(f"({_DELETED_EARLIER} >= {order}) IS NOT TRUE")
    if destination.order_by != SOURCE_MODIFIED_AT.name:  # That order is late only by batching.
        paths = (quoted(*(f.name for f in path)) for path in walk(columns) if _is_leaf(path))
        fills = (f"(`new`.{path} IS NOT NULL AND `old`.{path} IS NULL)" for path in paths)
        conditions.append(f"({' OR '.join(fills)})")
    return " AND ".join(conditions), "it came after a newer record, which may lack its values"


def _is_before(time: str, other: str) -> str:
    """Returns a condition: that `time` is earlier. A null is earlier than any time."""
    return f"coalesce({time} < {other}, {other} IS NOT NULL)"


def _is_from_pieces(ranks: Collection[int]) -> str:
    return f"shiftright({POSITION}, {ROW_BITS}) IN ({', '.join(map(str, ranks))})"


def _is_leaf(path: tuple[Field, ...]) -> bool:
    """Whether the path leads through structs alone to a field that is no struct."""
    *above, last = path
    return all(isinstance(f.type, Struct) for f in above) and not isinstance(last.type, Struct)
