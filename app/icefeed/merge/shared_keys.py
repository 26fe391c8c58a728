"""Keeps a delete from removing the row that has just taken the key of the row that it is of.

While a statement swaps or shifts keys, two rows share a key: one has taken it, and the other leaves
it only later. So a delete spares a row that took the key in the same transaction, if either holds:

- their marks (formats/changes/handovers.py) show that the delete is of a row with other values;
- the row took the key from another one, for which no delete has come. DMS may repeat a change, so
  there it takes other values to show that it was another row.

The latter only seems so if that delete is late. The row's order therefore records since when the
key seems shared, and if such a delete does come, the delete that had spared the row applies.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes.dms import time_in_name
from icefeed.formats.changes.handovers import DIGESTS, IN, OUT, UNKNOWN_TRANSACTION, Handover
from icefeed.merge.arrays import (
    NONE,
    Flags,
    column,
    contain,
    differs_from_previous,
    with_texts,
)
from icefeed.merge.change import KeyRows
from icefeed.merge.rules import ORDER
from icefeed.merge.timeline import Objection, Timeline
from icefeed.schema.causes import RejectCode
from icefeed.schema.own_columns import CHANGE_ORDER
from icefeed.worker.positions import IS_DELETE, POSITION

_SHARING = " ~["
"""Begins the JSON at the end of a stored order that holds a `_Sharing`."""
_DMS_TRANSACTION = timedelta(minutes=5)
"""How far apart two changes of DMS may be, and still be taken for one transaction."""
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:")


class _Change(NamedTuple):
    """A key's record, stored row or earlier delete."""

    order: str
    is_delete: bool
    record: int = NONE
    stored_row: int = NONE

    @property
    def is_remembered(self) -> bool:
        """Whether it is a delete of which only the order is left."""
        return self.record == NONE and self.stored_row == NONE


class _Sharing(NamedTuple):
    """What a row's order records of the row that it has taken the key from."""

    since: str | None = None
    """The order of that other row, or None if the key was free."""
    delete_count: int = 0
    """How many remembered deletes lay between the two rows. One more shows that it was free."""
    spared_by: Sequence[str] = ()
    """The deletes that have spared the row, if they are soft and so are remembered nowhere else."""


@dataclass
class _Row:
    """The row that has a key, while that key's changes are followed."""

    change: _Change
    shared_since: str | None = None
    spared_by: list[_Change] = field(default_factory=list)

    def is_spared_by(self, delete: _Change) -> bool:
        if not _is_handover(self.change.order, delete.order):
            return False
        taking = Handover.of(self.change.order)
        leaving = Handover.of(delete.order)
        if taking.digests and not leaving.digests <= taking.digests:
            return True
        return self.shared_since is not None and _count_events([*self.spared_by, delete]) == 1


def without_sparing_deletes(timeline: Timeline, given: KeyRows) -> KeyRows | None:
    """Returns what to merge in place of `given`, or None if no key can be shared."""
    rules = timeline.rules
    if not (rules.changes and tuple(rules.order) == (CHANGE_ORDER.name,)):
        return None
    changes_by_key = _changes_by_key(timeline, _may_be_shared(timeline))
    if not changes_by_key:
        return None
    edits = _Edits(timeline)
    for changes in changes_by_key.values():
        edits.follow(changes)
    return edits.applied_to(given)


def unspared_rows(timeline: Timeline) -> Iterator[Objection]:
    """Objects to the records whose rows a delete would spare, but for the user's own `order_by`."""
    rules = timeline.rules
    has_marks = rules.changes and CHANGE_ORDER.name in timeline.records.column_names
    if not has_marks or tuple(rules.order) == (CHANGE_ORDER.name,):
        return
    orders = column(timeline.records, CHANGE_ORDER.name)
    is_first = differs_from_previous(timeline.keys)
    has_live_row = np.isin(timeline.stored_rows, np.flatnonzero(~timeline.stored_is_flagged))
    finds_row = np.where(is_first, has_live_row, ~np.roll(timeline.deletes, 1))
    is_last = np.roll(is_first, -1)
    is_lost = contain(orders, IN) & finds_row & timeline.applies & ~is_last
    for record in np.flatnonzero(is_lost).tolist():
        is_lost[record] = _is_handover(orders[record].as_py(), orders[record + 1].as_py() or "")
    reason = (
        "it takes a key that another row seems to leave only afterwards, as in a swap; remove "
        "destination.order_by and run `icefeed rebuild`, or send the row again"
    )
    yield Objection(is_lost, reason, RejectCode.AMBIGUOUS)


class _Edits:
    """Follows the changes of some keys, and collects what the merge must see otherwise."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._rules = timeline.rules
        self._sparing: list[_Change] = []
        self._record_orders: dict[int, str] = {}
        self._added: list[_Change] = []
        """Records that are made of stored rows, to delete those or to give them another order."""
        self._unordered_rows: list[int] = []
        """Stored rows whose order must not hold back the record that takes their place."""

    def follow(self, changes: list[_Change]) -> None:
        """Takes in all the changes of one key."""
        stored = next((change for change in changes if change.stored_row != NONE), None)
        sharing = self._sharing_of(stored)
        changes = sorted([*changes, *(_Change(order, True) for order in sharing.spared_by)])
        truncation = self._rules.truncated_at or ""
        row: _Row | None = None
        for change in changes:
            if change.order < truncation:
                continue
            if not change.is_delete:
                if change == stored:
                    row = _Row(change, self._still_shared_since(change, sharing, changes))
                else:
                    row = self._replaced(row, change) if row else _Row(change)
            elif row and row.is_spared_by(change):
                row.spared_by.append(change)
                self._sparing.append(change)
                if change == stored:
                    self._unordered_rows.append(change.stored_row)
            else:
                if row and stored and change.is_remembered:
                    self._apply_earlier_delete(change, stored)
                row = None
        if row:
            self._record_sharing(row, changes)

    def applied_to(self, given: KeyRows) -> KeyRows:
        timeline = self._timeline
        records = with_texts(timeline.records, CHANGE_ORDER.name, self._record_orders)
        is_sparing = np.isin(np.arange(len(records)), [change.record for change in self._sparing])
        orders = pa.array([change.order for change in self._sparing], pa.string())
        return replace(
            given,
            records=pa.concat_tables([records.filter(~is_sparing), self._added_records()]),
            stored=with_texts(given.stored, CHANGE_ORDER.name, dict.fromkeys(self._unordered_rows)),
            remembered=given.remembered.filter(~pc.field(ORDER).isin(orders)),
        )

    def _replaced(self, row: _Row, change: _Change) -> _Row:
        """Returns the key's row after an insert or update."""
        if Handover.of(change.order).direction != IN:
            return _Row(change)
        if row.shared_since is None and self._is_repeated(change, row.change):
            return _Row(change)
        return _Row(change, shared_since=row.shared_since or row.change.order)

    def _is_repeated(self, change: _Change, earlier: _Change) -> bool:
        """Whether a change has come before, so that the row which it finds may be its own."""
        if change.order == earlier.order:
            return True
        if self._rules.changes == "dms":
            return _are_alike(self._values_of(change), self._values_of(earlier))
        return "" < _place_in_log(change.order) <= _place_in_log(earlier.order)

    def _values_of(self, change: _Change) -> dict[str, str]:
        """Returns as text the values that a record or a stored row has from its file."""
        if change.record != NONE:
            (row,) = self._timeline.records.slice(change.record, 1).to_pylist()
        else:
            (row,) = self._timeline.stored.slice(change.stored_row, 1).to_pylist()
        names = (name for name in self._rules.written if name not in self._rules.own_columns)
        return {name: str(row[name]) for name in names if row.get(name) not in (None, "")}

    def _sharing_of(self, stored: _Change | None) -> _Sharing:
        if stored is None:
            return _Sharing()
        order = self._timeline.stored_orders[stored.stored_row].as_py() or ""
        _, has_sharing, members = order.partition(_SHARING)
        return _Sharing(*json.loads("[" + members)) if has_sharing else _Sharing()

    def _still_shared_since(
        self, stored: _Change, sharing: _Sharing, changes: Sequence[_Change]
    ) -> str | None:
        """Returns since when the stored row shares its key, unless a late delete disproves that."""
        if sharing.since is None or sharing.since < (self._rules.truncated_at or ""):
            return None
        if _count_deletes(changes, sharing.since, stored.order) > sharing.delete_count:
            return None
        return sharing.since

    def _apply_earlier_delete(self, delete: _Change, stored: _Change) -> None:
        """Deletes the stored row, if this delete of an earlier batch had spared it."""
        if delete.order > stored.order and Handover.of(stored.order).direction == IN:
            self._added.append(delete._replace(stored_row=stored.stored_row))

    def _record_sharing(self, row: _Row, changes: Sequence[_Change]) -> None:
        """Has the order of the key's last row say what later batches must know."""
        if self._rules.removes_rows:
            if row.change.record != NONE and row.shared_since is not None:
                count = _count_deletes(changes, row.shared_since, row.change.order)
                sharing = _Sharing(row.shared_since, count)
                self._record_orders[row.change.record] = _with_sharing(row.change.order, sharing)
            return

        spared_by = sorted({delete.order for delete in row.spared_by})
        sharing = _Sharing(row.shared_since, spared_by=spared_by)
        order = _with_sharing(row.change.order, sharing)
        if row.change.record != NONE:
            self._record_orders[row.change.record] = order
        elif order != self._timeline.stored_orders[row.change.stored_row].as_py():
            self._added.append(row.change._replace(order=order))
            self._unordered_rows.append(row.change.stored_row)

    def _added_records(self) -> pa.Table:
        schema = self._timeline.records.schema
        places = np.array([change.stored_row for change in self._added], np.int64)
        rows = self._timeline.stored.take(places)
        arrays = {field.name: pa.nulls(len(rows), field.type) for field in schema}
        arrays |= {name: rows[name] for name in rows.column_names if name in arrays}
        arrays[CHANGE_ORDER.name] = [change.order for change in self._added]
        arrays[IS_DELETE] = [change.is_delete for change in self._added]
        arrays[POSITION] = np.full(len(rows), NONE)
        return pa.table(arrays, schema=schema)


def _may_be_shared(timeline: Timeline) -> Flags:
    """Flags the keys that are worth following change by change."""
    orders = column(timeline.records, CHANGE_ORDER.name)
    follows_row = ~(differs_from_previous(timeline.keys) | np.roll(timeline.deletes, 1))
    may_find_row = follows_row | (timeline.stored_rows != NONE)
    is_shared = np.zeros(timeline.key_count, bool)
    is_shared[timeline.keys[contain(orders, IN) & may_find_row]] = True
    is_shared[timeline.keys[contain(orders, DIGESTS)]] = True

    stored_orders = timeline.stored_orders
    is_marked = contain(stored_orders, _SHARING) | contain(stored_orders, DIGESTS)
    if not timeline.rules.is_truncating:
        is_marked &= np.isin(timeline.stored_keys, timeline.keys)
    is_shared[timeline.stored_keys[is_marked]] = True
    return is_shared


def _changes_by_key(timeline: Timeline, is_wanted: Flags) -> dict[int, list[_Change]]:
    """Returns the changes of the flagged keys, without the rows that a stored one has replaced."""
    changes: dict[int, list[_Change]] = defaultdict(list)
    if not is_wanted.any():
        return changes
    is_flagged = timeline.stored_is_flagged
    for row in np.flatnonzero(is_wanted[timeline.stored_keys] & timeline.stored_is_newest).tolist():
        order = (timeline.stored_orders[row].as_py() or "").partition(_SHARING)[0]
        changes[timeline.stored_keys[row]].append(_Change(order, is_flagged[row], stored_row=row))

    has_live_row = np.isin(timeline.stored_rows, np.flatnonzero(~is_flagged))
    is_replaced = has_live_row & timeline.is_behind_table & ~timeline.deletes
    orders = column(timeline.records, CHANGE_ORDER.name)
    for record in np.flatnonzero(is_wanted[timeline.keys] & ~is_replaced).tolist():
        change = _Change(orders[record].as_py() or "", timeline.deletes[record], record)
        changes[timeline.keys[record]].append(change)

    orders = column(timeline.remembered, ORDER)
    for row in np.flatnonzero(is_wanted[timeline.remembered_keys]).tolist():
        changes[timeline.remembered_keys[row]].append(_Change(orders[row].as_py() or "", True))
    return changes


def _with_sharing(order: str, sharing: _Sharing) -> str:
    if sharing.since is None and not sharing.spared_by:
        return order
    return order + _SHARING + json.dumps(sharing, separators=(",", ":")).removeprefix("[")


def _is_handover(earlier: str, later: str) -> bool:
    """Whether a row takes a key, and then one leaves it in the same transaction."""
    if (Handover.of(earlier).direction, Handover.of(later).direction) != (IN, OUT):
        return False
    transaction = Handover.of(earlier).transaction
    if not transaction or transaction != Handover.of(later).transaction:
        return False
    if transaction != UNKNOWN_TRANSACTION:
        return True
    start = time_in_name(earlier)
    end = time_in_name(later)
    return start is not None and end is not None and end - start <= _DMS_TRANSACTION


def _count_deletes(changes: Iterable[_Change], after: str, before: str) -> int:
    return _count_events(one for one in changes if one.is_delete and after < one.order < before)


def _count_events(changes: Iterable[_Change]) -> int:
    """Counts changes. One that was sent twice counts once, if its place in the log shows that."""
    places = ((_place_in_log(change.order), change.order) for change in changes)
    return len({place if " " in place else order for place, order in places})


def _are_alike(one: dict[str, str], other: dict[str, str]) -> bool:
    """Whether two rows agree where both have a value, but for one time, which DMS may have set."""
    differing = [value for name, value in one.items() if other.get(name, value) != value]
    return len(differing) <= 1 and all(map(_TIME.match, differing))


def _place_in_log(order: str) -> str:
    """Returns Debezium's clock without its first time, which changes if the event is sent again."""
    parts = order.split("|")
    return parts[1].partition(" ")[2] if len(parts) > 1 else ""
