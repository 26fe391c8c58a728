"""Upkeep of an Iceberg table, without a JVM."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from pyiceberg.manifest import ManifestFile, read_manifest_list
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import snapshots
from pyiceberg.table.update import (
    AssertRefSnapshotId,
    RemoveSnapshotRefUpdate,
    RemoveSnapshotsUpdate,
)

from icefeed.engines.local.files import listed_in
from icefeed.engines.local.snapshots import new_snapshot
from icefeed.engines.local.table import LocalTable
from icefeed.errors import TransientError
from icefeed.logs import log
from icefeed.staging.parquet import DataFile, TableWriter
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict
from icefeed.tables.iceberg.upkeep import (
    expiry_cutoff,
    is_alone,
    may_delete,
    own_folders,
    target_bytes,
)
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention, Table, contest, size_tiers, tidying

_PARALLEL_READS = 8
_T = TypeVar("_T")
_Source = TypeVar("_Source")


class LocalMaintenance:
    """It follows the rules of Iceberg's own actions, so that either engine can take over."""

    def __init__(self, table: LocalTable, stop: threading.Event) -> None:
        self.table: Table = table
        self._table = table
        self._stop = stop

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table, gone = self._table, 0
        if foreign := table.info().foreign:
            log.info("%s is not compacted, for its column %r.", table.name, next(iter(foreign)))
            return 0
        for below_bytes in size_tiers(target_bytes(table)):
            table.refresh()
            partitions: dict[object, list[TableFile]] = defaultdict(list)
            for file, entry in table.files().items():
                if file.size < below_bytes:
                    partitions[entry.spec_id, entry.partition].append(file)
            crowded = [files for files in partitions.values() if len(files) >= fewest_files]
            if due := sorted(crowded, key=len, reverse=True)[:most_partitions]:
                gone += self._merge(due)
        return max(gone, 0)

    def expire(self, retention: Retention) -> int:
        table = self._table
        for _ in contest(table):
            table.refresh()
            before = table.handle.metadata
            kept, refs = self._to_keep(retention)
            expired = [one for one in before.snapshots if one.snapshot_id not in kept]
            if not (may_delete(table) and (expired or refs)):
                return 0
            updates: Any = (
                *(RemoveSnapshotRefUpdate(ref_name=name) for name in refs),
                RemoveSnapshotsUpdate(snapshot_ids=[one.snapshot_id for one in expired]),
            )
            pins = tuple(
                AssertRefSnapshotId(ref=name, snapshot_id=ref.snapshot_id)
                for name, ref in before.refs.items()
            )
            with suppress(Conflict):
                table.swap((updates, pins))
                break
        with tidying():
            self._delete_files_of(expired)
        return len(expired)

    def sweep(self) -> int:
        table, oldest_micros = self._table, (time.time() - ORPHAN_AGE_SECONDS) * 1e6
        table.refresh()
        if not may_delete(table):
            return 0
        found = [file for folder in own_folders(table) for file in listed_in(table.io, folder)]
        table.refresh()
        metadata = table.handle.metadata
        manifests = self._manifests(metadata.snapshots)
        used = {
            table.handle.metadata_location,
            "version-hint.text",
            *(entry.metadata_file for entry in metadata.metadata_log),
            *(
                file.statistics_path
                for file in (*metadata.statistics, *metadata.partition_statistics)
            ),
            *(one.manifest_list for one in metadata.snapshots),
            *(one.manifest_path for one in manifests),
            *self._contents(manifests),
        }
        # By name alone, which no other spelling of a folder can defeat. Hadoop adds a checksum.
        names = {url.rpartition("/")[2] for url in used}
        unused = [
            file
            for file in found
            if file.name.removeprefix(".").removesuffix(".crc") not in names
            and file.name not in names
        ]
        if not all(map(self._is_own, unused)):
            return 0
        orphans = [
            file for file in unused if file.modified_micros < oldest_micros and not _is_hidden(file)
        ]
        for file in orphans:
            table.io.delete(file.url)
        return sum(not file.name.endswith(".crc") for file in orphans)

    def _merge(self, groups: list[list[TableFile]]) -> int:
        table, info = self._table, self._table.info()
        merged: list[DataFile] = []
        for files in groups:
            with TableWriter(table.layout(info)) as writer:
                for rows in (
                    r for file in files for r in reading.rows_of(file, table.io.store, info.schema)
                ):
                    if self._stop.is_set():
                        raise TransientError("the job is stopping.")
                    writer.write(rows)
            merged += writer.files
        small = list(chain(*groups))
        for _ in contest(table):
            table.refresh()
            live, now = table.files(), table.info()
            # Rows that were deleted meanwhile would come back.
            if not live.keys() >= set(small) or now != info:
                # The new files are left to the sweep: a commit that was refused as a conflict may
                # have been the SDK's second try of one that landed.
                raise TransientError(f"Another writer has changed the files of {table.name}.")
            gone = [live[file] for file in small]
            with suppress(Conflict):
                table.swap(new_snapshot(table.handle, merged, gone, is_compaction=True))
                break
        return len(small) - len(merged)

    def _to_keep(self, retention: Retention) -> tuple[set[int], list[str]]:
        """The snapshots that stay, and the branches and tags that have outlived their age."""
        metadata, now = self._table.handle.metadata, time.time() * 1000
        by_id = {one.snapshot_id: one for one in metadata.snapshots}
        cutoff = expiry_cutoff(sorted(one.timestamp_ms for one in by_id.values()), retention)
        fewest = int(metadata.properties.get("history.expire.min-snapshots-to-keep", 1))
        longest = float(metadata.properties.get("history.expire.max-ref-age-ms", "inf"))
        kept, outlived = {id_ for id_, one in by_id.items() if one.timestamp_ms >= cutoff}, []
        for name, ref in metadata.refs.items():
            one, left = by_id.get(ref.snapshot_id), ref.min_snapshots_to_keep or fewest
            if name != "main" and one and now - one.timestamp_ms > (ref.max_ref_age_ms or longest):
                outlived.append(name)
                continue
            oldest = now - ref.max_snapshot_age_ms if ref.max_snapshot_age_ms else cutoff
            while one and (left > 0 or one.timestamp_ms >= oldest):
                kept.add(one.snapshot_id)
                is_branch = ref.snapshot_ref_type == "branch"
                one, left = by_id.get(one.parent_snapshot_id or 0) if is_branch else None, left - 1
        return kept, outlived

    def _delete_files_of(self, expired: Sequence[snapshots.Snapshot]) -> None:
        """pyiceberg leaves them. What a crash leaves here, the sweep takes."""
        live = self._manifests(self._table.handle.metadata.snapshots)
        manifests = self._manifests(expired) - live
        contents = self._contents(manifests)
        contents -= self._contents(live) if contents else set()
        paths = (one.manifest_path for one in manifests)
        for url in (*contents, *paths, *(one.manifest_list for one in expired)):
            self._table.io.delete(url)

    def _manifests(self, of: Iterable[snapshots.Snapshot]) -> set[ManifestFile]:
        """Two are equal if their paths are."""
        io = self._table.io
        return _all_of(lambda one: read_manifest_list(io.new_input(one.manifest_list)), of)

    def _contents(self, manifests: Iterable[ManifestFile]) -> set[str]:
        io = self._table.io
        return _all_of(
            lambda one: (entry.data_file.file_path for entry in one.fetch_manifest_entry(io)),
            manifests,
        )

    def _is_own(self, file: SourceFile) -> bool:
        if not file.name.endswith(".metadata.json") or not file.size:
            return True
        opened = self._table.io.new_input(file.url)
        # A commit in progress may just have removed it.
        return not opened.exists() or is_alone(
            self._table, str(FromInputFile.table_metadata(opened).table_uuid), file.url
        )


def _all_of(read: Callable[[_Source], Iterable[_T]], sources: Iterable[_Source]) -> set[_T]:
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        return set(chain.from_iterable(pool.map(lambda source: list(read(source)), sources)))


def _is_hidden(file: SourceFile) -> bool:
    return file.name.startswith(("_", ".")) and not file.name.endswith(".crc")
