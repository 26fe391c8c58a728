"""Works out the row that each key's records leave, as if they were applied one after another.

Each value is that of the last record to give one, or else the stored row's. A whole record gives
every value, null included. A patch, which is a partial record or a soft delete, gives those that
are not null, inside structs too. No record gives a value for which it has Debezium's placeholder.
A change that begins a new row is whole, even with `partial`.
"""

from functools import cached_property

import numpy as np
import pyarrow as pa

from icefeed.formats.changes.handovers import IN
from icefeed.merge.arrays import (
    NONE,
    Flags,
    Indexes,
    column,
    contain,
    defaults,
    differs_from_previous,
    take,
    take_or,
    to_flags,
)
from icefeed.merge.placeholders import are_placeholders
from icefeed.merge.rescued import joined_rescues
from icefeed.merge.timeline import Timeline
from icefeed.schema.own_columns import CHANGE_ORDER
from icefeed.schema.rescue import RESCUED
from icefeed.worker.positions import IS_DELETE, POSITION


class Fold:
    """The result for each key that has a row after its records have applied.

    The arrays have an item for each such key, in the order of `keys`.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._rules = rules = timeline.rules
        is_removal = timeline.applies & timeline.deletes & rules.removes_rows
        last_removal = timeline.last_by_key(is_removal)
        is_after_removal = np.arange(len(timeline.records)) > last_removal[timeline.keys]
        self._counts = timeline.applies & is_after_removal
        """Whether each record has a part in its key's row."""
        self._takes_key = _take_keys(timeline)
        self._is_whole = ~timeline.deletes
        if rules.is_partial:
            self._is_whole &= self._takes_key | _follow_soft_deletes(timeline)

        last_by_key = timeline.last_by_key(self._counts)
        self.keys: Indexes = np.flatnonzero(last_by_key != NONE)
        self.last_records: Indexes = last_by_key[self.keys]
        self.removed_keys: Indexes = np.flatnonzero((last_by_key == NONE) & (last_removal != NONE))
        """The other keys that a record has changed: they are left without a row."""

        stored_rows = timeline.stored_row_by_key[self.keys]
        is_truncated = np.isin(stored_rows, np.flatnonzero(timeline.stored_is_truncated))
        is_anew = (last_removal[self.keys] != NONE) | is_truncated
        self.base_rows: Indexes = np.where(is_anew, NONE, stored_rows)
        """The stored row that the records update. NONE if there is none, or it went on the way."""
        self.is_soft_delete: Flags = timeline.deletes[self.last_records]

    @cached_property
    def placeholders(self) -> dict[str, Flags]:
        """Flags the records with Debezium's placeholder, for each column that has any."""
        if self._rules.changes != "debezium":
            return {}
        timeline = self._timeline
        found = {}
        for name in self._rules.written:
            flags = are_placeholders(column(timeline.records, name)) & ~timeline.deletes
            if flags.any():
                found[name] = flags
        return found

    def rows(self, base_rows: Indexes) -> pa.Table:
        """Returns the table's rows, in which these stored rows give what no record does."""
        rules, stored = self._rules, self._timeline.stored
        arrays = []
        for field in rules.table.fields:
            if field.name == rules.deleted_flag:
                arrays.append(pa.array(self.is_soft_delete))
            elif field.name not in rules.written:
                new = defaults(field, len(self.keys))
                arrays.append(take_or(column(stored, field.name), base_rows, new))
            elif field.name in stored.column_names:
                base = take(column(stored, field.name), base_rows)
                arrays.append(self._fold_column(field.name, base))
            else:
                arrays.append(self._fold_column(field.name, base=None))
        return pa.table(arrays, schema=rules.row_schema)

    def records_alone(self) -> pa.Table:
        """Returns what the records give by themselves, with null where none gives a value.

        The placeholder gives the stored value that it stands for.
        """
        timeline = self._timeline
        columns = {}
        for name in timeline.records.drop_columns([POSITION, IS_DELETE]).column_names:
            kept = None
            if name in self.placeholders:
                keepers = timeline.last_by_key(self._counts & self.placeholders[name])[self.keys]
                base_rows = np.where(keepers == NONE, NONE, self.base_rows)
                kept = take(column(timeline.stored, name), base_rows)
            columns[name] = self._fold_column(name, base=kept)
        return pa.table(columns)

    def givers(self, name: str) -> Indexes:
        """Returns the record that gives each row its value in this column, or NONE."""
        return self._last_givers(column(self._timeline.records, name), self._may_give(name))

    def lacks_value(self, name: str) -> Flags:
        """Flags the rows that have no value of their own to keep in this column."""
        newcomers = self._timeline.last_by_key(self._counts & self._takes_key)[self.keys]
        givers = self.givers(name)
        lacks: Flags = ((self.base_rows == NONE) & (givers == NONE)) | (givers < newcomers)
        return lacks

    def _fold_column(self, name: str, base: pa.Array | None) -> pa.Array:
        values = column(self._timeline.records, name)
        if self._are_all_whole and name not in self.placeholders:
            return values.take(self.last_records)
        if base is None:
            base = pa.nulls(len(self.keys), values.type)
        if name == RESCUED.name and name in self._rules.own_columns:
            return self._fold_rescued(values, base, self._may_give(name))
        return self._fold_values(values, base, self._may_give(name))

    def _fold_rescued(self, values: pa.Array, base: pa.Array, may_give: Flags) -> pa.Array:
        """Folds `_rescued_data`, to which a patch adds, since it keeps the row's other values."""
        whole = self._timeline.last_by_key(may_give & self._is_whole)
        is_after_whole = np.arange(len(values)) > whole[self._timeline.keys]
        patches = np.flatnonzero(may_give & is_after_whole & to_flags(values.is_valid()))
        folded = take_or(values, whole[self.keys], base)
        if not len(patches):
            return folded
        texts = folded.to_pylist()
        rows = np.searchsorted(self.keys, self._timeline.keys[patches]).tolist()
        for row, text in zip(rows, values.take(patches).to_pylist(), strict=True):
            texts[row] = joined_rescues(texts[row], text)
        return pa.array(texts, values.type)

    def _fold_values(self, values: pa.Array, base: pa.Array, may_give: Flags) -> pa.Array:
        givers = self._last_givers(values, may_give)
        if not pa.types.is_struct(values.type):
            return take_or(values, givers, base)
        pairs = zip(values.flatten(), base.flatten(), strict=True)
        members = [self._fold_values(new, old, may_give) for new, old in pairs]
        is_null = take_or(values.is_null(), givers, base.is_null())
        return pa.StructArray.from_arrays(members, type=values.type, mask=is_null)

    def _last_givers(self, values: pa.Array, may_give: Flags) -> Indexes:
        gives = may_give & (self._is_whole | to_flags(values.is_valid()))
        return self._timeline.last_by_key(gives)[self.keys]

    def _may_give(self, name: str) -> Flags:
        """Flags the records whose value in this column counts."""
        rules = self._rules
        may_give = self._counts
        if name in self.placeholders:
            may_give = may_give & ~self.placeholders[name]
        is_meant = name in (*rules.keys, *rules.order[:1], *rules.own_columns)
        if rules.changes == "debezium" and name in rules.written and not is_meant:
            may_give = may_give & ~self._timeline.deletes  # A delete may hold fillers, such as 0.
        return may_give

    @cached_property
    def _are_all_whole(self) -> bool:
        return bool(self._is_whole[self.last_records].all())


def _take_keys(timeline: Timeline) -> Flags:
    """Flags the changes whose orders show that they give their key to another row."""
    if not (timeline.rules.changes and CHANGE_ORDER.name in timeline.rules.written):
        return np.zeros(len(timeline.records), bool)
    return contain(column(timeline.records, CHANGE_ORDER.name), IN) & ~timeline.deletes


def _follow_soft_deletes(timeline: Timeline) -> Flags:
    """Flags the changes that apply to a soft-deleted row, which their database no longer has."""
    follow = np.zeros(len(timeline.records), bool)
    if timeline.rules.changes and timeline.rules.deleted_flag:
        applying = np.flatnonzero(timeline.applies)
        follow[applying] = np.where(
            differs_from_previous(timeline.keys[applying]),
            np.isin(timeline.stored_rows[applying], np.flatnonzero(timeline.stored_is_flagged)),
            np.roll(timeline.deletes[applying], 1),
        )
    return follow
