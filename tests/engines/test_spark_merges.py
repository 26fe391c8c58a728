"""What Spark adds to the rules of a merge: it gathers the keys, answers SQL, and runs a MERGE."""

import math
from datetime import UTC, datetime

import pytest

pytestmark = [
    pytest.mark.spark,
    pytest.mark.both_formats,
    pytest.mark.platform,
    pytest.mark.usefixtures("short_grace"),
]


def load(feed, name, *records):
    feed.send_records(name, *records)
    feed.run()


def test_keys_that_sql_calls_equal_are_one_key_and_times_keep_their_instant(feed):
    feed.set(
        "source.schema = [{ name: id, type: double }, { name: at, type: timestamp }]",
        "source.schema += { name: v, type: int }",
        "destination { mode = upsert, keys = id, order_by = at, partial = true }",
        'spark { "spark.sql.session.timeZone" = "Asia/Tokyo" }',
    )
    early, late = "2026-01-05T10:00:00Z", "2026-01-05T11:00:00Z"
    load(feed, "a", {"id": 0.0, "at": early, "v": 1}, {"id": "NaN", "at": early, "v": 2})
    load(feed, "b", {"id": -0.0, "at": late}, {"id": "NaN", "at": late})
    rows = sorted((row["v"], math.isnan(row["id"]), row["at"]) for row in feed.rows())
    instant = datetime(2026, 1, 5, 11, tzinfo=UTC)
    assert rows == [(1, False, instant), (2, True, instant)]


def test_a_delete_takes_all_copies_of_its_key(feed):
    feed.set("destination { mode = upsert, keys = id, delete_when = \"note = 'gone'\" }")
    load(feed, "a", {"id": 1, "note": "a"}, {"id": 2, "note": "a"})
    feed.sql("INSERT INTO {t} SELECT * FROM {t} WHERE id = 1")
    load(feed, "b", {"id": 1, "note": "gone"})
    assert feed.ids() == [2]


def test_update_when_tells_apart_the_rows_that_a_query_makes_of_one_record(feed):
    feed.set(
        'transform.sql = "SELECT explode(array(id, id + 1)) AS id, note FROM batch"',
        'destination { mode = upsert, keys = id, update_when = "abs(old.id) = 1" }',
    )
    load(feed, "a", {"id": 1, "note": "old"})
    load(feed, "b", {"id": 1, "note": "new"})
    assert feed.by_id("note") == {1: "new", 2: "old"}


@pytest.mark.parametrize(
    ("setting", "code"),
    [("partial = true", "ambiguous"), ('update_when = "int(old.note) > 0"', "sql_error")],
)
def test_a_record_that_only_a_rivals_commit_makes_unfit_is_rejected(feed, at, setting, code):
    feed.set(f"destination {{ mode = upsert, keys = id, {setting} }}")
    load(feed, "a", {"id": 1, "note": "1"}, {"id": 2, "note": "1"})
    if code == "ambiguous":
        rival = "INSERT INTO {t} SELECT id, 'x', _source_modified_at FROM {t} WHERE id = 1"
    else:
        rival = "UPDATE {t} SET note = 'x' WHERE id = 1"
    at("after_ledger", lambda: feed.sql(rival))
    load(feed, "b", {"id": 1}, {"id": 2, "note": "2"})
    assert {(1, "x"), (2, "2")} <= {(row["id"], row["note"]) for row in feed.rows()}
    assert feed.rejected_ids() == [1]
    assert [row["code"] for row in feed.rows("_rejects")] == [code]
