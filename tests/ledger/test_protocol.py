"""The rules of docs/guarantees.md, one story each. A second driver acts while the first stands
at a named step, as if frozen there."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from icefeed.errors import IcefeedError
from icefeed.ledger import protocol, reader
from icefeed.tables import staged
from tests.support import faults

pytestmark = [
    pytest.mark.usefixtures("short_grace"),
    pytest.mark.both_engines,
    pytest.mark.both_formats,
]


def assert_once(feed, ids, rejects):
    assert (feed.ids(), feed.rejected_ids()) == (ids, rejects)
    assert set(feed.present_state().values()) == {("loaded", True)}


def voids(feed):
    return sorted({row["batch"] - 1 for row in feed.rows("_files") if row["previous_void"]})


@pytest.mark.parametrize("point", faults.BATCH_POINTS)
def test_a_crash_at_any_step_loses_and_repeats_nothing(either_way, crash_at, point):
    feed = either_way
    feed.upload("monday", [1, "a"])
    crash_at(point, feed)
    feed.upload("tuesday", [2, "b"])
    feed.run()
    assert_once(feed, [1, 2], ["a", "b"])
    assert voids(feed) == ([1] if point in ("after_ledger", "after_rejects") else [])


@pytest.mark.repeats_in_ci
def test_crashes_at_every_step_in_turn_lose_and_repeat_nothing(feed, crash_at):
    # Each start finds what the one before left, and its own recovery crashes in turn.
    points = ["before_ledger", "after_ledger", "after_void", "after_rejects_void", "after_rejects"]
    points += ["after_delete", "after_rows"]
    assert set(points) == {*faults.BATCH_POINTS, *faults.RECOVERY_POINTS}
    for id_, point in enumerate(points):
        feed.upload(point, [id_, f"bad {id_}"])
        crash_at(point, feed)
    ids = list(range(len(points)))
    assert feed.run().file_count == 0
    assert_once(feed, ids, [f"bad {id_}" for id_ in ids])


@pytest.mark.parametrize("first", ["after_ledger", "after_rejects"])
@pytest.mark.parametrize("second", ["after_void", "after_delete"])
def test_whoever_sees_a_void_clears_its_rejects_before_the_next_batch(
    feed, crash_at, first, second
):
    feed.upload("a", [1, "a"])
    crash_at(first, feed)
    crash_at(second, feed)
    assert (feed.marker("_files")["batch"], feed.present_state()) == (1, {})
    feed.run()
    assert_once(feed, [1], ["a"])


def test_a_writer_refused_by_the_ledger_chooses_again_and_reuses_nothing(either_way, at):
    feed = either_way
    feed.upload("a", [1, "a"], modified=1)
    feed.upload("b", [2, "b"], modified=2)

    def take_the_first_file():
        other = feed.job("source.file.max_files_per_trigger=1")
        other.load(other.next_candidates())

    at("before_ledger", take_the_first_file)
    assert feed.run().file_count == 1
    assert_once(feed, [1, 2], ["a", "b"])
    assert feed.ledger("batch", "file") == [(1, "a"), (2, "b")]
    if feed.format == "iceberg":
        assert list(feed.iceberg().refs()) == ["main"]
    else:
        assert len(list(feed.place().glob("*.parquet"))) == len(feed.data_files())


@pytest.mark.parametrize("point", ["after_ledger", "before_rejects", "before_rows"])
def test_a_driver_that_was_only_asleep_is_shut_out(either_way, at, point):
    feed = either_way
    feed.upload("a", [1, "a"])
    at(point, feed.run)
    assert feed.run().file_count == 0
    assert_once(feed, [1], ["a"])
    assert voids(feed) == [1]


def test_the_rejects_marker_shuts_out_late_rejects_when_no_later_batch_has_any(feed, at):
    path = feed.upload("a", [1, "a"])
    at("before_rejects", lambda: (path.unlink(), feed.run()))
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), feed.present_state()) == (
        [],
        [],
        {"a": ("gone", True)},
    )


def test_a_marker_of_n_that_is_void_does_not_mean_that_n_landed(feed, at, crash_at):
    feed.upload("a", [1, "a"])
    at("before_rows", lambda: crash_at("after_void", feed))
    assert feed.run().file_count == 1
    assert_once(feed, [1], ["a"])


@pytest.mark.parametrize("point", ["after_ledger", "after_rejects", "after_rows", "before_rows"])
def test_a_commit_whose_reply_or_request_is_lost_counts_once(either_way, at, point):
    feed = either_way
    feed.upload("a", [1, "a"])
    at(point, faults.lose_reply)
    assert feed.run().rows_loaded == 1
    assert_once(feed, [1], ["a"])
    assert voids(feed) == []


def test_above_n_the_ledger_says_that_n_landed(feed, at):
    feed.upload("a", [1])
    at("after_rows", lambda: (feed.upload("b", [2]), feed.run(), faults.lose_reply()))
    assert feed.run().rows_loaded == 1
    assert_once(feed, [1, 2], [])


def test_a_live_drivers_batch_is_given_time_before_it_is_voided(feed, at, monkeypatch):
    monkeypatch.setattr(protocol, "GRACE_SECONDS", 600)
    feed.upload("a", [1])
    second = feed.job()
    waiting, resumed = threading.Event(), []
    pause = type(second.feed.retry).pause

    def note_waiting(retry, seconds):
        if seconds > 0:
            waiting.set()
        pause(retry, seconds)

    monkeypatch.setattr(type(second.feed.retry), "pause", note_waiting)
    with ThreadPoolExecutor(1) as pool:
        at("after_ledger", lambda: (resumed.append(pool.submit(second.drain)), waiting.wait(120)))
        feed.run()
        resumed[0].result()
    assert waiting.is_set()
    assert (feed.ids(), voids(feed)) == ([1], [])


@pytest.mark.iceberg_only
def test_the_wait_doubles_after_each_void_so_that_two_slow_drivers_still_get_on(
    feed, crash_at, monkeypatch
):
    monkeypatch.setattr(protocol, "GRACE_SECONDS", 1)
    clock, waits = [0.0], []
    monkeypatch.setattr(protocol, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    feed.upload("a", [1])
    job = feed.job()
    monkeypatch.setattr(
        type(job.feed.retry), "pause", lambda _, s: clock.append(clock.pop() + max(s, 0))
    )
    for _ in range(3):
        began = clock[0]
        crash_at("after_ledger", feed, job.drain)
        waits.append(int(clock[0] - began + 0.3))
    job.drain()
    assert (waits, feed.ids()) == ([0, 1, 2], [1])


def test_a_command_that_only_reads_says_in_doubt_and_voids_nothing(feed, crash_at):
    feed.upload("a", [1])
    crash_at("after_ledger", feed)
    assert "batch 1 is in doubt" in feed.check()
    assert (feed.marker(), feed.present_state()) == (None, {"a": ("loaded", False)})


@pytest.mark.with_sql
@pytest.mark.parametrize("change", ["ADD COLUMN more INT", "ADD PARTITION FIELD id"])
def test_rows_staged_for_another_schema_or_spec_are_staged_again(either_way, at, change):
    feed = either_way
    if feed.format == "delta" and "PARTITION" in change:  # Its partitioning is fixed.
        change = "SET TBLPROPERTIES ('team' = 'data')"
    feed.upload("a", [1, "a"])
    at("after_ledger", lambda: feed.sql(f"ALTER TABLE {{t}} {change}"))
    feed.run()
    assert_once(feed, [1], ["a"])
    assert voids(feed) == [1]


def test_files_staged_over_12_hours_ago_are_staged_again(feed, at, monkeypatch):
    def half_a_day_passes():
        for file in feed.place().rglob("*.parquet"):
            file.unlink()
        monkeypatch.setattr(staged, "OLDEST_STAGING_SECONDS", 0)

    feed.upload("a", [1])
    at("after_ledger", half_a_day_passes)
    at("after_void", lambda: monkeypatch.setattr(staged, "OLDEST_STAGING_SECONDS", 12 * 3600))
    feed.run()
    assert_once(feed, [1], [])


@pytest.mark.parametrize("point", ["after_ledger", "before_rows"])
def test_another_writers_append_is_neither_lost_nor_a_reason_to_void(either_way, at, point):
    feed = either_way
    feed.upload("a", [1])
    at(point, lambda: feed.insert(100))
    feed.run()
    assert_once(feed, [1, 100], [])
    assert voids(feed) == []


@pytest.mark.iceberg_only
def test_every_marker_comes_with_a_snapshot_on_main(feed, crash_at):
    feed.write("empty", "")
    feed.run()
    feed.upload("a", [1])
    crash_at("after_ledger", feed)
    crash_at("after_delete", feed)
    assert len(feed.iceberg().snapshots()) == 2
    assert feed.marker()["snapshot_id"] == feed.iceberg().current_snapshot().snapshot_id


def test_a_void_deletes_no_other_jobs_rejects(feed, crash_at):
    feed.upload("a", [1, "a"])
    feed.run("name=other")
    feed.set('name = "it\'s \\\\ mine"', "source.file.include_existing = true")
    crash_at("after_rejects", feed)
    feed.run()
    rejects = sorted((row["job"], row["batch"]) for row in feed.rows("_rejects"))
    assert rejects == [("it's \\ mine", 2), ("other", 1)]


def test_a_crash_in_the_first_batch_does_not_make_later_files_existing_ones(feed, crash_at):
    feed.set("source.file.include_existing = false").upload("old", [1])
    crash_at("after_ledger", feed)
    feed.upload("new", [2], modified=1)
    feed.run()
    assert feed.present_state() == {"old": ("skipped", True), "new": ("loaded", True)}


def test_a_restart_reads_the_ledger_in_pages_and_leaves_out_void_batches(
    either_way, crash_at, monkeypatch
):
    feed = either_way
    monkeypatch.setattr(reader, "PAGE_FILES", 2)
    job = feed.job()
    for ids in ([0], [1], [2, 3, 4, 5, 6]):
        for id_ in ids:
            feed.upload(str(id_), [id_])
        job.drain()
    late = feed.upload("late", [7])
    crash_at("after_ledger", feed)
    late.rename(feed.folder / "late")
    assert feed.run().file_count == 0
    (feed.folder / "late").rename(late)
    assert feed.run().file_count == 1
    assert feed.ids() == list(range(8))


@pytest.mark.with_sql
@pytest.mark.iceberg_only
def test_a_restart_sees_a_delete_that_left_the_ledgers_files_as_they_were(feed):
    job = feed.job()
    for id_ in (1, 2):
        feed.upload(str(id_), [id_])
        job.drain()
    feed.maintain()
    feed.sql("ALTER TABLE {t}_files SET TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')")
    feed.sql("DELETE FROM {t}_files WHERE batch = 1")
    assert feed.iceberg("_files").inspect.delete_files().num_rows == 1
    with pytest.raises(IcefeedError, match="The rows of batch 1 were deleted"):
        feed.run()
