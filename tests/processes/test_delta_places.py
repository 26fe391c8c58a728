"""Delta tables where the shared session cannot have them: on S3, and in a Hive metastore."""

import json

import deltalake
import pytest

from tests.processes.test_spark_submit import submit

pytestmark = pytest.mark.jvm


@pytest.fixture
def feed(lone_feed):
    return lone_feed.set("destination { format = delta, lineage = true }")


@pytest.mark.long
def test_on_s3_a_command_writes_only_once_the_job_is_stopped(processes, feed, moto, bucket):
    place, env = f"s3://{bucket}/orders", {"AWS_ENDPOINT_URL": moto}
    feed.set(f'destination.location = "{place}"').upload("a", [1])
    feed.upload("b", [2])

    def ids():
        options = {"endpoint_url": moto, "allow_http": "true"}
        table = deltalake.DeltaTable(place, storage_options=options)
        return sorted(table.to_pyarrow_table()["id"].to_pylist())

    processes.icefeed("run", feed.conf, "--once", env=env).succeed()
    refused = processes.icefeed("undo", feed.conf, "a", env=env).succeed(status=2)
    assert "Stop the job and add --job-stopped" in refused.log
    assert ids() == [1, 2]
    processes.icefeed("undo", feed.conf, "a", "--job-stopped", env=env).succeed()
    assert ids() == [2]


@pytest.mark.long
def test_spark_submit_keeps_the_tables_in_its_metastore(processes, feed):
    conf = {
        "spark.sql.catalogImplementation": "hive",
        "spark.sql.warehouse.dir": f"{feed.folder}/hive",
        "spark.sql.shuffle.partitions": "2",
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    feed.set("destination { schema = sales, mode = upsert, keys = id }").upload("a", [1, 1, 2])
    submit(processes, "local[2]", conf, feed.conf, "--once").succeed()
    query = f"SELECT id FROM sales.{feed.table} ORDER BY id"
    out = submit(processes, "local[2]", conf, "sql", feed.conf, query, "--json").succeed().out
    assert [json.loads(line)["id"] for line in out.splitlines() if line[0] == "{"] == [1, 2]
    assert (feed.folder / "hive" / "sales.db" / feed.table / "_delta_log").is_dir()
