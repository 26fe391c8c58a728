"""Finds the records that a merge would drop, although their values are nowhere else.

A whole record that is late loses nothing, since the row would have ended the same. A retried one is
the only copy of a reject, and a partial one may hold what no newer record has.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes.orders import INCOMPLETE
from icefeed.merge import event_orders, kept_values
from icefeed.merge.arrays import (
    NONE,
    Flags,
    at,
    column,
    differs_from_previous,
    max_before,
    take,
    take_or,
    to_flags,
)
from icefeed.merge.change import Question, UpdateWhen
from icefeed.merge.placeholders import with_kept_values
from icefeed.merge.timeline import Objection, Timeline
from icefeed.worker.positions import IS_DELETE, POSITION

_OVERTAKEN = "a newer record of its key has overtaken it"
_ADVICE = "if its values are to apply, send them again"

_Cases = Iterator[tuple[Flags, str]]


def overtaken_records(
    timeline: Timeline, update_when: UpdateWhen | None, still_counts: Flags
) -> Iterator[Objection]:
    """Yields the objections. `still_counts` flags the late records whose values reach their row."""
    rules = timeline.rules
    may_be_lost = ~(timeline.is_truncated | still_counts)
    cases: list[tuple[Flags, str]] = []
    if rules.retried.files:
        cases += _retried_cases(timeline)
        if update_when:
            cases.append(_retried_and_held_back(timeline, update_when))
    if rules.is_partial and rules.order:
        cases.append(_late_and_partial(timeline))
    if rules.is_ordered_by_events:
        cases += _event_cases(timeline)
    for flags, why in cases:
        yield Objection(flags & may_be_lost, f"{why}; {_ADVICE}")
    if rules.has_shards:
        why = "it is older than a truncation, which may be of another partition or shard"
        yield Objection(timeline.is_truncated & ~timeline.deletes, f"{why}; {_ADVICE}")


def _retried_cases(timeline: Timeline) -> _Cases:
    rules = timeline.rules
    is_retried = timeline.is_from(rules.retried.files)
    is_stored = timeline.stored_rows != NONE
    if rules.mode == "insert_missing":
        is_first = differs_from_previous(timeline.keys)
        yield is_retried & (is_stored | ~is_first), "its key has a row already"
    elif rules.order:
        first_ranks = timeline.first_ranks
        is_known = is_stored | (first_ranks > 0)
        first_ranks = np.where(is_stored & (first_ranks == 0), timeline.unordered_rank, first_ranks)
        # A record that ties with the table may have come before the one that is there.
        is_behind = is_known & (timeline.ranks <= first_ranks)
        yield is_retried & (is_behind | (timeline.ranks < timeline.earlier_ranks)), _OVERTAKEN
        if rules.removes_rows:
            reason = "it is older than destination.keep_deletes_for, so its key may be deleted"
            yield timeline.is_from(rules.retried.old_rejects) & ~is_known, reason
    else:
        reason = "without destination.order_by, a newer record may have overtaken it"
        yield timeline.is_from(rules.retried.rejects) & (is_stored | rules.removes_rows), reason


def _retried_and_held_back(timeline: Timeline, update_when: UpdateWhen) -> tuple[Flags, str]:
    is_update = (timeline.stored_rows != NONE) & ~timeline.deletes
    asked = np.flatnonzero(timeline.is_from(timeline.rules.retried.files) & is_update)
    old = timeline.stored.take(timeline.stored_rows[asked])
    new = timeline.records.take(asked).drop_columns([POSITION, IS_DELETE])
    if timeline.rules.changes == "debezium":
        new = with_kept_values(new, old, timeline.rules.written)
    question = Question(old, new, timeline.positions[asked], is_folded=False)
    is_held_back = np.zeros(len(timeline.records), bool)
    is_held_back[asked] = ~update_when(question)
    return is_held_back, "destination.update_when keeps the stored row"


def _late_and_partial(timeline: Timeline) -> tuple[Flags, str]:
    rules, ranks = timeline.rules, timeline.ranks
    stored_ranks = at(timeline.stored_ranks, timeline.stored_rows, default=0)
    is_lost = (ranks < np.maximum(timeline.earlier_ranks, stored_ranks)) & ~timeline.deletes
    stored_rows = timeline.stored_rows
    if rules.removes_rows:  # A delete that followed it would have removed its values anyway.
        deleted_ranks = max_before(timeline.keys, np.where(timeline.deletes, ranks, 0))
        is_lost &= (ranks == 0) | (deleted_ranks < ranks)
        # Once the batch has removed the stored row, its values stand in for nothing.
        removals = (timeline.applies & timeline.deletes).astype(np.int64)
        stored_rows = np.where(max_before(timeline.keys, removals) > 0, NONE, stored_rows)
    if is_lost.any() and not rules.is_ordered_by_file_time:  # That is late only by batching.
        fills_a_gap = np.zeros(len(ranks), bool)
        for name in rules.written:
            stored = take(column(timeline.stored, name), stored_rows)
            fills_a_gap |= _fills_a_gap(column(timeline.records, name), stored)
        is_lost &= fills_a_gap
    return is_lost, "it came after a newer record, which may lack its values"


def _fills_a_gap(new: pa.Array, old: pa.Array) -> Flags:
    """Flags the rows where `new` has a value and `old` has none, inside structs too."""
    if not pa.types.is_struct(new.type):
        return to_flags(pc.and_(new.is_valid(), old.is_null()))
    fills = np.zeros(len(new), bool)
    for new_member, old_member in zip(new.flatten(), old.flatten(), strict=True):
        fills |= _fills_a_gap(new_member, old_member)
    return fills


def _event_cases(timeline: Timeline) -> _Cases:
    rules = timeline.rules
    orders = rules.order_of(timeline.records)
    if rules.retried.files:
        is_behind = event_orders.precede_bare(orders, timeline.first_orders, or_tie=True)
        yield timeline.is_from(rules.retried.files) & is_behind, _OVERTAKEN

    stored_orders = rules.order_of(timeline.stored)
    has_unknown_values = to_flags(pc.ends_with(stored_orders, INCOMPLETE))
    if kept_values.are_tracked(rules):
        has_unknown_values = has_unknown_values & ~event_orders.have_sources(stored_orders)
    may_have_them = np.isin(timeline.stored_rows, np.flatnonzero(has_unknown_values))
    yield (
        may_have_them & timeline.is_behind_table & ~timeline.deletes,
        "it came after a newer event, which may have left out its values",
    )

    last = timeline.last_by_key(np.ones(len(orders), bool))[timeline.keys]
    is_table_newest = timeline.first_ranks > timeline.ranks[last]
    older = np.flatnonzero(timeline.ranks < np.maximum(timeline.first_ranks, timeline.ranks[last]))
    newest_records = np.where(is_table_newest, NONE, last)[older]
    newest = take_or(orders, newest_records, timeline.first_orders.take(older))
    for flags, reason in event_orders.doubts(orders.take(older), newest):
        is_in_doubt = np.zeros(len(orders), bool)
        is_in_doubt[older] = flags
        yield is_in_doubt, reason
