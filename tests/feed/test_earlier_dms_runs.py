"""A new job finds the files of an earlier run of DMS's task, beside a newer full load."""

import pytest

MIDNIGHT = 1767571200
"""That of 2026-01-05, in UTC."""


def write(feed, hour, name, text):
    feed.write(f"{name}.csv", text, modified=MIDNIGHT + hour * 3600)


@pytest.fixture(autouse=True)
def following(feed):
    feed.set("source { changes = dms, file.format = csv }", "destination.keys = [id]")


def write_two_runs(feed):
    write(feed, 1, "LOAD00000002", "4,gone since\n")
    write(feed, 2, "2026/01/05/20260105-020000000", "U,1,stale\nD,2,\n")
    write(feed, 9.9, "2026/01/05/20260105-095400000", "I,5,gone since\n")
    write(feed, 10, "LOAD00000001", "1,new\n2,new\n3,new\n")
    write(feed, 10.1, "2026/01/05/20260105-095900000", "U,3,changed during the load\n")


@pytest.mark.parametrize("latest_first", ["false", "true"])
def test_what_is_older_than_the_load_stays_out(feed, latest_first):
    write_two_runs(feed)
    feed.set(f"source.file {{ max_files_per_trigger = 1, latest_first = {latest_first} }}")
    for step in (feed.run, feed.retry, feed.rebuild):
        step()
        assert feed.by_id("note") == {1: "new", 2: "new", 3: "changed during the load"}
    assert feed.status().is_well


def test_such_a_file_loads_if_it_is_uploaded_again(feed):
    write_two_runs(feed)
    feed.run()
    assert "upload it again" in dict(feed.ledger("file", "error"))["20260105-020000000.csv"]
    write(feed, 20, "2026/01/05/20260105-020000000", "U,1,stale\nD,2,\n")
    feed.run()
    assert feed.by_id("note") == {1: "stale", 3: "changed during the load"}


@pytest.mark.parametrize(
    ("changes_hour", "load_hour"), [(50, 52), (10, 10.1)], ids=["copied later", "copied at once"]
)
def test_the_times_of_copies_leave_nothing_out(feed, changes_hour, load_hour):
    write(feed, changes_hour, "20260105-100000000", "U,1,changed\n")
    write(feed, load_hour, "LOAD00000001", "1,loaded\n")
    feed.run()
    assert feed.by_id("note") == {1: "changed"}
