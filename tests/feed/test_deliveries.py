"""Files that load together or not at all, and tables that hold the newest of them."""

import json
import os
import time

import pytest

from icefeed import ConfigError, IcefeedError
from tests.support.deliveries import deliver, deliver_anew, fates, in_folders, put, waits
from tests.support.faults import BATCH_POINTS
from tests.support.notifications import direct
from tests.support.processes import ROOT, wait_for

BROKEN = "not json\n"
MODES = ["append", "replace", "replace_delivery"]


def is_sound(feed):
    return feed.verify().differences == []


@pytest.mark.parametrize("mode", MODES)
def test_a_delivery_waits_for_its_marker_and_lands_in_one_commit(feed, mode):
    in_folders(feed, mode, "source.file { max_files_per_trigger = 1, max_bytes_per_trigger = 1 }")
    deliver(feed, 1, marker=None, a=[1], b=[2], **{"deep/c": [3]})
    assert feed.run().file_count == 0
    assert waits(feed) == [("dt=1", "it waits for its marker _SUCCESS")]
    for name in ("dt=1/a", "dt=1"):
        found = feed.api().explain(name)[0]
        assert (found.state, "waits for its marker _SUCCESS" in found.summary) == ("waiting", True)
    deliver(feed, 1)
    assert feed.run().rows_loaded == 3
    assert (feed.ids(), len(set(feed.ledger("batch"))), waits(feed)) == ([1, 2, 3], 1, [])
    assert (feed.run().batch, feed.status().backlog.files, is_sound(feed)) == (None, 0, True)
    assert feed.api().explain("dt=1")[0].state == "delivered"


def test_a_marker_that_comes_first_waits_for_a_part(feed):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    deliver(feed, 2)
    feed.run()
    assert (feed.ids(), waits(feed)) == ([1], [("dt=2", "it waits for its first part")])


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.repeats_in_ci
def test_no_reader_sees_a_mix_or_an_empty_table(either_way):
    feed = in_folders(either_way, "replace", "destination.partitions = [id]")
    deliver(feed, 1, a=[1, 2], b=[3, "x"])
    feed.run()
    first = feed.version()
    feed.insert(99)
    deliver(feed, 2, a=[2], c=[4, 5])
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), is_sound(feed)) == ([2, 4, 5], [], True)
    if feed.format == "delta":
        assert feed.version() == first + 2
    else:
        table = feed.iceberg()
        later = [
            s
            for s in table.snapshots()
            if s.sequence_number > table.snapshot_by_id(first).sequence_number
        ]
        seen = [
            sorted(table.scan(snapshot_id=s.snapshot_id).to_arrow()["id"].to_pylist())
            for s in later
        ]
        assert seen == [[1, 2, 3, 99], [2, 4, 5]]


@pytest.mark.both_engines
@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_the_replace_modes_keep_the_direct_writer(feed, mode, monkeypatch):
    monkeypatch.setattr(type(feed.engine()), "writer", None)
    in_folders(feed, mode)
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    deliver_anew(feed, 1, c=[3])
    feed.run()
    assert feed.ids() == [3]


@pytest.mark.both_engines
def test_a_row_that_is_written_during_a_replace_goes_too(feed, at):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    feed.run()
    deliver(feed, 2, a=[2])
    at("before_rows", lambda: feed.insert(99))
    feed.run()
    assert feed.ids() == [2]


def test_the_newest_wins_and_one_that_comes_late_never_does(feed):
    in_folders(feed, "replace")
    for day in (10, 9, 8):
        deliver(feed, day, a=[day])
    result = feed.run()
    assert fates(result) == [
        ("a", "loaded", None),
        *((f"dt={d}", "skipped", "superseded") for d in (8, 9)),
    ]
    assert (feed.ids(), result.set_aside, is_sound(feed)) == ([10], False, True)
    deliver(feed, 7, a=[7])
    result = feed.run()
    assert (fates(result), result.set_aside) == ([("dt=7", "skipped", "late")], True)
    feed.retry()
    assert (feed.ids(), "name it in `icefeed retry`" in feed.explain("dt=7/a").summary) == (
        [10],
        True,
    )
    feed.retry("dt=7")
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([7], True)


@pytest.mark.parametrize("mode", MODES)
def test_if_one_part_fails_none_loads_until_it_is_corrected(feed, mode):
    in_folders(feed, mode)
    deliver(feed, 1, a=[1])
    feed.run()
    files = feed.data_files()
    deliver(feed, 2, a=[2, "x"], b=BROKEN)
    (failed,) = feed.run().files
    assert (failed.outcome, failed.reason, "dt=2/b" in failed.error) == (
        "failed",
        "incomplete",
        True,
    )
    assert (feed.ids(), feed.rejected_ids(), feed.run().batch) == ([1], [], None)
    assert len(list(feed.place().glob("data/**/*.parquet"))) == len(files)
    assert "dt=2/b" in feed.status().last_error.error
    (feed.source / "dt=2/b").unlink()  # It may be about to be sent again.
    feed.run()
    assert (feed.ids(), len(waits(feed))) == ([1], 1)
    put(feed, "dt=2/b", [3])
    feed.run()
    ids = [2, 3] if mode == "replace" else [1, 2, 3]
    assert (feed.ids(), feed.rejected_ids()) == (ids, ["x"])
    assert (feed.status().set_aside, is_sound(feed)) == ([], True)


def test_an_older_delivery_loads_while_the_newest_fails_and_retry_completes_that(feed):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    deliver(feed, 2, a=[2], b=[2**40])
    feed.run()
    assert feed.ids() == [1]
    batch = feed.status().last_batch.number
    assert (feed.retry().set_aside, feed.status().last_batch.number) == (True, batch)
    feed.set("source.schema = [{ name: id, type: bigint }, { name: note, type: string }]").retry()
    assert (feed.ids(), is_sound(feed)) == ([2, 2**40], True)


@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_one_that_is_suspiciously_small_says_how_to_accept_it(feed, mode):
    in_folders(feed, mode)
    deliver(feed, 1, a=range(5))
    feed.run()
    deliver_anew(feed, 1, b=[7, 8])
    (failed,) = feed.run().files
    assert (failed.reason, feed.ids()) == ("too_few_rows", [0, 1, 2, 3, 4])
    assert "2 rows, against 5" in failed.error
    feed.api(failed.error.partition("--set ")[2].rstrip("`")).retry()
    assert (feed.ids(), feed.run().batch, is_sound(feed)) == ([7, 8], None, True)


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_an_empty_snapshot_that_is_accepted_empties_the_table(feed):
    in_folders(feed, "replace", "source.delivery.min_rows_ratio = 0")
    deliver(feed, 1, a=[1])
    feed.run()
    deliver(feed, 2, a=[])
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([], True)


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_one_that_is_written_again_replaces_its_own_rows_whatever_its_parts_are_called(either_way):
    feed = in_folders(either_way, "replace_delivery")
    deliver(feed, 1, same=[1], changed=[2, "x"], dropped=[3, "y"])
    deliver(feed, 10, same=[10])
    feed.run()
    (feed.source / "dt=1/dropped").unlink()
    deliver(feed, 1, marker=None, changed=[20], added=[30])
    feed.run()  # The old marker does not stand for the new parts.
    assert (feed.ids(), "_SUCCESS to be written again" in waits(feed)[0][1]) == (
        [1, 2, 3, 10],
        True,
    )
    deliver(feed, 1)
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), is_sound(feed)) == ([1, 10, 20, 30], [], True)


def test_an_append_takes_added_parts_but_never_doubles_rows(feed):
    in_folders(feed, "append")
    deliver(feed, 1, a=[1])
    feed.run()
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    assert feed.ids() == [1, 2]
    deliver_anew(feed, 1, c=[1, 2])
    assert (fates(feed.run()), feed.ids()) == ([("dt=1", "skipped", "overwritten")], [1, 2])
    refused = feed.api("destination.mode=replace_delivery").retry()
    assert ("without destination.lineage" in refused.files[0].error, feed.ids()) == (
        True,
        [1, 2],
    )
    feed.set("source.file.on_overwrite = append").retry()
    assert feed.ids() == [1, 1, 2, 2]


@pytest.mark.parametrize("mode", MODES)
def test_a_job_that_turns_to_deliveries_or_moves_doubles_nothing(feed, mode):
    feed.set("destination.lineage = true")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    in_folders(feed, mode).run()
    feed.source = feed.source.rename(feed.folder / "moved")
    feed.set(f'source.file.path = "{feed.source}"').run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2], True)
    deliver_anew(feed, 1, c=[3])
    feed.run()
    assert feed.ids() == ([1, 2] if mode == "append" else [3])


def test_deliveries_that_were_there_at_the_start(feed):
    in_folders(feed, "append", "source.file.include_existing = false")
    deliver(feed, 1, a=[1])
    deliver(feed, 2, marker=None, a=[2])
    assert fates(feed.run()) == [("dt=1", "skipped", "existing")]
    deliver(feed, 2)
    deliver(feed, 1, b=[3])
    feed.run()
    assert feed.ids() == [2]
    feed.set("source.file.include_existing = true").retry()
    assert feed.ids() == [1, 2, 3]


def test_without_a_folder_the_table_holds_the_newest_file(feed):
    feed.set("destination.mode = replace")
    feed.upload("b", [1], modified=1000)
    feed.upload("a", [2], modified=2000)
    assert fates(feed.run()) == [("a", "loaded", None), ("b", "skipped", "superseded")]
    feed.upload("c", [3], modified=1500)
    feed.write("d", BROKEN, modified=3000)
    assert (fates(feed.run())[-1][:2], feed.ids()) == (("d", "failed"), [2])
    feed.upload("b", [4, "x"], modified=4000)
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), feed.run().batch, is_sound(feed)) == (
        [4],
        ["x"],
        None,
        True,
    )


def test_the_source_itself_may_be_the_folder_and_a_marker_is_no_part(feed):
    feed.set('source.delivery { folder = ".", complete_when = "*.done" }')
    feed.set("destination.mode = replace")
    put(feed, "a", [1])
    put(feed, "monday.done", "all written\n")
    assert feed.api().preview().rows["id"].to_pylist() == [1]
    assert fates(feed.run()) == [("a", "loaded", None)]


def test_a_file_that_is_in_no_delivery_is_shown(feed, caplog):
    in_folders(feed, "append")
    deliver(feed, 1, a=[1])
    put(feed, "day=2/a", [2])
    feed.run()
    assert (feed.ids(), "No delivery has 1 file" in caplog.text) == ([1], True)
    assert waits(feed) == [("a", "it is in no delivery")]
    assert feed.explain("day=2/a").state == "left_out"
    assert [found.kind for found in feed.verify().differences] == ["not_loaded"]


def test_a_part_that_changes_as_it_is_read_holds_the_whole_delivery_back(feed, at):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    feed.run()
    deliver(feed, 2, a=[2], b=[3])
    at("before_staging", lambda: deliver_anew(feed, 2, marker=None, a=[4]))
    assert (feed.run().batch, feed.ids()) == (None, [1])


@pytest.mark.parametrize("point", BATCH_POINTS)
@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_a_crash_leaves_the_old_rows_or_the_new(feed, mode, point, crash_at, short_grace):
    in_folders(feed, mode)
    deliver(feed, 1, a=[1, "x"], b=[2])
    feed.run()
    deliver_anew(feed, 1, c=[3, "y"], d=[4])
    crash_at(point, feed)
    assert feed.ids() == ([3, 4] if point == "after_rows" else [1, 2])
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), is_sound(feed)) == ([3, 4], ["y"], True)


@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_a_rollback_is_loaded_again_whole_or_accepted(feed, mode):
    in_folders(feed, mode)
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    before = feed.version()
    deliver_anew(feed, 1, a=[3], c=[4])
    feed.run()
    feed.roll_back(before)
    feed.reload()
    assert (feed.ids(), is_sound(feed)) == ([3, 4], True)
    feed.roll_back(before)
    (feed.source / "dt=1/c").unlink()
    with pytest.raises(IcefeedError, match="A delivery loads whole, so nothing was changed"):
        feed.reload()
    feed.undo()
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2], True)


def test_reload_takes_no_part_of_a_delivery_that_is_being_written(feed):
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    put(feed, "dt=1/a", [3])
    assert fates(feed.reload("dt=1")) == [("b", "loaded", None), ("a", "gone", "overwritten")]
    assert (feed.ids(), [found.kind for found in feed.verify().differences]) == (
        [1, 2],
        ["not_loaded"],
    )


def redshift(*parts):
    """Returns a manifest of Redshift. Each part is a name and a size."""
    entries = [
        {"url": f"s3://b/x/{name}", "meta": {"content_length": size}} for name, size in parts
    ]
    return {"entries": entries}


MANIFESTS = {
    "redshift": redshift,
    "cost report": lambda *parts: {"bucket": "b", "reportKeys": [f"x/{name}" for name, _ in parts]},
    "data export": lambda *parts: {"dataFiles": [f"s3://b/x/{name}" for name, _ in parts]},
    "inventory": lambda *parts: {
        "destinationBucket": "arn:aws:s3:::b",
        "files": [{"key": f"x/{name}", "size": size} for name, size in parts],
    },
}


@pytest.mark.parametrize(
    "where", ['folder = "dt=*", manifest = manifest', 'manifest = "*/manifest"']
)
@pytest.mark.parametrize("kind", MANIFESTS)
def test_exactly_the_files_of_a_manifest_load_once_all_are_there(feed, kind, where):
    def announce(*names):
        put(feed, "dt=1/manifest", json.dumps(MANIFESTS[kind](*((name, 10) for name in names))))

    feed.set(f"source.delivery {{ {where} }}", "destination.mode = replace_delivery")
    deliver(feed, 1, marker=None, a=[1], unnamed=[9])
    announce("dt=1/a", "data/b")
    feed.run()
    assert (feed.ids(), waits(feed)[0][1].endswith("such as s3://b/x/data/b")) == ([], True)
    put(feed, "data/b", [2])
    feed.run()
    assert feed.ids() == [1, 2]
    put(feed, "data/c", [3])
    announce("data/c")
    feed.run()
    assert (feed.ids(), waits(feed), is_sound(feed)) == ([3], [], True)


def test_a_manifest_names_nothing_outside_the_source_nor_a_part_of_another_size(feed):
    feed.set("source.delivery.manifest = manifest")
    secret = feed.folder / "secret"
    secret.write_text('{"id": 1}\n')
    for url in (str(secret), f"file://{feed.source}/../secret"):
        put(feed, "manifest", json.dumps({"entries": [{"url": url}]}))
        assert (feed.run().file_count, len(waits(feed))) == (0, 1)
    put(feed, "a", [1])
    put(feed, "manifest", json.dumps(redshift(("a", 99))))
    assert (feed.run().file_count, waits(feed)[0][1].endswith("has 10 of 99 bytes")) == (0, True)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"entries": [1]}', "[" * 10_000])
def test_a_manifest_that_cannot_be_read_fails_its_delivery(feed, text):
    feed.set("source.delivery.manifest = manifest")
    put(feed, "manifest", text)
    (failed,) = feed.run().files
    assert (failed.outcome, "is not a manifest" in failed.error) == ("failed", True)
    assert feed.run().batch is None


@pytest.mark.parametrize("last", ["_SUCCESS", "b"])
def test_on_a_queue_the_events_may_come_in_any_order_and_none_is_held(queue_feed, last):
    feed = in_folders(queue_feed, "replace", f'source.file.path = "s3://{queue_feed.bucket}/in"')
    feed.set("source.queue.long_polling_wait_time_seconds = 1")
    with feed.api().start() as running:
        deliver(feed, 1, marker=None, a=[1])
        wait_for(lambda: running.result.batch and feed.is_done(), "the message to be deleted")
        assert feed.ids() == []
        with feed.unannounced():
            written = {"b": put(feed, "dt=1/b", [2]), "_SUCCESS": put(feed, "dt=1/_SUCCESS", "")}
        feed.send(direct(**written[last]), "no event")
        wait_for(lambda: running.result.rows_loaded and feed.is_done(), "the delivery")
    assert (feed.ids(), feed.rejects("kind")) == ([1, 2], [("message",)])
    deliver(feed, 2, a=[3])
    feed.run()
    assert (feed.ids(), feed.is_done(), is_sound(feed)) == ([3], True, True)


def test_a_part_that_is_still_being_written_is_waited_for(feed, monkeypatch):
    in_folders(feed, "append", "source.file.min_file_age = 1h")
    deliver(feed, 1, a=[1])
    deliver(feed, 2, a=[2])
    for path in feed.source.glob("dt=*/*"):
        age = 0 if path == feed.source / "dt=1/a" else 7200
        os.utime(path, (time.time() - age,) * 2)
    assert not feed.job().next_candidates().deliveries


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_that_brought_its_marker_first_is_completed_by_its_later_parts(feed, mode):
    in_folders(feed, mode)
    deliver(feed, 1)
    for id_, name in enumerate("abc"):
        deliver(feed, 1, marker=None, **{name: [id_]})
        feed.run()
    assert (feed.ids(), waits(feed), is_sound(feed)) == ([0, 1, 2], [], True)
    (feed.source / "dt=1/a").unlink()
    deliver(feed, 1, marker=None, d=[3])
    feed.run()  # That is no copy going on, but a new writing.
    assert (feed.ids(), "_SUCCESS to be written again" in waits(feed)[0][1]) == ([0, 1, 2], True)


def test_a_part_under_an_old_marker_that_came_last_is_not_taken_for_a_copy(feed):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    os.utime(feed.source / "dt=1/a", (time.time() - 60,) * 2)
    feed.run()
    deliver(feed, 1, marker=None, again=[1])
    feed.run()
    assert feed.ids() == [1]


@pytest.mark.parametrize(("marker_age", "is_due"), [(500, True), (700, False)])
def test_by_default_a_marker_that_came_first_counts_once_no_more_parts_come(
    feed, monkeypatch, marker_age, is_due
):
    in_folders(feed, "replace", "source.file.min_file_age = null")
    deliver(feed, 1, a=[1])
    # On S3, a large part that has only just appeared has the time at which its upload began.
    for name, age in {"a": 600, "_SUCCESS": marker_age}.items():
        os.utime(feed.source / "dt=1" / name, (time.time() - age,) * 2)
    monkeypatch.setattr("icefeed.discovery.deliveries.finder._COPY_PAUSE_SECONDS", 3600)
    assert bool(feed.job().next_candidates().deliveries) == is_due
    monkeypatch.setattr("icefeed.discovery.deliveries.finder._COPY_PAUSE_SECONDS", 0.2)
    feed.run()
    assert feed.ids() == [1]


def test_the_example(feed, monkeypatch):
    monkeypatch.chdir(ROOT)
    feed.set("source.schema = null", (ROOT / "conf" / "snapshots.conf").read_text())
    feed.run()
    feed.table = "products"
    assert feed.by_id("name") == {1: "Anvil", 3: "Crowbar", 4: "Drill"}
    assert waits(feed) == [("dt=2026-01-07", "it waits for its marker _SUCCESS")]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("destination.mode = replace_delivery", "source.delivery.folder: is missing"),
        ("source.delivery.complete_when = done", "source.delivery.folder: is missing"),
        ("source.delivery { manifest = m, complete_when = d }", "does not go with a manifest"),
        ("destination.mode = replace, source.file.max_file_age = 1d", "max_file_age: does not go"),
        (
            "destination.delete_missing = true",
            "only goes with destination.mode = upsert or history",
        ),
        ("destination { mode = upsert, keys = [id], track = [note] }", "track: only goes with"),
    ],
)
def test_a_config_that_makes_no_sense(feed, lines, message):
    with pytest.raises(ConfigError, match=message):
        feed.set(lines).api()


def test_status_counts_only_the_files_that_the_last_snapshot_read(feed):
    deliver(in_folders(feed, "replace"), 1, a=[1])
    feed.run()
    deliver(feed, 2, a=[2])
    deliver(feed, 3, a=[3])
    feed.run()
    assert (feed.ids(), feed.status().last_batch.files) == ([3], 1)
