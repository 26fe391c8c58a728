"""Rows that are written but not yet part of their table."""

import time
from dataclasses import dataclass, field

from icefeed.schema.types import Struct
from icefeed.staging.layout import PartitionField
from icefeed.staging.parquet import DataFile


@dataclass(frozen=True)
class Shape:
    """A table's definition when staging began. Staged rows fit only as long as it holds."""

    schema: Struct
    partitions: tuple[PartitionField, ...]
    schema_id: int
    spec_id: int
    read_at: float = field(default_factory=time.time, compare=False)


@dataclass(frozen=True)
class StagedFiles:
    shape: Shape
    files: list[DataFile]


@dataclass(frozen=True)
class StagedBranch:
    shape: Shape
    branch: str
    main_snapshot_id: int | None
    """Where `main` stood when the branch was cut."""


Staged = StagedFiles | StagedBranch


class StaleStaging(Exception):
    """The staged rows may no longer be committed; the message says why."""
