"""Tables with a row for each version of a key, and keys that a snapshot lacks."""

import io
import json
import random
import zipfile
from datetime import date
from itertools import pairwise

import pytest

from icefeed import ConfigError, IcefeedError
from icefeed.schema.own_columns import deleted_column
from tests.support.deliveries import fates, in_folders, put
from tests.support.merge_model import modelled_history, random_history_records
from tests.support.processes import ROOT

pytestmark = pytest.mark.both_engines
FIELDS = "source.schema = [{ name: id, type: int }, { name: note, type: string }, %s]"
TIMED = FIELDS % "{ name: t, type: int }, { name: aside, type: int }, { name: op, type: string }"
KEYS = range(80)


def with_history(feed, *lines):
    return feed.set(TIMED, "destination { mode = history, keys = [id], order_by = t }", *lines)


def snapshot(feed, day, *records):
    for part in (0, 1):
        put(feed, f"dt={day}/{part}", "".join(json.dumps(r) + "\n" for r in records[part::2]))
    put(feed, f"dt={day}/_SUCCESS", "")


def versions(feed):
    rows = ((r["id"], r["_valid_from"], r["_valid_to"], r["note"]) for r in feed.rows())
    return sorted(rows, key=lambda row: row[:2])


@pytest.mark.both_formats
@pytest.mark.repeats_in_ci
def test_the_history_is_the_same_however_the_records_are_cut_into_batches(feed):
    with_history(feed, "destination { track = [note], delete_when = \"op = 'D'\" }")
    dice, sent = random.Random(0), []
    records = random_history_records(dice, KEYS)
    cuts = sorted(dice.sample(range(1, len(records)), 3))
    for start, end in pairwise([0, *cuts, len(records)]):
        feed.send_records(f"{start}", *records[start:end])
        sent += records[start:end]
        feed.run()
        assert versions(feed) == list(modelled_history(sent))
    newest = {record["id"]: record for record in sorted(records, key=lambda record: record["t"])}
    current = {row["id"]: row["aside"] for row in feed.rows() if row["_valid_to"] is None}
    assert current == {id_: one["aside"] for id_, one in newest.items() if one["op"] != "D"}


@pytest.mark.both_formats
@pytest.mark.repeats_in_ci(way="spark", mode="history")
@pytest.mark.parametrize("mode", ["history", "upsert"])
def test_a_key_that_a_snapshot_lacks_is_closed_or_deleted_and_may_return(feed, mode):
    in_folders(with_history(feed), mode, "destination.delete_missing = true")
    feed.set("source.delivery.min_rows_ratio = 0")
    dice, sent = random.Random(mode), []
    for day in range(1, 5):
        notes = {id_: dice.choice(["a", "a", "b", None]) for id_ in dice.sample(KEYS, 50)}
        snapshot(feed, day, *({"id": id_, "t": day, "note": note} for id_, note in notes.items()))
        sent += (
            {"id": id_, "t": day, "note": notes.get(id_), "op": "UD"[id_ not in notes]}
            for id_ in KEYS
        )
        if day == 2:  # Two wait together.
            continue
        feed.run()
        assert (
            versions(feed) == list(modelled_history(sent))
            if mode == "history"
            else feed.by_id("note") == notes
        )


def test_without_an_order_a_version_begins_when_its_file_came(feed):
    feed.set(FIELDS % "{ name: tags, type: map, values: string }")
    feed.set("destination { mode = history, keys = [id] }")
    tags = {"a": "1", "b": "2"}
    feed.send_records("3", {"id": 1, "note": "last"}, modified=3000)
    feed.send_records("1", {"id": 1, "tags": tags}, modified=1000)
    feed.run()
    feed.send_records("2", {"id": 1, "tags": dict(reversed(tags.items()))}, modified=2000)
    feed.run()
    seen = [
        (since.timestamp(), until and until.timestamp(), note)
        for _, since, until, note in versions(feed)
    ]
    assert seen == [(1000, 3000, None), (3000, None, "last")]


@pytest.mark.repeats_in_ci
def test_a_rejected_record_does_not_make_its_key_missing(feed):
    in_folders(feed.set(TIMED), "upsert", "destination { keys = [id], delete_missing = true }")
    feed.set("source.delivery.min_rows_ratio = 0")
    snapshot(feed, 1, *({"id": id_, "note": "old"} for id_ in (1, 2, 3, 4)))
    feed.run()
    snapshot(feed, 2, {"id": 1}, {"id": 3}, {"id": 2, "note": "new", "t": 2**40}, {"id": 5})
    feed.run()
    assert feed.by_id("note") == {1: None, 2: "old", 3: None, 5: None}
    feed.set(FIELDS % "{ name: t, type: bigint }").retry()
    assert feed.by_id("note") == {1: None, 2: "new", 3: None, 5: None}
    snapshot(feed, 3, {"id": 1}, {"id": 2}, {"id": "?"}, {"id": 6})  # That may be any key.
    feed.run()
    assert feed.ids() == [1, 2, 3, 5, 6]
    assert "missing keys are not deleted" in " ".join(feed.explain("dt=3/0").history[-1].notes)


def test_a_missing_key_may_be_only_flagged_and_a_failed_snapshot_changes_none(feed):
    in_folders(
        feed, "upsert", "destination { keys = [id], delete_missing = true, soft_delete = true }"
    )
    snapshot(feed, 1, {"id": 1}, {"id": 2}, {"id": 3})
    feed.run()
    snapshot(feed, 2, {"id": 1})
    assert fates(feed.run()) == [("dt=2", "failed", "too_few_rows")]
    flag = deleted_column(feed.format).name
    assert not any(feed.by_id(flag).values())
    before = feed.version()
    snapshot(feed, 3, {"id": 1}, {"id": 3})
    feed.run()
    assert feed.by_id(flag) == {1: False, 2: True, 3: False}
    feed.roll_back(before)
    feed.reload()
    assert feed.by_id(flag) == {1: False, 2: True, 3: False}


def test_deliveries_are_merged_in_the_order_of_their_names(feed):
    in_folders(feed, "upsert", "destination.keys = [id]")
    for day in (3, 2):
        snapshot(feed, day, {"id": 1, "note": f"day {day}"})
    feed.run()
    snapshot(feed, 1, {"id": 1, "note": "day 1"})
    assert (fates(feed.run()), feed.by_id("note")) == ([("dt=1", "skipped", "late")], {1: "day 3"})


def test_the_example(feed, monkeypatch):
    monkeypatch.chdir(ROOT)
    feed.set("source.schema = null", (ROOT / "conf" / "history.conf").read_text()).run()
    feed.table, days = "prices", {date(2026, 1, day): day for day in (5, 6)}
    seen = [
        (r["name"], int(r["price"]), days[r["_valid_from"]], days.get(r["_valid_to"]))
        for r in feed.rows()
    ]
    assert sorted(seen) == [
        ("Anvil", 120, 5, 6),
        ("Anvil", 125, 6, None),
        ("Bucket", 4, 5, 6),
        ("Crowbar", 15, 5, None),
        ("Drill", 80, 6, None),
    ]


def test_a_field_from_the_path_or_an_untracked_one_makes_no_version(feed):
    fields = "{ name: t, type: int }, { name: aside, type: int }, { name: dt, type: int }"
    with_history(feed, FIELDS % fields, "destination.track = [dt]")
    for day in (1, 2):
        snapshot(feed, day, {"id": 1, "t": day, "note": "a"})
    feed.run()
    assert versions(feed) == [(1, 1, 2, "a"), (1, 2, None, "a")]

    feed.set("destination { track = null, untracked = [ASIDE] }")
    snapshot(feed, 3, {"id": 1, "t": 3, "note": "a", "aside": 3}, {"id": 2, "t": 3, "note": "a"})
    snapshot(feed, 4, {"id": 1, "t": 4, "note": "a", "aside": 4}, {"id": 2, "t": 4, "note": "b"})
    feed.run()
    assert versions(feed) == [(1, 1, 2, "a"), (1, 2, None, "a"), (2, 3, 4, "a"), (2, 4, None, "b")]
    current = {(r["id"], r["dt"], r["aside"]) for r in feed.rows() if r["_valid_to"] is None}
    assert current == {(1, 4, 4), (2, 4, None)}


def test_a_field_from_a_folder_in_an_archive_makes_no_version(feed):
    with_history(feed, FIELDS % "{ name: t, type: int }, { name: dt, type: int }")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for day, note in enumerate("aab", 1):
            archive.writestr(f"dt={day}/part", json.dumps({"id": 1, "t": day, "note": note}))
    feed.write("days.zip", content.getvalue())
    feed.run()
    assert versions(feed) == [(1, 1, 3, "a"), (1, 3, None, "b")]


@pytest.mark.parametrize("key", ["track", "untracked"])
def test_a_tracked_or_untracked_column_must_exist(feed, key):
    with pytest.raises(ConfigError, match=rf"destination\.{key}: 'nope' is not a loaded column"):
        with_history(feed, f"destination.{key} = [nope]").run()


def test_a_late_snapshot_cannot_be_forced_into_a_history_by_its_dates(feed):
    in_folders(feed, "history", FIELDS % "{ name: dt, type: int }")
    feed.set("destination { keys = [id], order_by = dt, delete_missing = true }")
    snapshot(feed, 7, {"id": 1, "note": "c"}, {"id": 3, "note": "c"})
    feed.run()
    snapshot(feed, 6, {"id": 1, "note": "b"}, {"id": 2, "note": "b"})
    (late,) = feed.run().files
    advice = "new destination.table. To do without it, run `icefeed undo CONF dt=6 --keep-rows`"
    assert advice in late.error
    with pytest.raises(IcefeedError, match=advice):
        feed.retry("dt=6")
    feed.api().undo("dt=6", keep_rows=True, spark=feed.spark)
    assert feed.status().is_well
    assert versions(feed) == [(1, 7, None, "c"), (3, 7, None, "c")]
    feed.set(f"destination.table = {feed.table}_anew").run()
    rows = ((r["id"], r["_valid_from"], r["_valid_to"]) for r in feed.rows("_anew"))
    assert sorted(rows) == [(1, 6, 7), (1, 7, None), (2, 6, 7), (3, 7, None)]
