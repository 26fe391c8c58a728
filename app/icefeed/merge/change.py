"""What goes into a merge of some keys, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from icefeed.merge.arrays import NONE, Flags, Indexes
from icefeed.merge.rules import MergeRules
from icefeed.worker.positions import RefusedRows


@dataclass(frozen=True)
class KeyRows:
    """All that the batch and the tables hold for some keys, in any order.

    Rows of keys that have no record do no harm, so an engine may filter them loosely.
    """

    records: pa.Table
    """The written columns in the table's types, POSITION and IS_DELETE. No key is null.

    Other columns are only shown to `update_when`, but for the marks in `_change_order`.
    """
    stored: pa.Table
    """The table's rows, with at least the rules' `stored_columns`."""
    remembered: pa.Table
    """The keys in `<table>_deletes`, in the rules' `remembered_schema`."""
    kept_keys: pa.Table
    """Keys of a snapshot that are not missing, although their records were rejected."""


class Question(NamedTuple):
    """Pairs of a stored row and its update, on which `update_when` is to decide."""

    old: pa.Table
    new: pa.Table
    positions: Indexes
    """The position of each update's last record."""
    is_folded: bool
    """Whether `new` is the result of all the key's records, and not one record alone."""


UpdateWhen = Callable[[Question], Flags]
"""Says for each pair whether the condition is true."""


@dataclass(frozen=True)
class Change:
    """What a merge does to the table. It holds only for the version of the table that was read."""

    rows: pa.Table
    """The rows to write, in the rules' `row_schema`. Each has an `identity` of its own."""
    removed: Indexes
    """The stored rows that go, by their places in `KeyRows.stored`."""
    replacements: Indexes
    """For each of those, the place in `rows` of the row that replaces it, or NONE."""
    refusals: Sequence[RefusedRows] = ()
    """The records to reject. If there are any, the rest is empty: merge again without them."""

    @classmethod
    def refusing(cls, rules: MergeRules, refusals: Sequence[RefusedRows]) -> "Change":
        nothing = np.zeros(0, np.int64)
        return cls(rules.row_schema.empty_table(), nothing, nothing, refusals)

    @property
    def deleted(self) -> Indexes:
        """The stored rows that go, with nothing in their place."""
        return self.removed[np.flatnonzero(self.replacements == NONE)]

    @property
    def updated_count(self) -> int:
        """How many stored rows are replaced."""
        return int(np.count_nonzero(self.replacements != NONE))

    @property
    def inserted_count(self) -> int:
        """How many of the `rows` replace no stored row."""
        return len(self.rows) - len(np.unique(self.replacements[self.replacements != NONE]))

    def rows_with_copies(self) -> pa.Table:
        """Returns `rows`, each as often as the table held its identity, as MERGE would leave it."""
        replacing = self.replacements[self.replacements != NONE]
        copies = np.maximum(np.bincount(replacing, minlength=len(self.rows)), 1)
        if copies.sum() == len(self.rows):
            return self.rows
        return self.rows.take(np.repeat(np.arange(len(self.rows)), copies))
