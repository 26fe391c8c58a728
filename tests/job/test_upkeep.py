"""Compaction, expiry and the clearing of what crashed attempts left."""

import threading
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.engines.local.maintenance import LocalMaintenance
from icefeed.engines.spark.iceberg.maintenance import IcebergMaintenance
from icefeed.errors import ConfigError, IcefeedError, NeedsSpark
from icefeed.feed import upkeep
from tests.support.ageing import LAST_MONTH, age

pytestmark = [
    pytest.mark.both_engines,
    pytest.mark.both_formats,
    pytest.mark.usefixtures("short_grace"),
]

SUFFIXES = ("", "_files", "_rejects")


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
    feed = frequent.set("destination.partitions = [note]")
    notes = [None, "it's a/b%20", "c", "d"]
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
    feed = frequent
    released = threading.Event()
    compact = kind.compact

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
    assert f"Upkeep is put off: The disk is full. So {feed.name} was not compacted." in caplog.text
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


def add_plain_file(feed, id_):
    """Adds a Parquet file with `add_files`: it has no field ids, and stays where it is."""
    path = feed.folder / f"plain{id_}.parquet"
    pq.write_table(pa.table({"id": pa.array([id_], pa.int32()), "note": ["plain"]}), path)
    feed.iceberg().add_files([f"file://{path}"])
    return path


@pytest.mark.parametrize("way", ["local"])
def test_a_file_without_field_ids_is_left_out_and_holds_up_nothing(frequent, caplog):
    feed = frequent.set("destination.maintenance.max_snapshots = 1")
    job = feed.job()
    plain = add_plain_file(feed, 9)
    job.drain()
    assert feed.ids() == [0, 1, 2, 9]
    assert (len(feed.data_files()), len(feed.iceberg().snapshots())) == (2, 1)
    assert f"Compaction of {feed.name} leaves out 1 file, such as file://{plain}" in caplog.text

    files = feed.data_files()
    feed.maintain()
    assert feed.data_files() == files


@pytest.mark.parametrize("way", ["local"])
def test_a_file_that_is_listed_twice_is_left_out_of_compaction(feed):
    for id_ in range(3):
        feed.upload(str(id_), [id_])
    feed.run("source.file.max_files_per_trigger=1")
    table = feed.iceberg()
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(next(iter(table.scan().plan_files())).file)
    ids = feed.ids()
    result, *_ = feed.maintain()
    assert (len(ids), result.merged_files, feed.ids()) == (4, 1, ids)


@pytest.mark.parametrize("way", ["local"])
def test_a_step_that_fails_holds_up_no_other_step_or_table(feed):
    for id_ in range(3):
        feed.upload(str(id_), [id_])
    feed.run("source.file.max_files_per_trigger=1")
    with feed.iceberg().transaction() as change:
        change.set_properties({"history.expire.max-snapshot-age-ms": "a year"})
    orphan = feed.place() / "data" / f"00000-7-{uuid.uuid4()}-0-00001.parquet"
    orphan.touch()
    age(feed)
    with pytest.raises(IcefeedError, match=f"Correct that property. So {feed.name} was not rid"):
        feed.maintain()
    assert (file_counts(feed), orphan.exists()) == ([1, 1, 0], False)


@pytest.mark.parametrize("way", ["local"])
def test_a_step_that_needs_spark_says_so(frequent, monkeypatch, caplog):
    def refuse(*_):
        raise NeedsSpark("of its files")

    feed = frequent.set("destination.maintenance.max_snapshots = 1")
    monkeypatch.setattr(LocalMaintenance, "compact", refuse)
    feed.run()
    assert f"{feed.name} was not compacted. That takes Spark, because of its files" in caplog.text
    assert (feed.ids(), len(feed.iceberg().snapshots())) == ([0, 1, 2], 1)
    with pytest.raises(ConfigError, match="of its files"):
        feed.maintain()


@pytest.mark.with_sql
@pytest.mark.parametrize("way", ["local"])
def test_spark_compacts_what_the_local_engine_left_out_and_keeps_the_added_file(frequent):
    feed = frequent
    feed.run()
    plain = add_plain_file(feed, 9)
    feed.api("engine=spark", "destination.maintenance.max_snapshots=1").maintain(feed.spark)
    assert (feed.ids(), len(feed.data_files()), plain.exists()) == ([0, 1, 2, 9], 1, True)


@pytest.mark.with_sql
@pytest.mark.parametrize("way", ["local"])
def test_delete_files_go_with_the_data_files_that_they_applied_to(feed):
    feed.set(
        """destination { partitions = [note], properties.write.delete.mode = merge-on-read }"""
    )
    for name, notes in enumerate(["aabb", "aa"]):
        records = ({"id": 10 * name + at, "note": note} for at, note in enumerate(notes))
        feed.send_records(str(name), *records)
    feed.run("source.file.max_files_per_trigger=1")
    feed.sql("DELETE FROM {t} WHERE id IN (0, 2)")
    deletes = feed.iceberg().inspect.delete_files().to_pylist()
    files = {row["partition"]["note"]: Path(row["file_path"][5:]) for row in deletes}

    feed.maintain("destination.maintenance.max_snapshots=1")
    assert feed.iceberg().current_snapshot().summary["total-position-deletes"] == "0"
    assert {note: file.exists() for note, file in files.items()} == {"a": False, "b": False}
    feed.session.catalog.refreshTable(feed.name)
    assert sorted(row.id for row in feed.sql("SELECT id FROM {t}")) == feed.ids() == [1, 3, 10, 11]
