"""`rebuild` of an upsert or a history gives what loading the files anew would give."""

import time

import pytest

from icefeed import IcefeedError
from tests.support import faults

pytestmark = [pytest.mark.both_engines, pytest.mark.both_formats]

FIELDS = """source.schema = [
    { name: id, type: %s }, { name: shop, type: int }, { name: at, type: int }
    { name: note, type: string }
]"""
UPSERT = (
    """destination { mode = upsert, keys = [id], order_by = at, delete_when = "note = 'gone'" }"""
)


def send(feed, name, *records, modified=None):
    rows = (dict(zip(("id", "shop", "at", "note"), one, strict=True)) for one in records)
    feed.send_records(name, *rows, modified=modified)


def rows_of(feed, *columns):
    return sorted(tuple(row[column] for column in columns) for row in feed.rows())


@pytest.mark.platform
@pytest.mark.repeats_in_ci(way="spark")
def test_a_wrong_key_is_mended_and_deletes_are_remembered_by_the_new_one(feed):
    feed.set(FIELDS % "int", UPSERT)
    send(
        feed, "1.json", (1, 1, 1, "a"), (1, 2, 2, "b"), (2, 1, 1, "c"), ("x", 1, 1, "d"), modified=1
    )
    send(feed, "2.json", (2, 1, 5, "gone"), modified=2)
    send(feed, "3.json", (2, 1, 3, "late"), modified=3)
    feed.run()
    assert rows_of(feed, "id", "note") == [(1, "b")]

    feed.set(FIELDS % "string", "destination.keys = [id, shop]")
    feed.rebuild("source.file.max_files_per_trigger = 2")
    send(feed, "4.json", (2, 1, 4, "late"), (2, 2, 4, "new"))
    feed.run()

    expected = [("1", 1, "a"), ("1", 2, "b"), ("2", 2, "new"), ("x", 1, "d")]
    assert rows_of(feed, "id", "shop", "note") == expected
    assert feed.rows("_rejects") == []


@pytest.mark.parametrize("undoing", ["a crash", "a rollback"])
def test_the_old_deletes_hold_if_the_rebuild_does_not_stand(feed, undoing):
    feed.set(FIELDS % "int", UPSERT)
    send(feed, "1.json", (1, 1, 1, "a"), (2, 1, 5, "gone"))
    feed.run()
    before = feed.version()
    if undoing == "a crash":
        faults.at("after_deletes", faults.crash)
        with pytest.raises(faults.Crash):
            feed.rebuild(FIELDS % "string")
    else:
        feed.rebuild(FIELDS % "string")
        feed.roll_back(before)
        feed.undo()

    send(feed, "2.json", (2, 1, 4, "late"), (3, 1, 4, "new"))
    feed.run()

    assert feed.ids() == [1, 3]


def test_a_history_of_snapshots_gets_the_same_versions_and_keeps_its_rejects(feed):
    feed.set(FIELDS % "int", 'source.delivery.folder = "dt=*"')
    feed.set("destination { mode = history, keys = [id], delete_missing = true }")
    nights = [
        [(1, 1, 1, "a"), (2, 1, 1, "b")],
        [(1, 1, 1, "c"), (3, "?", 1, "d")],
        [(2, 1, 1, "b")],
    ]
    for night, records in enumerate(nights, 1):
        send(feed, f"dt={night}/a.json", *records, modified=100 * night)
        feed.write(f"dt={night}/_SUCCESS", "", modified=100 * night + 1)
        feed.run("source.delivery.min_rows_ratio = 0")
    columns = "_valid_from", "id", "note", "_valid_to"
    versions = rows_of(feed, *columns)
    assert len(versions) == 4

    for _ in range(2):
        feed.set(FIELDS % "bigint").rebuild()
        assert rows_of(feed, *columns) == versions
        assert feed.rejected_ids() == [3]
    assert feed.verify().differences == []
    assert feed.run().file_count == feed.retry().file_count == 0

    (feed.source / "dt=1/a.json").unlink()
    with pytest.raises(IcefeedError, match=r"dt=1/a\.json"):
        feed.rebuild()


def test_keys_that_older_snapshots_left_as_deleted_stay(feed):
    feed.set(FIELDS % "int")
    feed.set(
        "destination { mode = upsert, keys = [id], delete_missing = true, soft_delete = true }"
    )
    for night in (1, 2):
        send(feed, f"{night}.json", (night, 1, 1, "a"), modified=100 * night)
        feed.run()

    feed.rebuild(FIELDS % "string")

    flag = "_deleted" if feed.format == "delta" else "_Deleted"
    assert rows_of(feed, "id", flag) == [("1", True), ("2", False)]


def test_the_first_record_of_a_key_is_the_one_that_came_first_not_the_oldest(feed):
    feed.set(FIELDS % "int", "destination { mode = insert_missing, keys = [id] }")
    for name, modified in {"first": 200, "second": 100}.items():
        send(feed, f"{name}.json", (1, 1, 1, name), modified=modified)
        feed.run()

    feed.rebuild(FIELDS % "string")

    assert feed.by_id("note") == {"1": "first"}


def test_a_file_that_was_dated_in_the_future_does_not_outrank_those_that_followed_it(feed):
    feed.set(FIELDS % "int", "destination { mode = upsert, keys = [id] }")
    for name, modified in {"first": time.time() + 3600, "second": None}.items():
        send(feed, f"{name}.json", (1, 1, 1, name), modified=modified)
        feed.run()

    feed.rebuild(FIELDS % "string")

    assert feed.by_id("note") == {"1": "second"}


def test_update_when_holds_back_what_it_held_back_before(feed):
    feed.set(FIELDS % "int", "destination { mode = upsert, keys = [id] }")
    feed.set('destination.update_when = "new.at > old.at"')
    for number, at in enumerate([120, 110]):
        send(feed, f"{number}.json", (1, 1, at, "a"))
        feed.run()

    feed.rebuild()

    assert feed.by_id("at") == {1: 120}


def test_inference_does_not_make_text_of_the_order(feed):
    feed.set("source.schema = infer", "destination { mode = upsert, keys = [id], order_by = at }")
    send(feed, "1.json", (1, 1, 9, "old"), (1, 1, 10, "new"))
    feed.run()
    send(feed, "2.json", (2, 1, "n/a", "a"), (3, 1, 1, "b"))
    feed.run()

    with pytest.raises(IcefeedError, match="another order"):
        feed.rebuild()

    feed.rebuild('source.fields = [{ name: at, type: bigint, null_values: ["n/a"] }]')
    assert feed.by_id("note") == {1: "new", 2: "a", 3: "b"}


def test_a_row_that_has_outlasted_the_newest_snapshot_stays(feed):
    feed.set(FIELDS % "int", "destination { mode = upsert, keys = [id], order_by = at }")
    feed.set("destination.delete_missing = true")
    send(feed, "1.json", (1, 1, 5, "new"), (2, 1, 5, "kept"), (3, "?", 5, "bad"), modified=100)
    feed.run()
    send(feed, "2.json", (1, 1, 4, "stale"), (2, "?", 6, "bad"), modified=200)
    feed.run()

    feed.rebuild()

    assert (feed.by_id("note"), feed.rejected_ids()) == ({1: "new", 2: "kept"}, [2])
    (feed.source / "1.json").unlink()
    with pytest.raises(IcefeedError, match='"id":2'):
        feed.rebuild()


def test_a_history_does_without_the_first_content_of_a_corrected_snapshot_if_asked(feed):
    feed.set(FIELDS % "int", 'source.delivery.folder = "dt=*"')
    feed.set("destination { mode = history, keys = [id], delete_missing = true }")
    for step, (night, note) in enumerate([(1, "a"), (2, "wrong"), (2, "b")], 1):
        send(feed, f"dt={night}/a.json", (1, 1, 1, note), modified=100 * step)
        feed.write(f"dt={night}/_SUCCESS", "", modified=100 * step + 1)
        feed.run()

    with pytest.raises(IcefeedError, match="--whole"):
        feed.rebuild()

    feed.rebuild(whole=True)
    assert [note for _, note in rows_of(feed, "_valid_from", "note")] == ["a", "b"]


def test_another_writers_key_is_found_after_the_history_has_expired(feed):
    def expire():
        if feed.format == "delta":
            faults.trim_log(feed, "")
        else:
            feed.maintain("destination.maintenance.max_snapshots = 1")

    feed.set(FIELDS % "int", UPSERT)
    for id_ in (1, 2):
        send(feed, f"{id_}.json", (id_, 1, 1, "a"))
        feed.run()
    expire()
    feed.rebuild()
    feed.insert(100)
    send(feed, "3.json", (3, 1, 1, "a"))
    feed.run()
    expire()

    with pytest.raises(IcefeedError, match='"id":100'):
        feed.rebuild(FIELDS % "string")
    assert feed.ids() == [1, 2, 3, 100]


@pytest.mark.spark
@pytest.mark.long
def test_another_query_gives_other_columns(feed):
    feed.set('transform.sql = "SELECT id, upper(note) AS loud FROM batch"')
    feed.send_records("a.json", {"id": 1, "note": "Ab"}, {"id": 2, "note": "Cd"})
    feed.run()

    feed.rebuild('transform.sql = "SELECT id, lower(note) AS `so quiet` FROM batch WHERE id > 1"')

    assert [row.asDict() for row in feed.sql("SELECT * FROM {t}")] == [{"id": 2, "so quiet": "cd"}]
