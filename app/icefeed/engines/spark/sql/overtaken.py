"""The records that a merge would drop, although their values are nowhere else.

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
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.schema.text import Code
from icefeed.schema.types import Field, Struct, walk
from icefeed.worker.positions import POSITION, ROW_BITS, RefusedRows

_EARLIER, _DELETED_EARLIER, _NUMBER = (f"_icefeed_{n}" for n in ("earlier", "deleted", "number"))
_NEWEST = "_icefeed_newest"
_OVERTAKEN = "a newer record of its key has overtaken it"
_AGAIN = "if its values are to apply, send them again"


@dataclass(frozen=True)
class RetriedPieces:
    """By the ranks of their pieces."""

    files: Collection[int]
    rejects: Collection[int]
    old_rejects: Collection[int]
    """From before the deletes that are still remembered."""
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
    destination = settings.destination
    found = (
        list(_of_retried(bool(deleted), merge_key, destination, retried)) if retried.files else []
    )
    if destination.partial and merge_key.order:
        found.append(_of_partial(storable_columns(rows), merge_key, destination))
    if change_orders.are_in_use(settings):
        found += _of_events(bool(deleted), merge_key, retried)
    limits = [Limit(when, None, f"{why}; {_AGAIN}", Code.OVERTAKEN) for when, why in found]
    if not limits:
        return []
    window = f"PARTITION BY {', '.join(merge_key.key_columns('t'))} ORDER BY {POSITION}"
    more = f"row_number() OVER ({window}) AS {_NUMBER}"
    if merge_key.order:
        above, order = (
            f"OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)",
            merge_key.order_column("t"),
        )
        more += f", max({order}) {above} AS {_EARLIER}"
        of_all = f"OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)"
        more += f", max({order}) {of_all} AS {_NEWEST}"
        more += f", max(IF({IS_DELETE}, {order}, NULL)) {above} AS {_DELETED_EARLIER}"
    with sql.view(rows) as view:
        joined = f"""(SELECT *, {more} FROM {view} t) `new`
            LEFT JOIN {target} `old` ON {merge_key.same_key("`old`", "`new`")}"""
        if deleted:
            joined += f" LEFT JOIN ({deleted}) gone ON {merge_key.same_key('gone', '`new`')}"
        return find_refusals(sql, joined, limits)


def _of_retried(
    has_deleted: bool, merge_key: MergeKey, destination: DestinationSettings, retried: RetriedPieces
) -> Iterator[tuple[str, str]]:
    is_retried, is_stored = (
        _among(retried.files),
        f"{merge_key.key_columns('`old`')[0]} IS NOT NULL",
    )
    if destination.mode == "insert_missing":
        yield f"{is_retried} AND ({is_stored} OR {_NUMBER} > 1)", "its key has a row already"
    elif merge_key.order:
        own, stored = merge_key.order_column("`new`"), merge_key.order_column("`old`")
        if destination.order_by == SOURCE_MODIFIED_AT.name:
            stored = f"coalesce({stored}, timestamp_micros({retried.unordered_micros:d}))"
        latest = f"IF({is_stored}, {stored}, {DELETED_AS_OF if has_deleted else 'NULL'})"
        is_known = f"({is_stored} OR {latest} IS NOT NULL)"
        # A record that ties with it may have come after it.
        is_behind = f"{own} <= {latest} OR ({own} IS NULL AND {is_known})"
        yield f"{is_retried} AND ({is_behind} OR {_is_before(own, _EARLIER)})", _OVERTAKEN
        if has_deleted and retried.old_rejects:
            reason = "it is older than destination.keep_deletes_for, so its key may be deleted"
            yield f"{_among(retried.old_rejects)} AND NOT {is_known}", reason
    elif retried.rejects:
        reason = "without destination.order_by, a newer record may have overtaken it"
        yield f"{_among(retried.rejects)} AND ({is_stored} OR {destination.removes_rows})", reason
    if when := destination.update_when:
        is_kept = f"{is_stored} AND NOT {IS_DELETE} AND {parenthesized(when)} IS NOT TRUE"
        yield f"{is_retried} AND {is_kept}", "destination.update_when keeps the stored row"


def _of_events(
    has_deleted: bool, merge_key: MergeKey, retried: RetriedPieces
) -> Iterator[tuple[str, str]]:
    """Yields the conditions and reasons for Debezium's events."""
    own = merge_key.order_column("`new`")
    stored = merge_key.order_column("`old`")
    latest = f"coalesce({stored}, {DELETED_AS_OF})" if has_deleted else stored
    if retried.files:
        is_behind = change_orders.is_before_bare(own, latest, or_ties=True)
        yield f"{_among(retried.files)} AND {is_behind}", _OVERTAKEN
    is_late = f"({own} < {stored} OR {change_orders.is_before_bare(own, stored)})"
    yield (
        f"{is_late} AND endswith({stored}, '{INCOMPLETE}') AND NOT {IS_DELETE}",
        "it came after a newer event, which may have left out its values",
    )
    yield from change_orders.doubts(own, f"greatest({latest}, {_NEWEST})")


def _of_partial(
    columns: Struct, merge_key: MergeKey, destination: DestinationSettings
) -> tuple[str, str]:
    own, stored = merge_key.order_column("`new`"), merge_key.order_column("`old`")
    conditions = [f"({_is_before(own, _EARLIER)} OR {_is_before(own, stored)})", f"NOT {IS_DELETE}"]
    if destination.removes_rows:
        conditions.append(f"({_DELETED_EARLIER} >= {own}) IS NOT TRUE")
    if destination.order_by != SOURCE_MODIFIED_AT.name:  # Else only batching made it late.
        paths = (quoted(*(f.name for f in path)) for path in walk(columns) if _is_one_value(path))
        fills = (f"(`new`.{path} IS NOT NULL AND `old`.{path} IS NULL)" for path in paths)
        conditions.append(f"({' OR '.join(fills)})")
    return " AND ".join(conditions), "it came after a newer record, which may lack its values"


def _is_before(time: str, other: str) -> str:
    return f"coalesce({time} < {other}, {other} IS NOT NULL)"


def _among(ranks: Collection[int]) -> str:
    return f"shiftright({POSITION}, {ROW_BITS}) IN ({', '.join(map(str, ranks))})"


def _is_one_value(path: tuple[Field, ...]) -> bool:
    *above, last = path
    return all(isinstance(f.type, Struct) for f in above) and not isinstance(last.type, Struct)
