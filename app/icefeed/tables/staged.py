"""Rows that are written but not yet part of their table."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from icefeed.schema.types import Struct
from icefeed.staging.layout import PartitionField
from icefeed.staging.parquet import DataFile

# An orphan clean-up spares files for a day at the least.
ORPHAN_AGE_SECONDS = 24 * 3600
OLDEST_STAGING_SECONDS = 12 * 3600

Merge = Callable[[str], None]
"""Runs one MERGE on the table of this SQL name, which is also the one that it reads."""


class StaleStaging(Exception):
    """The staged rows may no longer be committed; the message says why."""


@dataclass(frozen=True)
class Shape:
    """A table's definition when staging began. Staged rows fit only as long as it holds."""

    schema: Struct
    partitions: tuple[PartitionField, ...]
    schema_id: int
    spec_id: int
    read_at: float = field(default_factory=time.time, compare=False)

    def check_fresh(self, schema_id: int, spec_id: int) -> None:
        if (schema_id, spec_id) != (self.schema_id, self.spec_id):
            raise StaleStaging("the table's schema or partitioning changed meanwhile")
        if time.time() - self.read_at > OLDEST_STAGING_SECONDS:
            raise StaleStaging("its files are over 12 hours old, so a clean-up may have taken them")


@dataclass(frozen=True)
class StagedFiles:
    shape: Shape
    files: list[DataFile]


@dataclass
class StagedBranch:
    """In Iceberg, what Spark wrote."""

    shape: Shape
    branch: str
    main_snapshot_id: int | None
    """Where `main` stood when the branch was cut."""
    merge: Merge | None = None
    """Set if the branch holds its result, which is right only while `main` stands there."""


@dataclass(frozen=True)
class StagedActions:
    """In Delta, what Spark wrote, and the open transaction that it belongs to."""

    shape: Shape
    transaction: Any
    actions: Any


@dataclass(frozen=True)
class StagedMerge:
    """Delta's MERGE commits by itself, so it is only run when the batch is due."""

    shape: Shape
    merge: Merge


Staged = StagedFiles | StagedBranch | StagedActions | StagedMerge
