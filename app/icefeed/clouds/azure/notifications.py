"""Parses Event Grid's messages about blobs, in its own schema or as CloudEvents."""

import base64
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from icefeed.clouds.notifications import NotUnderstood, checked_event, parse_json, parse_records
from icefeed.discovery.queue.queue import Event, Kind, Notification

_SUBJECT = re.compile(r"/blobServices/default/containers/([^/]+)/blobs/(.+)", re.DOTALL)
_HOST = re.compile(r"https?://([^/]+)/")
_KINDS: dict[str, Kind] = {
    "BlobCreated": "created",
    "BlobRenamed": "created",
    "BlobDeleted": "removed",
}
_APIS_THAT_LEAVE_A_FILE_UNFINISHED = ("CreateFile", "SftpCreate", "SftpWrite")
_HIDDEN = re.compile(r"(^|/)[._]")


def parse_notification(body: str) -> Notification:
    """Parses one event or a list of them, as JSON that may be in base64."""
    text: str | bytes = body
    with suppress(ValueError):  # No JSON object is base64.
        text = base64.b64decode(body.strip(), validate=True)
    try:
        content = parse_json(text)
    except NotUnderstood as problem:
        return Notification(problem=str(problem))
    records = content if isinstance(content, list) and content else [content]
    return parse_records(records, _event)


def _event(record: Any) -> Event:
    """Parses one record, but leaves out its size and ETag, which are wrong after some APIs."""
    match record:
        case {"subject": str(subject), "data": dict(data)}:
            name = str(record.get("eventType") or record.get("type")).rpartition(".")[2]
            host = _HOST.match(str(data.get("destinationUrl") or data.get("url")))
            if host and (place := _SUBJECT.fullmatch(subject)):
                container, key = place.groups()
                if name == "DirectoryRenamed" and not _HIDDEN.search(key):
                    raise NotUnderstood(
                        "a renamed folder does not announce its files; a backfill finds them"
                    )
                is_unfinished = data.get("api") in _APIS_THAT_LEAVE_A_FILE_UNFINISHED
                event = checked_event(
                    "azure",
                    "other" if is_unfinished else _KINDS.get(name, "other"),
                    name,
                    f"{container}@{host[1].replace('.blob.', '.dfs.', 1)}",
                    key,
                    details={},
                    time=record.get("eventTime") or record.get("time"),
                    decoded_key=unquote(key, errors="surrogateescape"),
                )
                return replace(event, may_grow=data.get("blobType") == "AppendBlob")
    raise NotUnderstood("it is not Event Grid's event of a blob, with a subject and data.url")
