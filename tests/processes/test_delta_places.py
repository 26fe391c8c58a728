"""Delta tables where the shared session cannot have them: on S3, and in a Hive metastore."""

import json

import boto3
import deltalake
import pytest

from tests.processes.test_spark_submit import submit
from tests.support.feed import lines_of

pytestmark = pytest.mark.jvm


@pytest.fixture
def feed(lone_feed):
    return lone_feed.set("destination { format = delta, lineage = true }")


@pytest.mark.long
@pytest.mark.platform
def test_on_s3_there_is_one_writer_at_a_time_with_a_profiles_keys(
    processes, feed, moto, gateway, bucket, tmp_path, monkeypatch
):
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=OWN\naws_secret_access_key=own\n")
    place, env = f"s3://{bucket}/orders", {"AWS_ENDPOINT_URL": gateway.endpoint}
    env["AWS_SHARED_CREDENTIALS_FILE"] = env["AWS_CREDENTIAL_PROFILES_FILE"] = str(
        tmp_path / "keys"
    )
    feed.set(f'destination.location = "{place}"').upload("a", [1])
    feed.upload("b", [2])

    def ids():
        options = {"endpoint_url": moto, "allow_http": "true"}
        table = deltalake.DeltaTable(place, storage_options=options)
        rows = deltalake.QueryBuilder().register("t", table).execute("SELECT id FROM t").read_all()
        return sorted(rows["id"].to_pylist())

    def icefeed(*arguments):
        with monkeypatch.context() as without:
            without.delenv("AWS_ACCESS_KEY_ID")
            without.delenv("AWS_SECRET_ACCESS_KEY")
            return processes.icefeed(arguments[0], feed.conf, *arguments[1:], env=env)

    job = icefeed("run")
    job.wait_for_log("batch 1:")
    assert "is writing to it" in icefeed("run", "--once").succeed(status=2).log
    job.kill()
    assert ids() == [1, 2]
    assert "Waiting up to a minute" in icefeed("undo", "a", "--job-stopped").succeed().log
    assert ids() == [2]
    assert {request.key_id for request in gateway.requests} == {"OWN"}
    assert any("_delta_log" in r.path and "start-after" in r.path for r in gateway.requests)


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


@pytest.mark.long
def test_the_metastore_knows_the_feed_of_an_emptied_folder(processes, feed, moto, bucket):
    conf = {
        "spark.sql.catalogImplementation": "hive",
        "spark.sql.warehouse.dir": f"{feed.folder}/hive",
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    s3 = boto3.client("s3", endpoint_url=moto)
    s3.put_object(Bucket=bucket, Key="in/sales/orders/a", Body=lines_of([1]))
    feed.set(
        f'aws.endpoint = "{moto}"',
        "source { file.path = null, after_load { action = delete, after = 0 } }",
        f'feeds.all.for_each_folder = "s3://{bucket}/in/{{db}}/{{table}}/"',
        'destination { schema = "{db}", table = "{table}" }',
    )
    submit(processes, "local[2]", conf, feed.conf, "--once").succeed()
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    again = submit(processes, "local[2]", conf, "run", feed.conf, "--once", "--feed", "orders")
    assert "Job 'sales.orders' loads" in again.succeed().log
