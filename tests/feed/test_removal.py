"""Rows go only by their job, path and version, and only for what takes their place."""

import json
import os
import time

import pyarrow as pa
import pytest

from icefeed import IcefeedError
from icefeed.feed.stage import Stager
from tests.support.deliveries import deliver, deliver_anew, fates, in_folders, put, waits

OTHER_JOB = (
    "name = other",
    "source.file.include_existing = true",
    "source.schema = [{ name: id, type: int, from: other }]",
)


def for_both(*ids):
    """Returns records that the job loads with these ids, and the other job with 100 more."""
    return "".join(json.dumps({"id": id_, "other": 100 + id_}) + "\n" for id_ in ids)


def differences(feed, *overrides):
    return [found.kind for found in feed.api(*overrides).verify(spark=feed._given).differences]


def archiving(feed):
    return feed.set(f'source.after_load {{ action = move, to = "{feed.folder}/done", after = 0s }}')


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.repeats_in_ci
@pytest.mark.platform
def test_two_jobs_that_load_one_file_into_one_table_keep_each_others_rows(feed):
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    feed.write("a", for_both(1), modified=100)
    feed.run()
    feed.run(*OTHER_JOB)
    feed.write("a", for_both(2), modified=200)
    feed.run()
    assert feed.ids() == [2, 101]
    feed.undo("a", overrides=OTHER_JOB)
    assert (feed.ids(), differences(feed)) == ([2], [])


def test_a_delivery_that_two_jobs_load_is_replaced_for_each(feed):
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=for_both(1))
    feed.run()
    feed.run(*OTHER_JOB)
    deliver_anew(feed, 1, b=for_both(2))
    feed.run()
    assert feed.ids() == [2, 101]
    feed.run(*OTHER_JOB)
    feed.reload("dt=1")
    assert (feed.ids(), differences(feed), differences(feed, *OTHER_JOB)) == ([2, 102], [], [])


def test_rows_that_two_jobs_loaded_at_one_moment_stay_and_the_remedy_works(feed, monkeypatch):
    # As in release 0.2.0, the rows' time is only some instant of their batch.
    feed.set("destination.lineage = true").write("a", for_both(1))
    stage, instants = Stager.stage, []

    def stage_at_one_instant(stager, plan, batch, _started):
        if not instants:
            instants.append(None)
            feed.run(*OTHER_JOB)
        instants[0] = instants[0] or time.time_ns() // 1000
        return stage(stager, plan, batch, instants[0])

    with monkeypatch.context() as patch:
        patch.setattr(Stager, "stage", stage_at_one_instant)
        feed.run()
    with pytest.raises(IcefeedError, match="cannot be told from another job's"):
        feed.undo("a")
    assert (feed.ids(), differences(feed)) == ([1, 101], [])
    feed.iceberg().delete(f"_source_file = 'file://{feed.source}/a'")
    feed.reload("a")
    feed.reload("a", overrides=OTHER_JOB)
    feed.undo("a")
    assert feed.ids() == [101]


def test_a_delivery_without_lineage_is_replaced_by_hand_as_the_message_says(feed):
    deliver(feed, 1, a=[1])
    feed.run()
    feed.set("destination.lineage = true")
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=[1, 2])
    assert "Delete them yourself, and send it under another name" in feed.run().files[0].error
    feed.iceberg().delete("id = 1")
    (feed.source / "dt=1").rename(feed.source / "dt=1b")
    feed.run()
    feed.api().undo("dt=1", keep_rows=True)
    assert (feed.ids(), feed.status().is_well) == ([1, 2], True)


def test_verify_counts_each_jobs_own_rows_of_a_shared_file(feed):
    feed.set("destination.lineage = true").write("a", for_both(1))
    feed.run()
    feed.run(*OTHER_JOB)
    feed.iceberg().delete("id = 101")
    assert (differences(feed), differences(feed, *OTHER_JOB)) == ([], ["missing_rows"])


def test_another_jobs_rows_do_not_vouch_for_a_file_that_is_to_be_deleted(feed):
    path = feed.set("destination.lineage = true").write("a", for_both(1))
    feed.run()
    feed.run(*OTHER_JOB)
    feed.iceberg().delete("id = 1")
    feed.set("source.after_load { action = delete, after = 0s }").run()
    assert path.exists()


def test_another_writers_rows_stay_though_they_name_the_file(feed):
    path = feed.set("destination.lineage = true").upload("a", [1])
    feed.run()
    table = feed.iceberg()
    copy = {"id": 9, "_source_file": f"file://{path}"}
    table.append(pa.Table.from_pylist([copy], table.schema().as_arrow()))
    feed.undo("a")
    assert feed.ids() == [9]


def test_rows_whose_time_was_changed_are_not_guessed_at_and_the_remedy_works(feed):
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    feed.upload("a", [1], modified=100)
    feed.run()
    table = feed.iceberg()
    rows = [row | {"_loaded_at": None} for row in feed.rows()]
    table.overwrite(pa.Table.from_pylist(rows, table.schema().as_arrow()))
    with pytest.raises(IcefeedError, match="delete the rows with this _source_file yourself"):
        feed.reload("a")
    feed.upload("a", [2], modified=200)
    assert (fates(feed.run()), feed.ids()) == ([("a", "skipped", "overwritten")], [1])
    feed.iceberg().delete("id = 1")
    feed.reload("a")
    assert (feed.ids(), feed.status().is_well, differences(feed)) == ([2], True, [])


@pytest.mark.parametrize("has_run_since", [False, True])
def test_rows_whose_file_was_dropped_from_the_table_are_not_doubled(feed, has_run_since):
    feed.set("destination.lineage = true").upload("a", [1])
    feed.run()
    feed.iceberg().update_schema().delete_column("_source_file").commit()
    if has_run_since:
        feed.upload("b", [2])
        feed.run()
        feed.reload("b")
    with pytest.raises(IcefeedError, match="those rows cannot be found"):
        feed.reload("a")
    assert (feed.ids(), differences(feed)) == ([1, 2] if has_run_since else [1], [])


@pytest.fixture
def daily(feed):
    """Three versions of one name have been appended, and moved away."""
    archiving(feed).set("destination.lineage = true", "source.file.on_overwrite = append")
    for day in (1, 2, 3):
        feed.upload("export", [day], modified=100 * day)
        feed.run()
    return feed


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_reload_brings_back_every_version_of_a_name(daily):
    daily.upload("export", [4], modified=400)  # It waits, and is no correction of the others.
    assert (daily.reload("export").rows_loaded, daily.ids()) == (3, [1, 2, 3])
    daily.run()
    daily.undo("export")
    assert daily.ids() == []
    daily.reload("export")
    assert (daily.ids(), differences(daily)) == ([1, 2, 3, 4], [])


def test_a_version_that_cannot_be_read_again_keeps_its_rows(daily):
    (daily.folder / "done" / "export").unlink()
    result = daily.reload("export")
    assert (result.rows_loaded, result.files_set_aside, daily.ids()) == (2, 1, [1, 2, 3])


def test_versions_that_were_reloaded_together_are_not_reloaded_in_part(daily):
    daily.reload("export")
    copy = daily.folder / "done" / "export"
    away = copy.rename(daily.folder / "away")
    with pytest.raises(IcefeedError, match="Put that back in the archive"):
        daily.reload("export")
    away.rename(copy)
    assert (daily.reload("export").rows_loaded, daily.ids()) == (3, [1, 2, 3])


def test_where_versions_add_up_undo_makes_room_for_a_correction(feed):
    feed.set("destination.lineage = true", "source.file.on_overwrite = append")
    feed.upload("a", [1], modified=100)
    feed.run()
    feed.upload("a", [2], modified=200)
    assert (fates(feed.reload("a")), feed.ids()) == ([("a", "gone", "overwritten")], [1])
    feed.undo("a")
    feed.run()
    assert (feed.ids(), differences(feed)) == ([2], [])


def test_a_retry_of_an_older_version_does_not_make_a_touched_file_new(feed):
    feed.set("source.file.on_overwrite = append")
    feed.upload("a", [1, 2**40], modified=100)
    feed.run()
    path = feed.upload("a", [2], modified=200)
    feed.run()
    feed.set("source.schema = [{ name: id, type: bigint }]").retry()
    os.utime(path, (300, 300))
    feed.run()
    assert feed.ids() == [1, 2, 2**40]


def test_a_wide_reload_does_not_read_what_was_put_aside(feed):
    archiving(feed).set("destination.lineage = true")
    for id_ in (1, 666):
        feed.upload("a", [id_], modified=id_)
        feed.run()
    feed.api().undo("a", keep_rows=True)
    assert (feed.reload("*").rows_loaded, feed.ids()) == (1, [1])


def move_source(feed):
    feed.source = feed.source.rename(feed.folder / "moved")
    return feed.set(f'source.file.path = "{feed.source}"')


@pytest.mark.parametrize("has_run", [False, True])
def test_new_content_under_a_new_path_replaces_only_what_was_undone(feed, has_run):
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    old = feed.upload("a", [1], modified=100)
    feed.run()
    move_source(feed)
    if has_run:
        feed.run()
    feed.upload("a", [1, 2])
    (skipped,) = feed.run().files
    assert (f"as file://{old}. If they" in skipped.error, feed.retry().rows_loaded) == (True, 0)
    feed.undo(f"file://{old}")
    feed.retry()
    assert (feed.ids(), feed.status().is_well, differences(feed)) == ([1, 2], True, [])


def test_a_delivery_of_the_same_name_in_another_source_replaces_only_what_was_undone(feed):
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=[1])
    feed.run()
    deliver_anew(move_source(feed), 1, b=[2])
    (skipped,) = feed.run().files
    assert feed.ids() == [1]
    feed.undo(skipped.error.partition(", as ")[2].partition(". If")[0])
    feed.retry()
    assert (feed.ids(), feed.status().is_well) == ([2], True)


def test_another_file_of_the_same_time_and_size_has_not_moved_with_the_source(feed):
    feed.upload("a", [1], modified=100)
    feed.run()
    move_source(feed).upload("a", [2], modified=100)
    feed.run()
    assert feed.ids() == [1, 2]


def test_a_job_does_not_load_its_archive_when_the_config_has_forgotten_it(feed):
    feed.upload("a", [1])
    moving = f'source.after_load = {{ action: move, to: "{feed.source}/done", after: 0s }}'
    feed.run(moving, "source.file.exclude = [done]")
    assert (fates(feed.run()), feed.ids()) == ([("a", "skipped", "moved")], [1])


def test_a_part_that_the_config_excludes_has_not_been_withdrawn(feed):
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    deliver(feed, 1, a=[10])
    feed.set("source.file.exclude = [b]").run()
    assert feed.ids() == [2, 10]


def test_a_delivery_replaces_none_that_it_once_followed_as_a_snapshot(feed):
    in_folders(feed, "replace", "destination.lineage = true")
    for day in (1, 2):
        deliver(feed, day, a=[day])
        feed.run()
    in_folders(feed, "replace_delivery")
    for day in (1, 2):
        deliver(feed, day, a=[10 * day])
        feed.run()
    assert feed.ids() == [10, 20]


def announce(feed, folder, *names):
    entries = [{"url": f"s3://b/out/{name}"} for name in names]
    put(feed, f"{folder}/manifest", json.dumps({"entries": entries}))


def test_a_part_stays_while_another_manifest_names_it(feed):
    feed.set('source.delivery.manifest = "*/manifest"', "destination.mode = replace_delivery")
    for id_, name in enumerate(["one/a", "two/a", "common/a"], 1):
        put(feed, name, [id_])
    announce(feed, "one", "one/a", "common/a")
    announce(feed, "two", "two/a", "common/a")
    feed.run()
    announce(feed, "one", "one/a")
    feed.run()
    assert feed.ids() == [1, 2, 3]
    announce(feed, "two", "two/a")
    feed.run()
    assert (feed.ids(), differences(feed)) == ([1, 2], [])


@pytest.mark.parametrize("named", ["eu/orders/p", "orders/p"], ids=["same folders", "renamed"])
def test_a_manifest_that_comes_first_takes_no_part_of_another_delivery(feed, named):
    feed.set('source.delivery.manifest = "**/manifest"')
    put(feed, "orders/p", [1])
    announce(feed, "orders", "orders/p")
    feed.run()
    announce(feed, "eu/orders", named)
    assert (feed.run().batch, len(waits(feed))) == (None, 1)
    put(feed, "eu/orders/p", [2])
    feed.run()
    assert (feed.ids(), waits(feed)) == ([1, 2], [])


def test_a_part_that_no_longer_has_its_manifests_size_is_shown_as_waiting(feed):
    feed.set('source.delivery.manifest = "*/manifest"')
    entries = [{"url": f"s3://b/one/{name}", "meta": {"content_length": 10}} for name in "ab"]
    for id_, name in enumerate("ab"):
        put(feed, f"one/{name}", [id_])
    put(feed, "one/manifest", json.dumps({"entries": entries}))
    feed.run()
    put(feed, "one/b", [2, 3])
    feed.run()
    assert (feed.ids(), waits(feed)[0][1].endswith("has 20 of 10 bytes")) == ([0, 1], True)
