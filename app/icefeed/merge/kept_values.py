"""Keeps track of the values that a row has kept in place of Debezium's placeholder.

Say that event 1 sets a large value, event 2 changes it, and event 3 leaves it as it was. If 2 comes
last, it is late, and yet it has the row's right value. So the row's order records that its value is
from event 1, and event 2 then replaces that value alone.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from icefeed.formats.changes.orders import INCOMPLETE
from icefeed.merge import event_orders
from icefeed.merge.arrays import NONE, Flags, Indexes, column, take_or, with_column, with_texts
from icefeed.merge.folding import Fold
from icefeed.merge.placeholders import are_placeholders
from icefeed.merge.rules import MergeRules
from icefeed.merge.timeline import Timeline
from icefeed.schema.own_columns import CHANGE_ORDER


def are_tracked(rules: MergeRules) -> bool:
    """Whether rows record the events of their kept values. With `partial`, any value may be one."""
    return rules.is_ordered_by_events and not rules.is_partial


class LateValues:
    """The values of late events that are newer than those which stored rows have kept."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._records_by_column: dict[str, dict[int, int]] = defaultdict(dict)
        """For each column, the record whose value each stored row is to get."""
        self._sources_by_row: dict[int, dict[str, str]] = {}
        self.is_giver: Flags = np.zeros(len(timeline.records), bool)
        """Whether each record has such a value."""
        if are_tracked(timeline.rules):
            self._find()

    @property
    def mended_rows(self) -> Indexes:
        """The stored rows that get a value."""
        return np.array(sorted(self._sources_by_row), np.int64)

    def mended_table(self) -> pa.Table:
        """Returns all the stored rows, with the newer values."""
        timeline = self._timeline
        stored = timeline.stored
        if not self._sources_by_row:
            return stored
        for name, record_by_row in self._records_by_column.items():
            records = np.full(len(stored), NONE)
            records[list(record_by_row)] = list(record_by_row.values())
            values = take_or(column(timeline.records, name), records, column(stored, name))
            stored = with_column(stored, name, values)
        orders = {
            row: event_orders.with_sources(timeline.stored_orders[row].as_py(), sources)
            for row, sources in self._sources_by_row.items()
        }
        return with_texts(stored, CHANGE_ORDER.name, orders)

    def _find(self) -> None:
        timeline = self._timeline
        stored_orders = column(timeline.stored, CHANGE_ORDER.name)
        has_kept = np.isin(
            timeline.stored_rows, np.flatnonzero(event_orders.have_sources(stored_orders))
        )
        late = np.flatnonzero(has_kept & timeline.is_behind_table & ~timeline.deletes)
        late_records = timeline.records.take(late)
        orders = late_records[CHANGE_ORDER.name].to_pylist()
        placeholders = {
            n: are_placeholders(column(late_records, n)) for n in timeline.rules.written
        }
        for index, (record, order) in enumerate(zip(late.tolist(), orders, strict=True)):
            row = int(timeline.stored_rows[record])
            sources = self._sources_by_row.get(row) or event_orders.sources_in(
                stored_orders[row].as_py()
            )
            assert sources is not None
            for name, source in sources.items():
                if name in placeholders and order > source and not placeholders[name][index]:
                    sources[name] = order
                    self._sources_by_row[row] = sources
                    self._records_by_column[name][row] = record
                    self.is_giver[record] = True


def with_sources(rows: pa.Table, timeline: Timeline, fold: Fold) -> pa.Table:
    """Returns the folded rows, with the events of their kept values recorded in their orders."""
    if not are_tracked(timeline.rules) or not fold.placeholders:
        return rows
    event_order = column(timeline.records, CHANGE_ORDER.name)
    stored_order = column(timeline.stored, CHANGE_ORDER.name)

    def source_of(name: str, giver: int, base_row: int) -> str | None:
        if giver != NONE:
            return str(event_order[giver].as_py())
        order = stored_order[base_row].as_py() or ""
        sources = event_orders.sources_in(order)
        if sources is None:
            return None
        return sources.get(name) or str(timeline.stored_orders[base_row].as_py() or "")

    sources_by_row: dict[int, dict[str, str | None]] = defaultdict(dict)
    for name, flags in fold.placeholders.items():
        givers = fold.givers(name)
        for row in np.flatnonzero(flags[fold.last_records]).tolist():
            sources_by_row[row][name] = source_of(name, givers[row], fold.base_rows[row])
    orders = {}
    for row, sources in sources_by_row.items():
        known = {name: source for name, source in sources.items() if source is not None}
        order = event_order[fold.last_records[row]].as_py()
        if known == sources and order.endswith(INCOMPLETE):
            orders[row] = event_orders.with_sources(order, known)
    return with_texts(rows, CHANGE_ORDER.name, orders)
