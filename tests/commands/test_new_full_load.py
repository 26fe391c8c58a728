"""DMS writes a table's full load again."""

import time

import pytest

START = time.time() - 1000


def write(feed, second, name, text):
    return feed.write(f"{name}.csv", text, modified=START + second)


@pytest.fixture
def old_changes(feed):
    """Loads three parts and a file of changes, which is returned."""
    feed.set("source { changes = dms, file.format = csv }", "destination.keys = [id]")
    write(feed, 0, "LOAD00000001", "1,old\n2,old\n")
    write(feed, 1, "LOAD00000002", "3,old\n")
    write(feed, 2, "LOAD00000003", "4,old\n")
    changes = write(feed, 3, "20260105-100000000", "U,1,stale\nD,2,\nI,5,stale\n")
    feed.run()
    return changes


def follow_the_advice(feed):
    feed.run()
    status = feed.status()
    assert not status.is_well
    assert all("icefeed rebuild" in finding.detail for finding in status.unresolved)
    feed.rebuild()
    feed.run()
    assert feed.status().is_well


@pytest.mark.parametrize("is_folder_emptied", [False, True])
def test_a_rebuild_gives_the_new_load_and_the_changes_after_it(
    feed, old_changes, is_folder_emptied
):
    if is_folder_emptied:
        for file in list(old_changes.parent.iterdir()):
            file.unlink()
    write(feed, 10, "LOAD00000001", "1,new\n2,new\n")
    write(feed, 11, "LOAD00000002", "6,new\n7,new\n")
    write(feed, 12, "20260106-100000000", "U,6,changed\nD,7,\n")
    follow_the_advice(feed)
    assert feed.by_id("note") == {1: "new", 2: "new", 6: "changed"}
    feed.rebuild()
    assert feed.by_id("note") == {1: "new", 2: "new", 6: "changed"}


@pytest.mark.usefixtures("old_changes")
def test_a_part_that_comes_after_the_rebuild_asks_for_another(feed):
    write(feed, 10, "LOAD00000001", "1,new\n")
    follow_the_advice(feed)
    write(feed, 11, "LOAD00000002", "6,new\n")
    follow_the_advice(feed)
    assert feed.by_id("note") == {1: "new", 6: "new"}


@pytest.mark.usefixtures("old_changes")
def test_a_part_that_is_written_again_with_the_same_rows_belongs_to_the_new_load(feed):
    write(feed, 10, "LOAD00000001", "1,old\n2,old\n")
    write(feed, 11, "LOAD00000002", "3,new\n")
    write(feed, 12, "LOAD00000003", "4,old\n")
    follow_the_advice(feed)
    assert feed.by_id("note") == {1: "old", 2: "old", 3: "new", 4: "old"}


@pytest.mark.usefixtures("old_changes")
def test_a_rebuild_without_a_new_load_keeps_every_change(feed):
    write(feed, 10, "LOAD00000001", "1,old\n2,old\n")
    feed.run()
    feed.rebuild()
    assert feed.by_id("note") == {1: "stale", 3: "old", 4: "old", 5: "stale"}
