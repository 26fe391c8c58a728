"""Parses Pub/Sub's messages about objects in GCS. An object's name is not encoded there."""

import json
import re
from contextlib import suppress

from icefeed.clouds.notifications import NotUnderstood, checked_event, parse_records
from icefeed.discovery.queue.queue import Event, Kind, Notification

_KINDS: dict[str, Kind] = {"OBJECT_FINALIZE": "created", "OBJECT_DELETE": "removed"}
_NUMBER = re.compile("[0-9]{1,19}")


def parse_notification(body: str) -> Notification:
    """Parses a body that `PubSub` has made: JSON with the message's `attributes` and `data`."""
    return parse_records([json.loads(body)], _event)


def _event(message: object) -> Event:
    match message:
        case {
            "attributes": {"eventType": name, "bucketId": bucket, "objectId": key} as attributes,
            "data": data,
        }:
            generation = _digits(attributes.get("objectGeneration"))
            details = {"etag": generation, "versionId": generation, "size": _size_in(data)}
            kind = _KINDS.get(name, "other")
            time = attributes.get("eventTime")
            return checked_event("gcs", kind, name, bucket, key, details, time=time)
    raise NotUnderstood("it lacks the attributes eventType, bucketId or objectId of GCS")


def _size_in(data: str) -> int | None:
    """Returns the size that the message's payload gives. The payload may be empty."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if size := _digits(json.loads(data)["size"]):
            return int(size)
    return None


def _digits(text: object) -> str | None:
    """Returns the text if it is a number, as GCS spells its numbers, and otherwise None."""
    return text if isinstance(text, str) and _NUMBER.fullmatch(text) else None
