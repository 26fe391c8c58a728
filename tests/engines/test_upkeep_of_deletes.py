"""The local engine's upkeep folds position deletes in, whoever merges meanwhile."""

import random
import threading
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from icefeed import hooks
from icefeed.errors import TransientError
from icefeed.feed import upkeep
from icefeed.schema.types import arrow_schema
from tests.support.ageing import age
from tests.support.local_changes import (
    COPY_ON_WRITE,
    MERGE_ON_READ,
    check_totals,
    commit,
    delete_files,
    loaded,
    notes,
    stage,
    upsert,
    written_files,
)
from tests.support.metadata import delete_by_position

POINTS = ["compaction_written", "compaction_checked"]


def compact_as_a_round(feed, fewest_files=5):
    return feed.engine().catalog.maintenance(feed.table).compact(fewest_files, 20)


def test_a_round_rewrites_a_file_once_a_tenth_of_its_rows_are_deleted(feed):
    table = loaded(feed, MERGE_ON_READ, ids=range(20))
    upsert(table, without=[3])
    compact_as_a_round(feed)
    assert delete_files(feed) == [1]
    upsert(table, without=[4])
    compact_as_a_round(feed)
    assert (feed.ids(), delete_files(feed)) == ([0, 1, 2, *range(5, 20)], [])
    assert feed.iceberg().current_snapshot().summary.operation.value == "replace"
    check_totals(feed)


def test_maintain_rewrites_a_file_with_any_deleted_row_and_deletes_its_delete_files(feed):
    table = loaded(feed, MERGE_ON_READ, ids=range(30))
    upsert(table, without=[0])
    upsert(table, without=[1])
    feed.maintain("destination.maintenance.max_snapshots=1")
    assert (feed.ids(), written_files(feed)) == (list(range(2, 30)), set(feed.data_files()))


def test_a_shared_delete_file_goes_once_none_of_its_data_files_is_left(feed):
    table = loaded(feed, MERGE_ON_READ, "destination.maintenance.enabled = false", ids=[0, 1])
    upsert(table, notes("old", 2, 3))
    delete_by_position(feed, dict.fromkeys(feed.data_files(), 0))
    upsert(table, notes("new", 4), without=[1])
    compact_as_a_round(feed)
    assert delete_files(feed) == [2]
    upsert(table, without=[3])
    compact_as_a_round(feed)
    assert (feed.ids(), delete_files(feed)) == ([4], [])
    check_totals(feed)


def test_the_sweep_takes_the_delete_file_of_a_merge_that_crashed(feed):
    table = loaded(feed, MERGE_ON_READ)
    stage(table, notes("new", 1))
    age(feed)
    feed.maintain()
    assert written_files(feed) == set(feed.data_files())


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("seed", range(3))
def test_a_compaction_that_merges_overtake_lands_without_their_rows(feed, at, point, seed):
    feed.set('destination.properties { "write.parquet.row-group-size-bytes" = 100 }')
    table = loaded(feed, MERGE_ON_READ, ids=range(100))
    expected = dict.fromkeys(range(100), "old")
    chance = random.Random(seed)

    def merge(note, most):
        ids = chance.sample(range(120), most)
        upsert(table, notes(note, *ids[3:]), without=ids[:3])
        expected.update(dict.fromkeys(ids[3:], note))
        for id_ in ids[:3]:
            expected.pop(id_, None)

    for number, most in enumerate([30, 4, 30, 4]):
        merge(f"before {number}", most)
    # So that the rows are written to several files.
    table.set_properties({"write.target-file-size-bytes": "4000"})
    before = set(feed.data_files())
    at(point, lambda: merge("meanwhile", 80))
    compact_as_a_round(feed, fewest_files=2)
    assert (feed.by_id("note"), before & set(feed.data_files())) == (expected, set())
    check_totals(feed)


@pytest.mark.parametrize("point", POINTS)
def test_rows_that_a_rival_has_compacted_meanwhile_are_not_doubled(feed, at, point):
    table = loaded(feed, MERGE_ON_READ)
    upsert(table, notes("new", 1, 7))
    at(point, lambda: compact_as_a_round(feed))  # It takes only the file that has lost a row.
    compact_as_a_round(feed, fewest_files=2)
    assert feed.ids() == [0, 1, 2, 3, 4, 5, 7]
    check_totals(feed)


def test_a_compaction_gives_up_if_a_rollback_brings_back_rows_that_it_left_out(feed, at):
    table = loaded(feed, MERGE_ON_READ)
    head = feed.version()
    upsert(table, without=[1])
    at("compaction_written", lambda: feed.roll_back(head))
    with pytest.raises(TransientError, match="Another writer"):
        compact_as_a_round(feed)
    assert feed.ids() == [0, 1, 2, 3, 4, 5]


def test_an_overtaken_compaction_into_other_partitions_gives_up(feed, at):
    table = loaded(feed, MERGE_ON_READ, ids=[9])
    upsert(table, [{"id": id_, "note": "ab"[id_ % 2]} for id_ in range(4)])
    with feed.iceberg().update_spec() as change:
        change.add_identity("note")
    at("compaction_written", lambda: upsert(table, without=[1]))
    with pytest.raises(TransientError, match="Another writer"):
        compact_as_a_round(feed, fewest_files=2)
    assert feed.ids() == [0, 2, 3, 9]


def test_an_overtaken_compaction_writes_no_delete_file_for_readers_that_know_none(feed, at):
    table = loaded(feed, COPY_ON_WRITE)
    upsert(table, notes("new", 7))
    at("compaction_written", lambda: upsert(table, without=[1]))
    with pytest.raises(TransientError, match="Another writer"):
        compact_as_a_round(feed, fewest_files=2)
    assert (feed.ids(), delete_files(feed)) == ([0, 2, 3, 4, 5, 7], [])


@pytest.mark.parametrize("point", POINTS)
def test_a_crash_in_a_compaction_changes_no_row(feed, crash_at, point):
    upsert(loaded(feed, MERGE_ON_READ), notes("new", 1))
    crash_at(point, feed, feed.maintain)
    feed.maintain()
    assert feed.by_id("note") == dict.fromkeys(range(6), "old") | {1: "new"}


@pytest.mark.parametrize("mode", [MERGE_ON_READ, COPY_ON_WRITE], ids=["read", "write"])
def test_a_job_that_merges_without_pause_gets_its_files_compacted(feed, at, monkeypatch, mode):
    monkeypatch.setattr(upkeep, "BATCHES_A_ROUND", 5)
    table = loaded(feed, mode)
    background = feed.job("destination.mode=upsert", "destination.keys=id")._upkeep
    merged = threading.Semaphore(0)

    def let_a_merge_overtake(point, *_):
        """Each compaction takes longer than a merge, unless the job waits for it."""
        if point == "compaction_written":
            while merged.acquire(blocking=False):
                continue
            for _ in range(2):  # The first may have been committed already.
                merged.acquire(timeout=0.5)

    hooks.observers.append(let_a_merge_overtake)
    for batch in range(1, 41):
        upsert(table, notes(str(batch), 0, 100 + batch))
        merged.release()
        background.after_batches(batch, batch)
        operations = [s.summary.operation.value for s in table.handle.snapshots()]
        if "replace" in operations:
            break
    background.close()
    assert "replace" in operations
    assert feed.ids() == [*range(6), *range(101, 101 + batch)]


def test_upkeep_forgets_old_deletes_and_compacts_the_others(feed):
    feed.set(
        "source.schema += { name: version, type: int }",
        """destination { mode = upsert, keys = id, order_by = version, keep_deletes_for = 2d
            delete_when = "note = 'gone'" }""",
    ).run()
    deletes = feed.engine().catalog.find(f"{feed.table}_deletes")
    info = deletes.info()
    for days in range(4):
        deleted_at = datetime.now(UTC) - timedelta(days=days, hours=1)
        row = {"job": "a", "batch": days, "deleted_at": deleted_at, "key": {"id": days}}
        rows = pa.RecordBatch.from_pylist([row], arrow_schema(info.schema))
        commit(deletes, deletes.stage(rows, info))
    feed.maintain()
    assert sorted(row["key"]["id"] for row in feed.rows("_deletes")) == [0, 1]
    assert len(feed.data_files("_deletes")) == 1


def test_a_table_that_is_created_for_merges_merges_on_read(feed):
    feed.set("destination { mode = upsert, keys = id }").run()
    assert feed.properties()["write.merge.mode"] == "merge-on-read"
