"""Real drivers on what platforms have: other versions, other jars, other ways to S3."""

import json
import os

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from icefeed.engines.spark.jars import fetch
from icefeed.engines.spark.platforms import installed_spark_version, jars_for
from tests.support import catalogs
from tests.support.platforms import with_spark

pytestmark = pytest.mark.jvm


def upserts_while_it_runs(processes, feed, env):
    feed.set(
        "destination { mode = upsert, keys = id }",
        "source.schema = [{name: id, type: int}, {name: note, type: string}]",
    )
    feed.set('transform.sql = "SELECT id, CAST(note AS int) AS n FROM batch"')
    feed.send_records("a", {"id": 1, "note": "1"}, {"id": 2, "note": "2"})
    driver = processes.icefeed("run", feed.conf, env=env)
    driver.wait_for_log("batch 1:")
    feed.send_records("b", {"id": 2, "note": "20"}, {"id": 3, "note": "no number"})
    driver.wait_for_log("batch 2:")
    driver.stop()
    assert feed.by_id("n") == {1: 1, 2: 20}
    assert feed.rejects("line", "code") == [(2, "sql_error")]


def test_spark_3_5_fetches_the_jars_that_fit_and_runs_the_job(processes, lone_feed):
    upserts_while_it_runs(processes, lone_feed, with_spark("3.5.10"))
    assert list(lone_feed.warehouse.glob("_checkpoints/*/ticks/offsets/0"))


@pytest.mark.long
@pytest.mark.platform
def test_a_running_job_starts_again_from_its_checkpoint(processes, lone_feed):
    upserts_while_it_runs(processes, lone_feed, {})
    lone_feed.send_records("c", {"id": 1, "note": "10"})
    driver = processes.icefeed("run", lone_feed.conf)
    driver.wait_for_log("batch 3:")
    assert "query" not in driver.stop().log
    assert lone_feed.by_id("n") == {1: 10, 2: 20}


@pytest.mark.long
def test_glue_works_on_a_spark_that_has_only_hadoops_sdk(processes, lone_feed, moto):
    server, jars = catalogs.glue(moto), jars_for(installed_spark_version()).hadoop_aws
    feed, feed.reader = lone_feed, server.reader
    feed.set("engine = spark", f"catalog = {json.dumps(server.options)}").upload("a", [1])
    env = {"SPARK_DIST_CLASSPATH": os.pathsep.join(str(fetch(jar)) for jar in jars)}
    processes.icefeed("run", feed.conf, "--once", env=env).succeed()
    assert feed.ids() == [1]


@pytest.mark.long
@pytest.mark.parametrize("catalog", ["lake", "icefeed"])
def test_the_encryption_in_hadoops_own_file_is_kept(
    processes, lone_feed, moto, s3, bucket, tmp_path, catalog
):
    """`lake` reaches its `s3://` warehouse through Hadoop, as Hive and Nessie do."""
    feed, site = lone_feed, {"endpoint": moto, "path.style.access": "true"}
    site |= {"server-side-encryption-algorithm": "SSE-KMS", "server-side-encryption.key": "ours"}
    lines = (
        f"<property><name>fs.s3a.{k}</name><value>{v}</value></property>" for k, v in site.items()
    )
    (tmp_path / "core-site.xml").write_text(f"<configuration>{''.join(lines)}</configuration>")
    database = tmp_path / "lake.db" if catalog == "lake" else feed.warehouse / "catalog.db"
    if catalog == "lake":
        feed.set(f"""
            spark.sql.catalog.lake = {catalogs.CATALOG}
            spark.sql.catalog.lake {{ type = jdbc, uri = "jdbc:sqlite:{database}"
              jdbc.schema-version = V1, warehouse = "s3://{bucket}/w" }}""")
    else:
        feed.set(f'destination.location = "s3://{bucket}/t"')
    storage = {"uri": f"sqlite:///{database}", "s3.endpoint": moto, **catalogs.REGION}
    feed.reader = lambda: SqlCatalog(catalog, **storage)
    feed.upload("a", [1])
    env = {"HADOOP_CONF_DIR": str(tmp_path), "AWS_ENDPOINT_URL": moto}
    processes.icefeed("run", feed.conf, "--once", env=env).succeed()
    assert feed.ids() == [1]
    keys = (entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket)["Contents"])
    heads = [s3.head_object(Bucket=bucket, Key=key) for key in keys if not key.endswith("/")]
    assert {head.get("SSEKMSKeyId") for head in heads} == {"ours"}
