"""What Spark adds to the rules of a merge: it gathers the keys, answers SQL, and writes."""

import math
from datetime import UTC, date, datetime

import deltalake
import pyarrow as pa
import pytest

from icefeed.engines.spark.merging import merger

pytestmark = [
    pytest.mark.spark,
    pytest.mark.both_formats,
    pytest.mark.platform,
    pytest.mark.usefixtures("short_grace"),
]


def load(feed, name, *records):
    """Returns how many rows were inserted, updated and deleted."""
    feed.send_records(name, *records)
    result = feed.run()
    return result.rows_inserted, result.rows_updated, result.rows_deleted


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
    if feed.format == "iceberg":
        assert feed.unused_files() == set()


@pytest.mark.iceberg_only
def test_workers_write_one_file_for_each_partition_and_one_delete_file_for_each_data_file(feed):
    feed.set("source.schema = [{ name: id, type: int }, { name: day, type: date }]")
    feed.set("destination { mode = upsert, keys = id, partitions = [day] }")
    feed.set('spark { "spark.sql.adaptive.coalescePartitions.enabled" = false }')
    days = {id_: [None, "2026-01-05"][id_ % 2] for id_ in range(20)}
    load(feed, "a", *({"id": id_, "day": day} for id_, day in days.items()))
    first_files = set(feed.data_files())
    assert len(first_files) == 2
    for name, ids in {"b": range(6), "c": range(6, 12)}.items():
        days |= dict.fromkeys(ids, "2026-01-06")
        load(feed, name, *({"id": id_, "day": days[id_]} for id_ in ids))

    wanted = {id_: day and date.fromisoformat(day) for id_, day in days.items()}
    assert feed.by_id("day") == wanted
    assert sorted(map(tuple, feed.sql("SELECT id, day FROM {t}"))) == sorted(wanted.items())
    deletes = {
        (task.file.file_path, file.record_count)
        for task in feed.iceberg().scan().plan_files()
        for file in task.delete_files
    }
    assert deletes == {(url, 6) for url in first_files}
    assert feed.iceberg().current_snapshot().summary["total-delete-files"] == "2"


@pytest.mark.iceberg_only
@pytest.mark.parametrize(
    "setting",
    [
        "properties.write.merge.mode = copy-on-write",
        pytest.param("writer = spark", marks=pytest.mark.long),
        pytest.param("properties.format-version = 3", marks=pytest.mark.long),
    ],
)
def test_a_table_that_workers_cannot_change_takes_a_merge_statement(feed, setting):
    feed.set("destination { mode = upsert, keys = id, delete_when = \"note = 'gone'\" }")
    feed.set(f"destination.{setting}")
    load(feed, "a", *({"id": id_, "note": "old"} for id_ in range(4)))
    notes = {1: "new", 2: "new", 3: "gone", 4: "new", 5: "new", 6: "new"}
    assert load(feed, "b", *({"id": id_, "note": note} for id_, note in notes.items())) == (3, 2, 1)
    rows = sorted(map(tuple, feed.sql("SELECT id, note FROM {t}")))
    assert rows == [(0, "old"), *((id_, "new") for id_ in (1, 2, 4, 5, 6))]


@pytest.mark.iceberg_only
def test_a_rival_that_moves_and_deletes_rows_before_the_commit_doubles_and_revives_none(feed, at):
    feed.set("destination { mode = upsert, keys = id, partial = true }")
    load(feed, "a", *({"id": id_, "note": "old"} for id_ in range(3)))

    def rewrite_without_a_row():
        table = feed.iceberg()
        table.overwrite(table.scan("id != 1").to_arrow())

    at("before_rows", rewrite_without_a_row)
    assert load(feed, "b", {"id": 1}, {"id": 2, "note": "new"}) == (1, 1, 0)
    assert feed.by_id("note") == {0: "old", 1: None, 2: "new"}
    assert feed.unused_files() == set()


@pytest.mark.parametrize("way", ["delta"])
@pytest.mark.parametrize("rival", ["appends", pytest.param("deletes", marks=pytest.mark.long)])
def test_a_rival_inside_deltas_merge_doubles_and_revives_no_row(feed, monkeypatch, rival):
    feed.set("source.schema += { name: at, type: int }")
    feed.set("destination { mode = upsert, keys = id, order_by = at }")
    load(feed, "a", {"id": 1, "note": "old", "at": 9}, {"id": 2, "note": "old", "at": 1})
    place = str(feed.place())
    version = feed.version()
    map_arrow = merger.map_arrow

    def with_rival(frame, function, schema):
        def overtaken(lines):
            """Runs in a task of the MERGE, which has by then read the stored rows."""
            lines = list(lines)
            table = deltalake.DeltaTable(place)
            has_key = any(3 in batch["record"].field("id").to_pylist() for batch in lines)
            if has_key and table.version() == version:
                if rival == "deletes":
                    table.delete("id = 1")
                else:
                    row = {"id": 3, "note": "rival", "at": 9}
                    rows = pa.Table.from_pylist([row], pa.schema(table.schema().to_arrow()))
                    deltalake.write_deltalake(table, rows, mode="append")
            return function(iter(lines))

        return map_arrow(frame, overtaken, schema)

    monkeypatch.setattr(merger, "map_arrow", with_rival)
    counts = load(feed, "b", {"id": 2, "note": "new", "at": 5}, {"id": 3, "note": "new", "at": 5})
    if rival == "deletes":
        assert (feed.by_id("note"), counts) == ({2: "new", 3: "new"}, (1, 1, 0))
    else:
        assert (feed.by_id("note"), counts) == ({1: "old", 2: "new", 3: "rival"}, (0, 1, 0))


@pytest.mark.long
@pytest.mark.iceberg_only
def test_without_adaptive_queries_several_tasks_remove_rows_of_one_file(feed):
    feed.set("destination { mode = upsert, keys = id }")
    load(feed, "a", *({"id": id_, "note": "a"} for id_ in range(60)))
    feed.set('spark { "spark.sql.adaptive.enabled" = false }')
    for note, ids in {"b": range(20), "c": range(10, 40)}.items():
        load(feed, note, *({"id": id_, "note": note} for id_ in ids))
    assert feed.by_id("note") == dict(enumerate("b" * 10 + "c" * 30 + "a" * 20))
    assert int(feed.iceberg().current_snapshot().summary["removed-delete-files"]) > 1
