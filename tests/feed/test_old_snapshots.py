"""A table that takes snapshots never goes back by itself, and passes over nothing in silence."""

import os
import shutil
import time

import pytest

from tests.support.deliveries import deliver, deliver_anew, fates, in_folders
from tests.support.processes import wait_for


@pytest.fixture
def exports(feed):
    return feed.set("destination.mode = replace")


def touch(feed, name, seconds):
    os.utime(feed.source / name, (seconds, seconds))


@pytest.mark.parametrize("has_loaded", [True, False])
def test_an_old_export_that_is_touched_stays_old_until_it_is_named(exports, has_loaded):
    exports.upload("monday", [1], modified=100)
    if has_loaded:
        exports.run()
    exports.upload("tuesday", [2], modified=200)
    exports.run()
    for seconds in (300, 400):
        touch(exports, "monday", seconds)
        result = exports.run()
        assert (fates(result), result.set_aside) == ([("monday", "skipped", "unchanged")], False)
    exports.retry()
    status = exports.status()
    assert (exports.ids(), status.is_well, status.set_aside) == ([2], True, [])
    exports.retry("monday")
    assert (exports.ids(), exports.verify().differences) == ([1], [])


@pytest.mark.parametrize("is_overtaken", [True, False])
def test_a_rolled_back_export_that_is_touched_never_replaces_a_later_one(exports, is_overtaken):
    exports.upload("monday", [1], modified=100)
    exports.run()
    before = exports.version()
    exports.upload("tuesday", [2], modified=200)
    exports.run()
    exports.roll_back(before)
    exports.undo()
    if is_overtaken:
        exports.upload("wednesday", [3], modified=300)
        exports.run()
    for seconds in (400, 500):
        touch(exports, "tuesday", seconds)
        exports.run()
        assert exports.ids() == ([3] if is_overtaken else [2])
    exports.retry("tuesday")
    assert (exports.ids(), exports.verify().differences) == ([2], [])


@pytest.mark.spark
def test_a_touched_export_reopens_no_key_of_a_history(feed):
    feed.set("destination { mode = history, keys = [id], delete_missing = true }")
    for id_ in (1, 2):
        feed.upload(str(id_), [id_], modified=100 * id_)
    feed.run()
    touch(feed, "1", 300)
    feed.run()
    assert [row["id"] for row in feed.rows() if row["_valid_to"] is None] == [2]


def test_a_touch_of_the_present_export_does_not_hide_a_new_one(exports):
    exports.upload("monday", [1], modified=100)
    exports.run()
    exports.upload("tuesday", [2], modified=200)
    touch(exports, "monday", 300)
    exports.run()
    assert exports.ids() == [2]


def test_a_source_that_is_copied_without_its_times_keeps_its_newest(exports):
    for day in (1, 2, 3):
        exports.upload(str(day), [day], modified=100 * day)
        if day > 1:
            exports.run()
    exports.source = shutil.copytree(exports.source, exports.folder / "copy")
    for day in (1, 2, 3):
        touch(exports, str(day), 1000 - day)
    assert not exports.set(f'source.file.path = "{exports.source}"').run().set_aside
    assert (exports.ids(), exports.verify().differences) == ([3], [])


def test_content_that_returns_to_its_path_is_the_newest(exports):
    for turn, id_ in enumerate([1, 2, 1], 1):
        exports.upload("export", [id_], modified=100 * turn)
        exports.run()
        assert (exports.ids(), exports.verify().differences) == ([id_], [])


def test_an_object_that_is_uploaded_again_stays_old(queue_feed):
    feed = queue_feed.set("destination.mode = replace", "source.queue = null")
    feed.set(f'source.file.path = "s3://{feed.bucket}/in"')
    for id_ in (1, 2, 1):
        feed.upload(str(id_), [id_])
        second = int(time.time())
        feed.run()
        wait_for(lambda second=second: time.time() >= second + 1, "S3's next second")
    assert feed.ids() == [2]


def test_new_content_with_an_older_time_is_shown_until_it_is_named(exports, icefeed):
    exports.upload("export", [1], modified=200)
    exports.run()
    exports.upload("export", [2], modified=100)
    code, _, log = icefeed("run", exports.conf, "--once")
    assert (code, "export is skipped: a newer delivery has landed" in log) == (3, True)
    touch(exports, "export", 300)
    exports.run()
    exports.retry()
    assert (exports.ids(), exports.status().is_well) == ([1], False)
    assert [found.kind for found in exports.verify().differences] == ["not_loaded"]
    exports.retry("export")
    assert (exports.ids(), exports.status().is_well) == ([2], True)


def test_an_export_whose_content_is_unknown_is_not_taken_for_new(exports, monkeypatch):
    monkeypatch.setattr("icefeed.feed.deliveries.snapshots._MOST_CHECKSUMMED_BYTES", 0)
    exports.upload("monday", [1], modified=100)
    exports.upload("tuesday", [2], modified=200)
    exports.run()
    exports.upload("monday", [3], modified=300)
    (skipped,) = exports.run().files
    assert ("may only have been touched" in skipped.error, exports.ids()) == (True, [2])
    exports.retry("monday")
    assert exports.ids() == [3]


@pytest.mark.parametrize("has_loaded", [True, False])
def test_an_old_folder_is_quiet_when_marked_again_and_late_when_changed(feed, has_loaded):
    in_folders(feed, "replace")
    deliver(feed, 1, a=[1])
    if has_loaded:
        feed.run()
    deliver(feed, 2, a=[2])
    feed.run()
    deliver(feed, 1, a=[1])
    assert (feed.run().set_aside, feed.status().is_well) == (False, True)
    deliver_anew(feed, 1, a=[5])
    assert (fates(feed.run()), feed.ids()) == ([("dt=1", "skipped", "late")], [2])


def test_a_folder_that_the_user_has_overruled_does_not_return_when_marked_again(feed):
    in_folders(feed, "replace")
    for day in (9999, 1):
        deliver(feed, day, a=[day])
        feed.run()
    feed.retry("dt=1")
    deliver(feed, 9999)
    feed.run()
    assert feed.ids() == [1]


@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_rows_that_were_undone_do_not_return_with_a_touch(feed, mode):
    in_folders(feed, mode, "destination.lineage = true")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    feed.undo("dt=1/a")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    assert (feed.ids(), feed.verify().differences) == ([2], [])


@pytest.mark.parametrize("mode", ["append", "replace", "replace_delivery"])
def test_what_a_rollback_removed_loads_when_it_is_sent_anew(feed, mode):
    in_folders(feed, mode)
    deliver(feed, 1, a=[1])
    feed.run()
    before = feed.version()
    deliver(feed, 2, a=[2])
    feed.run()
    feed.roll_back(before)
    feed.undo()
    deliver(feed, 2, a=[2])
    feed.run()
    assert feed.ids() == ([2] if mode == "replace" else [1, 2])
