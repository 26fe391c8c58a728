"""A table that follows the files of DMS or Debezium."""

from datetime import date

import pytest

from tests.formats.test_changes import typed_events
from tests.support.changes import PLACEHOLDER, column, event, lines, with_schema
from tests.support.many import Many
from tests.support.processes import ROOT

pytestmark = pytest.mark.spark


def following(feed, tool, *settings):
    return feed.set(f"source.changes = {tool}", "destination.keys = [id]", *settings)


def test_the_example_of_a_whole_database(feed, monkeypatch):
    monkeypatch.chdir(ROOT)
    many = Many(feed).set("source.schema = null", (ROOT / "conf" / "database.conf").read_text())
    assert many.run() == {"raw_shop.customers": 6, "raw_shop.order_lines": 4}
    customers = many.table("raw_shop.customers")
    assert customers.by_id("city") == {1: "Paris", 3: None, 4: "Lima"}
    assert customers.arrow().column_names == ["id", "name", "city", "_change_order"]
    rows = many.table("raw_shop.order_lines").rows()
    assert sorted((r["order_id"], r["line_no"], r["quantity"]) for r in rows) == [
        (7, 1, 2),
        (7, 2, 6),
        (8, 1, 1),
    ]
    assert len(feed.reader().list_tables("raw_shop")) == 2


@pytest.mark.both_formats
def test_dms_files_may_come_in_any_order_and_a_reject_finds_its_place(feed):
    following(feed, "dms", "source.file.format = csv")
    feed.write("20260105-110000000.csv", "U,1,last\nD,2,\nD,3,\nI,3,back\nI,4,a\nU,4,b,stray\n")
    feed.run()
    feed.write("20260105-100000000.csv", "U,1,late\nU,2,late\nI,5,late\n")
    feed.write("LOAD00000001.csv", "1,loaded\n2,loaded\n3,loaded\n6,loaded\n")
    feed.run()
    assert feed.by_id("note") == {1: "last", 3: "back", 4: "a", 5: "late", 6: "loaded"}
    fields = "{ name: id, type: int }, { name: note, type: string }, { name: more, type: string }"
    feed.set(f"source.schema = [{fields}]").retry()
    assert feed.by_id("note", "more")[4] == ("b", "stray")
    feed.write("LOAD00000001.csv", "1,again,x\n")
    assert [(file.outcome, file.reason) for file in feed.run().files] == [
        ("skipped", "overwritten")
    ]


@pytest.mark.both_formats
def test_a_value_that_debezium_leaves_out_stays_and_a_null_does_not(feed):
    def sent(op, time, **row):
        tags = column("tags", "array") | {"items": {"type": "string"}}
        return with_schema(
            event(op, time, **row), tags, column("day", "int32", "io.debezium.time.Date")
        )

    following(feed, "debezium", "source.schema = infer")
    same = {"note": PLACEHOLDER, "tags": [PLACEHOLDER]}
    feed.write(
        "1", lines(sent("r", 1, id=1, note="long", tags=["t"], day=0), sent("r", 1, id=2, note="x"))
    )
    feed.run()
    feed.write("2", lines(sent("u", 3, id=1, **same), sent("u", 5, id=3, day=1, **same)))
    feed.write(
        "3",
        lines(sent("c", 4, id=3, note="new"), sent("d", 6, id=2), None, sent("u", 8, id=4, **same)),
    )
    assert feed.run().rows_rejected == 1
    wanted = {1: ("long", ["t"], None), 3: ("new", None, date(1970, 1, 2))}
    assert feed.by_id("note", "tags", "day") == wanted
    feed.write("4", lines(sent("c", 7, id=4, note="early"), sent("u", 2, id=2, note="late")))
    feed.run()
    assert feed.retry().rows_loaded == 1
    assert feed.by_id("note", "tags", "day") == wanted | {4: ("early", None, None)}
    feed.write("5", lines(sent("u", 2, id=1, note="which event 3 left as it was")))
    feed.run()
    assert feed.rejects("code") == [("overtaken",)]


@pytest.mark.long
def test_a_soft_delete_keeps_the_values_that_debezium_sends_as_zeros(feed):
    following(feed, "debezium", "destination.soft_delete = true")
    feed.write(
        "1",
        lines(
            event("c", 1, id=1, note="a"),
            event("c", 1, id=2, note="b"),
            event("d", 2, id=2, note=""),
        ),
    )
    feed.run()
    feed.write("2", lines(event("d", 3, id=1, note="")))
    feed.run()
    assert feed.by_id("note", "_Deleted") == {1: ("a", True), 2: ("b", True)}


@pytest.mark.long
@pytest.mark.parametrize(
    "setting",
    [
        'transform.sql = "SELECT * FROM batch"',
        'transform.python = "copy:copy"',
        'transform { python = "copy:copy", sql = "SELECT id, note FROM batch" }',
        "destination.order_by = note",
        "source.new_fields = add",
    ],
)
def test_no_setting_loses_the_deletes_or_stores_the_op(feed, setting):
    following(feed, "dms", setting)
    feed.send_records("LOAD1", {"id": 1, "note": "a"}, {"id": 2, "note": "a"}, {"id": "x"})
    feed.send_records(
        "20260105-100000000", {"Op": "D", "id": 2, "note": "b"}, {"Op": "U", "id": 1, "note": "b"}
    )
    feed.run()
    assert feed.by_id("note") == {1: "b"}
    assert set(feed.arrow().column_names) - {"_change_order"} == {"id", "note"}


@pytest.mark.long
def test_a_reject_of_a_typed_file_is_decoded_as_its_file_was(feed):
    following(feed, "debezium", "source { file.format = avro, schema = infer }")
    feed.set('source.fields = [{ name: day, type: string }, { name: id, type: "decimal(1,0)" }]')
    feed.write("a", typed_events("avro", [event("c", 1, id=1, day=0), event("c", 2, id=22, day=1)]))
    feed.set("source.new_fields = ignore").run()
    feed.set('source.fields = [{ name: id, type: "decimal(2,0)" }]').retry()
    assert feed.by_id("day") == {1: "1970-01-01", 22: "1970-01-02"}
