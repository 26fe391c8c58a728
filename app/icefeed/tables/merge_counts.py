"""What a merge did to a table's rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from icefeed.merge.change import Change


@dataclass
class MergeCounts:
    """How many of the table's rows one batch's merge has inserted, updated and deleted.

    They count rows, not records, so the table grows by `inserted - deleted`. A soft delete updates
    its row. In a history, a new version is inserted, and the version that it ends is updated.
    """

    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    @classmethod
    def of(cls, change: Change) -> "MergeCounts":
        return cls(change.inserted_count, change.updated_count, len(change.deleted))

    def set_to_sum(self, parts: Iterable["MergeCounts"]) -> None:
        """Replaces the counts by the sum of these, which may be of several tasks."""
        self.inserted = self.updated = self.deleted = 0
        for part in parts:
            self.inserted += part.inserted
            self.updated += part.updated
            self.deleted += part.deleted
