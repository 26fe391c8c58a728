"""A job's marker on a table: the number of its last batch there."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from icefeed.errors import IcefeedError

MARKER_PREFIX = "icefeed.marker."
"""Followed by a job's name, it is the key under which a table holds that job's marker."""
CREATED_KEY = "icefeed.created"
"""The property of a table that icefeed has created."""
GENERATION_KEY = "icefeed.generation"
"""The property that holds an id which each rebuild of the destination sets."""
_VERSION = 1


@dataclass(frozen=True)
class Marker:
    """What a table knows of a job's last batch. The names of the fields are stored."""

    batch: int = 0
    void: bool = False
    """Whether the batch was called off, so that its rows can never land."""
    attempt: str = ""
    """A random id, which tells a writer whose reply was lost that the commit was its own."""
    snapshot_id: int | None = None
    """On Iceberg, the commit's snapshot. With its sequence number, it shows a rollback."""
    sequence_number: int = 0

    def encode(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, separators=(",", ":"))


def decode_marker(text: str | None, table: str) -> Marker:
    """Parses a marker's property, or None for a job without one. `table` is named in errors."""
    if text is None:
        return Marker()
    try:
        fields = json.loads(text)
        if fields.pop("version") > _VERSION:
            raise newer_format_error(f"A marker on {table}")
        return Marker(**{name: fields[name] for name in Marker.__dataclass_fields__})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise IcefeedError(
            f"A property {MARKER_PREFIX}* of {table} was edited and cannot be read. Restore it "
            "from the table's previous metadata file."
        ) from error


def generation_suffix(properties: Mapping[str, str]) -> str:
    """Returns the ending of the names of what is kept beside a table since its last rebuild.

    The rebuild's own commit sets it, so what was kept for the old rows stops counting with them.
    """
    return f"_{properties[GENERATION_KEY]}" if GENERATION_KEY in properties else ""


def newer_format_error(what: str) -> IcefeedError:
    """Returns the error for something that is stored in a format which is too new."""
    return IcefeedError(
        f"{what} was written by a newer icefeed, in a format that this version does not know. "
        "Upgrade icefeed; nothing was changed."
    )
