"""Rules that span the keys of the source. They work on the raw tree, before it is validated."""

import re
from collections.abc import Iterator
from typing import Any

from icefeed.config import values
from icefeed.config.queue_url import parse_queue_url
from icefeed.config.scanner import KeyPath
from icefeed.config.schemes import cloud_of
from icefeed.errors import Problem
from icefeed.logs import hide_secrets
from icefeed.schema.types import Struct, walk

_OTHER_SPELLINGS = {"url": "URL", "log_polling_wait_time_seconds": "long_polling_wait_time_seconds"}
_PLACEHOLDER = re.compile(r"(?<!\\)\{[\w-]+\}|<[\w-]+>")


def tidy_for_queue(source: dict[str, Any], unset_variables: dict[KeyPath, str]) -> None:
    """Settle the queue's spellings, and drop the keys that a queue makes idle."""
    queue, file = _section(source, "queue"), _section(source, "file")
    if queue:  # Of two spellings the later wins, as of any key.
        source["queue"] = {_OTHER_SPELLINGS.get(key, key): value for key, value in queue.items()}
    for other, key in _OTHER_SPELLINGS.items():
        if variable := unset_variables.pop(("source", "queue", other), None):
            unset_variables["source", "queue", key] = variable
    for key in ("path", "header", "latest_first"):
        was_unset = unset_variables.pop(("source", "file", key), None)
        if was_unset or key != "path" or not is_announced(file.get(key), queue):
            file.pop(key, None)


def missing_source(source: dict[str, Any]) -> Iterator[Problem]:
    queue, file = source.get("queue"), source.get("file", {})
    if isinstance(queue, dict) and "URL" not in queue:
        yield (
            Problem(
                "source.queue.URL",
                "is missing. Add the queue's URL (`icefeed aws setup` makes one), "
                "or remove source.queue to list source.file.path instead.",
            )
        )
    if queue is None and isinstance(file, dict) and "path" not in file:
        yield (
            Problem(
                "source.file.path",
                'is missing. Set it to a folder, or "s3://bucket/prefix/"; or add source.queue.',
            )
        )


def envelope_problems(source: dict[str, Any]) -> Iterator[Problem]:
    """Once the fields are parsed."""
    file = _section(source, "file")
    has_path = "records_path" in _section(file, "json") or "row_tag" in _section(file, "xml")
    for key in ("schema", "fields"):
        for path in walk(fields) if isinstance(fields := source.get(key), Struct) else ():
            is_outer = any(one.startswith("$.") for one in path[-1].sources)
            if is_outer and (len(path) > 1 or not has_path):
                yield (
                    Problem(
                        f"source.{key}[{path[0].name}].from",
                        "`$.` fills a top-level field from the "
                        "object around source.file.json.records_path, or from the root of XML. Set "
                        "that or source.file.xml.row_tag, or remove `$.`.",
                    )
                )


def role_problems(raw: dict[str, Any]) -> Iterator[Problem]:
    aws, queue = _section(raw, "aws"), _section(_section(raw, "source"), "queue")
    for name, section in {"aws": aws, "source.queue": queue}.items():
        if isinstance(external_id := section.get("external_id"), str):
            hide_secrets({"external_id": external_id})
            if "role_arn" not in aws | queue:
                yield Problem(
                    f"{name}.external_id", f"has no role to go with. Add {name}.role_arn."
                )


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def is_announced(path: Any, queue: dict[str, Any]) -> bool:
    """Whether this queue may tell of the files there."""
    url = queue.get("URL") or queue.get("url")
    try:
        cloud = cloud_of(values.object_path(path)) or ""
        fits = not url or parse_queue_url(values.name(url)).is_for(cloud)
    except ValueError:
        return False
    return fits and not _PLACEHOLDER.search(path)
