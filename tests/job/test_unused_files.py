"""Upkeep deletes a file in a table's folder only if that table's writers made it."""

import shutil
import uuid
from pathlib import Path

import pytest

from icefeed.errors import IcefeedError
from icefeed.retry import Retry
from icefeed.storage.files import local_path
from tests.support.ageing import LAST_MONTH, LAST_YEAR, age, date_back

pytestmark = [pytest.mark.both_engines, pytest.mark.usefixtures("short_grace")]

KEEP_ONE = "destination.maintenance.max_snapshots=1"


def data_folder(feed):
    return feed.place() if feed.format == "delta" else feed.place() / "data"


def writers_name(feed):
    if feed.format == "delta":
        return f"part-00000-{uuid.uuid4()}.c000.snappy.parquet"
    return f"{uuid.uuid4()}{feed.data_files()[0][-len('-0123456789ab.parquet') :]}"


def sparks_name():
    return f"00000-7-{uuid.uuid4()}-0-00001.parquet"


def make(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("precious")
    date_back(path, LAST_MONTH)
    return path


@pytest.mark.both_formats
@pytest.mark.repeats_in_ci
@pytest.mark.platform
def test_the_sweep_takes_the_tables_own_orphans_and_nothing_else(feed, caplog):
    data = data_folder(feed)
    feed.set("destination.partitions = [note]")
    feed.send_records("a", {"id": 1, "note": "a"})
    archive = f'to = "{data}/note=archive"'
    feed.run(f"source.after_load = {{ action = move, {archive}, after = 0s }}")
    outside = feed.folder / "outside"
    foreign = {
        "another name": make(data / "note=a" / "export.parquet"),
        "DuckDB's name": make(data / "note=a" / f"{uuid.uuid4()}.parquet"),
        "pyiceberg's name": make(data / "note=a" / f"00000-0-{uuid.uuid4()}.parquet"),
        "another folder": make(data / "exports" / writers_name(feed)),
        "another partitioning": make(data / "day=1" / writers_name(feed)),
        "a hidden folder": make(data / "_backup" / "note=a" / writers_name(feed)),
        "behind a linked folder": make(outside / writers_name(feed)),
        "a former archive": make(data / "note=archive" / writers_name(feed)),
        "a Delta table": make(data / "note=delta" / writers_name(feed)),
        "its log": make(data / "note=delta" / "_delta_log" / f"{0:020d}.json"),
        "an Iceberg table": make(data / "note=b" / "data" / writers_name(feed)),
        "beside the metadata": make(feed.place() / "metadata" / "notes.avro"),
        "older than the table": make(data / "note=a" / writers_name(feed)),
        "a link": data / "note=a" / writers_name(feed),
    }
    (data / "note=linked").symlink_to(outside)
    foreign["a link"].symlink_to(make(feed.folder / "target"))
    orphan = make(data / "note=a" / writers_name(feed))
    age(feed)
    date_back(foreign["older than the table"], LAST_YEAR)
    foreign["being written"] = data / "note=a" / writers_name(feed)
    foreign["being written"].touch()

    tidied, *_ = feed.maintain()
    assert [what for what, path in foreign.items() if not path.exists()] == []
    assert (orphan.exists(), tidied.orphans, feed.ids()) == (False, 1, [1])
    assert "it may be older than the table" in caplog.text


def test_an_orphan_goes_though_all_that_showed_the_tables_age_has_expired(feed, monkeypatch):
    feed.set('destination.properties."write.metadata.previous-versions-max" = 1')
    feed.upload("a", [1])
    feed.run()
    orphan = feed.place() / "data" / writers_name(feed)
    orphan.touch()
    feed.maintain()
    for id_ in (2, 3):
        feed.upload(str(id_), [id_])
        feed.run()
        feed.maintain(KEEP_ONE)
    assert orphan.exists()
    monkeypatch.setattr("icefeed.tables.unused.ORPHAN_AGE_SECONDS", 0)
    feed.maintain()
    assert (orphan.exists(), feed.ids()) == (False, [1, 2, 3])


@pytest.mark.repeats_in_ci
@pytest.mark.platform
def test_expiry_deletes_the_tables_own_files_and_keeps_those_that_were_added(feed):
    feed.upload("a", [1])
    feed.run()
    (own,) = (Path(local_path(url)) for url in feed.data_files())
    data = data_folder(feed)
    added = [
        feed.warehouse / "default" / "other" / "data" / writers_name(feed),
        data / "export.parquet",
        data / writers_name(feed),
    ]
    for path in added:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(own, path)
    date_back(added[-1], LAST_YEAR)
    table = feed.iceberg()
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        for path in added:
            append.append_data_file(like(next(iter(table.scan().plan_files())).file, path))
    table.delete()

    feed.maintain(KEEP_ONE)
    assert len(feed.iceberg().snapshots()) == 1
    assert (own.exists(), [path.exists() for path in added]) == (False, [True] * 3)
    assert len(list(feed.place().glob("metadata/snap-*"))) == 1


def like(file, path):
    return type(file).from_args(
        content=file.content,
        file_path=f"file://{path}",
        file_format=file.file_format,
        partition=file.partition,
        record_count=file.record_count,
        file_size_in_bytes=file.file_size_in_bytes,
    )


def test_the_files_of_the_same_table_in_another_catalog_are_not_swept(feed, caplog):
    feed.upload("a", [1])
    feed.run()
    twin = feed.reader().register_table("default.twin", feed.iceberg().metadata_location)
    for _ in range(2):
        twin.append(twin.scan().to_arrow())
    age(feed)
    feed.maintain()
    assert twin.scan().to_arrow()["id"].to_pylist() == [1] * 4
    assert "also holds another history of this table" in caplog.text


def test_what_spark_has_left_is_swept_unless_another_table_writes_there(feed):
    feed.upload("a", [1])
    feed.run()
    data = data_folder(feed)
    properties = {"write.data.path": f"file://{data}"}
    elsewhere = f"file://{feed.folder}/other"
    feed.reader().create_table(
        "default.other", feed.iceberg().schema(), elsewhere, properties=properties
    )
    left = make(data / sparks_name())
    age(feed)
    feed.maintain()
    assert left.exists()
    feed.reader().drop_table("default.other")
    feed.maintain()
    assert (left.exists(), feed.ids()) == (False, [1])


def test_two_tables_at_one_location_keep_each_others_files(feed, monkeypatch):
    feed.set(f'destination.location = "{feed.folder}/lake"').upload("a", [1])
    feed.run()
    other = [
        "destination.table=other",
        f'destination.properties."write.metadata.path"="file://{feed.folder}/meta"',
    ]
    feed.run(*other)
    feed.upload("b", [2])
    feed.run()
    feed.run(*other)
    monkeypatch.setattr("icefeed.tables.unused.ORPHAN_AGE_SECONDS", 0)
    feed.maintain()
    feed.maintain(*other)
    others = feed.reader().load_table("default.other").scan().to_arrow()["id"].to_pylist()
    assert (feed.ids(), sorted(others)) == ([1, 2], [1, 2])


def test_versions_that_have_left_the_log_are_swept(feed):
    feed.set('destination.properties."write.metadata.previous-versions-max" = 1')
    feed.set('destination.properties."write.metadata.delete-after-commit.enabled" = false')
    for id_ in (1, 2):
        feed.upload(str(id_), [id_])
        feed.run()
    feed.maintain()
    age(feed)
    old = sorted(feed.place().glob("metadata/*.json"))[:-2]
    feed.maintain()
    assert {path.exists() for path in old} == {False}


def test_one_commit_of_another_catalog_is_kept_and_the_rest_is_swept(feed):
    feed.set('destination.properties."write.metadata.previous-versions-max" = 1')
    feed.upload("a", [1])
    feed.run()
    table = feed.iceberg()
    twin = feed.reader().register_table("default.twin", table.metadata_location)
    twin.append(twin.scan().to_arrow())
    for id_ in (2, 3):  # The table's own log then no longer reaches back to the fork.
        feed.upload(str(id_), [id_])
        feed.run()
    name = writers_name(feed)  # Spark's compaction leaves only a file that lacks the suffix.
    feed.maintain()
    orphan = make(data_folder(feed) / name)
    age(feed)
    feed.maintain()
    assert twin.refresh().scan().to_arrow()["id"].to_pylist() == [1, 1]
    assert (orphan.exists(), feed.ids()) == (False, [1, 2, 3])


def test_nothing_is_swept_if_a_manifest_cannot_be_read(feed, monkeypatch):
    feed.upload("a", [1])
    feed.run()
    (file,) = feed.data_files()
    (manifest,) = feed.place().glob("metadata/*-m0.avro")
    age(feed)
    aside = manifest.rename(feed.folder / "aside")
    monkeypatch.setattr("icefeed.api.feed.Retry", lambda *_, **more: Retry(0, **more))
    with pytest.raises(IcefeedError, match=f"So {feed.name} was not swept"):
        feed.maintain()
    aside.rename(manifest)
    assert (feed.data_files(), feed.ids()) == ([file], [1])
