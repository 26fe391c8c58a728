"""Real drivers, killed and frozen at each step of a batch.

They list a folder, or read a queue whose visibility timeout a batch outlasts.
"""

import shutil
import signal

import psutil
import pytest

from tests.support import faults


def cases(names, *values):
    """Only the first is run in CI."""
    first, *others = values
    later = (pytest.param(*case, marks=pytest.mark.long) for case in others)
    return pytest.mark.parametrize(("feed", "way", *names), [first, *later], indirect=["feed"])


@pytest.fixture
def feed(request, new_feed):
    return (
        new_feed()
        if request.param == "listing"
        else request.getfixturevalue(f"{request.param}_feed")
    )


def stop_when_done(driver, feed):
    driver.wait_for(feed.is_done, "an empty queue")
    driver.stop()
    assert (feed.run().file_count, feed.verify().differences) == (0, [])


def wait_until_loaded(driver, feed, last_id):
    driver.wait_for(lambda: "batch" in driver.log and last_id in feed.ids(), f"id {last_id}")


def kill_at(point, processes, feed):
    driver = processes.faulty_driver(feed, point, "kill")
    assert driver.wait() == -signal.SIGKILL, driver.log
    driver.kill()


@cases(
    (),
    *(("listing", "local"), ("queue", "local"), ("queue", "spark"), ("listing", "delta")),
    *(("gcs", "local"), ("azure", "local")),
)
def test_a_driver_killed_at_every_step_in_turn_loads_each_row_once(processes, feed):
    # Each restart finds the wreck of the one before; its own recovery is killed in turn.
    points = ["before_ledger", "after_ledger", "after_void", "after_rejects_void", "after_rejects"]
    points += ["after_delete", "after_rows"]
    assert set(points) == {*faults.BATCH_POINTS, *faults.RECOVERY_POINTS}
    for id_, point in enumerate(points):
        feed.upload(point, [id_, f"bad {id_}"])
        kill_at(point, processes, feed)
        assert point == "after_rows" or feed.ids() == []
    # Dead drivers' open polls may hold any of a queue's messages for a while.
    assert id_ in feed.ids() or hasattr(feed, "url")

    feed.upload("last", [100])
    driver = processes.icefeed("run", feed.conf)
    wait_until_loaded(driver, feed, 100)
    stop_when_done(driver, feed)
    assert feed.ids() == [*range(len(points)), 100]
    assert feed.rejected_ids() == [f"bad {id_}" for id_ in range(len(points))]


@pytest.mark.with_sql
@cases((), ("listing", "local"), ("queue", "spark"))
def test_a_kill_on_one_engine_is_resumed_on_the_other(processes, feed, way):
    other = "spark" if way == "local" else "local"
    feed.upload("a", [1, "a"])
    kill_at("after_rejects", processes, feed)
    feed.in_way(other).upload("b", [2, "b"])
    kill_at("after_rejects", processes, feed)
    driver = processes.icefeed("run", feed.in_way(way).conf)
    wait_until_loaded(driver, feed, 2)
    stop_when_done(driver, feed)
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2], ["a", "b"])


@pytest.mark.long
@cases(
    ["point"],
    ("listing", "writer", "after_rejects"),
    ("queue", "spark", "after_rows"),
    ("listing", "delta", "after_rows"),
)
def test_losing_the_checkpoint_and_the_snapshots_changes_nothing(processes, feed, point):
    checkpoint = feed.folder / "checkpoint"
    feed.set(f'checkpoint_location = "{checkpoint}"').upload("a", [1, "a"])
    feed.run()
    feed.upload("b", [2, "b"])
    kill_at(point, processes, feed)
    assert (checkpoint / "offsets" / "0").exists()
    shutil.rmtree(checkpoint)
    faults.compact_and_expire(feed)

    feed.upload("c", [3, "c"])
    driver = processes.icefeed("run", feed.conf)
    wait_until_loaded(driver, feed, 3)
    driver.wait_for((checkpoint / "commits" / "0").exists, "the first commit")
    shutil.rmtree(checkpoint)
    feed.upload("d", [4])
    wait_until_loaded(driver, feed, 4)
    stop_when_done(driver, feed)
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2, 3, 4], ["a", "b", "c"])


@cases((), ("queue", "local"), ("listing", "spark"), ("listing", "delta"))
def test_a_running_driver_whose_commit_gets_no_reply_counts_it_once(processes, feed):
    feed.upload("a", [1, "a"])
    driver = processes.faulty_driver(feed, "after_rows", "lose_reply")
    driver.wait_for_log("The reply was lost")
    feed.upload("b", [2])
    wait_until_loaded(driver, feed, 2)
    stop_when_done(driver, feed)
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2], ["a"])
    assert feed.ledger("batch", "file") == [(1, "a"), (2, "b")]


@cases(
    ["point"],
    ("listing", "local", "before_rows"),
    ("queue", "local", "before_rejects"),
    ("queue", "spark", "before_rows"),
    ("queue", "delta", "before_rows"),
)
def test_a_frozen_driver_that_wakes_after_a_takeover_repeats_nothing(processes, feed, point):
    feed.upload("a", [1, "a"])
    sleeper = processes.faulty_driver(feed, point, "freeze")
    sleeper.wait_for(lambda: psutil.Process(sleeper.pid).status() == "stopped", "the freeze")
    successor = processes.icefeed("run", feed.conf)
    wait_until_loaded(successor, feed, 1)

    sleeper.signal_all(signal.SIGCONT)
    for id_ in (2, 3):
        feed.upload(str(id_), [id_])
        wait_until_loaded(successor, feed, id_)
    successor.stop()
    feed.upload("alone again", [4, "d"])
    wait_until_loaded(sleeper, feed, 4)
    stop_when_done(sleeper, feed)
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2, 3, 4], ["a", "d"])
