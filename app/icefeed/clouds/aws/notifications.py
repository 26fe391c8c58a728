"""What the body of a queue message says about S3 objects. Each shape encodes keys its own way."""

import json
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote_plus

from icefeed.discovery.queue import Event, Kind, Notification
from icefeed.schema.text import EPOCH

_CLOUDTRAIL_TEST = "CloudTrail validation message."
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_KEY = re.compile("[^\0\ud800-\udfff]+")
_TOKEN = re.compile(r"[!#-~]{1,1024}")
_LONGEST_KEY_BYTES = 1024
_EVENTBRIDGE_KINDS: dict[str, Kind] = {"Object Created": "created", "Object Deleted": "removed"}


class _NotUnderstood(Exception):
    pass


def parse_notification(body: str) -> Notification:
    try:
        return _parse(body)
    except _NotUnderstood as problem:
        return Notification(problem=str(problem))


def _parse(body: str) -> Notification:
    if body.strip() == _CLOUDTRAIL_TEST:
        return Notification(is_test=True)
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _NotUnderstood("it is not JSON") from error
    match content:
        case {"Type": "Notification", "Message": str(inner)}:
            return _parse(inner)
        case {"Type": "SubscriptionConfirmation"}:
            raise _NotUnderstood("it asks to confirm an SNS subscription; open its SubscribeURL")
        case {"Event": "s3:TestEvent"}:
            return Notification(is_test=True)
        case {"Records": [_, *_] as records}:
            return _each(records, _record)
        case {"source": "aws.s3", "detail-type": str(), "detail": dict()}:
            return Notification([_eventbridge(content)])
        case {"s3Bucket": bucket, "s3ObjectKey": [_, *_] as keys}:
            return _each(keys, lambda key: _event("created", "CloudTrail", bucket, key, {}))
    raise _NotUnderstood("it is not a notification of S3, EventBridge, CloudTrail or MinIO")


def _each(records: Iterable[Any], read: Callable[[Any], Event]) -> Notification:
    notification = Notification()
    for number, record in enumerate(records, start=1):
        try:
            notification.events.append(read(record))
        except _NotUnderstood as problem:
            notification.problem = notification.problem or f"record {number}: {problem}"
    return notification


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
    raise _NotUnderstood("it lacks eventName, s3.bucket.name or s3.object.key")


def _eventbridge(content: dict[str, Any]) -> Event:
    name = content["detail-type"]
    match content["detail"]:
        case {"bucket": {"name": bucket}, "object": {"key": str(key)} as details}:
            decoded = unquote_plus(key, errors="surrogateescape")
            other = decoded if decoded != key and _KEY.fullmatch(decoded) else None
            kind = _EVENTBRIDGE_KINDS.get(name, "other")
            return _event(kind, name, bucket, key, details, content.get("time"), other)
    raise _NotUnderstood("it lacks detail.bucket.name or detail.object.key")


def _event(
    kind: Kind,
    name: str,
    bucket: Any,
    key: Any,
    details: dict[str, Any],
    time: Any = None,
    decoded_key: str | None = None,
) -> Event:
    """A detail that makes no sense is left out, and the object itself is asked instead."""
    if not (isinstance(bucket, str) and _BUCKET.fullmatch(bucket)):
        raise _NotUnderstood("its bucket's name cannot be one")
    if not (isinstance(key, str) and _KEY.fullmatch(key)) or len(key.encode()) > _LONGEST_KEY_BYTES:
        raise _NotUnderstood("its key is not 1 to 1,024 bytes of UTF-8 text")
    size = details.get("size")
    return Event(
        kind,
        name,
        bucket,
        key,
        size if type(size) is int and 0 <= size < 2**63 else None,
        _token(details.get("eTag") or details.get("etag")),
        _token(details.get("versionId") or details.get("version-id")),
        _micros(time),
        decoded_key,
    )


def _token(value: Any) -> str | None:
    bare = value.strip('"') if isinstance(value, str) else ""
    return bare if _TOKEN.fullmatch(bare) and bare != "null" else None


def _micros(time: Any) -> int | None:
    try:
        moment = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
