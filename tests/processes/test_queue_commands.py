"""A queue job as users start it."""

import re
import urllib.request
from datetime import UTC, datetime, timedelta

import boto3
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from tests.support.feed import lines_of
from tests.support.processes import ROOT, free_port

ROLE = "arn:aws:iam::222222222222:role/reader"


@pytest.mark.long
def test_the_demo_shows_the_whole_path(processes, tmp_path):
    demo = processes.start("bash", ROOT / "conf" / "sqs" / "demo.sh", tmp_path).succeed()
    for text in ("source.queue {", "sqs:ReceiveMessage", "it is not JSON", "delete the queue"):
        assert text in demo.log
    catalog = SqlCatalog("icefeed", uri=f"sqlite:///{tmp_path}/demo-sqs/warehouse/catalog.db")
    orders = catalog.load_table("default.orders").scan().to_arrow()
    assert sorted(orders["order_id"].to_pylist()) == [1, 2, 3, 4, 5, 6]


@pytest.mark.jvm
@pytest.mark.long
def test_a_job_behind_a_role_renews_it_everywhere_shows_no_secret_and_stops_cleanly(
    processes, lone_feed, gateway, moto
):
    feed, bucket, ui_port = lone_feed, lone_feed.table, free_port()
    keys = boto3.client("sts", endpoint_url=moto).assume_role(RoleArn=ROLE, RoleSessionName="owner")
    owner = boto3.Session(*map(keys["Credentials"].get, ("AccessKeyId", "SecretAccessKey")))
    s3, sqs = (owner.client(service, endpoint_url=moto) for service in ("s3", "sqs"))
    s3.create_bucket(Bucket=bucket)
    feed.set(f"""
        source.file {{ path = "s3://{bucket}/in", min_file_age = null }}
        aws {{ endpoint = "{gateway.endpoint}", role_arn = "{ROLE}", external_id = only-we-know }}
        spark.hadoop.fs.s3a {{ access.key = someone, secret.key = hunter2-secret }}
        spark.ui.port = {ui_port}
    """)
    secrets = {b"only-we-know", b"hunter2-secret"}

    def about_to_expire(_request, body):
        secrets.update(re.findall(rb"<(?:SecretAccessKey|SessionToken)>([^<]+)", body))
        soon = datetime.now(UTC) + timedelta(minutes=2)
        return re.sub(rb"(?<=<Expiration>)[^<]+", f"{soon:%Y-%m-%dT%H:%M:%SZ}".encode(), body)

    gateway.edit = about_to_expire
    gateway.refuse = lambda r: r.service != "sts" and r.key_id[:4] != "ASIA" and "AccessDenied"
    lines = processes.icefeed("aws", "setup", feed.conf).succeed().out
    url = re.search(r'URL = "(.*)"', lines)[1]
    assert "/222222222222/" in url
    feed.set(lines, "source.queue { backfill = null, long_polling_wait_time_seconds = 1 }")

    driver = processes.icefeed("run", feed.conf, env={"LOG_LEVEL": "DEBUG"})
    for id_ in (1, 2):
        s3.put_object(Bucket=bucket, Key=f"in/{id_}", Body=lines_of([id_]))
        driver.wait_for(lambda id_=id_: driver.log.count(" 1 row, ") == id_, f"id {id_}")
    reads = [r.key_id for r in gateway.requests if r.path.startswith(f"/{bucket}/in/")]
    assert len(reads) == len(set(reads)) == 2

    def in_flight():
        found = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
        return int(found["ApproximateNumberOfMessagesNotVisible"])

    api = f"http://127.0.0.1:{ui_port}/api/v1/applications"
    app = re.search(rb'"id" : "([^"]+)"', fetched(api))[1].decode()
    shown = [fetched(f"{api}/{app}/{page}") for page in ("environment", "jobs", "sql")]
    driver.wait_for(lambda: in_flight() == 0, "the last message to be deleted")
    gateway.refuse = lambda request: request.service == "s3" and "SlowDown"
    s3.put_object(Bucket=bucket, Key="in/3", Body=lines_of([3]))
    driver.wait_for_log("answered SlowDown")
    assert in_flight() == 1
    assert "Gave 1 message back" in driver.stop().log
    assert (feed.ids(), in_flight()) == ([1, 2], 0)

    shown += [path.read_bytes() for path in feed.warehouse.rglob("*") if path.is_file()]
    shown += [driver.log.encode(), str(feed.rows("_files")).encode()]
    assert list(feed.warehouse.glob("_checkpoints/*/offsets/0"))
    assert [secret for secret in secrets if any(secret in text for text in shown)] == []


def fetched(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return page.read()
