"""What an upsert writes and holds does not grow with the table, or with one key's records."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.feed.test_readers import by_clickhouse

UPSERT = "source.file.format = parquet, destination { mode = upsert, keys = id }"


def send(feed, name, ids, notes):
    pq.write_table(pa.table({"id": pa.array(ids, pa.int32()), "note": notes}), file := io.BytesIO())
    feed.write(name, file.getvalue())


def noise(count):
    return pa.array(np.random.default_rng(0).integers(10**17, 10**18, count)).cast(pa.string())


def stored_bytes(feed):
    return sum(path.stat().st_size for path in feed.warehouse.rglob("*") if path.is_file())


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
@pytest.mark.parametrize("rows", [150_000, pytest.param(5_000_000, marks=pytest.mark.long)])
def test_a_hundred_rows_write_under_a_megabyte_and_upkeep_folds_the_deletes(feed, rows):
    def changed():
        table = feed.arrow()
        assert np.array_equal(np.sort(table["id"]), np.arange(rows))
        return sorted(
            row["id"] for row in table.filter(pa.compute.field("note") == "new").to_pylist()
        )

    send(feed.set(UPSERT), "a", np.arange(rows), noise(rows))
    feed.run()
    before, ids = stored_bytes(feed), list(range(0, rows, rows // 100))
    send(feed, "b", ids, ["new"] * 100)
    feed.run()
    print(f"{stored_bytes(feed) - before:,} bytes were written to {before:,}")
    assert stored_bytes(feed) - before < 1_000_000 < before
    assert (changed(), feed.verify().differences) == (ids, [])
    assert sorted(row["id"] for row in by_clickhouse(feed, "WHERE note = 'new'")) == ids
    feed.maintain()
    assert (len(feed.iceberg().inspect.delete_files()), changed()) == (0, ids)


@pytest.mark.both_engines
@pytest.mark.parametrize("setting", ["write.merge.mode = copy-on-write", "format-version = 1"])
def test_a_table_that_is_to_have_no_delete_files_gets_none(feed, setting):
    feed.set(UPSERT, f"destination.properties {{ {setting} }}")
    for name, ids in {"a": [1, 2], "b": [1]}.items():
        send(feed, name, ids, [name] * len(ids))
        feed.run()
    assert (len(feed.iceberg().inspect.delete_files()), feed.by_id("note")) == (0, {1: "b", 2: "a"})


@pytest.mark.long
@pytest.mark.jvm
@pytest.mark.parametrize("engine", ["local", "spark"])
@pytest.mark.parametrize("partial", ["false", "true"])
def test_a_million_records_of_one_key_load_in_the_default_memory(
    lone_feed, processes, engine, partial
):
    lone_feed.set(f"engine = {engine}")
    notes = noise(1_000_000)
    send(
        lone_feed.set(UPSERT, f"destination.partial = {partial}"), "a", np.zeros(len(notes)), notes
    )
    processes.icefeed("run", lone_feed.conf, "--once").succeed()
    assert lone_feed.by_id("note") == {0: notes[-1].as_py()}
