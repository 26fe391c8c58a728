"""Other engines read the local engine's position deletes, and Spark writes beside them."""

import json
from contextlib import chdir

import chdb
import duckdb
import pytest

from tests.support.local_changes import (
    MERGE_ON_READ,
    check_totals,
    commit,
    loaded,
    notes,
    opened,
    stage,
    upsert,
)


def by_pyiceberg(feed):
    return [(row["id"], row["note"]) for row in feed.rows()]


def by_clickhouse(feed):
    query = f"SELECT id, note FROM icebergLocal('{feed.place()}')"
    with chdir(feed.place()):  # It reads only below the working directory.
        lines = chdb.query(query, "JSONCompactEachRow").bytes().splitlines()
    return [tuple(json.loads(line)) for line in lines]


def by_duckdb(feed):
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    installed = "SELECT 1 FROM duckdb_extensions() WHERE extension_name = 'iceberg' AND installed"
    if not database.sql(installed).fetchall():
        pytest.skip("DuckDB's extension iceberg is not installed")
    query = "SELECT id, note FROM iceberg_scan(?)"
    return database.execute(query, [feed.iceberg().metadata_location]).fetchall()


def by_spark(feed):
    feed.session.catalog.refreshTable(feed.name)
    return [tuple(row) for row in feed.sql("SELECT id, note FROM {t}")]


@pytest.mark.parametrize(
    "read",
    [by_pyiceberg, by_clickhouse, by_duckdb, pytest.param(by_spark, marks=pytest.mark.with_sql)],
)
def test_each_reader_gets_the_same_rows_after_merges_a_new_spec_and_upkeep(feed, at, read):
    feed.set(MERGE_ON_READ, "destination.partitions = [note]")
    feed.set('destination.properties { "commit.manifest.min-count-to-merge" = 3 }')
    feed.send_records("a", *notes(None, *range(5)), *notes("old", *range(5, 10)))
    feed.run()
    table = opened(feed)
    expected = dict.fromkeys(range(5)) | dict.fromkeys(range(5, 10), "old")

    def merge(note, ids, without):
        upsert(table, notes(note, *ids), [without])
        expected.update(dict.fromkeys(ids, note))
        del expected[without]
        assert sorted(read(feed)) == sorted(expected.items())

    merge("old", [0, 10, 11], without=5)
    merge(None, [6, 12, 13], without=1)
    at("compaction_written", lambda: merge("new", [2, 14], without=10))
    feed.engine().catalog.maintenance(feed.table).compact(2, 20)
    assert sorted(read(feed)) == sorted(expected.items())
    with feed.iceberg().update_spec() as change:
        change.remove_field("note")
    merge("newer", [3, 15, 16], without=7)
    merge("newest", [15], without=12)
    feed.maintain("destination.partitions=[]", "destination.maintenance.max_snapshots=1")
    assert sorted(read(feed)) == sorted(expected.items())


def merge_on_spark(feed, id_):
    feed.session.catalog.refreshTable(feed.name)
    feed.sql(
        f"MERGE INTO {{t}} t USING (SELECT {id_} AS id) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET note = 'spark'"
    )


@pytest.mark.with_sql
def test_merges_of_spark_and_of_the_local_engine_overtake_each_other_and_upkeep(feed, at):
    table = loaded(feed, MERGE_ON_READ, ids=range(8))
    upsert(table, notes("local", 0))
    staged = stage(table, notes("local", 1), without=[2])
    merge_on_spark(feed, 2)
    assert commit(table, staged)
    at("compaction_written", lambda: merge_on_spark(feed, 3))
    feed.engine().catalog.maintenance(feed.table).compact(5, 20)
    table.refresh()
    staged = stage(table, notes("local", 4))
    feed.session.catalog.refreshTable(feed.name)
    feed.sql("CALL icefeed.system.rewrite_data_files('{t}', options => map('rewrite-all', 'true'))")
    assert commit(table, staged)
    merge_on_spark(feed, 5)
    expected = [(0, "local"), (1, "local"), (3, "spark"), (4, "local"), (5, "spark")]
    expected += [(6, "old"), (7, "old")]
    assert sorted(by_spark(feed)) == sorted(by_pyiceberg(feed)) == expected
    check_totals(feed)
