"""Source and warehouse on moto's S3."""

import gzip
import sqlite3

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from icefeed.clouds.aws.s3 import S3Store
from icefeed.errors import ConfigError, FileDenied, FileGone, IcefeedError
from icefeed.worker import tasks
from tests.feed.test_loading import CSV, ODD_NAMES
from tests.support.catalogs import REGION
from tests.support.faults import on_log
from tests.support.feed import lines_of
from tests.support.gateway import HANG_UP


@pytest.fixture
def put(feed, moto, s3, bucket):
    feed.set(f'source.file.path = "s3a://{bucket}/in"', f'aws.endpoint = "{moto}"')
    return lambda name, body="": s3.put_object(Bucket=bucket, Key=f"in/{name}", Body=body)


@pytest.fixture
def lake(feed, moto, bucket):
    """In a catalog that is configured for Spark, which the local engine then opens too."""
    database = feed.folder / "lake.db"
    feed.name = feed.name.replace("icefeed", "lake")
    feed.reader = lambda: SqlCatalog(
        "lake", uri=f"sqlite:///{database}", **{"s3.endpoint": moto}, **REGION
    )
    return feed.set(f"""
        spark.sql.catalog.lake = org.apache.iceberg.spark.SparkCatalog
        spark.sql.catalog.lake {{
          type = jdbc, uri = "jdbc:sqlite:{database}?busy_timeout=500", jdbc.schema-version = V1
          warehouse = "s3://{bucket}/warehouse", io-impl = org.apache.iceberg.aws.s3.S3FileIO
          s3.endpoint = "{moto}", s3.path-style-access = true
        }}""")


def writers(feed):
    """Direct files are named by a bare UUID, Spark's by task numbers and one."""
    paths = feed.iceberg().inspect.files()["file_path"].to_pylist()
    return {"direct" if path.rpartition("/")[2].index("-") == 8 else "spark" for path in paths}


@pytest.mark.with_sql
@pytest.mark.both_engines
def test_objects_load_once_into_a_warehouse_on_s3(either_way, lake, put):
    lake.set(*CSV, "destination.partitions = [note]")
    for id_, name in enumerate(ODD_NAMES):
        put(name, f"id,note\n{id_},{name}\n")
    for marker in ("", "folder/", "empty.csv"):
        put(marker)
    put("z.gz", gzip.compress(b"id\n6\nx\n"))
    lake.run()
    put("é.csv", "id,note\n4,é.csv\n")

    assert lake.run().file_count == 0
    assert (
        lake.ids() == [row.id for row in lake.sql("SELECT id FROM {t} ORDER BY id")] == [*range(7)]
    )
    assert [row["record"] for row in lake.rows("_rejects")] == ["x"]
    assert writers(lake) == {"spark" if lake.way == "writer" else "direct"}


def test_a_large_object_is_read_in_ranges(feed, put, gateway, monkeypatch):
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 3000)
    put("a", lines_of(range(1000)))
    feed.run(f"aws.endpoint={gateway.endpoint}")
    ranges = {request.headers["Range"] for request in gateway.requests} - {None, "bytes=0-0"}
    assert (feed.ids(), len(ranges)) == (list(range(1000)), 3)


def test_an_object_replaced_after_the_listing_loads_in_its_new_version_only(feed, put):
    put("a", lines_of([1]))
    job = feed.job()
    candidates = job.next_candidates()
    put("a", lines_of([2]))
    job.load(candidates)
    job.drain()
    assert (feed.ids(), feed.ledger("outcome")) == ([2], [("gone",), ("loaded",)])


def test_sparks_s3a_endpoint_serves_the_source(feed, put, moto):
    feed.set(f'spark.hadoop.fs.s3a.endpoint = "{moto}"')
    put("a", lines_of([1]))
    feed.run("aws.endpoint=null")
    assert feed.ids() == [1]


def test_workers_that_cannot_reach_s3_for_a_while_blame_no_file(feed, put, gateway):
    put("a", lines_of([1]))
    gateway.refuse = lambda request: request.path.endswith("/a") and HANG_UP
    with on_log("Cannot read", lambda: setattr(gateway, "refuse", lambda _: None)):
        feed.run(f"aws.endpoint={gateway.endpoint}")
    assert (feed.ids(), feed.ledger("outcome")) == ([1], [("loaded",)])


@pytest.mark.spark
def test_a_warehouse_that_python_cannot_write_goes_through_spark(lake, caplog, monkeypatch):
    def refuse(*_):
        raise IcefeedError("Cannot write: access is denied.")

    monkeypatch.setattr(S3Store, "publish", refuse)
    lake.upload("a", [1, "x"])
    lake.run()
    assert (lake.ids(), lake.rejected_ids(), writers(lake)) == ([1], ["x"], {"spark"})
    assert "through Spark, which is slower, because Python cannot write there" in caplog.text


@pytest.mark.spark
@pytest.mark.parametrize("obstacle", [None, FileDenied, FileGone])
def test_a_question_reads_the_ledger_in_python_if_it_can_and_writes_nothing(
    lake, monkeypatch, obstacle
):
    def refuse(*_):
        raise obstacle("Python cannot see it.")

    lake.upload("a", [1])
    lake.run()
    waiting = lake.upload("b", [2])
    opened, really_open = [], S3Store.read
    monkeypatch.setattr(S3Store, "read", lambda *a: opened.append(a[1]) or really_open(*a))
    monkeypatch.delattr(S3Store, "publish")
    if obstacle:
        monkeypatch.setattr(S3Store, "describe", refuse)
    assert lake.status().backlog.bytes == waiting.stat().st_size
    assert bool(opened) == (obstacle is None)


@pytest.mark.parametrize("point", [None, "before_ledger", "before_rows"])
def test_a_commit_that_a_reader_of_the_catalog_holds_up_is_not_taken_for_done(
    lake, at, caplog, point
):
    """SQLite then leaves the transaction open, and its own connection sees it."""
    lake.upload("a", [1])
    lake.engine()
    reader = sqlite3.connect(lake.folder / "lake.db")

    def hold():
        reader.executescript("BEGIN; SELECT * FROM iceberg_tables")

    at(point, hold) if point else hold()
    with on_log("has locked catalog.db", reader.close):
        lake.run()
    assert (lake.ids(), lake.run().file_count) == ([1], 0)
    assert "no clear reply" not in caplog.text


@pytest.mark.both_engines
def test_a_locked_catalog_is_waited_for_and_named(lake):
    lake.upload("a", [1])
    job = lake.job()
    holder = sqlite3.connect(lake.folder / "lake.db")
    holder.execute("BEGIN EXCLUSIVE")
    with on_log("perhaps a frozen one, has locked", holder.close):
        job.drain()
    assert lake.ids() == [1]


@pytest.mark.parametrize("name", ["encryption.algorithm", "server-side-encryption-algorithm"])
def test_the_embedded_catalog_encrypts_as_sparks_settings_say(feed, moto, s3, bucket, name):
    s3a = "spark.hadoop.fs.s3a"
    feed.set(f'destination.location = "s3://{bucket}/t"', f'{s3a}.endpoint = "{moto}"')
    feed.upload("a", [1, "x"])
    with pytest.raises(ConfigError, match="through Hadoop"):
        feed.run(f"{s3a}.{name}=SSE-C")
    feed.run(f"{s3a}.{name}=SSE-KMS", f"{s3a}.encryption.key=ours")
    keys = (entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket)["Contents"])
    assert {s3.head_object(Bucket=bucket, Key=key).get("SSEKMSKeyId") for key in keys} == {"ours"}


@pytest.mark.parametrize("key", ["s3.client-factory-impl", "s3.access-grants.enabled"])
def test_a_client_that_only_java_has_is_not_passed_over(lake, key):
    lake.set(f'spark.sql.catalog.lake."{key}" = true').upload("a", [1])
    with pytest.raises(ConfigError, match=f"the catalog sets {key}"):
        lake.run()


@pytest.mark.parametrize("refusal", [None, "AccessDenied"])
def test_check_tries_the_location_of_a_table_that_is_yet_to_be_made(
    feed, gateway, s3, bucket, refusal
):
    gateway.refuse = lambda request: request.method == "PUT" and refusal
    feed.set(f'spark.hadoop.fs.s3a.endpoint = "{gateway.endpoint}"')
    said = feed.check(f"destination.location=s3://{bucket}/t")
    assert ("Grant s3:PutObject" if refusal else "can be written") in said
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
