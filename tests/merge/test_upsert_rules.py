"""The rules of `upsert` and `insert_missing`, held against the model and by example."""

import itertools
import random
from datetime import UTC, datetime

import pyarrow.compute as pc
import pytest

from icefeed.merge.arrays import to_flags
from icefeed.merge.rules import MergeRules
from icefeed.schema.types import Struct
from tests.support.merge_model import FILE_TIME, Model, Rules, random_record
from tests.support.merging import MergedTable
from tests.support.reading import schema_of


def struct(*members):
    return {"type": "struct", "properties": list(members)}


def number(name):
    return {"name": name, "type": "int"}


RECORD = schema_of(
    id="int",
    part="string",
    op="string",
    at="int",
    n="int",
    no="int",
    tags={"type": "array", "items": "int"},
    s=struct(number("at"), {"name": "deep"} | struct(number("x"), number("y"))),
)
CHOICES = ([None, "at", "s.at"], [False, True], [None, "hard", "soft"], [False, True])
ALL_RULES = [Rules("insert_missing"), *(Rules("upsert", *c) for c in itertools.product(*CHOICES))]


def rises(question):
    return to_flags(pc.greater_equal(question.new["n"], question.old["n"]).combine_chunks())


def table_for(rules):
    order = rules.order_by or (FILE_TIME if rules.mode == "upsert" else None)
    fields = RECORD.fields
    if order == FILE_TIME:
        fields += schema_of(**{FILE_TIME: "timestamp"}).fields
    flag = schema_of(_deleted="boolean").fields if rules.deletes == "soft" else ()
    merge_rules = MergeRules(
        rules.mode,
        Struct(fields + flag),
        written=[field.name for field in fields],
        keys=["id", "part"],
        order=order.split(".") if order else (),
        is_partial=rules.partial,
        removes_rows=rules.deletes == "hard",
        deleted_flag="_deleted" if flag else None,
        has_update_when=rules.rising,
        changes="dms" if rules.is_replica else None,
    )
    return MergedTable(merge_rules, rises if rules.rising else None)


@pytest.mark.parametrize("rules", ALL_RULES, ids=lambda r: "-".join(map(str, vars(r).values())))
def test_any_cut_into_batches_gives_what_one_record_after_another_would(rules):
    """Each of the 300 keys is a story of about five records. Files come late, and rejects last."""
    chance = random.Random(str(rules))
    records = [random_record(chance) | {"no": no} for no in range(1500)]
    rejected = set(chance.sample(range(len(records)), 400))
    files = [records[start : start + 125] for start in range(0, len(records), 125)]
    if rules.mode == "upsert" and not rules.order_by:
        for index, file in enumerate(files):
            for record in file:
                record[FILE_TIME] = datetime.fromtimestamp(index // 2 + 1, UTC)
    arrivals = chance.sample(range(len(files)), len(files))
    table, model = table_for(rules), Model(rules)

    def check_rows():
        rows = {(row["id"], row["part"]): row for row in table.rows}
        assert (rows, len(table.rows)) == (model.rows, len(rows))

    overtaken = set()
    for first, last in itertools.pairwise([0, 1, 4, 8, len(files)]):
        batch = [
            r for i in sorted(arrivals[first:last]) for r in files[i] if r["no"] not in rejected
        ]
        refused = {batch[index]["no"] for index in table.load(batch)}
        late = model.apply_batch(batch)
        check_rows()
        assert {record["no"] for record in late if not model.has_superseded(record)} <= refused
        assert refused <= {record["no"] for record in late if rules.partial}
        overtaken |= refused

    retried = [records[no] for no in sorted(rejected | overtaken)]
    staying = {retried[index]["no"] for index in table.retry(retried)}
    assert staying == {record["no"] for record in model.retry(retried)}
    assert 0 < len(staying) < len(retried)
    check_rows()


def test_a_replicas_row_inherits_nothing_from_before_its_soft_delete():
    rules = Rules(order_by="no", partial=True, deletes="soft", is_replica=True)
    chance = random.Random(0)
    records = [random_record(chance) | {"no": no} for no in range(1500)]
    table, model = table_for(rules), Model(rules)
    for start in range(0, len(records), 500):
        assert not table.load(records[start : start + 500])
        model.apply_batch(records[start : start + 500])
        assert {(row["id"], row["part"]): row for row in table.rows} == model.rows


def keyed(key_type="int", rows=(), written=("id", "note"), **rules):
    schema = schema_of(id=key_type, note="string", aside="string")
    return MergedTable(MergeRules("upsert", schema, written, ["id"], **rules), rows=rows)


def cells(table):
    return sorted((tuple(row.values()) for row in table.rows), key=str)


def test_keys_are_equal_as_in_sql():
    table = keyed("double", [{"id": 0.0}, {"id": float("nan")}, {"id": None, "note": "no key"}])
    table.load([{"id": -0.0, "note": "zero"}, {"id": -float("nan"), "note": "nan"}])
    assert sorted(row["note"] for row in table.rows) == ["nan", "no key", "zero"]


def test_a_column_that_is_not_loaded_keeps_its_value_unless_the_row_went_on_the_way():
    table = keyed(rows=[{"id": n, "aside": "kept"} for n in (1, 2)], removes_rows=True)
    table.load([{"id": 1, "note": "a"}, {"id": 2, "op": "D"}, {"id": 2, "note": "b"}])
    assert cells(table) == [(1, "a", "kept"), (2, "b", None)]


def test_each_stored_copy_of_a_key_is_updated():
    table = keyed(rows=[{"id": 1, "note": note, "aside": "same"} for note in "ab"])
    assert not table.load([{"id": 1, "note": "c"}])
    assert cells(table) == [(1, "c", "same")] * 2


def test_copies_of_a_key_never_get_each_others_values():
    table = keyed(rows=[{"id": 1, "aside": aside} for aside in "aab"])
    refused = table.load([{"id": 2}, {"id": 1, "note": "c"}])
    assert list(refused) == [1]
    assert "several rows with its key" in refused[1]
    assert cells(table) == [(1, None, "a"), (1, None, "a"), (1, None, "b"), (2, None, None)]


def test_a_snapshot_deletes_the_keys_that_it_lacks_but_not_a_rejected_or_null_one():
    table = keyed(rows=[{"id": id_} for id_ in (1, 2, 3, None)])
    table.load([{"id": 1}], kept_keys=[{"id": 2}], deletes_missing=True)
    assert [row[0] for row in cells(table)] == [1, 2, None]
