"""What each batch hands on to the next, in the ledger's column `job_state`."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter


@dataclass(frozen=True)
class QueueStart:
    """A job that starts on a queue lists nothing, so it notes when that was."""

    micros: int
    had_rows: bool


@dataclass(frozen=True)
class BackfillPosition:
    """How far a backfill has listed."""

    path: str
    modified_after: str | None
    started_micros: int = 0
    """Of the pass under way, or else of the last."""
    after: str | None = None
    is_listing: bool = True
    passes: int = 0


@dataclass(frozen=True)
class Accepted:
    """By how many rows the table differed from the ledger, as after a user's DELETE."""

    batch: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Newest:
    """The delivery that the next is measured against."""

    layout: str
    """Names compare only while the config finds deliveries in the same way."""
    name: str
    rows: int
    micros: int
    """The time that its rows were given."""
    landed_micros: int
    batch: int = 0
    """The one in which it landed, where that was recorded."""


@dataclass(frozen=True)
class Cleared:
    """How far `after_load` has come."""

    action: str = "keep"
    batch: int = 0
    held: tuple[int, ...] = ()
    """Earlier batches, some of whose files had to stay for now."""


@dataclass(frozen=True)
class State:
    """The names are stored; what has its default is left out."""

    newest_modified_micros: int | None = None
    """The time that max_file_age counts back from."""
    existing_until_micros: int | None = None
    """While some of the files that were there at the first start have yet to be recorded."""
    queue_start: QueueStart | None = None
    backfill: BackfillPosition | None = None
    adopting: bool = False
    denied_in_a_row: dict[str, int] = field(default_factory=dict)
    """By bucket."""
    lineage_since_batch: int | None = None
    lineage_column_id: int | None = None
    """Iceberg's id of `_source_file`. A column that was dropped and added again has another."""
    accepted: Accepted = Accepted()
    former_sources: tuple[str, ...] = ()
    newest_merged_micros: int | None = None
    """Of the files that an upsert has merged without keeping an order in their rows."""
    newest_delivery: Newest | None = None
    cleared: Cleared = Cleared()
    cleared_after_seconds: float | None = None
    """How soon any feed clears this one's files, if one does."""
    cleared_before_micros: int | None = None
    """`after_load` may have taken away any part of a delivery that was recorded by this time."""
    archives: tuple[tuple[str, str], ...] = ()
    """Each folder that files have been moved from, with the one that they went to."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """What a later release has added is handed on as it is."""

    def newest_in(self, layout: str) -> Newest | None:
        newest = self.newest_delivery
        return newest if newest and newest.layout == layout else None

    @classmethod
    def decode(cls, text: str) -> "State":
        stored = json.loads(text)
        unknown = {key: stored.pop(key) for key in stored.keys() - cls.__dataclass_fields__}
        return _ADAPTER.validate_python(stored | {"unknown": unknown})

    def encode(self) -> str:
        defaults, own = asdict(State()), asdict(replace(self, unknown={}))
        stored = {key: value for key, value in own.items() if value != defaults[key]}
        return json.dumps(self.unknown | stored, sort_keys=True)


_ADAPTER = TypeAdapter(State)
