"""What S3, and stores like it, do that moto does not."""

import pytest
from botocore.client import BaseClient
from botocore.retries.standard import ExponentialBackoff

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.stores import store_for
from icefeed.errors import FileDeleted, FileDenied, TransientError
from icefeed.worker import tasks
from tests.support.feed import lines_of


@pytest.fixture
def put(feed, gateway, s3, bucket):
    feed.set(f'source.file.path = "s3://{bucket}/in"', f'aws.endpoint = "{gateway.endpoint}"')
    return lambda name, ids, **more: s3.put_object(
        Bucket=bucket, Key=f"in/{name}", Body=lines_of(ids), **more
    )


@pytest.fixture
def store(gateway):
    return store_for("s3://", AwsAccess(gateway.endpoint))


def gets(gateway):
    """Returns the requests that have read an object, which leaves out listings."""
    return [r for r in gateway.requests if r.method == "GET" and "?" not in r.path]


@pytest.mark.parametrize(("attempts", "refusals"), [(None, 7), ("12", 11)])
def test_throttling_costs_only_its_own_request(
    put, store, bucket, gateway, monkeypatch, attempts, refusals
):
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    if attempts:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", attempts)
    put("a", [1])
    gateway.refuse = lambda _: len(gateway.requests) <= refusals and "SlowDown"
    assert store.read(f"s3://{bucket}/in/a") == lines_of([1]).encode()


def test_a_body_that_is_cut_off_is_resumed(feed, put, gateway, caplog):
    put("a", range(3000))

    def cut(request, headers, body):
        if request in gets(gateway)[:2]:
            return headers | {"Content-Length": len(body), "Connection": "close"}, body[:9000]
        return headers, body

    gateway.tamper = cut
    feed.run()
    assert (feed.ids(), "Trying again" in caplog.text) == (list(range(3000)), False)


def test_a_whole_objects_checksum_is_held_against_the_whole_and_never_a_range(
    put, store, bucket, gateway
):
    put("a", [1, 2])
    gateway.tamper = lambda _, headers, body: (headers | {"x-amz-checksum-crc32": "AAAAAA=="}, body)
    assert store.read(f"s3://{bucket}/in/a", 10) == b'{"id": 2}\n'
    with pytest.raises(TransientError, match="checksum"):
        store.read(f"s3://{bucket}/in/a")


S3A = "spark.hadoop.fs.s3a"


@pytest.mark.parametrize("line", ["aws.requester_pays=true", f"{S3A}.requester.pays.enabled=true"])
def test_a_requester_can_pay(feed, put, gateway, line):
    put("a", [1])
    gateway.refuse = lambda r: r.headers["x-amz-request-payer"] != "requester" and "AccessDenied"
    (problem,) = feed.api().check(connect=True)
    assert "aws.requester_pays" in problem.message
    feed.run(line)
    assert feed.ids() == [1]


@pytest.mark.parametrize(
    "line",
    [
        "aws.anonymous=true",
        f"{S3A}.aws.credentials.provider=org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider",
    ],
)
def test_a_public_bucket_needs_no_keys(feed, put, gateway, line):
    put("a", [1], ACL="public-read")
    feed.run(line)
    assert (feed.ids(), {request.key_id for request in gateway.requests}) == ([1], {None})


def test_sparks_assumed_role_reads_the_source(feed, put, gateway):
    put("a", [1])
    provider = "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider"
    role = "arn:aws:iam::123456789012:role/reader"
    feed.run(f"{S3A}.aws.credentials.provider={provider}", f"{S3A}.assumed.role.arn={role}")
    assert (feed.ids(), {request.key_id[:4] for request in gets(gateway)}) == ([1], {"ASIA"})


@pytest.mark.parametrize("split_bytes", [2**30, 3000])
def test_the_same_bytes_under_another_etag_are_not_new(
    feed, put, s3, bucket, gateway, monkeypatch, split_bytes
):
    monkeypatch.setattr(tasks, "SPLIT_BYTES", split_bytes)
    feed.set("source.file.on_overwrite = append")
    put("a", range(1000, 2000))
    feed.run()
    assert len(gets(gateway)) == 1 or split_bytes == 3000
    where = {"Bucket": bucket, "Key": "in/a"}
    where["UploadId"] = s3.create_multipart_upload(**where)["UploadId"]
    tag = s3.upload_part(**where, PartNumber=1, Body=lines_of(range(1000, 2000)))["ETag"]
    s3.complete_multipart_upload(
        **where, MultipartUpload={"Parts": [{"ETag": tag, "PartNumber": 1}]}
    )
    feed.run()
    put("a", range(2000, 3000))
    feed.run()
    assert feed.ids() == list(range(1000, 3000))
    assert feed.ledger("reason") == [(None,), ("unchanged",), (None,)]


def test_a_directory_bucket_is_only_asked_for_whole_folders(
    gateway, store, monkeypatch, s3, bucket
):
    # The SDK would ask for a session, which moto lacks.
    monkeypatch.setattr("icefeed.clouds.aws.s3.is_directory_bucket", bucket.__eq__)
    s3.put_object(Bucket=bucket, Key="one.csv", Body="id")
    gateway.refuse = lambda r: "prefix=" in r.path and "%2F&" not in r.path and "InvalidRequest"
    assert list(store.list(f"s3://{bucket}/empty", bool)) == []
    assert [file.name for file in store.list(f"s3://{bucket}/one.csv", bool)] == ["one.csv"]


def test_a_deleted_object_that_looks_denied_is_gone(put, store, s3, bucket, gateway):
    put("a", [1])
    put("ab", [1])
    file = store.describe(f"s3://{bucket}/in/a")
    gateway.refuse = lambda request: request.path.endswith("/a") and "AccessDenied"
    with pytest.raises(FileDenied), store.open(file):
        pass
    s3.delete_object(Bucket=bucket, Key="in/a")
    with pytest.raises(FileDeleted), store.open(file):
        pass


def test_an_archived_object_loads_once_it_is_restored(feed, put, s3, bucket):
    put("a", [1], StorageClass="GLACIER")
    feed.run()
    assert feed.ledger("error") == [
        ("the object is archived; restore it, then run `icefeed retry`",)
    ]
    s3.restore_object(Bucket=bucket, Key="in/a", RestoreRequest={"Days": 1})
    feed.retry()
    assert feed.ids() == [1]


def test_an_access_point_is_read_by_its_arn(feed, monkeypatch):
    point = "arn:aws:s3:us-east-1:123456789012:accesspoint/lake"
    asked = []

    def note_call(_client, _operation, arguments):
        asked.append(arguments)
        return {}

    # The SDK would put its name before the endpoint's host, where nothing listens.
    monkeypatch.setattr(BaseClient, "_make_api_call", note_call)
    assert feed.run(f'source.file.path="s3://{point}/in/*.json"').file_count == 0
    assert ({sent["Bucket"] for sent in asked}, asked[0]["Prefix"]) == ({point}, "in/")
