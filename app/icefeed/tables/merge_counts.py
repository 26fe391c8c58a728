"""What a merge did to a table's rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MergeCounts:
    """How many rows one batch's merge has inserted, updated and deleted."""

    inserted: int
    updated: int
    deleted: int
