"""Source and warehouse on moto's S3."""

import gzip
import sqlite3
from dataclasses import replace

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from icefeed.errors import FileDenied, FileGone, IcefeedError, PassingFault
from icefeed.inquiry.survey import Scope
from icefeed.job.catalog_choice import CatalogChoice
from icefeed.staging import tasks
from icefeed.storage.access import AwsAccess
from icefeed.storage.s3 import S3Store
from tests.job.test_loading import CSV, ODD_NAMES
from tests.support.faults import on_log
from tests.support.feed import lines_of


@pytest.fixture
def put(feed, moto, s3, bucket):
    feed.set(f'source.file.path = "s3a://{bucket}/in"', f'aws.endpoint = "{moto}"')
    return lambda name, body="": s3.put_object(Bucket=bucket, Key=f"in/{name}", Body=body)


@pytest.fixture
def lake(feed, moto):
    feed.session = replace(feed.session, choice=CatalogChoice("lake"))
    feed.name = feed.name.replace("icefeed", "lake")
    uri = f"sqlite:///{feed.warehouse.parent}/lake.db"
    feed.reader = lambda: SqlCatalog("lake", uri=uri, **{"s3.endpoint": moto})
    return feed


def writers(feed):
    """Direct files are named by a bare UUID, Spark's by task numbers and one."""
    paths = feed.iceberg().inspect.files()["file_path"].to_pylist()
    return {"direct" if path.rpartition("/")[2].index("-") == 8 else "spark" for path in paths}


@pytest.mark.long
@pytest.mark.parametrize("writer", ["direct", "spark"])
def test_objects_load_once_into_a_warehouse_on_s3(lake, put, writer):
    lake.set(*CSV, f"destination {{ writer = {writer}, partitions = [note] }}")
    for id_, name in enumerate(ODD_NAMES):
        put(name, f"id,note\n{id_},{name}\n")
    for marker in ("", "folder/", "empty.csv"):
        put(marker)
    put("z.gz", gzip.compress(b"id\n6\nx\n"))
    lake.run()
    put("é.csv", "id,note\n4,é.csv\n")

    assert lake.run().files == 0
    assert (
        lake.ids() == [row.id for row in lake.sql("SELECT id FROM {t} ORDER BY id")] == [*range(7)]
    )
    assert [row["record"] for row in lake.rows("_rejects")] == ["x"]
    assert writers(lake) == {writer}


def test_a_large_object_is_read_in_ranges(feed, put, gateway, monkeypatch):
    monkeypatch.setattr(tasks, "SPLIT_BYTES", 3000)
    put("a", lines_of(range(1000)))
    feed.run(f"aws.endpoint={gateway.endpoint}")
    ranges = {request.headers["Range"] for request in gateway.requests} - {None, "bytes=0-0"}
    assert (feed.ids(), len(ranges)) == (list(range(1000)), 3)


def test_an_object_replaced_after_the_listing_loads_in_its_new_version_only(feed, put):
    put("a", lines_of([1]))
    job = feed.job()
    offer = job.next_offer()
    put("a", lines_of([2]))
    job.load(offer)
    job.drain()
    assert (feed.ids(), feed.ledger("outcome")) == ([2], [("gone",), ("loaded",)])


def test_sparks_s3a_endpoint_serves_the_source(feed, put, moto, monkeypatch):
    monkeypatch.setitem(feed.session.conf, "spark.hadoop.fs.s3a.endpoint", moto)
    put("a", lines_of([1]))
    feed.run("aws.endpoint=null")
    assert feed.ids() == [1]


def test_executors_that_cannot_reach_s3_for_a_while_blame_no_file(feed, put):
    put("a", lines_of([1]))
    job = feed.job()
    working = job.source.access
    job.source.access = AwsAccess("http://127.0.0.1:9")
    with on_log("Could not connect", lambda: setattr(job.source, "access", working)):
        job.drain()
    assert (feed.ids(), feed.ledger("outcome")) == ([1], [("loaded",)])


def test_a_warehouse_that_python_cannot_write_goes_through_spark(lake, caplog, monkeypatch):
    def refuse(*_):
        raise IcefeedError("Cannot write: access is denied.")

    monkeypatch.setattr(S3Store, "publish", refuse)
    lake.upload("a", [1, "x"])
    lake.run()
    assert (lake.ids(), lake.rejected_ids(), writers(lake)) == ([1], ["x"], {"spark"})
    assert "through Spark, which is slower, because Python cannot write there" in caplog.text


@pytest.mark.parametrize("obstacle", [None, FileDenied, FileGone, PassingFault])
def test_a_question_reads_the_ledger_in_python_if_it_can_and_writes_nothing(
    lake, monkeypatch, obstacle
):
    def refuse(*_):
        raise obstacle("Python cannot see it.")

    lake.upload("a", [1])
    lake.run()
    waiting = lake.upload("b", [2])
    opened, really_open = [], S3Store.open
    monkeypatch.setattr(S3Store, "open", lambda *a: opened.append(a[1].url) or really_open(*a))
    monkeypatch.delattr(S3Store, "publish")
    if obstacle:
        monkeypatch.setattr(S3Store, "describe", refuse)
    assert [file.name for file in lake.survey().unrecorded(Scope())] == [waiting.name]
    assert bool(opened) == (obstacle is None)


def test_a_locked_catalog_is_waited_for_and_named(lake):
    lake.upload("a", [1])
    job = lake.job()
    holder = sqlite3.connect(lake.warehouse.parent / "lake.db")
    holder.execute("BEGIN EXCLUSIVE")
    with on_log("perhaps a frozen one, has locked", holder.close):
        job.drain()
    assert lake.ids() == [1]
