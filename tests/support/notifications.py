"""Bodies of queue messages, in each shape that is sent."""

import json
from urllib.parse import quote_plus


def record(key, bucket="b", name="ObjectCreated:Put", time=None, safe="/", **details):
    details = {"size": 1, "eTag": "e"} | details
    given = {name: value for name, value in details.items() if value is not None}
    return {
        "eventSource": "aws:s3",
        "eventName": name,
        "eventTime": time,
        "s3": {"bucket": {"name": bucket}, "object": {"key": quote_plus(key, safe=safe), **given}},
    }


def records(*some):
    return json.dumps({"Records": some})


def direct(key, bucket="b", **details):
    return records(record(key, bucket, **details))


def as_s3_sends(key):
    """With all the fields that say nothing about the object, which take time to parse."""
    one = record(key, time="2026-01-05T10:00:00.000Z", size=2000, eTag="e" * 32, sequencer="0" * 18)
    one["s3"] |= {"s3SchemaVersion": "1.0", "configurationId": "icefeed-0123456789ab"}
    one["s3"]["bucket"] |= {"ownerIdentity": {"principalId": "A" * 14}, "arn": "arn:aws:s3:::b"}
    one |= {
        "eventVersion": "2.1",
        "awsRegion": "us-east-1",
        "userIdentity": {"principalId": "AWS:" + "A" * 21},
        "requestParameters": {"sourceIPAddress": "127.0.0.1"},
        "responseElements": {"x-amz-request-id": "R" * 16, "x-amz-id-2": "i" * 76},
    }
    return records(one)


def sns(body):
    return json.dumps({"Type": "Notification", "MessageId": "1", "Message": body})


def minio(key, bucket="b", **details):
    name = "s3:ObjectCreated:Put"
    one = record(key, bucket, name, safe="", **details) | {"eventSource": "minio:s3"}
    return json.dumps({"EventName": name, "Key": f"{bucket}/{key}", "Records": [one]})


def eventbridge(key, bucket="b", size=1, eTag="e"):
    detail = {"bucket": {"name": bucket}, "object": {"key": key, "size": size, "etag": eTag}}
    return json.dumps({"source": "aws.s3", "detail-type": "Object Created", "detail": detail})


def cloudtrail(*keys, bucket="b"):
    return json.dumps({"s3Bucket": bucket, "s3ObjectKey": keys})


TEST_EVENT = json.dumps({"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "b"})
