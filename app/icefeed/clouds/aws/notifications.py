"""What the body of a queue message says about S3 objects. Each shape encodes keys its own way."""

from functools import partial
from typing import Any
from urllib.parse import unquote_plus

from icefeed.clouds.notifications import NotUnderstood, checked_event, content_of, each
from icefeed.discovery.queue.queue import Event, Kind, Notification

_CLOUDTRAIL_TEST = "CloudTrail validation message."
_EVENTBRIDGE_KINDS: dict[str, Kind] = {"Object Created": "created", "Object Deleted": "removed"}
_event = partial(checked_event, "s3")


def parse_notification(body: str) -> Notification:
    try:
        return _parse(body)
    except NotUnderstood as problem:
        return Notification(problem=str(problem))


def _parse(body: str) -> Notification:
    if body.strip() == _CLOUDTRAIL_TEST:
        return Notification(is_test=True)
    match content := content_of(body):
        case {"Type": "Notification", "Message": str(inner)}:
            return _parse(inner)
        case {"Type": "SubscriptionConfirmation"}:
            raise NotUnderstood("it asks to confirm an SNS subscription; open its SubscribeURL")
        case {"Event": "s3:TestEvent"}:
            return Notification(is_test=True)
        case {"Records": [_, *_] as records}:
            return each(records, _record)
        case {"source": "aws.s3", "detail-type": str(), "detail": dict()}:
            return Notification([_eventbridge(content)])
        case {"s3Bucket": bucket, "s3ObjectKey": [_, *_] as keys}:
            return each(keys, lambda key: _event("created", "CloudTrail", bucket, key, {}))
    raise NotUnderstood("it is not a notification of S3, EventBridge, CloudTrail or MinIO")


def _record(record: Any) -> Event:
    """S3's own shape, and MinIO's. The key is form-encoded."""
    match record:
        case {
            "eventName": str(name),
            "s3": {"bucket": {"name": bucket}, "object": {"key": str(key)} as details},
        }:
            kinds: dict[str, Kind] = {"ObjectCreated": "created", "ObjectRemoved": "removed"}
            kind = kinds.get(name.removeprefix("s3:").partition(":")[0], "other")
            # Bytes that are not UTF-8 become surrogates, which no key may hold.
            decoded = unquote_plus(key, errors="surrogateescape")
            return _event(kind, name, bucket, decoded, details, record.get("eventTime"))
    raise NotUnderstood("it lacks eventName, s3.bucket.name or s3.object.key")


def _eventbridge(content: dict[str, Any]) -> Event:
    name = content["detail-type"]
    match content["detail"]:
        case {"bucket": {"name": bucket}, "object": {"key": str(key)} as details}:
            decoded = unquote_plus(key, errors="surrogateescape")
            kind = _EVENTBRIDGE_KINDS.get(name, "other")
            return _event(kind, name, bucket, key, details, content.get("time"), decoded)
    raise NotUnderstood("it lacks detail.bucket.name or detail.object.key")
