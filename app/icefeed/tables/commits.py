"""The commits that have led to a table's present rows."""

from dataclasses import dataclass
from enum import Enum, auto


class Effect(Enum):
    """What a commit did to the table's rows."""

    NONE = auto()
    """It compacted files, or changed only metadata."""
    DELETES = auto()
    """It removed rows, and wrote none."""
    SHRINKS = auto()
    """It wrote fewer rows than it removed, as a DELETE does that rewrites files."""
    WRITES = auto()
    """It added rows, or may have."""


@dataclass(frozen=True)
class Commit:
    """One snapshot of an Iceberg table, or one version of a Delta table."""

    version: int
    """The snapshot's id, or the version's number."""
    millis: int
    effect: Effect
    job: str | None
    batch: int | None
    """`job` and `batch` are None for another writer's commit."""
    is_first: bool
    """Whether the table had no rows before it."""
