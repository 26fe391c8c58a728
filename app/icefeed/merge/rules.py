"""What a merge must know of the config, the table and the batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from icefeed.merge.arrays import member
from icefeed.schema.own_columns import CHANGE_ORDER, SOURCE_MODIFIED_AT, VALID_FROM
from icefeed.schema.types import Struct, plain_arrow

ORDER = "_icefeed_order"
"""The column in which a remembered key has its value of `order_by`."""


@dataclass(frozen=True)
class Retried:
    """The ranks of the batch's pieces whose records came before, and are now retried."""

    files: Collection[int] = ()
    """The pieces of all the files that are retried."""
    rejects: Collection[int] = ()
    """The pieces that hold stored rejects."""
    old_rejects: Collection[int] = ()
    """The pieces with rejects that are older than the deletes which are still remembered."""
    unordered_micros: int = 0
    """No row without a `_source_modified_at` is newer than this."""


@dataclass(frozen=True)
class MergeRules:
    """The rules of one batch's merge. Columns are named as the table spells them."""

    mode: str
    """`upsert`, `insert_missing` or `history`."""
    table: Struct
    written: Sequence[str]
    """The table's columns that the records fill. An update leaves the others alone."""
    keys: Sequence[str]
    order: Sequence[str] = ()
    """The path to the field of `order_by`. It is empty without one."""
    is_partial: bool = False
    removes_rows: bool = False
    """Whether a record that deletes takes its row out of the table."""
    deleted_flag: str | None = None
    """With `soft_delete`, the column that a delete sets."""
    has_update_when: bool = False
    changes: str | None = None
    """The value of `source.changes`."""
    own_columns: Collection[str] = ()
    """The columns that icefeed fills itself."""
    tracked: Sequence[str] = ()
    """The columns whose change makes a version of a history."""
    takes_snapshots: bool = False
    """Whether the config has `delete_missing`."""

    # These vary from batch to batch.
    deletes_missing: bool = False
    """Whether the stored keys that this batch lacks are to go."""
    closing_time: pa.Scalar | None = None
    """When the versions of those keys end, in a history."""
    truncated_at: str | None = None
    """The order of the latest truncation of the source's table. Whatever is older is gone."""
    is_truncating: bool = False
    """Whether that truncation is in this batch, so that the table may still have older rows.

    The merge then needs every remembered delete too: one may have been taken for such a row's.
    """
    has_shards: bool = False
    """Whether the records are of several shards, of which only one may have been truncated."""
    has_key_changes: bool = False
    """Whether an update of DMS gives its row another key. It is compared with that key's row."""
    retried: Retried = Retried()

    @property
    def reads_all_keys(self) -> bool:
        """Whether the merge needs every stored row, and not only those of the batch's keys."""
        return self.deletes_missing or self.is_truncating

    @property
    def may_refuse(self) -> bool:
        """Whether a merge may refuse a record under these rules, or `update_when` raise on one."""
        if self.mode == "history":
            return False
        # Copies of a key are refused only if they differ in a value that an update keeps.
        keeps_values = self.stored_columns.by_name.keys() - {*self.keys, *self.order[:1]}
        return bool(
            keeps_values
            or self.retried.files
            or self.is_partial
            or self.has_update_when
            or self.has_key_changes
            or self.changes == "debezium"
        )

    @cached_property
    def stored_columns(self) -> Struct:
        """The columns that the merge needs of a stored row."""
        keeps_values = self.is_partial or self.deleted_flag or self.changes == "debezium"
        if self.mode == "history" or keeps_values or self.has_update_when or self.has_key_changes:
            return self.table
        names = set(self.keys)
        if self.mode == "upsert":
            names.update(self.order[:1])
            names.update(self.table.by_name.keys() - set(self.written))
        return Struct(tuple(field for field in self.table.fields if field.name in names))

    @property
    def identity(self) -> Sequence[str]:
        """The columns that tell which stored row a new row replaces."""
        return (*self.keys, VALID_FROM) if self.mode == "history" else self.keys

    @cached_property
    def row_schema(self) -> pa.Schema:
        """The schema of the rows that a merge writes."""
        return pa.schema(plain_arrow(self.table))

    @property
    def key_schema(self) -> pa.Schema:
        return pa.schema([self.row_schema.field(name) for name in self.keys])

    @property
    def remembered_schema(self) -> pa.Schema:
        """The schema of remembered keys: the key's columns, and ORDER."""
        order_type = self.order_of(self.row_schema.empty_table()).type
        return self.key_schema.append(pa.field(ORDER, order_type))

    @property
    def is_ordered_by_file_time(self) -> bool:
        return tuple(self.order) == (SOURCE_MODIFIED_AT.name,)

    @property
    def is_ordered_by_events(self) -> bool:
        """Whether the order is the text that formats/changes/orders.py gives Debezium's events."""
        return self.changes == "debezium" and tuple(self.order) == (CHANGE_ORDER.name,)

    def order_of(self, rows: pa.Table) -> pa.Array:
        """Returns the rows' values of `order_by`. Without one, they are all null."""
        if not self.order:
            return pa.nulls(len(rows), pa.int8())
        return member(rows, self.order)
