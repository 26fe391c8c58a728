"""An Iceberg table whose commits carry a job's marker: all that does not depend on the library."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

import pyarrow as pa

from icefeed import hooks
from icefeed.errors import IcefeedError
from icefeed.logs import log
from icefeed.schema.types import Struct
from icefeed.tables.commits import Commit
from icefeed.tables.iceberg import definitions, history
from icefeed.tables.iceberg.definitions import Definition, Json
from icefeed.tables.iceberg.history import Snapshot
from icefeed.tables.marker import MARKER_PREFIX, Marker, decode_marker
from icefeed.tables.staged import Staged, StagedFiles, StaleStaging, TableInfo
from icefeed.tables.table import RolledBack, Table, contest
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import TableWriter

Marking = Callable[[int, int], dict[str, str]]
"""Gives the properties to set, from the id and the sequence number of the commit's snapshot."""


class Conflict(Exception):
    """Another writer got in first, and nothing was committed."""


@dataclass
class StagedDraft(Staged):
    """A draft's data files, and the definition that the table is to have with them."""

    files: Mapping[str, Any]
    """By URL, in the objects of the engine's library."""
    definition: Definition | None
    head_id: int | None = None
    """Where `main` must stand if all rows are replaced."""

    def check_head(self, head_id: int | None) -> None:
        if self.replaces_all and head_id != self.head_id:
            raise StaleStaging("another writer has committed to the table meanwhile")


class IcebergTable(Table, ABC):
    """Each engine adds how to read the metadata, and how to swap it."""

    def __init__(self, parts: tuple[str, ...], uuid: str) -> None:
        self.name = ".".join(parts)
        self.uuid = uuid
        self.accepts_rollback = False
        self._parts = parts

    @abstractmethod
    def location(self) -> str: ...

    @abstractmethod
    def snapshot(self, snapshot_id: int | None) -> Snapshot | None:
        """Returns the snapshot with this id, or for None the head of `main`."""

    @abstractmethod
    def touch(self, url: str) -> None: ...

    @abstractmethod
    def remove(self, urls: Sequence[str]) -> None:
        """Files that are no part of the table."""

    @abstractmethod
    def metadata(self) -> Json:
        """The JSON of the table's metadata, as of the last refresh."""

    @abstractmethod
    def in_memory(self, metadata: Json) -> "IcebergTable":
        """Returns a table with this metadata, whose commits reach no catalog."""

    @abstractmethod
    def data_files(self) -> dict[str, Any]:
        """The data files of `main` by URL, in the objects of the engine's library."""

    @abstractmethod
    def manifest_urls(self) -> set[str]:
        """The manifests and manifest lists of all snapshots."""

    @abstractmethod
    def _prepare(
        self, staged: Staged | None, summary: Mapping[str, str], marking: Marking
    ) -> Callable[[], None]:
        """A new snapshot on `main` as last refreshed, with the marker: a REST catalog compares
        heads, not properties. Returns the call that commits both. Either may raise Conflict."""

    def folders(self) -> list[str]:
        return folders_of(self.location(), self.properties())

    def oldest_version_millis(self) -> int | None:
        oldest = self.snapshot(None)
        while oldest and oldest.parent_id and (parent := self.snapshot(oldest.parent_id)):
            oldest = parent
        return oldest.millis if oldest else None

    def undroppable_columns(self) -> set[str]:
        """Up to Iceberg 1.9, Java needs each column that the table has ever been partitioned by."""
        return {path[0] for path in definitions.partition_sources(self.metadata())}

    def head_id(self) -> int | None:
        head = self.snapshot(None)
        return head.id if head else None

    def commits(self) -> Iterator[Commit]:
        return history.commits(self.snapshot)

    def stage_old_definition(self, job: str, surviving: int, batch: int) -> StagedDraft | None:
        metadata = self.metadata()
        if (old := definitions.definition_after(metadata, job, surviving)) is None:
            return None
        # This commit may be rolled back in its turn.
        old = definitions.with_way_back(old, metadata, job, batch, old.properties)
        return StagedDraft(self.info(), {}, old)

    def release(self) -> None:
        """Frees what the engine holds for a table that `in_memory` has returned."""

    def commit_unmarked(self, staged: Staged) -> None:
        """Commits to a table that has no other writer."""
        self._prepare(staged, {}, lambda _snapshot_id, _sequence: {})()

    def try_writing(self) -> None:
        self.touch(url := f"{self.folders()[0].rstrip('/')}/{uuid4()}.probe")
        self.remove([url])

    def has_rows(self) -> bool:
        return self.total("records") != 0

    def file_count(self) -> int:
        return self.total("data-files") or 0

    def total(self, what: str) -> int | None:
        """None if the last writer did not say."""
        head = self.snapshot(None)
        total = head.summary.get(f"total-{what}") if head else "0"
        return None if total is None else int(total)

    def marker(self, job: str) -> Marker:
        self.refresh()
        marker = self._stored_marker(job)
        if not self.accepts_rollback and history.was_rolled_back(self.snapshot, marker):
            catalog, *rest = self._parts
            undo = f"set_current_snapshot('{'.'.join(rest)}', {marker.snapshot_id})"
            raise RolledBack(self, marker.batch, f"CALL {catalog}.system.{undo}")
        return marker

    def marked_jobs(self) -> list[str]:
        keys = (key for key in self.properties() if key.startswith(MARKER_PREFIX))
        return sorted(key.removeprefix(MARKER_PREFIX) for key in keys)

    def unmarking(self, jobs: Sequence[str]) -> str:
        keys = ", ".join(repr(MARKER_PREFIX + job) for job in jobs)
        return f"ALTER TABLE {self.name} UNSET TBLPROPERTIES ({keys})"

    def last_surviving_batch(self, job: str) -> int | None:
        return history.last_surviving_batch(self.snapshot, job, self._stored_marker(job))

    def warning_for(self, schema: Struct) -> None:
        """Every reader of Iceberg follows its schema."""

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        verdict = {"job": job, "batch": str(marker.batch), "void": str(marker.void).lower()}
        summary = {history.SUMMARY_PREFIX + key: value for key, value in verdict.items()}
        for _ in contest(self):
            found = self.marker(job)
            if found.batch >= marker.batch or only_after not in (None, found.batch):
                return (found.batch, found.attempt) == (marker.batch, marker.attempt)
            if staged:
                staged.info.check_fresh((now := self.info()).schema_id, now.spec_id)
            if isinstance(staged, StagedDraft):
                staged.check_head(self.head_id())
            try:
                swap = self._prepare(staged, summary, partial(self._marking, job, marker, found))
                with hooks.around("commit", self.name, marker):
                    swap()
                break
            except Conflict:
                continue
            except IcefeedError as error:
                if self.marker(job).batch < marker.batch:
                    raise
                log.warning("%s: no clear reply to a commit. %s", self.name, error)
        return True

    def _stored_marker(self, job: str) -> Marker:
        return decode_marker(self.properties().get(MARKER_PREFIX + job), self.name)

    def _marking(
        self, job: str, marker: Marker, found: Marker, snapshot_id: int | None, sequence: int
    ) -> dict[str, str]:
        if marker.void and history.was_rolled_back(self.snapshot, found):
            snapshot_id, sequence = found.snapshot_id, found.sequence_number  # Do not cover it up.
        marker = replace(marker, snapshot_id=snapshot_id, sequence_number=sequence)
        return {MARKER_PREFIX + job: marker.encode()}


def folders_of(location: str, properties: Mapping[str, str]) -> list[str]:
    """The folder for a table's new data files, and that for its metadata."""
    return [
        properties.get(f"write.{kind}.path", f"{location.rstrip('/')}/{kind}")
        for kind in ("data", "metadata")
    ]


def tag_of(location: str, properties: Mapping[str, str]) -> str:
    """Returns the ending of the names that icefeed gives to a table's data files.

    Two tables have one tag only if they share both location and metadata folder, where the sweep
    finds the other's metadata.
    """
    places = [location.rstrip("/"), folders_of(location, properties)[1].rstrip("/")]
    return "-" + hashlib.sha256(repr(places).encode()).hexdigest()[:12]


def not_iceberg(name: str) -> IcefeedError:
    return IcefeedError(
        f"{name} exists but is not an Iceberg table. Choose another destination.table."
    )


def written(rows: pa.RecordBatch, info: TableInfo, layout: TableLayout) -> StagedFiles:
    with TableWriter(layout) as writer:
        writer.write(rows)
    return StagedFiles(info, writer.files)
