"""The two functions that an engine runs on its workers for a merge."""

import pyarrow as pa

from icefeed.merge.arrays import column
from icefeed.merge.change import Change, KeyRows, UpdateWhen
from icefeed.merge.history import history
from icefeed.merge.rules import ORDER, MergeRules
from icefeed.merge.upsert import insert_missing, upsert
from icefeed.worker.positions import IS_DELETE


def merge(rules: MergeRules, given: KeyRows, update_when: UpdateWhen | None = None) -> Change:
    """Returns what the records of some keys do to the table.

    All tables must have the types of `plain_arrow`. `update_when` is needed if the rules have one.
    """
    assert rules.has_update_when == (update_when is not None)
    if rules.mode == "history":
        return history(rules, given)
    if rules.mode == "insert_missing":
        return insert_missing(rules, given)
    return upsert(rules, given, update_when)


def keys_to_remember(rules: MergeRules, records: pa.Table) -> pa.Table:
    """Returns what `<table>_deletes` is to keep of any records, in the `remembered_schema`.

    That is the time of each record of a history, and of each delete of an upsert, even a late one.
    It does not depend on the table, and does no harm if it is kept twice.
    """
    keys = records.select(list(rules.keys)).append_column(ORDER, rules.order_of(records))
    if rules.mode != "history":
        keys = keys.filter(column(records, IS_DELETE))
    keys = keys.filter(keys[ORDER].is_valid())
    return keys.group_by(keys.column_names, use_threads=False).aggregate([])
