"""Which endpoint, region and credentials reach the queue and the bucket."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.s3 import S3Store
from icefeed.clouds.aws.source import bucket_access, queue_access
from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, TransientError
from tests.support.gateway import HANG_UP

ROLE = "arn:aws:iam::222222222222:role/reader"
AT_AWS = "https://sqs.eu-central-1.amazonaws.com/1/q"


@pytest.fixture
def _no_endpoint(monkeypatch):
    """Unsets the SDK's endpoint, for tests that only work out addresses and make no client."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")


def settings(url, aws=None, **queue):
    source = {"file": {"format": "csv"}, "schema": "infer", "queue": {"URL": url, **queue}}
    return Settings.model_validate(
        {"source": source, "destination": {"table": "t"}, "aws": aws or {}}
    )


@pytest.mark.usefixtures("_no_endpoint")
@pytest.mark.parametrize(
    ("host", "region", "is_own_endpoint"),
    [
        ("sqs.eu-central-1.amazonaws.com", "eu-central-1", False),
        ("sqs.us-gov-west-1.amazonaws.com", "us-gov-west-1", False),
        ("sqs.cn-north-1.amazonaws.com.cn", "cn-north-1", False),
        ("sqs-fips.us-east-2.amazonaws.com", "us-east-2", True),
        ("sqs.ap-south-1.api.aws", "ap-south-1", True),
        ("sqs.cn-north-1.api.amazonwebservices.com.cn", "cn-north-1", True),
        ("sqs.eusc-de-east-1.amazonaws.eu", "eusc-de-east-1", False),
        ("sqs.us-iso-east-1.c2s.ic.gov", "us-iso-east-1", False),
        ("eu-west-1.queue.amazonaws.com", "eu-west-1", False),
        ("cn-north-1.queue.amazonaws.com.cn", "cn-north-1", False),
        ("queue.amazonaws.com", "us-east-1", False),
        ("vpce-0a1b-c2d3.sqs.us-west-2.vpce.amazonaws.com", "us-west-2", True),
        ("vpce-0a1b-us-west-2a.sqs.us-west-2.vpce.amazonaws.com", "us-west-2", True),
        ("127.0.0.1:5000", None, True),
    ],
)
def test_the_region_is_read_from_each_form_of_url(host, region, is_own_endpoint):
    config = settings(f"https://{host}/123456789012/orders")
    access = queue_access(config, {}, "")
    assert (access.region, bucket_access(config, {}, "").region) == (region, region)
    assert access.endpoint == (f"https://{host}" if is_own_endpoint else None)


def test_an_endpoint_that_stands_in_for_aws_wins_over_a_url_at_aws_only():
    local = {"endpoint": "http://127.0.0.1:1"}
    assert queue_access(settings(AT_AWS, local), {}, "").endpoint == local["endpoint"]
    own = settings("http://127.0.0.1:2/1/q", local)
    assert queue_access(own, {}, "").endpoint == "http://127.0.0.1:2"
    vpc = settings("https://vpce-1.sqs.us-west-2.vpce.amazonaws.com/1/q")
    assert queue_access(vpc, {}, "").endpoint is None  # So the SDK takes AWS_ENDPOINT_URL.


def test_the_queues_own_keys_win():
    aws = {"region": "us-west-1", "role_arn": ROLE, "external_id": "shared"}
    config = settings(AT_AWS, aws, region="eu-west-3", role_arn=f"{ROLE}2")
    access = queue_access(config, {}, "")
    assert (access.region, access.role_arn, access.external_id) == (
        "eu-west-3",
        f"{ROLE}2",
        "shared",
    )
    assert bucket_access(config, {}, "").role_arn == ROLE
    assert "shared" not in repr((access, config))


@pytest.mark.usefixtures("_no_endpoint")
def test_sparks_keys_serve_the_queue_unless_they_are_another_vendors():
    conf = {"spark.hadoop.fs.s3a.access.key": "id"}
    assert queue_access(settings(AT_AWS), conf, "").access_key == "id"
    conf["spark.hadoop.fs.s3a.endpoint"] = "minio:9000"
    assert queue_access(settings(AT_AWS), conf, "") == AwsAccess(region="eu-central-1")


def test_a_role_is_assumed_again_when_its_keys_run_out(gateway, bucket):
    soon = (datetime.now(UTC) + timedelta(minutes=2)).strftime("%Y-%m-%dT%H:%M:%SZ").encode()
    store = S3Store(AwsAccess(gateway.endpoint, role_arn=ROLE, external_id="agreed"))
    gateway.edit = lambda _, body: re.sub(rb"(?<=<Expiration>)[^<]+", soon, body)
    for _ in range(3):
        list(store.list(f"s3://{bucket}/", bool))
        gateway.edit = lambda _, body: body
    first, second, third = (r.key_id for r in gateway.requests if r.service == "s3")
    assert first != second == third != "testing"
    assert all(b"ExternalId=agreed" in r.body for r in gateway.requests if r.service == "sts")


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [("AccessDenied", IcefeedError, "Grant sts:AssumeRole"), (HANG_UP, TransientError, "assume")],
)
def test_trouble_with_the_role_is_not_blamed_on_a_file(gateway, code, kind, message):
    gateway.refuse = lambda request: request.service == "sts" and code
    store = S3Store(AwsAccess(gateway.endpoint, role_arn=ROLE))
    with pytest.raises(IcefeedError, match=message) as raised:
        store.describe("s3://b/k")
    assert type(raised.value) is kind


def test_a_pods_web_identity_is_used(gateway, bucket, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("a-service-account-token")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.endpoint)
    assert list(S3Store(AwsAccess(gateway.endpoint)).list(f"s3://{bucket}/", bool)) == []
    exchange, listing = gateway.requests
    assert b"a-service-account-token" in exchange.body
    assert listing.key_id.startswith("ASIA")
