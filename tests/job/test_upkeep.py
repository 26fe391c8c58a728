"""Compaction, expiry and the clearing of what crashed attempts left."""

import os
import threading
import time
from pathlib import Path

import pytest

from icefeed.engines.local.maintenance import LocalMaintenance
from icefeed.engines.spark.iceberg.maintenance import IcebergMaintenance
from icefeed.errors import IcefeedError
from icefeed.job import upkeep

pytestmark = [
    pytest.mark.both_engines,
    pytest.mark.both_formats,
    pytest.mark.usefixtures("short_grace"),
]

SUFFIXES = ("", "_files", "_rejects")
LAST_MONTH = time.time() - 30 * 86400


@pytest.fixture
def frequent(feed, monkeypatch):
    """A round after every third batch, each of which has one file with a row and a reject."""
    monkeypatch.setattr(upkeep, "BATCHES_A_ROUND", 3)
    monkeypatch.setattr(upkeep, "_FEWEST_FILES", 2)
    for id_ in range(3):
        feed.upload(str(id_), [id_, f"bad {id_}"])
    return feed.set("source.file.max_files_per_trigger = 1")


def file_counts(feed):
    return [len(feed.data_files(suffix)) for suffix in SUFFIXES]


def age(feed):
    for suffix in SUFFIXES:
        for file in feed.place(suffix).rglob("*"):
            if "_delta_log" not in file.parts:
                os.utime(file, (LAST_MONTH, LAST_MONTH))


def test_all_three_tables_are_kept_and_a_restart_finds_its_place(frequent):
    feed = frequent.set("destination.maintenance { max_snapshots = 1, keep_snapshots_for = 2d }")
    job = feed.job()
    job.load(job.next_candidates())
    first_files = feed.data_files()
    assert all(Path(file.removeprefix("file:")).exists() for file in first_files)
    job.drain()
    assert file_counts(feed) == [1, 1, 1]
    for suffix in SUFFIXES:
        if feed.format == "iceberg":
            assert len(feed.iceberg(suffix).snapshots()) == 1
        else:
            assert feed.properties(suffix)["delta.logRetentionDuration"] == "interval 48 hours"
    feed.upload("3", [3])
    assert feed.run().file_count == 1
    assert (feed.ids(), feed.rejected_ids()) == ([0, 1, 2, 3], ["bad 0", "bad 1", "bad 2"])
    if feed.format == "iceberg":
        feed.maintain()
        assert not any(Path(file.removeprefix("file:")).exists() for file in first_files)


@pytest.mark.with_sql
def test_a_round_merges_only_the_most_crowded_partitions(frequent, monkeypatch):
    monkeypatch.setattr(upkeep, "MOST_PARTITIONS", 2)
    for module in ("local", "spark.iceberg", "spark.delta"):
        monkeypatch.setattr(f"icefeed.engines.{module}.maintenance.size_tiers", lambda _: [2**20])
    feed, notes = frequent.set("destination.partitions = [note]"), [None, "it's a/b%20", "c", "d"]
    feed.set('source.schema += { name: "a b", type: int }')  # Delta then renames its columns.
    for name, count in enumerate([4, 4, 2]):
        feed.send_records(str(name), *({"id": name, "note": note} for note in notes[:count]))
    feed.run()
    assert len(feed.data_files()) == 1 + 1 + 2 + 2
    age(feed)
    feed.maintain()
    assert (len(feed.data_files()), len(feed.sql("SELECT * FROM {t}"))) == (4, 10)


@pytest.mark.with_sql
@pytest.mark.parametrize(
    ("enabled", "counts"), [("null", [3, 1, 1]), ("true", [1, 1, 1]), ("false", [3, 3, 3])]
)
def test_a_users_own_table_is_left_alone_unless_asked(frequent, enabled, counts):
    frequent.sql("CREATE TABLE {t} (id INT, note STRING) USING {format}")
    before = frequent.properties()
    frequent.run(f"destination.maintenance.enabled={enabled}")
    assert file_counts(frequent) == counts
    added = {key for key in frequent.properties().keys() - before if "marker" not in key}
    assert bool(added) == (enabled == "true")


@pytest.mark.iceberg_only
def test_loading_goes_on_while_a_round_is_stuck_and_after_one_fails(frequent, monkeypatch, caplog):
    kind = LocalMaintenance if frequent.way == "local" else IcebergMaintenance
    feed, released, compact = frequent, threading.Event(), kind.compact

    def stuck(*_):
        monkeypatch.setattr(kind, "compact", compact)
        assert released.wait(120)
        raise IcefeedError("The disk is full.")

    monkeypatch.setattr(kind, "compact", stuck)
    for id_ in range(3, 6):
        feed.upload(str(id_), [id_])
    job = feed.job()
    for _ in range(6):
        job.load(job.next_candidates())
    assert (feed.ids(), len(feed.data_files())) == ([*range(6)], 6)
    released.set()
    job.drain()
    assert "Upkeep is put off: The disk is full." in caplog.text
    assert (feed.ids(), len(feed.data_files())) == ([*range(6)], 1)


@pytest.mark.platform
def test_what_a_crash_left_goes_once_it_is_a_day_old_and_nothing_else_does(either_way, crash_at):
    feed = either_way.set("destination.partitions = [note]")
    feed.send_records("a", {"id": 1, "note": "a/b %41 é+"}, {"id": "x"})
    crash_at("before_ledger", feed)
    left = {file for suffix in SUFFIXES for file in feed.place(suffix).rglob("*.parquet")}
    feed.run()
    assert len(left) == 3
    feed.maintain()
    assert all(file.exists() for file in left)

    age(feed)
    feed.maintain("destination.maintenance.keep_snapshots_for=0s")
    assert not any(file.exists() for file in left)
    assert (feed.by_id("note"), feed.rejected_ids()) == ({1: "a/b %41 é+"}, ["x"])
    assert feed.run().file_count == 0


@pytest.mark.parametrize("point", ["after_ledger", "before_rows"])
def test_upkeep_in_the_middle_of_a_batch_spares_what_it_staged(either_way, at, point):
    feed = either_way.set("destination.maintenance.keep_snapshots_for = 0s")
    feed.upload("a", [1, "a"])
    at(point, feed.maintain)
    feed.run()
    assert (feed.ids(), feed.rejected_ids(), feed.ledger("batch")) == ([1], ["a"], [(1,)])


def test_a_rolled_back_table_keeps_its_way_back(feed):
    job = feed.job()
    versions = []
    for id_ in (1, 2):
        feed.upload(str(id_), [id_])
        job.drain()
        versions.append(feed.version())
    feed.roll_back(versions[0])
    with pytest.raises(IcefeedError, match="was rolled back"):
        feed.maintain("destination.maintenance.keep_snapshots_for=0s")
    feed.roll_back(versions[1])
    assert (feed.run().file_count, feed.ids()) == (0, [1, 2])


def test_a_source_inside_the_tables_folder_is_never_swept(feed, caplog):
    feed.run()
    feed.source = feed.place() / "data" / "in"
    path = feed.set(f'source.file.path = "{feed.source}"').upload("a", [1], modified=LAST_MONTH)
    feed.maintain()
    assert path.exists()
    assert "are not deleted, as" in caplog.text


@pytest.mark.with_sql
@pytest.mark.iceberg_only
def test_a_renamed_table_in_the_same_folder_is_never_swept(feed, caplog):
    feed.sql("CREATE TABLE {t} USING iceberg AS SELECT 7 AS id")
    feed.sql(f"ALTER TABLE {{t}} RENAME TO default.{feed.table}_old")
    feed.upload("a", [1])
    feed.run()
    age(feed)
    feed.maintain()
    assert (feed.rows("_old"), feed.ids()) == ([{"id": 7}], [1])
    assert "its folder also holds another table" in caplog.text


@pytest.mark.platform
@pytest.mark.spark
@pytest.mark.long
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.iceberg_only
def test_a_table_that_merges_on_read_is_kept_too(frequent, version):
    feed = frequent.set(f"""destination {{ mode = upsert, keys = id, properties {{
        format-version = {version}, write.merge.mode = merge-on-read }} }}""")
    feed.send_records("3", {"id": 0, "note": "new"}, {"id": 3})
    feed.send_records("4", {"id": 1, "note": "new"})
    feed.run()
    feed.maintain()
    assert len(feed.data_files()) == 1
    assert feed.by_id("note") == {0: "new", 1: "new", 2: None, 3: None}
