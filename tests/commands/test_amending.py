"""Lineage, `on_overwrite = replace`, `reload` and `undo`."""

import gzip
import os
import random
from datetime import UTC, datetime
from urllib.parse import urlparse

import pyarrow as pa
import pytest

from icefeed.errors import IcefeedError
from tests.support import faults, notifications
from tests.support.feed import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.both_formats, pytest.mark.usefixtures("short_grace")]


@pytest.fixture
def traced(feed):
    return feed.set("destination.lineage = true")


@pytest.fixture
def replacing(traced):
    return traced.set("source.file.on_overwrite = replace")


def test_lineage_names_each_rows_file_and_time(either_way):
    feed = either_way.set("destination.lineage = true")
    began = datetime.now(UTC)
    path = feed.send_records("a b'`${c}", {"id": 1, "_source_file": "forged"})
    feed.run()
    ((file, loaded_at),) = feed.by_id("_source_file", "_loaded_at").values()
    assert file == f"file://{path}"
    assert began < loaded_at < datetime.now(UTC)


def test_under_replace_the_table_follows_each_files_present_content(replacing):
    feed, job = replacing, replacing.job()
    feed.upload("other", [9, "z"])
    steps = [
        (lines_of([1, 2, "a"]), 1, [1, 2], ["a"]),
        (lines_of([2, 3, "b"]), 2, [2, 3], ["b"]),
        (gzip.compress(lines_of(range(99)).encode())[:-9], 3, [2, 3], ["b"]),
        ("", 4, [], []),
        (lines_of([1, 2, "a"]), 1, [1, 2], ["a"]),  # The very first version, as a copy keeps it.
    ]
    for content, modified, ids, rejects in steps:
        feed.write("it's", content, modified)
        job.drain()
        assert (feed.ids(), feed.rejected_ids()) == ([*ids, 9], [*rejects, "z"])
    assert feed.run().file_count == 0
    entries = [
        entry[1:] for entry in feed.ledger("file", "batch", "outcome") if entry[0] != "other"
    ]
    assert sorted(entries)[1:4] == [(2, "loaded"), (2, "replaced"), (3, "failed")]


@pytest.mark.parametrize("point", ["after_rejects", "after_rows"])
def test_a_crash_leaves_the_old_rows_or_the_new_and_never_both(replacing, crash_at, point):
    feed = replacing
    feed.upload("a", [1, "a"], modified=1)
    feed.run()
    feed.upload("a", [2, "b"])
    crash_at(point, feed)
    assert feed.ids() == ([2] if point == "after_rows" else [1])
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([2], ["b"])


@pytest.mark.iceberg_only
def test_a_late_event_never_brings_back_an_older_version(queue_feed):
    feed = queue_feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    feed.s3.put_bucket_versioning(Bucket=feed.bucket, VersioningConfiguration={"Status": "Enabled"})
    late = []
    for id_ in (1, 2, 3):
        about = feed.upload("a", [id_])
        version = feed.s3.head_object(Bucket=feed.bucket, Key=about["key"])["VersionId"]
        late.insert(0, notifications.direct(**about, versionId=version))
        if id_ != 2:  # The second version is never read.
            feed.run()
    feed.send(*late)
    feed.run()
    assert (feed.ids(), feed.is_done()) == ([3], True)
    feed.upload("a", [1])
    feed.run()
    assert feed.ids() == [1]


@pytest.mark.iceberg_only
def test_rows_from_before_lineage_are_never_doubled(feed, caplog):
    feed.upload("old", [1], modified=1)
    feed.run()
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    feed.upload("old", [2])
    feed.upload("new", [3])
    assert feed.run().set_aside
    assert "old is skipped: it cannot replace its rows" in caplog.text
    for command in (feed.reload, feed.undo):
        with pytest.raises(IcefeedError, match=r"/old, loaded without destination\.lineage"):
            command("*")
    assert feed.ids() == [1, 3]


def test_reload_reads_files_again_with_the_present_config(traced):
    feed = traced
    feed.upload("day/a", [1, 3000000000, "a"])
    feed.upload("day/changed", [2], modified=1)
    feed.upload("day/failed", [3000000001])
    feed.upload("day/broken", [4], modified=1)
    gone = feed.upload("day/gone", [5, "b"])
    feed.upload("other", [6, 3000000002])
    job = feed.job()
    job.drain()
    feed.upload("day/changed", [7])
    feed.write("day/broken", "?")
    gone.unlink()

    wider = "source.schema=[{ name: id, type: bigint }]"
    totals = feed.reload("day/*", overrides=[wider])
    assert (totals.file_count, totals.files_set_aside) == (5, 2)
    job.drain()
    assert feed.ids() == [1, 4, 5, 6, 7, 3000000000, 3000000001]
    assert sorted(map(str, (row["record"] for row in feed.rows("_rejects")))) == sorted(
        lines_of(["a", "b", 3000000002]).splitlines()
    )


@pytest.mark.platform
def test_an_undone_file_stays_out_until_it_is_reloaded(traced):
    feed = traced
    odd = os.fsdecode(b"x[1]-\xe9")
    for id_, name in enumerate(["a", odd, "x1"]):
        feed.upload(name, [id_, name[0] + str(id_)])
    feed.run()
    assert feed.undo(str(feed.source / odd)).file_count == 1
    assert feed.run().file_count == 0
    assert (feed.ids(), feed.rejected_ids()) == ([0, 2], ["a0", "x2"])
    assert not feed.undo(odd).files
    with pytest.raises(IcefeedError, match="has loaded no file that matches typo"):
        feed.undo("typo")
    feed.reload(odd)
    assert (feed.ids(), feed.rejected_ids()) == ([0, 1, 2], ["a0", "x1", "x2"])
    assert [action for (action,) in feed.ledger("action")][3:] == ["undo", "reload"]


@pytest.fixture
def rolled_back(either_way):
    """Batch 1 survives; 2 and 3 were removed, and the table's owner has gone on writing."""
    feed, job = either_way, either_way.job()
    for id_ in (1, 2, 3):
        feed.upload(str(id_), [id_, f"bad {id_}"])
        job.drain()
        if id_ == 1:
            first = feed.version()
    feed.roll_back(first)
    feed.insert(100)
    feed.upload("4", [4])
    with pytest.raises(IcefeedError, match="reload CONF --rolled-back"):
        job.drain()
    return feed


def test_reload_rolled_back_loads_again_what_was_removed_even_through_crashes(
    rolled_back, crash_at
):
    feed = rolled_back
    for point in ("after_ledger", "after_void"):
        crash_at(point, feed, feed.reload)
    with pytest.raises(IcefeedError, match="was rolled back"):
        feed.run()
    assert feed.reload().file_count == 2
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2, 3, 4, 100], ["bad 1", "bad 2", "bad 3"])
    with pytest.raises(IcefeedError, match="shows no rollback"):
        feed.reload()


def test_undo_rolled_back_accepts_the_loss(rolled_back):
    feed = rolled_back
    assert feed.undo().file_count == 2
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([1, 4, 100], ["bad 1"])
    assert [outcome for outcome, _ in map(feed.present_state().get, "1234")] == [
        *("loaded", "undone", "undone", "loaded")
    ]


@pytest.mark.iceberg_only
def test_a_rollback_to_between_format_1s_rows_and_their_marker_repeats_nothing(feed, at):
    job = f"default.{feed.table}"

    def write_the_rows_first():
        table, summary = feed.iceberg(), {"icefeed.rows-of-job": job, "icefeed.rows-of-batch": "1"}
        table.append(pa.Table.from_pylist([{"id": 1}], table.schema().as_arrow()), summary)

    feed.upload("a", [1])
    at("before_rows", write_the_rows_first)
    feed.run()
    feed.roll_back(feed.iceberg().current_snapshot().parent_snapshot_id)
    assert feed.reload().file_count == 0
    assert (feed.run().file_count, feed.ids()) == (0, [1])


@pytest.mark.parametrize(("command", "ids"), [("reload", [2]), ("undo", [1, 3])])
def test_a_rollback_that_brings_back_replaced_and_undone_rows(replacing, command, ids):
    feed = replacing
    feed.upload("a", [1], modified=1)
    feed.upload("b", [3])
    feed.run()
    first = feed.version()
    feed.upload("a", [2])
    feed.run()
    feed.undo("b")
    feed.roll_back(first)
    getattr(feed, command)()
    assert (feed.run().file_count, feed.ids()) == (0, ids)


@pytest.mark.long
@pytest.mark.with_sql
@pytest.mark.iceberg_only
def test_a_rollback_into_expired_history_is_not_guessed_at(feed):
    feed.upload("a", [1])
    feed.run()
    feed.insert(100)
    faults.compact_and_expire(feed)
    first = feed.version()
    feed.upload("b", [2])
    feed.run()
    feed.roll_back(first)
    with pytest.raises(IcefeedError, match="has expired or the table was replaced, so it is not"):
        feed.reload()


def test_data_files_of_many_megabytes_are_counted_rewritten_and_merged(feed):
    """Those are read in ranges, unlike the small files of other tests."""
    noise, ids = random.Random(1), {"a": range(6000), "b": range(6000, 12000)}
    feed.set("destination.lineage = true")
    for name, some in ids.items():
        feed.send_records(name, *({"id": id_, "note": noise.randbytes(1000).hex()} for id_ in some))
        feed.run()
    assert min(os.path.getsize(urlparse(url).path) for url in feed.data_files()) > 5e6
    feed.maintain()
    assert len(feed.data_files()) == 1
    feed.undo("a")
    assert (feed.ids(), feed.verify().differences) == ([*ids["b"]], [])
