"""Lines up each key's records behind what is stored of it, and tells which of them apply.

The stored row, or else a remembered delete, is just its key's first record. A record applies if
nothing before it has a higher order.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.merge import event_orders
from icefeed.merge.arrays import (
    NONE,
    Flags,
    Indexes,
    at,
    column,
    key_ids,
    max_before,
    max_by_key,
    order_ranks,
    take,
    to_flags,
)
from icefeed.merge.change import KeyRows
from icefeed.merge.rules import ORDER, MergeRules
from icefeed.schema.causes import RejectCode
from icefeed.worker.positions import IS_DELETE, POSITION, ROW_BITS, RefusedRows


class Objection(NamedTuple):
    """A reason to refuse some records, with a flag for each record."""

    records: Flags
    reason: str
    code: str = RejectCode.OVERTAKEN
    field: str | None = None


class Timeline:
    """The records of some keys in the order in which they apply, with what precedes each key.

    Keys are numbered, and orders are replaced by their ranks, in which null is 0. An array has an
    item for each record, unless its name begins with `stored_` or `remembered_`, or ends with
    `_by_key`.
    """

    def __init__(self, rules: MergeRules, rows: KeyRows) -> None:
        self.rules = rules
        self.stored = rows.stored
        self.remembered = rows.remembered
        ids, self.key_count = key_ids(
            [rows.records, rows.stored, rows.remembered, rows.kept_keys], rules.keys
        )
        keys, self.stored_keys, self.remembered_keys, self.kept_keys = ids

        orders = rules.order_of(rows.records)
        self.stored_orders = self._orders_of_stored(orders.type)
        ranks, self.stored_ranks, self._remembered_ranks, truncation, unordered = order_ranks(
            [
                orders,
                self.stored_orders,
                column(rows.remembered, ORDER),
                pa.array([rules.truncated_at], orders.type),
                pa.array([self._unordered_micros()], orders.type),
            ]
        )
        self.truncation_rank = int(truncation[0])
        self.unordered_rank = int(unordered[0])

        positions = rows.records[POSITION].to_numpy()
        # A change may need the values of an earlier one, so changes go by their order first.
        sort_keys = (positions, ranks, keys) if rules.changes else (positions, keys)
        in_order = np.lexsort(sort_keys)
        self.records = rows.records.take(in_order)
        self.keys: Indexes = keys[in_order]
        self.ranks: Indexes = ranks[in_order]
        self.positions: Indexes = positions[in_order]
        self.deletes = to_flags(column(self.records, IS_DELETE))

    @cached_property
    def stored_row_by_key(self) -> Indexes:
        """Each key's stored row, or NONE. Of several rows with one key, it is the newest."""
        return _newest_by_key(self.stored_keys, self.stored_ranks, self.key_count)

    @cached_property
    def stored_is_newest(self) -> Flags:
        """Whether each stored row is the one that counts for its key."""
        is_newest: Flags = self.stored_row_by_key[self.stored_keys] == np.arange(len(self.stored))
        return is_newest

    @cached_property
    def stored_is_flagged(self) -> Flags:
        """Whether each stored row is soft-deleted."""
        if self.rules.deleted_flag is None:
            return np.zeros(len(self.stored), bool)
        return to_flags(column(self.stored, self.rules.deleted_flag))

    @cached_property
    def stored_rows(self) -> Indexes:
        """The stored row of each record's key, or NONE."""
        return self.stored_row_by_key[self.keys]

    @cached_property
    def first_ranks(self) -> Indexes:
        """The rank of the stored row of each record's key, or else of its remembered delete."""
        deleted = max_by_key(self.remembered_keys, self._remembered_ranks, self.key_count)
        stored = at(self.stored_ranks, self.stored_rows)
        return np.where(self.stored_rows == NONE, deleted[self.keys], stored)

    @cached_property
    def first_orders(self) -> pa.Array:
        """The values that `first_ranks` stand for."""
        deletes = _newest_by_key(self.remembered_keys, self._remembered_ranks, self.key_count)
        deleted = take(column(self.remembered, ORDER), deletes[self.keys])
        stored = take(self.stored_orders, self.stored_rows)
        return pc.if_else(self.stored_rows == NONE, deleted, stored)

    @cached_property
    def earlier_ranks(self) -> Indexes:
        """The highest rank among the records that precede each record in its key."""
        return max_before(self.keys, self.ranks)

    @cached_property
    def is_truncated(self) -> Flags:
        """Whether a truncation of the source's table has followed each record."""
        return self.ranks < self.truncation_rank

    @cached_property
    def is_behind_table(self) -> Flags:
        """Whether each record is older than its key's stored row or remembered delete."""
        is_behind = self.ranks < self.first_ranks
        if self.rules.is_ordered_by_events:
            orders = self.rules.order_of(self.records)
            is_behind |= event_orders.precede_bare(orders, self.first_orders)
        return is_behind

    @cached_property
    def applies(self) -> Flags:
        """Whether each record changes its key's row, and is not late."""
        return ~(self.is_behind_table | (self.ranks < self.earlier_ranks) | self.is_truncated)

    @cached_property
    def stored_is_truncated(self) -> Flags:
        """Whether each stored row is older than a truncation that this batch brings."""
        if not self.rules.is_truncating:
            return np.zeros(len(self.stored), bool)
        truncation = pa.repeat(self.rules.truncated_at, len(self.stored))
        is_newer = event_orders.precede_bare(truncation, self.stored_orders)
        is_from_an_event = self.stored_ranks > 0  # Another writer's row has no order.
        return is_from_an_event & (self.stored_ranks < self.truncation_rank) & ~is_newer

    def last_by_key(self, flags: Flags) -> Indexes:
        """Returns each key's last record among the flagged ones, or NONE."""
        flagged = np.flatnonzero(flags)
        return max_by_key(self.keys[flagged], flagged, self.key_count, default=NONE)

    def is_from(self, piece_ranks: Collection[int]) -> Flags:
        """Flags the records that come from these pieces of the batch."""
        return np.isin(self.positions >> ROW_BITS, list(piece_ranks))

    def refusals(self, objections: Iterable[Objection]) -> list[RefusedRows]:
        """Returns the records that are objected to, each under the first of its reasons."""
        refusals = []
        is_refused = self.positions == NONE  # The merge has added these, so no file has them.
        for objection in objections:
            is_new = objection.records & ~is_refused
            if is_new.any():
                is_refused |= is_new
                positions = np.unique(self.positions[is_new]).tobytes()
                refusals.append(
                    RefusedRows(objection.field, objection.reason, objection.code, positions)
                )
        return refusals

    def _orders_of_stored(self, order_type: pa.DataType) -> pa.Array:
        if self.rules.mode == "insert_missing":
            return pa.nulls(len(self.stored), order_type)
        orders = self.rules.order_of(self.stored)
        return event_orders.without_sources(orders) if self.rules.is_ordered_by_events else orders

    def _unordered_micros(self) -> int | None:
        return self.rules.retried.unordered_micros if self.rules.is_ordered_by_file_time else None


def _newest_by_key(keys: Indexes, ranks: Indexes, key_count: int) -> Indexes:
    """Returns each key's row with the highest rank, or NONE."""
    newest = np.flatnonzero(ranks == max_by_key(keys, ranks, key_count)[keys])
    return max_by_key(keys[newest], newest, key_count, default=NONE)
