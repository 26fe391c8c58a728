"""A table in memory that `merge` changes, as an engine would change a real one."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from icefeed.merge.apply import keys_to_remember, merge
from icefeed.merge.change import KeyRows
from icefeed.merge.rules import Retried
from icefeed.worker.positions import IS_DELETE, POSITION


class MergedTable:
    """Takes records as dictionaries. One whose `op` is `D` deletes, if the rules have deletes."""

    def __init__(self, rules, update_when=None, rows=()):
        self.rules = rules
        self._update_when = update_when
        self._stored = pa.Table.from_pylist(list(rows), rules.row_schema)
        self._remembered = rules.remembered_schema.empty_table()
        self.written = 0
        """How many rows the last batch wrote."""

    @property
    def rows(self):
        return self._stored.to_pylist()

    def load(self, records, kept_keys=(), **batch):
        """Merges one batch. Returns the reason for each refused record, by its index."""
        rules = replace(self.rules, **batch)
        given = self._to_arrow(records)
        refused = {}
        while True:
            rows = KeyRows(
                records=given.filter(~np.isin(given[POSITION], list(refused))),
                stored=self._stored.select(list(rules.stored_columns.by_name)),
                remembered=self._remembered,
                kept_keys=pa.Table.from_pylist(list(kept_keys), rules.key_schema),
            )
            change = merge(rules, rows, self._update_when)
            if not change.refusals:
                break
            assert rules.may_refuse
            for refusal in change.refusals:
                positions = np.frombuffer(refusal.positions, np.int64).tolist()
                refused |= dict.fromkeys(positions, refusal.reason)
        staying = np.setdiff1d(np.arange(len(self._stored)), change.removed)
        self._stored = pa.concat_tables([self._stored.take(staying), change.rows_with_copies()])
        self.written = len(change.rows)
        if rules.removes_rows and not rules.takes_snapshots and rules.order:
            new = keys_to_remember(rules, rows.records)
            self._remembered = pa.concat_tables([self._remembered, new])
        return refused

    def retry(self, records):
        return self.load(records, retried=Retried(files=[0], rejects=[0]))

    def _to_arrow(self, records):
        rules = self.rules
        schema = pa.schema([rules.row_schema.field(name) for name in rules.written])
        has_deletes = rules.removes_rows or bool(rules.deleted_flag)
        deletes = [has_deletes and record.get("op") == "D" for record in records]
        rows = pa.Table.from_pylist(list(records), schema)
        rows = rows.append_column(POSITION, pa.array(np.arange(len(rows))))
        return rows.append_column(IS_DELETE, pa.array(deletes, pa.bool_()))
