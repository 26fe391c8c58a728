"""Compares the orders of Debezium's events, which formats/changes/orders.py describes.

A row that has kept values in place of Debezium's placeholder also says, at the end of its order,
from which events those values are. An event that comes late can then still bring a newer one.
"""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes.orders import (
    BY_OFFSET,
    BY_POSITION,
    BY_SENDING,
    INCOMPLETE,
    SNAPSHOT,
    UNTIMED,
)
from icefeed.merge.arrays import Flags, contain, to_flags

_STATEMENT_MILLIS = 60_000
"""How much earlier the time of a later change may be: MySQL's is the start of its statement."""
_FILE_MILLIS = 24 * 3_600_000
"""The same leeway for the times of files, which may come late."""
_ADD_TS_MS = "add ts_ms to the flattening's add.fields"
_SOURCES = " ~{"
"""Begins the JSON in a stored order that names the events of its kept values."""


def with_sources(order: str, sources: Mapping[str, str]) -> str:
    """Returns an incomplete event's order, with the order of each kept column's own event."""
    members = json.dumps(sources, separators=(",", ":")).removeprefix("{")
    return f"{order.removesuffix(INCOMPLETE)}{_SOURCES}{members}{INCOMPLETE}"


def sources_in(order: str) -> dict[str, str] | None:
    """Returns what `with_sources` has added. None if the row kept values of unknown events."""
    if not order.endswith(INCOMPLETE):
        return {}
    _, has_sources, members = order.removesuffix(INCOMPLETE).partition(_SOURCES)
    return json.loads("{" + members) if has_sources else None


def have_sources(orders: pa.Array) -> Flags:
    return contain(orders, _SOURCES)


def without_sources(orders: pa.Array) -> pa.Array:
    """Returns the orders as their events had them."""
    if not have_sources(orders).any():
        return orders
    return pc.replace_substring_regex(orders, r" ~\{.*", INCOMPLETE)


def precede_bare(events: pa.Array, stored: pa.Array, or_tie: bool = False) -> Flags:
    """Flags the events that are older than a stored order which is a bare clock.

    Release 0.2 stored such orders. Any whole order sorts after them, so text does not tell.
    """
    precedes = np.zeros(len(events), bool)
    is_bare = pc.and_(pc.invert(pc.match_substring(stored, "|")), events.is_valid())
    rows = np.flatnonzero(to_flags(is_bare))
    pairs = zip(events.take(rows).to_pylist(), stored.take(rows).to_pylist(), strict=True)
    precedes[rows] = [_precedes_bare(event, bare, or_tie) for event, bare in pairs]
    return precedes


def doubts(events: pa.Array, newest: pa.Array) -> Iterator[tuple[Flags, str]]:
    """Yields flags, with their reasons, for events whose order is in doubt.

    Each event sorts before the newest of its key. Something else may show it to be the later one.
    """

    def is_later_by(pattern: str) -> Flags:
        return to_flags(pc.greater(_extract(events, pattern), _extract(newest, pattern)))

    is_later_in_log = is_later_by(f"^{BY_SENDING}[|][^ |]+(?P<x> [^|]*)")
    was_made_later = is_later_by(f"^{BY_SENDING}[|][^|]* (?P<x>[^ |]+)[|]")
    yield (
        is_later_in_log & was_made_later,
        "the connector sent it before another event of its key, which the database made earlier; "
        "the connector's clock may have gone back",
    )

    lacks_connectors_time = to_flags(pc.less(events, BY_SENDING))
    if not lacks_connectors_time.any():
        return
    later_millis = _times(events) - _times(newest)
    is_untimed = contain(events, f"|{UNTIMED}")
    stream = f"^{BY_OFFSET} (?P<x>[^ ]+)"
    is_of_other_partition = (
        to_flags(pc.greater(events, BY_OFFSET))
        & to_flags(pc.less(newest, BY_POSITION))
        & to_flags(pc.not_equal(_extract(events, stream), _extract(newest, stream)))
    )
    yield (
        is_of_other_partition & (is_untimed | (later_millis >= 0)),
        f"its key has events in two partitions, whose offsets tell no order; {_ADD_TS_MS}",
    )

    leeway = np.select(
        [is_untimed | contain(newest, f"|{UNTIMED}"), contain(newest, f"{SNAPSHOT}|")],
        [_FILE_MILLIS, 0],
        default=_STATEMENT_MILLIS,
    )
    yield (
        lacks_connectors_time & (later_millis > leeway),
        "another event of its key has an earlier time but a later place, as when a failover starts "
        f"a new log; {_ADD_TS_MS}",
    )


def _precedes_bare(event: str, stored: str, or_tie: bool) -> bool:
    """Compares the event's own clock with a bare one, or their places if both have no better."""
    bare = stored.replace(INCOMPLETE, "")
    clock = event.split("|")[:2][-1]
    if not or_tie:
        clock += " ~"  # It now sorts after any clock that begins like it.
    if event.startswith(BY_POSITION) and bare.count(" ") >= 2:
        time, _, place = clock.partition(" ")
        bare_time, _, bare_place = bare.partition(" ")
        if f"|{UNTIMED}" not in event:
            if not (time[1:].isdigit() and bare_time[1:].isdigit()):
                return False
            if int(time[1:]) > int(bare_time[1:]) + _STATEMENT_MILLIS:
                return False  # A failover has started a new log.
        return place <= bare_place
    return clock <= bare


def _extract(orders: pa.Array, pattern: str) -> pa.Array:
    """Returns what the pattern's group `x` matches in each order, or else empty text."""
    return pc.struct_field(pc.extract_regex(orders, pattern), 0).fill_null("")


def _times(orders: pa.Array) -> np.ndarray:
    """Returns the time in each order's clock, in milliseconds, or NaN if it has none."""
    digits = pc.struct_field(pc.extract_regex(orders, "[|][a-z](?P<x>[0-9]+)"), 0)
    times: np.ndarray = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return times
