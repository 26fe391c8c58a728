"""An upsert's result does not depend on when its records arrive."""

import time
from types import SimpleNamespace

import pytest

pytestmark = [
    pytest.mark.both_engines,
    pytest.mark.both_formats,
    pytest.mark.usefixtures("short_grace"),
]
BIG = 2**40
FIELDS = """source.schema = [
    { name: id, type: int }, { name: v, type: int }, { name: op, type: string }
    { name: note, type: string }, { name: n, type: %s }
]"""
DELETES = "destination.delete_when = \"op = 'D'\""


@pytest.fixture
def keyed(feed):
    return feed.set(FIELDS % "int", "destination { mode = upsert, keys = [id] }")


@pytest.fixture
def ordered(keyed):
    return keyed.set("destination.order_by = v")


def load(feed, name, *records, modified=None):
    feed.send_records(name, *records, modified=modified)
    return feed.run()


def test_a_late_file_loses_to_a_newer_one_in_a_table_that_icefeed_made(keyed):
    keyed.set(DELETES)
    load(keyed, "new", {"id": 1, "note": "new"}, {"id": 2, "op": "D"}, modified=200)
    load(keyed, "old", *({"id": id_, "note": "old"} for id_ in (1, 2, 3)), modified=100)
    assert keyed.by_id("note") == {1: "new", 3: "old"}


@pytest.mark.spark
def test_a_query_does_not_see_the_file_time_by_which_a_late_file_loses(keyed):
    keyed.set(DELETES, 'transform.sql = "SELECT *, to_json(struct(*)) AS seen FROM batch"')
    load(keyed, "new", {"id": 1, "note": "new"}, {"id": 2, "op": "D"}, modified=200)
    load(keyed, "old", *({"id": id_, "note": "old"} for id_ in (1, 2, 3)), modified=100)
    assert keyed.by_id("seen") == {1: '{"id":1,"note":"new"}', 3: '{"id":3,"note":"old"}'}


@pytest.mark.long
@pytest.mark.with_sql
def test_a_late_file_fails_in_any_other_table_until_it_is_sent_again_or_ordered(keyed):
    keyed.sql("CREATE TABLE {t} (id INT, v INT, op STRING, note STRING, n INT) USING {format}")
    load(keyed, "new", {"id": 1, "v": 2, "note": "new"}, modified=200)
    keyed.send_records("to win", {"id": 2, "note": "won"}, modified=100)
    load(keyed, "old", {"id": 1, "v": 1, "note": "old"}, {"id": 3, "note": "old"}, modified=100)
    assert keyed.retry().files_set_aside == 2
    assert keyed.by_id("note") == {1: "new"}
    assert "destination.order_by" in keyed.explain("old").summary
    load(keyed, "to win", {"id": 2, "note": "won"})
    keyed.set("destination.order_by = v").retry()
    assert keyed.by_id("note") == {1: "new", 2: "won", 3: "old"}


@pytest.mark.repeats_in_ci(way="spark")
def test_a_reject_that_was_overtaken_stays_and_says_so(ordered):
    ordered.set(DELETES, "destination.partial = true")
    rejected = [{"id": id_, "v": 5, "note": "rejected", "n": BIG} for id_ in range(1, 6)]
    ordered.send_records("alone", rejected.pop(), modified=1)
    load(ordered, "a", *rejected, {"id": 4, "v": 1, "n": 1}, modified=1)
    later = [{"id": 1, "v": 6}, {"id": 2, "v": 6, "op": "D"}, {"id": 3, "v": 5}, {"id": 5, "v": 5}]
    load(ordered, "b", *later)
    assert ordered.set(FIELDS % "bigint").retry().rows_loaded == 1
    assert ordered.by_id("note") == {1: None, 3: None, 4: "rejected", 5: None}
    assert ordered.rejected_ids() == [1, 2, 3, 5]
    assert set(ordered.rejects("code")) == {("overtaken",)}


def test_a_delete_is_remembered_for_ever_by_default(ordered, monkeypatch):
    load(ordered.set(DELETES), "a", {"id": 1, "v": 3, "op": "D"}, {"id": 2, "v": 1})
    in_ten_years = SimpleNamespace(time=lambda: time.time() + 3650 * 24 * 3600)
    monkeypatch.setattr("icefeed.feed.schema.merged_by.time", in_ten_years)
    ordered.maintain()
    load(ordered, "late", {"id": 1, "v": 2}, {"id": 2, "v": 2})
    assert ordered.by_id("v") == {2: 2}


def test_a_delete_is_forgotten_in_time_and_an_older_reject_then_stays(ordered):
    ordered.set(DELETES)
    load(ordered, "a", {"id": 1, "v": 1, "n": BIG}, {"id": 1, "v": 3, "op": "D"})
    ordered.set(FIELDS % "bigint", "destination.keep_deletes_for = 1ms").maintain()
    assert ordered.rows("_deletes") == []
    assert ordered.retry().rows_loaded == 0
    assert "keep_deletes_for" in ordered.rows("_rejects")[0]["reason"]
    load(ordered, "late", {"id": 1, "v": 2})
    assert ordered.by_id("v") == {1: 2}


def test_the_deletes_of_a_void_batch_are_not_remembered(ordered, crash_at):
    path = ordered.set(DELETES).send_records("a", {"id": 1, "v": 9, "op": "D"})
    crash_at("after_deletes", ordered)
    path.unlink()
    load(ordered, "b", {"id": 1, "v": 1})
    assert (ordered.ids(), ordered.rows("_deletes")) == ([1], [])


@pytest.mark.iceberg_only
def test_a_retried_first_record_stays_if_insert_missing_has_stored_another(keyed):
    keyed.set("destination.mode = insert_missing")
    load(keyed, "a", {"id": 1, "n": BIG}, {"id": 1, "n": 1}, {"id": 2, "n": BIG})
    keyed.set(FIELDS % "bigint").retry()
    assert (keyed.by_id("n"), keyed.rejected_ids()) == ({1: 1, 2: BIG}, [1])


@pytest.mark.iceberg_only
def test_an_order_value_that_is_rescued_or_nan_rejects_its_record(ordered):
    ordered.set(
        (FIELDS % "int").replace("v, type: int", "v, type: double"), "source.bad_rows = rescue"
    )
    load(ordered, "a", *({"id": 1, "v": v, "n": n} for n, v in enumerate([1, "later", "NaN", 2])))
    assert (ordered.by_id("n"), ordered.rejects("line", "field")) == ({1: 3}, [(2, "v"), (3, "v")])


@pytest.mark.long
@pytest.mark.iceberg_only
@pytest.mark.parametrize("mode", ["listing", "queue", "versions at once"])
def test_content_that_returns_loads_again(queue_feed, mode):
    feed = queue_feed.set(
        FIELDS % "int", "destination { mode = upsert, keys = [id], order_by = v }"
    )
    if mode == "listing":
        feed.set("source.queue = null", f'source.file.path = "s3://{feed.bucket}/in"')
    feed.s3.put_bucket_versioning(Bucket=feed.bucket, VersioningConfiguration={"Status": "Enabled"})
    for note in ("open", "closed", "open"):
        feed.send_records("state", {"id": 1, "v": 1, "note": note}, {"id": "bad"})
        if mode != "versions at once" or note == "open":
            feed.run()
            assert feed.by_id("note") == {1: note}
    assert feed.run().file_count == 0
    assert feed.rejected_ids() == ["bad"] * 2
    assert feed.verify().differences == []
