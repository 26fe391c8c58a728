"""What each batch hands on to the next, in the ledger's column `job_state`."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter


@dataclass(frozen=True)
class QueueStart:
    """When a job first started on a queue. It lists nothing then, so only time tells old files."""

    micros: int
    had_rows: bool
    """Whether the table had rows by then, which may have come from the older files."""


@dataclass(frozen=True)
class BackfillPosition:
    """How far a backfill has listed."""

    path: str
    modified_after: str | None
    started_micros: int = 0
    """When the pass that is under way began, or else the last one."""
    after: str | None = None
    """The URL after which the listing goes on."""
    is_listing: bool = True
    """Whether a pass is under way."""
    passes: int = 0
    """How many passes have ended."""


@dataclass(frozen=True)
class AcceptedDifference:
    """The difference in rows between table and ledger that `verify --accept` took as right.

    A user's DELETE causes one. `batch` was the job's last batch at that time.
    """

    batch: int = 0
    rows: int = 0


@dataclass(frozen=True)
class NewestDelivery:
    """The newest delivery that has landed, against which the next one is measured."""

    layout: str
    """How the config found deliveries. Names compare only while that stays the same."""
    name: str
    rows: int
    micros: int
    """The time that its rows were given."""
    landed_micros: int
    batch: int = 0
    """The batch in which it landed, where that was recorded."""


@dataclass(frozen=True)
class ClearingPosition:
    """The batch up to which `after_load` has done this action to the source files."""

    action: str = "keep"
    batch: int = 0
    held: tuple[int, ...] = ()
    """Earlier batches, some of whose files had to stay for now."""


@dataclass(frozen=True)
class SettledRollback:
    """A rollback that removed the batches after `surviving`, and the `batch` that settled it."""

    surviving: int
    batch: int


@dataclass(frozen=True)
class State:
    """What a job remembers from batch to batch, besides its files.

    It is stored as JSON under the fields' names, without the fields that have their default.
    """

    newest_modified_micros: int | None = None
    """The time that max_file_age counts back from."""
    existing_until_micros: int | None = None
    """The time of the newest file that was there at the first start, until all are recorded."""
    queue_start: QueueStart | None = None
    backfill: BackfillPosition | None = None
    adopting: bool = False
    """Whether `icefeed adopt` has yet to record its last file."""
    denied_in_a_row: dict[str, int] = field(default_factory=dict)
    """For each bucket, how many files were denied since one has loaded."""
    lineage_since_batch: int | None = None
    """The batch from which on every row names its file."""
    lineage_column_id: int | None = None
    """Iceberg's id of `_source_file`. A column that was dropped and added again has another."""
    accepted: AcceptedDifference = AcceptedDifference()
    former_sources: tuple[str, ...] = ()
    """The paths or queues that the job has loaded from before."""
    newest_merged_micros: int | None = None
    """The time of the newest file that an upsert merged without keeping an order in its rows."""
    newest_delivery: NewestDelivery | None = None
    cleared: ClearingPosition = ClearingPosition()
    cleared_after_seconds: float | None = None
    """How soon any feed clears this one's files, if one does."""
    cleared_before_micros: int | None = None
    """`after_load` may have taken away any part of a delivery that was recorded by this time."""
    archives: tuple[tuple[str, str], ...] = ()
    """Each folder that files have been moved from, with the one that they went to."""
    full_load_starts: dict[str, int] = field(default_factory=dict)
    """For a folder with a full load of DMS, the time before which files are of an earlier run."""
    rollback: SettledRollback | None = None
    """The last rollback that was reloaded or accepted."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """The keys that a later release has added, which are handed on as they are."""

    def newest_in(self, layout: str) -> NewestDelivery | None:
        """Returns the newest delivery, unless the config found deliveries in another way then."""
        newest = self.newest_delivery
        return newest if newest and newest.layout == layout else None

    @classmethod
    def decode(cls, text: str) -> "State":
        stored = json.loads(text)
        unknown = {key: stored.pop(key) for key in stored.keys() - cls.__dataclass_fields__}
        return _ADAPTER.validate_python(stored | {"unknown": unknown})

    def encode(self) -> str:
        defaults = asdict(State())
        known = asdict(replace(self, unknown={}))
        stored = {key: value for key, value in known.items() if value != defaults[key]}
        return json.dumps(self.unknown | stored, sort_keys=True)


_ADAPTER = TypeAdapter(State)
