"""The job in queue mode, on moto's S3 and SQS."""

import time
from contextlib import closing

import pytest

from icefeed.errors import AccessDenied, ConfigError
from icefeed.feed import denials
from tests.feed.test_loading import ODD_NAMES
from tests.support import faults
from tests.support import notifications as n
from tests.support.feed import lines_of
from tests.support.gateway import HANG_UP
from tests.support.processes import wait_for


@pytest.fixture
def feed(queue_feed):
    return queue_feed


def through(gateway, feed, refuse):
    gateway.refuse = refuse
    return feed.set(f'aws.endpoint = "{gateway.endpoint}"')


def denying(*names):
    return lambda request: request.path.endswith(names) and "AccessDenied"


def let_a_second_pass():
    """S3's times are whole seconds."""
    now = int(time.time())
    wait_for(lambda: int(time.time()) > now, "the next second")


def test_each_shape_of_message_loads_its_files_once(feed):
    with feed.unannounced():
        found = [feed.upload(name, [id_]) for id_, name in enumerate([*ODD_NAMES, "p+q", "r s"])]
        several = [feed.upload(f"several {id_}", [id_]) for id_ in (10, 11)]
    feed.send(
        n.direct(**found[0]),
        n.sns(n.direct(**found[1])),
        n.minio(**found[2]),
        n.eventbridge(**found[3]),
        n.sns(n.cloudtrail(found[4]["key"], found[5]["key"], bucket=feed.bucket)),
        n.eventbridge(**found[6]),
        n.eventbridge(**found[7] | {"key": "in/r+s"}),
        n.records(*(n.record(**one) for one in several)),
        n.direct(**found[0], time="2030-01-01T00:00:00Z"),
        n.cloudtrail(found[0]["key"], bucket=feed.bucket),
    )
    feed.upload("_SUCCESS", [99])
    feed.write("empty", "")
    assert not feed.run().set_aside
    feed.send(n.direct(**found[0]), n.eventbridge(**found[4]))
    assert feed.run().file_count == 0

    assert feed.ids() == [*range(8), 10, 11]
    assert sorted(feed.ledger("outcome")) == [("empty",)] + [("loaded",)] * 10
    assert feed.is_done()


def test_an_iomete_csv_config_finds_the_header_and_the_folder_fields(feed):
    feed.set("source.file { format = csv, header = false, path = /csv-path/ }")
    feed.set("source.file { max_files_per_trigger = 1, max_file_age = 7d }")
    feed.set("source.queue { fetch_interval_seconds = 2, log_polling_wait_time_seconds = 5 }")
    feed.write("a", "note,id\nx,1\n")
    feed.write("note=y/b", "2\n")
    feed.write("near", "id,remark\n3,z\n")
    feed.run()
    assert sorted((row["id"], row["note"]) for row in feed.rows()) == [(1, "x"), (2, "y")]
    assert "set source.queue.header" in dict(feed.ledger("file", "error"))["near"]


@pytest.mark.parametrize("way", ["local", "writer"])
@pytest.mark.usefixtures("short_grace")
def test_a_bad_message_is_kept_once_wherever_the_driver_dies(feed, crash_at):
    feed.run()
    for point, body in (("after_rows", "hello\n${x}"), ("after_rejects", "[]")):
        feed.send(body)
        crash_at(point, feed)
    assert feed.counts() == (2, 0)
    assert feed.run().rows_rejected == 1
    rejects = sorted(feed.rows("_rejects"), key=lambda row: row["batch"])
    assert [(row["kind"], row["record"]) for row in rejects] == [
        ("message", "hello\n${x}"),
        ("message", "[]"),
    ]
    assert (rejects[0]["reason"], feed.is_done()) == ("it is not JSON", True)


def test_switching_between_listing_and_queue_reloads_nothing(feed):
    listing = ("source.queue=null", f"source.file.path=s3a://{feed.bucket}/in")
    feed.upload("a", [1])
    feed.run(*listing)
    feed.upload("b", [2])
    feed.run()
    assert feed.is_done()
    feed.upload_unannounced("c", [3])
    feed.run(*listing)
    assert (feed.ids(), feed.ledger("file")) == ([1, 2, 3], [("a",), ("b",), ("c",)])


def test_an_object_that_is_gone_is_recorded_and_blocks_nothing(feed):
    feed.upload("deleted", [1])
    feed.s3.delete_object(Bucket=feed.bucket, Key="in/deleted")
    feed.upload("replaced", [2])
    feed.upload("replaced", [3])
    feed.send(n.cloudtrail("in/never", bucket=feed.bucket))
    assert feed.run().files_set_aside == 2
    assert sorted(feed.ledger("file", "outcome", "reason"), key=str) == [
        ("deleted", "gone", "deleted"),
        ("never", "gone", "deleted"),
        ("replaced", "gone", "overwritten"),
        ("replaced", "loaded", None),
    ]
    assert (feed.ids(), feed.is_done()) == ([3], True)


def test_a_versioned_object_is_read_at_its_version(feed):
    feed.set("source.file.on_overwrite = append")
    feed.s3.put_bucket_versioning(Bucket=feed.bucket, VersioningConfiguration={"Status": "Enabled"})
    for id_ in (1, 2):
        feed.upload("a", [id_])
    feed.s3.delete_object(Bucket=feed.bucket, Key="in/a")
    feed.run()
    versions = feed.s3.list_object_versions(Bucket=feed.bucket)["Versions"]
    assert feed.ids() == [1, 2]
    assert sorted(feed.ledger("version_id")) == sorted((v["VersionId"],) for v in versions)


def test_access_denied_on_everything_stops_the_job_and_loses_nothing(feed, gateway):
    feed.upload("0", [0])
    feed.run()
    for id_ in (1, 2):
        feed.upload(str(id_), [id_])
    feed.send(n.cloudtrail("in/1", bucket=feed.bucket))
    with pytest.raises(AccessDenied, match=r"Grant s3:GetObject.* No other file could be read"):
        through(gateway, feed, denying("/0", "/1", "/2")).run()
    assert (feed.ledger("file"), feed.counts()) == ([("0",)], (3, 0))
    through(gateway, feed, denying()).run()
    assert (feed.ids(), feed.is_done()) == ([0, 1, 2], True)


def test_a_few_denied_files_fail_alone_and_load_once_they_may_be_read(feed, gateway, monkeypatch):
    monkeypatch.setattr(denials, "MOST_IN_A_ROW", 2)
    through(gateway, feed, denying("x", "y", "z")).with_backfill("source.queue.backfill.interval=0")
    feed.upload("a", [1])
    for id_, name in ((2, "x"), (3, "y")):
        feed.upload(name, [id_])
        assert feed.run().files_set_aside == 1
    assert feed.ledger("file", "reason") == [("a", None), ("x", "denied"), ("y", "denied")]
    feed.upload("z", [4])
    with pytest.raises(AccessDenied, match="over 2 files in a row"):
        feed.run()
    through(gateway, feed, denying()).run()
    assert (feed.ids(), feed.is_done()) == ([1, 2, 3, 4], True)


def test_a_denied_file_fails_alone_in_a_listing_too(feed, gateway):
    feed.upload("a", [1])
    feed.upload("x", [2])
    through(gateway, feed, denying("/x")).set(f'source.file.path = "s3://{feed.bucket}/in"')
    assert (feed.run("source.queue=null").files_set_aside, feed.ids()) == (1, [1])
    through(gateway, feed, denying()).run("source.queue=null")
    assert feed.ids() == [1, 2]


def test_an_outage_of_s3_is_ridden_out_while_the_messages_are_held(feed, gateway):
    feed.upload("a", [1])
    feed.send(n.cloudtrail(feed.upload_unannounced("b", [2])["key"], bucket=feed.bucket))
    through(gateway, feed, lambda _: HANG_UP)
    meanwhile = []

    def end_it():
        meanwhile.append(feed.counts())
        gateway.refuse = denying()

    with faults.on_log("Cannot read", end_it):
        feed.run()
    assert (meanwhile[0], feed.ids(), feed.is_done()) == ((0, 2), [1, 2], True)


def test_the_backfill_loads_what_was_never_announced_after_the_fresh_events(feed):
    feed.with_backfill("source.file.max_files_per_trigger = 2")
    for id_ in range(3):
        feed.upload_unannounced(f"old {id_}", [id_])
    feed.upload("z fresh", [3])
    with closing(feed):
        interrupted = feed.job()
        wait_for(lambda: interrupted.backlog().files == 5, "the listing")
        interrupted.load(interrupted.next_candidates())
    assert feed.ledger("file") == [("old 0",), ("z fresh",)]
    feed.run()
    feed.upload_unannounced("lost", [4])
    assert feed.run().file_count == 0
    feed.run("source.queue.backfill.interval=1ms")
    assert (feed.ids(), feed.is_done()) == ([0, 1, 2, 3, 4], True)


@pytest.mark.with_sql
@pytest.mark.parametrize("key", ["source.queue.backfill.path", "source.file.path"])
def test_a_job_that_took_over_a_table_must_say_what_to_do_with_old_files(feed, key):
    feed.sql("CREATE TABLE {t} USING iceberg AS SELECT 1 AS id, 'x' AS note")
    feed.upload_unannounced("loaded by the old job", [1])
    waiting = feed.upload_unannounced("still in the queue", [2])
    let_a_second_pass()
    feed.run()
    feed.upload_unannounced("lost", [3])
    listing = [f"{key}=s3://{feed.bucket}/in"]
    if "file" in key:
        listing.append("source.queue=null")
    with pytest.raises(ConfigError, match="include_existing"):
        feed.run(*listing)
    feed.run(*listing, "source.file.include_existing=false")
    assert feed.ids() == [1, 3]
    feed.send(n.direct(**waiting))
    feed.run()
    assert feed.ids() == [1, 2, 3]


def test_max_file_age_spares_a_backlog_and_records_a_late_event(feed):
    feed.set("source.file { max_file_age = 7d, max_files_per_trigger = 1 }")

    def announce(id_, day):
        found = feed.upload_unannounced(str(id_), [id_])
        feed.send(n.direct(**found, time=f"2020-01-{day:02}T00:00:00Z"))

    announce(1, day=20)
    announce(2, day=1)
    feed.run()
    announce(3, day=14)
    announce(4, day=12)
    feed.run()
    assert (feed.ids(), dict(feed.ledger("file", "reason"))["4"]) == ([1, 2, 3], "too_old")


def test_a_schema_is_inferred_from_announced_files(feed):
    feed.write("a", '{"id": 1, "extra": true}')
    feed.run("source.schema=infer")
    assert feed.rows() == [{"id": 1, "extra": True}]


def test_a_multipart_upload_loads_once(feed):
    where = {"Bucket": feed.bucket, "Key": "in/a"}
    where["UploadId"] = feed.s3.create_multipart_upload(**where)["UploadId"]
    etag = feed.s3.upload_part(**where, PartNumber=1, Body=lines_of([1]))["ETag"]
    parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
    feed.s3.complete_multipart_upload(**where, MultipartUpload=parts)
    feed.with_backfill().run()
    assert (feed.ids(), feed.is_done()) == ([1], True)


def test_a_fifo_queue_is_not_left_waiting_between_its_small_batches(queue_feed):
    feed = queue_feed
    made = feed.sqs.create_queue(QueueName=f"{feed.bucket}.fifo", Attributes={"FifoQueue": "true"})
    for id_ in range(35):
        body = n.direct(**feed.upload_unannounced(str(id_), [id_]))
        names = {"MessageGroupId": "all", "MessageDeduplicationId": str(id_)}
        feed.sqs.send_message(QueueUrl=made["QueueUrl"], MessageBody=body, **names)
    feed.set(f'source.queue {{ URL = "{made["QueueUrl"]}", long_polling_wait_time_seconds = 1 }}')
    with feed.api("processing_time.interval=3600").start() as running:
        wait_for(lambda: running.result.file_count == 35, "four batches")
    assert feed.ids() == list(range(35))
