"""The gate for removing a table's rows. Nothing else makes a `Removal`.

Rows go only if the ledger shows that this job loaded them from this version of this file, and the
same commit brings what replaces them, or the user has named them.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from icefeed.errors import IcefeedError
from icefeed.feed.recorder import Recorder
from icefeed.ledger.entries import READ, Entry
from icefeed.ledger.lineage import Origin, RowGroup, row_groups
from icefeed.ledger.tables import Tables
from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult

# Why a file's rows must stay. Each text follows the file's name in a message.
WITHOUT_LINEAGE = (
    "loaded without destination.lineage, or from another path, so its rows cannot be found"
)
_REMEDY = (
    "If the file is still there, delete the rows with this _source_file yourself, and run "
    "`icefeed reload` for it in each job that loads it"
)
_OF_SEVERAL_JOBS = f"has rows that cannot be told from another job's. {_REMEDY}"
_RESTAMPED = f"has rows whose _loaded_at is not that of any of its batches. {_REMEDY}"
_OF_SEVERAL_VERSIONS = (
    "has rows that cannot be told from those of another version, which is not to be found. Put "
    "that back in the archive"
)


@dataclass(frozen=True)
class Removal:
    """The rows that a batch takes out of the table, in the commit that adds its own."""

    groups: Mapping[RowGroup, frozenset[SourceFile]]
    """The groups of rows, each with the files that must have been read for it to go."""
    is_whole_table: bool = False

    def keys(self, results: Sequence[FileResult]) -> pa.Table | None:
        """Returns the lineage of the rows that go, given what became of the batch's files.

        Returns None if no row goes. Raises if only some of the files that a group needs were read.
        """
        read = {result.file for result in results if result.outcome in READ}
        for needed in self.groups.values():
            unread = needed - read
            if unread and needed & read:
                raise IcefeedError(
                    f"A version of {min(file.url for file in unread)} cannot be read again, and "
                    "its rows cannot be told from those of another. Nothing was changed."
                )
        going = [group for group, needed in self.groups.items() if needed <= read]
        if not going:
            return None
        paths = pa.array([group.path for group in going], pa.string())
        times = pa.array([group.loaded_micros for group in going], pa.timestamp("us", "UTC"))
        return pa.table({SOURCE_FILE.name: paths, LOADED_AT.name: times})


NO_ROWS = Removal({})
ALL_ROWS = Removal({}, is_whole_table=True)
"""Removes every row. It is only for a whole snapshot under `mode = replace`, which asks for it."""


@dataclass(frozen=True)
class RowProof:
    """Which rows of the table some of the ledger's entries stand for."""

    owners: Mapping[RowGroup, list[Entry]]
    """The groups of rows that may go, each with the entries that loaded it."""
    doubts: Mapping[str, str]
    """The URLs whose rows must all stay, each with the reason, which follows the file's name."""

    def removal(self, successors: Mapping[Entry, SourceFile]) -> Removal:
        """Returns the removal in which an entry's rows go if its successor can be read.

        One without a successor loses them in any case. So the user must have named it, or the
        batch must be a delivery, which lands whole or not at all.
        """
        return Removal(
            {
                group: frozenset(successors[entry] for entry in entries if entry in successors)
                for group, entries in self.owners.items()
            }
        )


class RowGate:
    """Looks for the rows of the ledger's entries in the table."""

    def __init__(self, tables: Tables, job: str, recorder: Recorder) -> None:
        self._tables = tables
        self._job = job
        self._recorder = recorder

    def prove(self, entries: Collection[Entry]) -> RowProof:
        """Finds the rows of these entries, and of no other job or version."""
        by_url = defaultdict(list)
        for entry in entries:
            by_url[entry.file.url].append(entry)
        doubts = {
            entry.file.url: WITHOUT_LINEAGE
            for entry in entries
            if not self._recorder.is_traceable(entry)
        }
        owners: dict[RowGroup, list[Entry]] = {}
        for url, groups in row_groups(self._tables, by_url.keys() - doubts.keys()).items():
            origins = {Origin.of(self._job, entry.file): entry for entry in by_url[url]}
            own_groups = [group for group in groups if not group.origins.isdisjoint(origins)]
            expected = sum(entry.result.rows_loaded for entry in by_url[url])
            is_short = sum(group.rows for group in own_groups) < expected
            others = {origin for group in own_groups for origin in group.origins} - origins.keys()
            if any(origin.job != self._job for origin in others):
                doubts[url] = _OF_SEVERAL_JOBS
            elif others:
                doubts[url] = _OF_SEVERAL_VERSIONS
            elif is_short and any(not group.origins for group in groups):
                doubts[url] = _RESTAMPED
            else:
                for group in own_groups:
                    owners[group] = [origins[origin] for origin in group.origins]
        return RowProof(owners, doubts)
