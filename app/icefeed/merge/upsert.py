"""The modes `upsert` and `insert_missing`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from icefeed.merge import kept_values
from icefeed.merge.arrays import (
    NONE,
    Flags,
    Indexes,
    column,
    defaults,
    differs_from_previous,
    have_keys,
    same_values,
    to_flags,
    with_column,
)
from icefeed.merge.change import Change, KeyRows, Question, UpdateWhen
from icefeed.merge.folding import Fold
from icefeed.merge.overtaken import overtaken_records
from icefeed.merge.rules import MergeRules
from icefeed.merge.shared_keys import unspared_rows, without_sparing_deletes
from icefeed.merge.timeline import Objection, Timeline
from icefeed.schema.causes import RejectCode


def insert_missing(rules: MergeRules, given: KeyRows) -> Change:
    """Inserts the first record of each key that the table lacks."""
    timeline = Timeline(rules, given)
    no_records = np.zeros(len(timeline.records), bool)
    if refusals := timeline.refusals(overtaken_records(timeline, None, still_counts=no_records)):
        return Change.refusing(rules, refusals)
    is_new = differs_from_previous(timeline.keys) & (timeline.stored_rows == NONE)
    records = timeline.records.filter(is_new)
    arrays = [
        records[field.name] if field.name in rules.written else defaults(field, len(records))
        for field in rules.table.fields
    ]
    nothing = np.zeros(0, np.int64)
    return Change(pa.table(arrays, schema=rules.row_schema), nothing, nothing)


def upsert(rules: MergeRules, given: KeyRows, update_when: UpdateWhen | None) -> Change:
    """Applies each key's records to its stored row, one after another."""
    timeline = Timeline(rules, given)
    if edited := without_sparing_deletes(timeline, given):
        given = edited
        timeline = Timeline(rules, given)
    late_values = kept_values.LateValues(timeline)
    overtaken = overtaken_records(timeline, update_when, late_values.is_giver)
    if refusals := timeline.refusals([*overtaken, *unspared_rows(timeline)]):
        return Change.refusing(rules, refusals)
    if len(late_values.mended_rows):
        timeline = Timeline(rules, replace(given, stored=late_values.mended_table()))

    fold = Fold(timeline)
    rows = fold.rows(fold.base_rows)
    if refusals := timeline.refusals(_unusable_records(timeline, fold, rows)):
        return Change.refusing(rules, refusals)
    rows = kept_values.with_sources(rows, timeline, fold)
    is_let_through = _passes_update_when(timeline, fold, update_when)

    change = _ChangeBuilder(timeline)
    change.write(fold.keys[is_let_through], rows.filter(is_let_through))
    change.remove(fold.removed_keys)
    gone = _vanished_keys(timeline, among=change.untouched_keys)
    if rules.deleted_flag:
        change.write(*_flagged_as_deleted(timeline, gone, rules.deleted_flag))
    else:
        change.remove(gone)
    mended = late_values.mended_rows
    mended = mended[change.untouched_keys[timeline.stored_keys[mended]]]
    if len(mended):
        change.write(timeline.stored_keys[mended], timeline.stored.take(mended))
    return change.build()


class _ChangeBuilder:
    """Collects what becomes of each key, and finds the stored rows that go for it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.untouched_keys: Flags = np.ones(timeline.key_count, bool)
        self._row_by_key = np.full(timeline.key_count, NONE)
        self._rows = timeline.rules.row_schema.empty_table()

    def write(self, keys: Indexes, rows: pa.Table) -> None:
        self.untouched_keys[keys] = False
        self._row_by_key[keys] = len(self._rows) + np.arange(len(rows))
        self._rows = pa.concat_tables([self._rows, rows.select(self._rows.column_names)])

    def remove(self, keys: Indexes) -> None:
        self.untouched_keys[keys] = False

    def build(self) -> Change:
        stored_keys = self._timeline.stored_keys
        removed = np.flatnonzero(~self.untouched_keys[stored_keys])
        return Change(self._rows, removed, self._row_by_key[stored_keys[removed]])


def _passes_update_when(timeline: Timeline, fold: Fold, update_when: UpdateWhen | None) -> Flags:
    """Flags the folded rows that may be written. It does not hold back inserts or deletes."""
    passes = np.ones(len(fold.keys), bool)
    if update_when:
        updates = np.flatnonzero((fold.base_rows != NONE) & ~fold.is_soft_delete)
        question = Question(
            old=timeline.stored.take(fold.base_rows[updates]),
            new=fold.records_alone().take(updates),
            positions=timeline.positions[fold.last_records[updates]],
            is_folded=True,
        )
        passes[updates] = update_when(question)
    return passes


def _vanished_keys(timeline: Timeline, among: Flags) -> Indexes:
    """Returns the stored keys that a snapshot lacks, or that a truncation has removed."""
    rules = timeline.rules
    has_vanished = timeline.stored_is_truncated.copy()
    if rules.deletes_missing:
        is_present = np.zeros(timeline.key_count, bool)
        is_present[timeline.keys] = True
        is_present[timeline.kept_keys] = True
        has_vanished |= ~is_present[timeline.stored_keys]
    has_vanished &= have_keys(timeline.stored, rules.keys)
    has_vanished &= among[timeline.stored_keys]
    keys: Indexes = timeline.stored_keys[has_vanished & timeline.stored_is_newest]
    return keys


def _flagged_as_deleted(timeline: Timeline, keys: Indexes, flag: str) -> tuple[Indexes, pa.Table]:
    """Returns those of the keys that are not yet flagged, and their rows with the flag set."""
    keys = keys[~timeline.stored_is_flagged[timeline.stored_row_by_key[keys]]]
    rows = timeline.stored.take(timeline.stored_row_by_key[keys])
    return keys, with_column(rows, flag, pa.repeat(True, len(rows)))


def _unusable_records(timeline: Timeline, fold: Fold, rows: pa.Table) -> Iterator[Objection]:
    """Yields objections to the records whose key's row would lack a value, or mix several rows."""
    rules = timeline.rules

    def of_keys(flags: Flags) -> Flags:
        return np.isin(timeline.keys, fold.keys[flags])

    is_new = fold.base_rows == NONE
    if rules.changes and rules.deleted_flag:
        reason = (
            "it is a soft delete of a row that the table lacks, and a new row needs this value; "
            "retry once the row's earlier changes have loaded"
        )
        for field in rules.table.fields:
            if field.required and field.name in rules.written:
                lacks_value = is_new & to_flags(column(rows, field.name).is_null())
                is_unusable = timeline.deletes & of_keys(lacks_value)
                yield Objection(is_unusable, reason, RejectCode.REQUIRED, field.name)

    reason = (
        "it leaves out an unchanged value that the table lacks; retry once the row's earlier "
        "events have loaded, or have Debezium snapshot the row"
    )
    for name, has_placeholder in fold.placeholders.items():
        lacks_value = fold.lacks_value(name) & ~fold.is_soft_delete
        yield Objection(has_placeholder & of_keys(lacks_value), reason, RejectCode.REQUIRED)

    reason = (
        "the table has several rows with its key, and they differ in values that it would keep; "
        "remove all but one, and retry"
    )
    yield Objection(of_keys(_mixes_copies(timeline, fold, rows)), reason, RejectCode.AMBIGUOUS)


def _mixes_copies(timeline: Timeline, fold: Fold, rows: pa.Table) -> Flags:
    """Flags the rows that would come out otherwise from another stored row with the same key."""
    is_mixed = np.zeros(len(rows), bool)
    copies = np.flatnonzero(~timeline.stored_is_newest & np.isin(timeline.stored_keys, fold.keys))
    while len(copies):  # Each round tries one more copy of each key.
        keys, firsts = np.unique(timeline.stored_keys[copies], return_index=True)
        base_rows = fold.base_rows.copy()
        base_rows[np.searchsorted(fold.keys, keys)] = copies[firsts]
        other_rows = fold.rows(np.where(fold.base_rows == NONE, NONE, base_rows))
        for name in rows.column_names:
            is_mixed |= ~same_values(column(rows, name), column(other_rows, name))
        copies = np.delete(copies, firsts)
    return is_mixed
