"""Conditions on the orders of Debezium's events, which formats/changes/orders.py describes."""

from collections.abc import Iterator

from icefeed.config.settings import Settings
from icefeed.formats.changes.orders import (
    BY_OFFSET,
    BY_POSITION,
    BY_SENDING,
    INCOMPLETE,
    SNAPSHOT,
    UNTIMED,
)
from icefeed.schema.own_columns import CHANGE_ORDER

_STATEMENT_MILLIS = 60_000
"""How much earlier the time of a later change may be: MySQL's is the start of its statement."""
_FILE_MILLIS = 24 * 3_600_000
"""The same leeway for the times of files, which may come late."""
_ADD_TS_MS = "add ts_ms to the flattening's add.fields"


def are_in_use(settings: Settings) -> bool:
    """Whether the merge orders its records by the orders of Debezium's events."""
    is_debezium = settings.source.changes == "debezium"
    return is_debezium and settings.destination.order_by == CHANGE_ORDER.name


def is_before_bare(event: str, stored: str, or_ties: bool = False) -> str:
    """Returns a condition: that an event is older than a stored order which is a bare clock.

    Any whole order sorts after such a one, so the event's own clock is compared with it. Where both
    have a place in the log and no time of the connector's, the places are.
    """
    bare = f"replace({stored}, '{INCOMPLETE}', '')"
    clock = _clock(event) if or_ties else f"concat({_clock(event)}, ' ~')"
    before = "<=" if or_ties else "<"
    has_places = f"startswith({event}, '{BY_POSITION}') AND size(split({bare}, ' ')) > 2"
    is_new_log = (
        f"NOT {_is_untimed(event)} AND {_time(clock)} > {_time(bare)} + {_STATEMENT_MILLIS}"
    )
    by_place = f"{_after_time(clock)} {before} {_after_time(bare)} AND NOT ({is_new_log})"
    is_before = f"IF({has_places}, {by_place}, {clock} {before} {bare})"
    return f"coalesce(NOT contains({stored}, '|') AND {is_before}, false)"


def doubts(event: str, newest: str) -> Iterator[tuple[str, str]]:
    """Yields conditions, with their reasons, for an event whose order is in doubt.

    Such an event sorts before the newest of its key, although something else shows it to be later.
    """

    def both(pattern: str) -> list[str]:
        return [f"regexp_extract({order}, '{pattern}', 1)" for order in (event, newest)]

    is_late = f"{event} < {newest}"
    places = both(f"^{BY_SENDING}[|][^ |]+( [^|]*)")
    made = both(f"^{BY_SENDING}[|][^|]* ([^ |]+)[|]")
    yield (
        f"{is_late} AND {places[0]} > {places[1]} AND {made[0]} > {made[1]}",
        "the connector sent it before another event of its key, which the database made earlier; "
        "the connector's clock may have gone back",
    )
    gap = " - ".join(f"try_cast({time} AS BIGINT)" for time in both("[|][a-z]([0-9]+)"))
    streams = both(f"^{BY_OFFSET} ([^ ]+)")
    yield (
        f"""{is_late} AND {event} > '{BY_OFFSET}' AND {newest} < '{BY_POSITION}'
            AND {streams[0]} != {streams[1]} AND ({_is_untimed(event)} OR {gap} >= 0)""",
        f"its key has events in two partitions, whose offsets tell no order; {_ADD_TS_MS}",
    )
    leeway = f"""CASE WHEN {_is_untimed(f"concat({event}, {newest})")} THEN {_FILE_MILLIS}
        WHEN contains({newest}, '{SNAPSHOT}|') THEN 0 ELSE {_STATEMENT_MILLIS} END"""
    yield (
        f"{is_late} AND {event} < '{BY_SENDING}' AND {gap} > {leeway}",
        "another event of its key has an earlier time but a later place, as when a failover starts "
        f"a new log; {_ADD_TS_MS}",
    )


def _clock(order: str) -> str:
    return f"substring_index(substring_index({order}, '|', 2), '|', -1)"


def _is_untimed(order: str) -> str:
    return f"contains({order}, '|{UNTIMED}')"


def _time(clock: str) -> str:
    return f"try_cast(substring(substring_index({clock}, ' ', 1), 2) AS BIGINT)"


def _after_time(clock: str) -> str:
    return f"substring({clock}, instr({clock}, ' '))"
