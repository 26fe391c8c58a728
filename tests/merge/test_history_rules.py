"""The rules of `history`, held against the model and by example."""

import random
from itertools import pairwise

import pyarrow as pa
import pytest

from icefeed.merge.rules import MergeRules
from tests.support.merge_model import modelled_history, random_history_records
from tests.support.merging import MergedTable
from tests.support.reading import schema_of

KEYS = range(80)


def history_of(note_type="string", **rules):
    schema = schema_of(
        id="int", t="int", note=note_type, aside="int", _valid_from="int", _valid_to="int"
    )
    written = ["id", "t", "note", "aside"]
    return MergedTable(
        MergeRules(
            "history", schema, written, ["id"], ["t"], removes_rows=True, tracked=["note"], **rules
        )
    )


def versions(table):
    rows = ((r["id"], r["_valid_from"], r["_valid_to"], r["note"]) for r in table.rows)
    return sorted(rows, key=lambda row: row[:2])


@pytest.mark.parametrize("seed", range(20))
def test_the_history_is_the_same_however_the_records_are_cut_into_batches(seed):
    dice, table = random.Random(seed), history_of()
    records = random_history_records(dice, KEYS)
    cuts = sorted(dice.sample(range(1, len(records)), 5))
    for start, end in pairwise([0, *cuts, len(records)]):
        table.load(records[start:end])
        assert versions(table) == list(modelled_history(records[:end]))
    newest = {record["id"]: record for record in sorted(records, key=lambda record: record["t"])}
    current = {row["id"]: row["aside"] for row in table.rows if row["_valid_to"] is None}
    assert current == {id_: one["aside"] for id_, one in newest.items() if one["op"] != "D"}


@pytest.mark.parametrize("seed", range(5))
def test_a_key_that_a_snapshot_lacks_is_closed_and_may_return(seed):
    dice, table, sent = random.Random(seed), history_of(takes_snapshots=True), []
    for day in range(1, 6):
        notes = {id_: dice.choice(["a", "a", "b", None]) for id_ in dice.sample(KEYS, 50)}
        records = [{"id": id_, "t": day, "note": note} for id_, note in notes.items()]
        table.load(records, deletes_missing=True, closing_time=pa.scalar(day))
        sent += records + [{"id": id_, "t": day, "op": "D"} for id_ in KEYS if id_ not in notes]
        assert versions(table) == list(modelled_history(sent))
    table.load([r | {"t": 6} for r in records], deletes_missing=True, closing_time=pa.scalar(6))
    assert table.written == 0


MAP = {"type": "map", "values": "double"}
LIST = {"type": "array", "items": "double"}
NAN = float("nan")


@pytest.mark.parametrize(
    ("type_", "values", "starts"),
    [
        (MAP, [{"a": 1, "b": NAN}, {"b": NAN, "a": 1}, {"a": 1, "b": 2}, {}, None], [0, 2, 3, 4]),
        (LIST, [None, [], [], [1, None], [1, None], [None, 1], [1]], [0, 1, 3, 5, 6]),
        (
            {"type": "struct", "properties": [{"name": "m"} | MAP]},
            [None, {"m": None}, {"m": {"a": 1, "b": 2}}, {"m": {"b": 2, "a": 1}}, {"m": {"a": 1}}],
            [0, 1, 2, 4],
        ),
    ],
)
def test_nested_values_make_a_version_only_if_they_differ(type_, values, starts):
    table = history_of(type_)
    table.load([{"id": 1, "t": t, "note": value} for t, value in enumerate(values)])
    assert [version[1] for version in versions(table)] == starts
