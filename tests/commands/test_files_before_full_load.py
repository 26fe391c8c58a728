"""Files from before DMS's new full load, which had not loaded when the table was rebuilt."""

import time

import pytest

START = time.time() - 1000
OLD_CHANGES = "20260105-100000000"


def write(feed, second, name, text):
    return feed.write(f"{name}.csv", text, modified=START + second)


@pytest.fixture(autouse=True)
def first_load(feed):
    feed.set("source { changes = dms, file.format = csv }", "destination.keys = [id]")
    write(feed, 0, "LOAD00000001", "1,old\n")
    feed.run()


def test_changes_that_were_waiting_stay_out(feed):
    write(feed, 1, OLD_CHANGES, "D,1,\nI,5,stale\n")
    write(feed, 10, "LOAD00000001", "1,new\n")
    write(feed, 11, "20260106-100000000", "I,6,changed\n")
    feed.rebuild()
    feed.run()
    feed.retry()
    assert feed.by_id("note") == {1: "new", 6: "changed"}
    assert feed.status().is_well


@pytest.mark.parametrize("is_removed", [False, True])
def test_changes_that_had_failed_stay_out_and_are_resolved(feed, is_removed):
    failed = write(feed, 1, OLD_CHANGES, "U,1,stale\nI,five,stale\n")
    feed.set("source.max_bad_ratio = 0.1")
    feed.run()
    assert not feed.status().is_well
    if is_removed:
        failed.unlink()
    write(feed, 10, "LOAD00000001", "1,new\n")
    feed.set("source.max_bad_ratio = 1")
    feed.rebuild()
    feed.retry()
    assert feed.by_id("note") == {1: "new"}
    assert feed.status().is_well


def test_they_load_once_a_rollback_of_the_rebuild_is_accepted(feed):
    before = feed.version()
    write(feed, 1, OLD_CHANGES, "I,5,changed\n")
    write(feed, 10, "LOAD00000001", "1,new\n")
    feed.rebuild()
    feed.roll_back(before)
    feed.undo()
    feed.run()
    assert feed.by_id("note") == {1: "old", 5: "changed"}
