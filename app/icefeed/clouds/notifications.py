"""What the clouds' parsers of notifications share.

Whoever may write to a queue may write anything, so every part of a message is checked.
"""

import json
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from icefeed.discovery.queue.queue import Event, Kind, Notification
from icefeed.schema.times import datetime_to_micros

_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
# The host gets the job's credentials, so it must be Azure's own.
_CONTAINER = re.compile(
    r"\$?[a-z0-9-]{1,63}@[a-z0-9]{3,24}(\.z\d+)?\.dfs\."
    r"(core\.(windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|storage\.azure\.net)"
)
_KEY = re.compile("[^\0\ud800-\udfff]+")
_TOKEN = re.compile(r"[!#-~]{1,1024}")
_LONGEST_KEY = 1024


class NotUnderstood(Exception):
    """A message, or a record in it, is no notification that we know. The text says why."""


def parse_json(body: str | bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise NotUnderstood("it is not JSON") from error


def parse_records(records: Iterable[Any], parse: Callable[[Any], Event]) -> Notification:
    """Returns the events of the records that are understood, and the first problem of the rest."""
    notification = Notification()
    for number, record in enumerate(records, start=1):
        try:
            notification.events.append(parse(record))
        except NotUnderstood as problem:
            notification.problem = notification.problem or f"record {number}: {problem}"
    return notification


def checked_event(
    cloud: str,
    kind: Kind,
    name: str,
    bucket: Any,
    key: Any,
    details: dict[str, Any],
    *,
    time: Any = None,
    decoded_key: str | None = None,
) -> Event:
    """Builds an event from a message's untrusted parts, or raises NotUnderstood.

    The bucket and key must be valid. Any of the `details` (size, ETag, version) that makes no sense
    is left out, so that the object itself is asked instead.
    """
    is_azure = cloud == "azure"
    bucket_pattern = _CONTAINER if is_azure else _BUCKET
    if not (isinstance(bucket, str) and bucket_pattern.fullmatch(bucket)):
        raise NotUnderstood("its bucket's name cannot be one")
    is_text = isinstance(key, str) and _KEY.fullmatch(key)
    if not is_text or len(key if is_azure else key.encode()) > _LONGEST_KEY:
        raise NotUnderstood("its key is not 1 to 1,024 bytes of UTF-8 text")
    if decoded_key == key or not _KEY.fullmatch(decoded_key or ""):
        decoded_key = None
    size = details.get("size")
    return Event(
        kind,
        name,
        bucket,
        key,
        size=size if type(size) is int and 0 <= size < 2**63 else None,
        etag=_token(details.get("eTag") or details.get("etag")),
        version_id=_token(details.get("versionId") or details.get("version-id")),
        micros=_micros(time),
        decoded_key=decoded_key,
        cloud=cloud,
    )


def _token(value: Any) -> str | None:
    """Returns an ETag or version id without its quotes, or None if it cannot be one."""
    bare = value.strip('"') if isinstance(value, str) else ""
    return bare if _TOKEN.fullmatch(bare) and bare != "null" else None


def _micros(time: Any) -> int | None:
    try:
        moment = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        return None
    return datetime_to_micros(moment.replace(tzinfo=moment.tzinfo or UTC))
