"""A table that follows the files of DMS or Debezium."""

from datetime import date

import pytest

from tests.formats.test_changes import typed_events
from tests.support.changes import PLACEHOLDER, column, event, flattened, lines, with_schema
from tests.support.many import Many
from tests.support.processes import ROOT

pytestmark = pytest.mark.both_engines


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
@pytest.mark.repeats_in_ci(way="spark")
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
    assert (feed.by_id("note")[1], feed.rejects("code")) == ("which event 3 left as it was", [])


NOW = 1_767_600_000_000
HOUR = 3_600_000


def in_binlog(id_, note, pos, millis=0, op="u", file="b.000002", **added):
    place = {"source_file": file, "source_pos": pos, "source_ts_ms": NOW + millis}
    return flattened(id_, note, op, **place, **added)


@pytest.mark.with_sql
def test_a_table_that_has_the_orders_of_an_earlier_release_carries_on(feed):
    following(feed, "debezium")
    feed.send_records("a", *(flattened(id_, "stored", "ud"[id_ > 10]) for id_ in range(1, 15)))
    feed.run()
    # As they were stored for in_binlog(pos=500), event(time=NOW, lsn=500), and a bare event.
    earlier = f"""CASE WHEN %(id)s <= 5 OR %(id)s IN (11, 12) THEN 'm{NOW} b.a2 c500 m{NOW}'
        WHEN %(id)s IN (9, 10) THEN 'm{NOW} a9' ELSE 'm{NOW} c500 a5' END"""
    feed.sql("UPDATE {t} SET _change_order = " + earlier % {"id": "id"})
    deletes = feed.sql_name("_deletes")
    feed.sql(f"UPDATE {deletes} SET order_by._change_order = " + earlier % {"id": "key.id"})

    newer = [
        in_binlog(1, "newer", 600, -1000),
        in_binlog(2, "newer", 4, HOUR, file="b.000001"),  # A failover came between.
        in_binlog(3, "newer", 600, ts_ms=NOW + 1),
        event("u", NOW + 1, 4, id=6, note="newer"),
        event("u", NOW, 501, id=7, note="newer"),
        flattened(9, "newer"),
        in_binlog(11, "newer", 600, -1000),
        event("c", NOW + 1, 600, id=13, note="newer"),
    ]
    older = [
        in_binlog(4, "older", 400, 1000),
        in_binlog(5, "older", 400, op="d"),
        event("u", NOW - 1, 400, id=8, note="older"),
        in_binlog(12, "older", 400),
        event("u", NOW, 499, id=14, note="older"),
    ]
    feed.send_records("t+0+0000000020", *newer, *older, modified=NOW // 1000)
    feed.send_records("t+0+0000000010", flattened(10, "older"), modified=NOW // 1000 - 1)
    assert feed.run().rows_rejected == 0
    assert feed.by_id("note") == {
        **dict.fromkeys((1, 2, 3, 6, 7, 9, 11, 13), "newer"),
        **dict.fromkeys((4, 5, 8, 10), "stored"),
    }


def test_an_event_whose_order_is_in_doubt_is_rejected_and_applies_once_it_has_ts_ms(feed):
    def sent(id_, note, millis, lsn):
        return flattened(id_, note, ts_ms=NOW + millis, lsn=lsn, source_ts_ms=NOW + lsn)

    following(feed, "debezium")
    feed.send_records(
        "t+0+0000000050",
        in_binlog(1, "first", 500),
        flattened(2, "first"),
        sent(3, "first", 9000, 1),
        in_binlog(4, "kept", 500, 1000),
        in_binlog(4, PLACEHOLDER, 600),
        flattened(5, PLACEHOLDER, source_ts_ms=NOW),
        flattened(5, None, "d", source_ts_ms=NOW),
    )
    after_failover = in_binlog(1, "last", 4, HOUR, file="b.000001")
    feed.send_records("t+0+0000000060", after_failover, sent(3, "last", 5000, 2))
    feed.send_records("a+1+0000000000", flattened(2, "last"))
    feed.run()
    assert feed.by_id("note") == {1: "first", 2: "first", 3: "first", 4: "kept"}
    assert feed.rejected_ids() == [1, 2, 3]
    assert sum("add ts_ms" in reason for (reason,) in feed.rejects("reason")) == 2

    feed.send_records("t+0+0000000070", *(sent(id_, "last", 2 * HOUR, 3) for id_ in (1, 2, 3)))
    feed.run()
    assert feed.by_id("note") == {1: "last", 2: "last", 3: "last", 4: "kept"}


def test_partial_keeps_the_columns_that_dms_did_not_find_in_the_log(feed):
    fields = "{ name: id, type: int }, { name: note, type: string }, { name: n, type: int }"
    following(feed, "dms", "source.file.format = csv", f"source.schema = [{fields}]")
    feed.write("LOAD00000001.csv", "1,a,5\n")
    feed.write("20260105-100000000.csv", "U,1,,6\n")
    feed.set("destination.partial = true").run()
    assert feed.by_id("note", "n") == {1: ("a", 6)}


def test_a_soft_delete_keeps_the_values_that_debezium_sends_as_zeros(feed):
    note = "{ name: note, type: string, required: true, one_of: [a, b] }"
    schema = f"source.schema = [{{ name: id, type: int }}, {note}]"
    following(feed, "debezium", "destination.soft_delete = true", schema)
    feed.write(
        "1",
        lines(
            event("c", 1, id=1, note="a"),
            event("c", 1, id=2, note="b"),
            event("d", 2, id=2, note=""),
            event("d", 4, id=3, note=""),
        ),
    )
    assert feed.run().rows_rejected == 1
    feed.write("2", lines(event("d", 3, id=1, note=""), event("c", 3, id=3, note="a")))
    feed.run()
    feed.retry()
    assert feed.by_id("note", "_Deleted") == {1: ("a", True), 2: ("b", True), 3: ("a", True)}


@pytest.mark.parametrize(
    "setting",
    ['transform.python = "copy:copy"', "destination.order_by = note", "source.new_fields = add"],
)
def test_no_setting_loses_the_deletes_or_stores_the_op(feed, setting):
    check_deletes_apply_and_op_is_not_stored(feed, setting)


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.parametrize(
    "setting",
    [
        'transform.sql = "SELECT * FROM batch"',
        'transform { python = "copy:copy", sql = "SELECT id, note FROM batch" }',
    ],
)
def test_no_query_loses_the_deletes_or_stores_the_op(feed, setting):
    check_deletes_apply_and_op_is_not_stored(feed, setting)


def check_deletes_apply_and_op_is_not_stored(feed, setting):
    following(feed, "dms", setting)
    feed.send_records("LOAD1", {"id": 1, "note": "a"}, {"id": 2, "note": "a"}, {"id": "x"})
    feed.send_records(
        "20260105-100000000", {"Op": "D", "id": 2, "note": "b"}, {"Op": "U", "id": 1, "note": "b"}
    )
    feed.run()
    assert feed.by_id("note") == {1: "b"}
    assert set(feed.arrow().column_names) - {"_change_order"} == {"id", "note"}


def test_a_reject_of_a_typed_file_is_decoded_as_its_file_was(feed):
    following(feed, "debezium", "source { file.format = avro, schema = infer }")
    feed.set('source.fields = [{ name: day, type: string }, { name: id, type: "decimal(1,0)" }]')
    feed.write("a", typed_events("avro", [event("c", 1, id=1, day=0), event("c", 2, id=22, day=1)]))
    feed.set("source.new_fields = ignore").run()
    feed.set('source.fields = [{ name: id, type: "decimal(2,0)" }]').retry()
    assert feed.by_id("day") == {1: "1970-01-01", 22: "1970-01-02"}
