"""The rows of `<table>_deletes`, which a late record is compared with besides the table.

They hold the keys that an upsert has deleted, or the time of each record of a history. A row of the
kind TRUNCATION has an order and no key. It has no `deleted_at` either, so it is never forgotten.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.merge.arrays import member
from icefeed.merge.rules import ORDER, MergeRules
from icefeed.schema.types import STRING, Field, Struct, plain_arrow

KIND = Field("kind", STRING)
"""The column that the table gets with its first truncation. It is null for a key."""
TRUNCATION = "truncation"


@dataclass(frozen=True)
class RememberedRows:
    """Converts between the rows of `<table>_deletes` and a merge's keys, for one batch."""

    schema: Struct
    """The schema of `<table>_deletes`."""
    key_column: str
    """The struct that holds the key. A rebuild starts anew in another."""
    key_members: Sequence[str]
    """The members of `key_column`, in the order of the keys. A renamed key keeps its member."""
    order_column: str
    order_member: str
    """The member of `order_column` that holds the value of `order_by`."""
    job: str
    batch: int
    now_micros: int
    first_unseen_batch: int
    """The job's rows from this batch on do not count: they may be this very merge's own."""
    oldest_micros: int
    """Keys that were remembered before this time are forgotten."""

    @property
    def columns_to_read(self) -> Struct:
        """The columns that `to_keys` needs."""
        names = ("job", "batch", "deleted_at", self.key_column, self.order_column)
        return Struct(tuple(self.schema.by_name[name] for name in names))

    def to_keys(self, rules: MergeRules, rows: pa.Table) -> pa.Table:
        """Returns the keys in these rows that count, in the rules' `remembered_schema`."""
        oldest = pa.scalar(self.oldest_micros, rows["deleted_at"].type)
        rows = self.without_own(rows.filter(pc.field("deleted_at") >= oldest))
        rows = rows.filter(rows[self.key_column].is_valid())
        keys = [member(rows, [self.key_column, name]) for name in self.key_members]
        return pa.table([*keys, self.orders_in(rows)], schema=rules.remembered_schema)

    def without_own(self, rows: pa.Table) -> pa.Table:
        """Leaves out this batch's own rows, which may be committed before a merge runs again."""
        is_own = (pc.field("job") == self.job) & (pc.field("batch") >= self.first_unseen_batch)
        return rows.filter(~is_own)

    def orders_in(self, rows: pa.Table) -> pa.Array:
        return member(rows, [self.order_column, self.order_member])

    def from_keys(self, keys: pa.Table) -> pa.Table:
        """Returns the rows that remember these keys, which are in the `remembered_schema`."""
        members = keys.drop_columns([ORDER]).rename_columns(list(self.key_members))
        values = {
            "deleted_at": pa.repeat(self.now_micros, len(keys)),
            self.key_column: self._struct(self.key_column, members),
        }
        return self._rows(values, keys[ORDER])

    def from_truncation(self, order: str) -> pa.Table:
        """Returns the row that remembers a truncation."""
        return self._rows({KIND.name: pa.array([TRUNCATION])}, pa.array([order]))

    def _rows(self, values: dict[str, pa.Array], orders: pa.Array) -> pa.Table:
        order = self._struct(self.order_column, pa.table({self.order_member: orders}))
        values = values | {
            "job": pa.repeat(self.job, len(orders)),
            "batch": pa.repeat(self.batch, len(orders)),
            self.order_column: order,
        }
        return _filled_up(pa.table(values), self.schema)

    def _struct(self, name: str, members: pa.Table) -> pa.Array:
        struct = self.schema.by_name[name].type
        assert isinstance(struct, Struct)
        return _filled_up(members, struct).to_struct_array()


def _filled_up(rows: pa.Table, schema: Struct) -> pa.Table:
    """Returns the rows in this schema, with null in the columns that they lack."""
    plain = pa.schema(plain_arrow(schema))
    arrays = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in plain
    ]
    return pa.table(arrays, plain.names).cast(plain)
