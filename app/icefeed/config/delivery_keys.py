"""The defaults and rules that come with deliveries. They work on the raw tree."""

from collections.abc import Iterator
from typing import Any

from icefeed.config import values
from icefeed.config.destination_keys import is_on, word
from icefeed.errors import Problem

_OF_SINGLE_FILES = (
    "max_file_age",
    "filename_only",
    "latest_first",
    "ordered_by_name",
    "on_overwrite",
)


def set_up_deliveries(source: dict[str, Any], destination: dict[str, Any]) -> Iterator[Problem]:
    """Yields the mistakes."""
    delivery, file, mode = source.get("delivery", {}), source.get("file"), word(destination, "mode")
    if not (isinstance(delivery, dict) and isinstance(file, dict)):
        return  # Their own validation reports it.
    has_folders = bool(delivery.keys() & {"folder", "manifest"})
    takes_snapshots = mode == "replace" or is_on(destination, "delete_missing")
    if delivery.keys() >= {"complete_when", "manifest"}:
        yield Problem(
            "source.delivery.complete_when", "does not go with a manifest. Remove either."
        )
    if not has_folders and (
        mode == "replace_delivery"
        or "complete_when" in delivery
        or (delivery and not takes_snapshots)
    ):
        yield Problem(
            "source.delivery.folder", 'is missing. Set it to a glob such as "dt=*", or to ".".'
        )
    if not (has_folders or takes_snapshots):
        return
    if isinstance(queue := source.get("queue"), dict):
        if "path" not in file:
            yield Problem(
                "source.file.path", "must be the deliveries' folder, on the queue's cloud."
            )
        queue.pop("backfill", None)  # The listing finds what it would.
        include = values.listed(queue.get("include", []))
        if any(str(one).rstrip("/") != str(file.get("path")).rstrip("/") for one in include):
            yield Problem(
                "source.queue.include", "does not go with deliveries. Name only source.file.path."
            )
    if mode == "replace_delivery":
        destination.setdefault("lineage", "true")
        if not is_on(destination, "lineage"):
            yield Problem(
                "destination.lineage", "must be on, since replace_delivery finds its rows by it."
            )
    for key in _OF_SINGLE_FILES:
        is_allowed = (
            key == "on_overwrite" and word(file, key) != "replace" and mode in ("", "append")
        )
        if key in file and not is_allowed:
            yield Problem(
                f"source.file.{key}", "does not go with deliveries in this mode. Remove it."
            )
    # What a delivery that is written again does is the mode's to say.
    if mode not in ("", "append"):
        file["on_overwrite"] = "append"
