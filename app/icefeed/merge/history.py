"""The mode `history`, in which the table has a row for each version of a key.

For each of the batch's keys, all that is known of it is laid out in time: the stored versions'
starts and ends, the times of earlier records, and the new records. The versions are then cut from
that again, so it makes no difference when a record comes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from icefeed.merge.arrays import (
    NONE,
    Flags,
    Indexes,
    at,
    column,
    defaults,
    differs_from_previous,
    have_keys,
    key_ids,
    max_by_key,
    order_ranks,
    same_values,
    take,
    take_or,
    to_flags,
    with_column,
)
from icefeed.merge.change import Change, KeyRows
from icefeed.merge.rules import ORDER, MergeRules
from icefeed.schema.own_columns import STAMPS, VALID_FROM, VALID_TO
from icefeed.worker.positions import IS_DELETE, POSITION

# Of several events at one time, that with the highest weight counts. A record's is its position.
_STORED_START = -1
_EARLIER_RECORD = -2
_STORED_END = -3


class _Events(NamedTuple):
    """What is known of keys at some times."""

    keys: Indexes
    times: Indexes
    weights: Indexes
    rows: Indexes
    """The key's values then, as an index into `_History.values`. NONE if it was deleted."""


class _Versions(NamedTuple):
    """Spans of time in which a key kept its tracked values, sorted by key and start."""

    keys: Indexes
    starts: Indexes
    ends: Indexes
    """0 for a version that is current."""
    last_times: Indexes
    """The time of the last record that agreed with the version."""
    rows: Indexes


def history(rules: MergeRules, given: KeyRows) -> Change:
    """Slots the records into their keys' versions."""
    return _History(rules, given).change()


class _History:
    """One merge into a history. Keys are numbered, and times are ranks, in which null is 0."""

    def __init__(self, rules: MergeRules, given: KeyRows) -> None:
        self._rules = rules
        self._stored = stored = given.stored
        self._records = records = given.records
        written = list(rules.written)
        self.values = pa.concat_tables([stored.select(written), records.select(written)])
        """The stored rows, and then the records."""
        ids, self._key_count = key_ids(
            [records, stored, given.remembered, given.kept_keys], rules.keys
        )
        self._record_keys, self._stored_keys, self._remembered_keys, self._kept_keys = ids

        record_times = rules.order_of(records)
        closing_time = rules.closing_time.as_py() if rules.closing_time is not None else None
        times = [
            record_times,
            column(stored, VALID_FROM).cast(record_times.type),
            column(stored, VALID_TO).cast(record_times.type),
            rules.order_of(stored),
            column(given.remembered, ORDER),
            pa.array([closing_time], record_times.type),
        ]
        ranks = order_ranks(times)
        self._record_times, self._starts, self._ends, self._seen_times = ranks[:4]
        self._remembered_times = ranks[4]
        self._closing_time = int(ranks[5][0])
        all_ranks = np.concatenate(ranks)
        self._time_count = int(all_ranks.max()) + 1
        place_by_rank = np.full(self._time_count, NONE)
        place_by_rank[all_ranks] = np.arange(len(all_ranks))
        self._time_by_rank = take(pa.concat_arrays(times), place_by_rank)

        self._has_record = np.zeros(self._key_count, bool)
        self._has_record[self._record_keys] = True
        lasts_no_time = (self._starts == self._ends) & (self._starts > 0)
        self._is_recut: Flags = self._has_record[self._stored_keys] & ~lasts_no_time
        """Whether each stored row is a version that is cut again."""
        # A version's order column holds the time of the last record that agreed with it.
        self._keeps_last_time = len(rules.order) == 1 and not rules.takes_snapshots

    def change(self) -> Change:
        versions = self._cut_versions(self._events())
        version_by_row = self._find(versions.keys, versions.starts, self._stored_keys, self._starts)
        matched = np.flatnonzero(version_by_row != NONE)
        row_by_version = np.full(len(versions.keys), NONE)
        row_by_version[version_by_row[matched]] = matched

        changed = np.flatnonzero(~self._are_stored(versions, row_by_version))
        changed_versions = _Versions(*(array[changed] for array in versions))
        new_row_by_version = np.full(len(versions.keys), NONE)
        new_row_by_version[changed] = np.arange(len(changed))
        replacements = at(new_row_by_version, version_by_row)
        has_vanished = self._is_recut & (version_by_row == NONE)

        closed = self._missing_current_versions()
        replacements[closed] = len(changed) + np.arange(len(closed))
        rows = [self._rows(changed_versions, row_by_version[changed]), self._closed_rows(closed)]
        removed = np.flatnonzero((replacements != NONE) | has_vanished)
        return Change(pa.concat_tables(rows), removed, replacements[removed])

    def _events(self) -> _Events:
        """Returns all that is known of the batch's keys, with one event for each key and time."""
        recut = np.flatnonzero(self._is_recut)
        ended = recut[self._ends[recut] > 0]
        all_events = [
            _events(self._stored_keys[recut], self._starts[recut], _STORED_START, recut),
            _events(self._stored_keys[ended], self._ends[ended], _STORED_END, NONE),
            self._new_records(),
            self._remembered_records(recut),
        ]
        if not self._rules.takes_snapshots:
            seen = recut[self._is_within(self._seen_times[recut], recut)]
            all_events.append(
                _events(self._stored_keys[seen], self._seen_times[seen], _EARLIER_RECORD, seen)
            )
        events = _Events(*map(np.concatenate, zip(*all_events, strict=True)))
        in_order = np.lexsort((-events.weights, events.times, events.keys))
        counts = differs_from_previous(events.keys[in_order], events.times[in_order])
        return _Events(*(array[in_order[counts]] for array in events))

    def _new_records(self) -> _Events:
        times = self._record_times
        if self._rules.takes_snapshots:  # What a snapshot has is current.
            stored_times = np.where(self._ends > 0, self._ends, self._starts)
            latest = max_by_key(self._stored_keys, stored_times, self._key_count)
            times = np.maximum(times, latest[self._record_keys])
        rows = len(self._stored) + np.arange(len(self._records))
        rows[to_flags(column(self._records, IS_DELETE))] = NONE
        return _Events(self._record_keys, times, self._records[POSITION].to_numpy(), rows)

    def _remembered_records(self, recut: Indexes) -> _Events:
        """Returns earlier records. One inside a version agreed with it; one outside deleted it."""
        is_relevant = self._has_record[self._remembered_keys]
        keys = self._remembered_keys[is_relevant]
        times = self._remembered_times[is_relevant]
        starts = self._moments(self._stored_keys[recut], self._starts[recut])
        by_start = np.argsort(starts)
        latest_start = np.searchsorted(starts[by_start], self._moments(keys, times), "right") - 1
        rows = at(recut[by_start], latest_start)
        is_inside = (at(self._stored_keys, rows) == keys) & self._is_within(times, rows)
        return _events(keys, times, _EARLIER_RECORD, np.where(is_inside, rows, NONE))

    def _is_within(self, times: Indexes, stored_rows: Indexes) -> Flags:
        starts, ends = at(self._starts, stored_rows), at(self._ends, stored_rows)
        is_within: Flags = (times > 0) & (times >= starts) & ((ends == 0) | (times < ends))
        return is_within

    def _cut_versions(self, events: _Events) -> _Versions:
        """Starts a version at each event that changes a tracked value, and ends one at a delete."""
        is_delete = events.rows == NONE
        starts_span = differs_from_previous(events.keys, is_delete.astype(np.int64))
        # Two stored versions stay two, though what told them apart is no longer tracked.
        starts_span[1:] |= (events.weights[1:] == _STORED_START) & (events.weights[:-1] < 0)
        undecided = np.flatnonzero(~starts_span & ~is_delete)
        starts_span[undecided] = ~self._are_same(
            events.rows[undecided], events.rows[undecided - 1], self._rules.tracked
        )

        firsts = np.flatnonzero(starts_span)
        lasts = np.append(firsts[1:], len(starts_span))[: len(firsts)] - 1
        keys, starts = events.keys[firsts], events.times[firsts]
        ends = np.zeros_like(starts)
        ends[:-1] = np.where(keys[1:] == keys[:-1], starts[1:], 0)
        spans = _Versions(keys, starts, ends, events.times[lasts], events.rows[lasts])
        return _Versions(*(array[spans.rows != NONE] for array in spans))

    def _are_stored(self, versions: _Versions, stored_rows: Indexes) -> Flags:
        """Flags the versions that their stored rows already show, and need not be written."""
        order = self._rules.order[0]
        ignored = {field.name for field in STAMPS} - {order}
        if self._rules.takes_snapshots:  # A snapshot that repeats a row must not write it again.
            ignored.add(order)
        is_stored: Flags = at(self._ends, stored_rows) == versions.ends
        if self._keeps_last_time:
            is_stored &= at(self._seen_times, stored_rows) == versions.last_times
        candidates = np.flatnonzero(is_stored)
        compared = [name for name in self._rules.written if name not in ignored]
        is_stored[candidates] = self._are_same(
            versions.rows[candidates], stored_rows[candidates], compared
        )
        return is_stored

    def _are_same(self, rows: Indexes, other_rows: Indexes, names: Iterable[str]) -> Flags:
        same = np.ones(len(rows), bool)
        for name in names:
            values = column(self.values, name)
            same &= same_values(values.take(rows), values.take(other_rows))
        return same

    def _rows(self, versions: _Versions, stored_rows: Indexes) -> pa.Table:
        """Returns the table's rows for these versions, which replace these stored rows."""
        rules = self._rules
        arrays = {}
        for field in rules.table.fields:
            if field.name in rules.written:
                arrays[field.name] = column(self.values, field.name).take(versions.rows)
            else:
                new = defaults(field, len(stored_rows))
                arrays[field.name] = take_or(column(self._stored, field.name), stored_rows, new)
        if self._keeps_last_time:
            last_times = np.where(versions.last_times == 0, NONE, versions.last_times)
            order = rules.order[0]
            arrays[order] = take_or(self._time_by_rank, last_times, arrays[order])
        arrays[VALID_FROM] = self._time_by_rank.take(versions.starts)
        arrays[VALID_TO] = self._time_by_rank.take(versions.ends)
        return pa.table(arrays).cast(rules.row_schema)

    def _missing_current_versions(self) -> Indexes:
        """Returns the stored rows that are current, although the batch's snapshot lacks them."""
        if not self._rules.deletes_missing:
            return np.zeros(0, np.int64)
        is_present = self._has_record.copy()
        is_present[self._kept_keys] = True
        is_missing = ~is_present[self._stored_keys] & (self._ends == 0)
        return np.flatnonzero(is_missing & have_keys(self._stored, self._rules.keys))

    def _closed_rows(self, stored_rows: Indexes) -> pa.Table:
        """Returns these versions, ended at the snapshot's time. None ends sooner than it began."""
        schema = self._rules.row_schema
        rows = self._stored.select(schema.names).take(stored_rows)
        ends = self._time_by_rank.take(np.maximum(self._starts[stored_rows], self._closing_time))
        return with_column(rows, VALID_TO, ends).cast(schema)

    def _find(
        self, keys: Indexes, times: Indexes, sought_keys: Indexes, sought_times: Indexes
    ) -> Indexes:
        """Returns where each sought pair is among the sorted pairs of a key and a time, or NONE."""
        moments = self._moments(keys, times)
        sought = self._moments(sought_keys, sought_times)
        places = np.searchsorted(moments, sought)
        return np.where(np.append(moments, NONE)[places] == sought, places, NONE)

    def _moments(self, keys: Indexes, times: Indexes) -> Indexes:
        """Returns one number for each key and time, which sorts by both."""
        return keys * self._time_count + times


def _events(keys: Indexes, times: Indexes, weight: int, rows: Indexes | int) -> _Events:
    return _Events(keys, times, np.full(len(keys), weight), np.broadcast_to(rows, len(keys)))
