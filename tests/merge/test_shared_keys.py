"""Drawn transactions that swap, shift and reuse keys, from the reader's orders to the merge."""

import random
from itertools import count, pairwise

import pytest

from icefeed.formats.plan import Deletes
from icefeed.merge.rules import MergeRules
from tests.support.changes import Database, lines
from tests.support.merging import MergedTable
from tests.support.reading import read, schema_of

COLUMNS = {"id": "int", "note": "string", "_change_order": "string"}
KEYS = range(6)
FREE_KEY = 9
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 40))]
each_kind_of_delete = pytest.mark.parametrize("is_soft", [False, True], ids=["hard", "soft"])
each_kind_of_key = pytest.mark.parametrize("is_primary", [False, True], ids=["unique", "primary"])


class Workload:
    """Draws transactions, and keeps their events and the database's rows."""

    def __init__(self, dice, is_primary, are_rows_alike=False):
        self.database = Database(is_primary)
        self.events = []
        self.rows = {}
        self._dice = dice
        self._notes = ("same" if are_rows_alike else f"note {n}" for n in count())

    def draw(self, *kinds):
        for _ in range(25):
            self._dice.choice(kinds)(self)

    def change_rows(self):
        self.database.begin()
        id_ = self._dice.choice(KEYS)
        for _ in range(self._dice.randint(1, 4)):
            op = self._dice.choice("udd") if id_ in self.rows else "c"
            note = self.rows.pop(id_) if op == "d" else next(self._notes)
            if op != "d":
                self.rows[id_] = note
            self.events.append(self.database.event(op, id_, note))

    def permute_keys(self):
        """Runs one or two statements in a transaction, each of which gives all rows new keys."""
        moves = []
        for _ in range(self._dice.randint(1, 2)):
            old_keys = self._dice.sample(list(self.rows), len(self.rows))
            pairs = list(zip(old_keys, self._dice.sample(KEYS, len(old_keys)), strict=True))
            moves += [(old, new, self.rows[old]) for old, new in pairs if old != new]
            self.rows = {new: self.rows[old] for old, new in pairs}
        self.events += self.database.moves(moves)

    def swap_via_a_free_key(self):
        if len(self.rows) > 1:
            one, other = self._dice.sample(list(self.rows), 2)
            a, b = self.rows[one], self.rows[other]
            moves = [(one, FREE_KEY, a), (other, one, b), (FREE_KEY, other, a)]
            self.events += self.database.moves(moves)
            self.rows |= {one: b, other: a}

    def send_again(self):
        """Has the connector start anew from an earlier event, also within a transaction."""
        by_position = {one["source"]["lsn"]: one for one in self.events}
        self.events += self.database.sent_again(list(by_position.values())[-5:])


def replica(events, dice, is_soft, is_shuffled):
    """Merges the events in drawn batches, and returns the live rows."""
    deletes = Deletes(("id",), "_change_order", is_soft, are_transformed=False, are_stored=False)
    schema = schema_of(**COLUMNS, _change_op="string")
    records = read(lines(*events), schema, "json", changes="debezium", deletes=deletes).rows
    records = [record | {"op": record["_change_op"]} for record in records]
    rules = MergeRules(
        "upsert",
        schema_of(**COLUMNS, _deleted="boolean"),
        written=list(COLUMNS),
        keys=["id"],
        order=["_change_order"],
        removes_rows=not is_soft,
        deleted_flag="_deleted" if is_soft else None,
        changes="debezium",
    )
    table = MergedTable(rules)
    cuts = sorted(dice.sample(range(len(records)), len(records) // 5))
    batches = [records[start:stop] for start, stop in pairwise([0, *cuts, len(records)])]
    if is_shuffled:
        dice.shuffle(batches)
    for batch in batches:
        assert not table.load(batch)
    return {row["id"]: row["note"] for row in table.rows if not row["_deleted"]}


@each_kind_of_delete
@each_kind_of_key
@pytest.mark.parametrize("seed", SEEDS)
def test_keys_are_swapped_and_shifted_in_any_batches(seed, is_primary, is_soft):
    dice = random.Random(seed)
    workload = Workload(dice, is_primary, are_rows_alike=seed % 3 == 0)
    workload.draw(
        Workload.change_rows,
        Workload.permute_keys,
        Workload.swap_via_a_free_key,
        Workload.send_again,
    )
    assert replica(workload.events, dice, is_soft, is_shuffled=False) == workload.rows


@each_kind_of_delete
@pytest.mark.parametrize("seed", SEEDS)
def test_updates_that_swap_keys_may_come_in_any_order(seed, is_soft):
    dice = random.Random(seed)
    workload = Workload(dice, is_primary=False)
    workload.draw(Workload.change_rows, Workload.permute_keys, Workload.swap_via_a_free_key)
    assert replica(workload.events, dice, is_soft, is_shuffled=True) == workload.rows


@each_kind_of_delete
@each_kind_of_key
@pytest.mark.parametrize("seed", SEEDS)
def test_a_key_that_only_seems_shared_keeps_no_deleted_row(seed, is_primary, is_soft):
    dice = random.Random(seed)
    workload = Workload(dice, is_primary)
    workload.draw(Workload.change_rows, Workload.change_rows, Workload.swap_via_a_free_key)
    assert replica(workload.events, dice, is_soft, is_shuffled=True) == workload.rows
