"""What a message of Pub/Sub says about an object in GCS. Its name is not encoded."""

import json
import re
from contextlib import suppress

from icefeed.clouds.notifications import NotUnderstood, checked_event, each
from icefeed.discovery.queue.queue import Event, Kind, Notification

_KINDS: dict[str, Kind] = {"OBJECT_FINALIZE": "created", "OBJECT_DELETE": "removed"}
_NUMBER = re.compile("[0-9]{1,19}")


def parse_notification(body: str) -> Notification:
    """`body` holds the message's `attributes` and its `data`."""
    return each([json.loads(body)], _event)


def _event(message: object) -> Event:
    match message:
        case {
            "attributes": {"eventType": name, "bucketId": bucket, "objectId": key} as attributes,
            "data": data,
        }:
            generation, size = _number(attributes.get("objectGeneration")), None
            with suppress(ValueError, LookupError, TypeError, RecursionError):  # It may be empty.
                size = _number(json.loads(data)["size"])
            details = {"etag": generation, "versionId": generation, "size": size and int(size)}
            kind, time = _KINDS.get(name, "other"), attributes.get("eventTime")
            return checked_event("gcs", kind, name, bucket, key, details, time)
    raise NotUnderstood("it lacks the attributes eventType, bucketId or objectId of GCS")


def _number(text: object) -> str | None:
    return text if isinstance(text, str) and _NUMBER.fullmatch(text) else None
