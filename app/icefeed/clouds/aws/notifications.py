"""Parses the messages that announce S3 objects. Each shape of message encodes keys its own way."""

from functools import partial
from typing import Any
from urllib.parse import unquote_plus

from icefeed.clouds.notifications import NotUnderstood, checked_event, parse_json, parse_records
from icefeed.discovery.queue.queue import Event, Kind, Notification

_CLOUDTRAIL_TEST = "CloudTrail validation message."
_S3_KINDS: dict[str, Kind] = {"ObjectCreated": "created", "ObjectRemoved": "removed"}
_EVENTBRIDGE_KINDS: dict[str, Kind] = {"Object Created": "created", "Object Deleted": "removed"}
_event = partial(checked_event, "s3")


def parse_notification(body: str) -> Notification:
    """Parses a message of S3, MinIO, EventBridge or CloudTrail, which SNS may have wrapped."""
    try:
        return _parse(body)
    except NotUnderstood as problem:
        return Notification(problem=str(problem))


def _parse(body: str) -> Notification:
    if body.strip() == _CLOUDTRAIL_TEST:
        return Notification(is_test=True)
    content = parse_json(body)
    match content:
        case {"Type": "Notification", "Message": str(inner)}:
            return _parse(inner)
        case {"Type": "SubscriptionConfirmation"}:
            raise NotUnderstood("it asks to confirm an SNS subscription; open its SubscribeURL")
        case {"Event": "s3:TestEvent"}:
            return Notification(is_test=True)
        case {"Records": [_, *_] as records}:
            return parse_records(records, _s3_event)
        case {"source": "aws.s3", "detail-type": str(), "detail": dict()}:
            return Notification([_eventbridge_event(content)])
        case {"s3Bucket": bucket, "s3ObjectKey": [_, *_] as keys}:
            return parse_records(
                keys, lambda key: _event("created", "CloudTrail", bucket, key, details={})
            )
    raise NotUnderstood("it is not a notification of S3, EventBridge, CloudTrail or MinIO")


def _s3_event(record: Any) -> Event:
    """Parses a record of S3's own shape, which MinIO shares. Its key is form-encoded."""
    match record:
        case {
            "eventName": str(name),
            "s3": {"bucket": {"name": bucket}, "object": {"key": str(key)} as details},
        }:
            kind = _S3_KINDS.get(name.removeprefix("s3:").partition(":")[0], "other")
            # Bytes that are not UTF-8 become surrogates, which no key may hold.
            decoded = unquote_plus(key, errors="surrogateescape")
            return _event(kind, name, bucket, decoded, details, time=record.get("eventTime"))
    raise NotUnderstood("it lacks eventName, s3.bucket.name or s3.object.key")


def _eventbridge_event(content: dict[str, Any]) -> Event:
    name = content["detail-type"]
    match content["detail"]:
        case {"bucket": {"name": bucket}, "object": {"key": str(key)} as details}:
            decoded = unquote_plus(key, errors="surrogateescape")
            kind = _EVENTBRIDGE_KINDS.get(name, "other")
            return _event(
                kind, name, bucket, key, details, time=content.get("time"), decoded_key=decoded
            )
    raise NotUnderstood("it lacks detail.bucket.name or detail.object.key")
