"""Upkeep of an Iceberg table."""

import json
import time
from typing import Any

from icefeed.engines.spark.iceberg.table import JavaTable
from icefeed.engines.spark.jvm import copied, iceberg, translated
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import limits_compaction, listing_by_prefix
from icefeed.storage.files import canonical, is_local
from icefeed.tables.iceberg.upkeep import (
    expiry_cutoff,
    is_alone,
    may_delete,
    own_folders,
    target_bytes,
)
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention, Table, size_tiers

_NO_LIMIT = str(2**62)
_LISTING_TASKS = "spark.sql.sources.parallelPartitionDiscovery.parallelism"


class IcebergMaintenance:
    """By Iceberg's own actions."""

    def __init__(self, sql: SqlSession, table: JavaTable) -> None:
        self.table: Table = table
        self._table = table
        self._actions = iceberg("spark.actions.SparkActions").get(sql.spark._jsparkSession)
        self._sql = sql

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table = self._table
        table.refresh()
        before = table.file_count()
        target = target_bytes(table)
        with translated(f"compact {table.name}", may_conflict=True):
            gone, has_rewritten = 0, False
            for below_bytes in size_tiers(target):
                if before - gone < fewest_files and not table.total("delete-files"):
                    break
                result = self._rewrite(below_bytes, target, fewest_files, most_partitions)
                gone += result.rewrittenDataFilesCount() - result.addedDataFilesCount()
                has_rewritten |= result.rewrittenDataFilesCount() > 0
            table.refresh()
            # Deletion vectors, from version 3 on, go with their data file.
            is_v2 = table.handle.operations().current().formatVersion() == 2
            if is_v2 and table.total("position-deletes"):
                deletes = self._actions.rewritePositionDeletes(table.handle)
                # Also those that are left over from the files that were just rewritten.
                deletes.option("rewrite-all", str(has_rewritten).lower())
                deletes.option("min-input-files", str(fewest_files)).execute()
        return max(gone, 0)

    def expire(self, retention: Retention) -> int:
        table = self._table
        table.refresh()
        if not may_delete(table):
            return 0
        with translated(f"expire snapshots of {table.name}"):
            times = self._snapshot_times()
            cutoff = expiry_cutoff(times, retention)
            if not times or times[0] >= cutoff:
                return 0
            table.handle.expireSnapshots().expireOlderThan(cutoff).commit()
            return len(set(times) - set(self._snapshot_times()))

    def sweep(self) -> int:
        table = self._table
        table.refresh()
        with translated(f"clear the orphan files of {table.name}"):
            if not may_delete(table) or not self._is_alone():
                return 0
            return sum(
                self._sweep(folder) for folder in own_folders(table) if self._has_files(folder)
            )

    def _rewrite(self, below_bytes: int, target: int, fewest_files: int, most: int | None) -> Any:
        handle = self._table.handle
        action = self._actions.rewriteDataFiles(handle)
        action = action.sort() if handle.sortOrder().isSorted() else action.binPack()
        options = {
            "min-file-size-bytes": str(below_bytes),
            "max-file-size-bytes": _NO_LIMIT,
            "min-input-files": str(fewest_files),
            # One task at a time, which leaves the other cores to the loading.
            "max-file-group-size-bytes": str(target),
            "max-concurrent-file-group-rewrites": "1",
        }
        # A round folds the deletes of a file that has lost a tenth of its rows; `maintain` all.
        options |= {"delete-ratio-threshold": "0.1"} if most else {"delete-file-threshold": "1"}
        if most and limits_compaction() and self._table.file_count() > most * fewest_files:
            planner = iceberg("actions.BinPackRewriteFilePlanner")(handle)
            planner.init(options | {"rewrite-job-order": "files-desc"})
            if len(groups := copied(planner.plan().groups())) > most:
                counts = [groups[index].inputFileNum() for index in range(most)]
                options["min-input-files"] = str(max(counts[-1], fewest_files))
                options["max-files-to-rewrite"] = str(sum(counts))
        return action.options(options).execute()

    def _snapshot_times(self) -> list[int]:
        metadata = self._table.handle.operations().current()
        snapshots = json.loads(iceberg("TableMetadataParser").toJson(metadata)).get("snapshots", [])
        return sorted(snapshot["timestamp-ms"] for snapshot in snapshots)

    def _has_files(self, folder: str) -> bool:
        io = self._table.handle.io()
        return not is_local(canonical(folder)) or bool(io.newInputFile(folder).exists())

    def _is_alone(self) -> bool:
        table = self._table
        io, metadata = table.handle.io(), table.handle.operations().current()
        known = {metadata.metadataFileLocation(), *(e.file() for e in metadata.previousFiles())}
        names = {location.rpartition("/")[2] for location in known}
        listed = io.listPrefix(table.folders()[1].rstrip("/") + "/")
        for file in copied(listed):
            location = file.location()
            if ".metadata.json" not in location or location.rpartition("/")[2] in names:
                continue
            # A commit in progress may just be writing it, or have removed it.
            if not io.newInputFile(location).exists() or file.size() == 0:
                continue
            if not is_alone(
                table, str(iceberg("TableMetadataParser").read(io, location).uuid()), location
            ):
                return False
        return True

    def _sweep(self, folder: str) -> int:
        cutoff = int((time.time() - ORPHAN_AGE_SECONDS) * 1000)
        with self._sql.setting({_LISTING_TASKS: "8"}):  # Else one for each partition's folder.
            action = self._actions.deleteOrphanFiles(self._table.handle)
        if not is_local(canonical(folder)):  # On a disk, FileIO forks for each file.
            action = listing_by_prefix(action, self._sql.spark, self._table.handle.io(), folder)
        result = action.location(folder).olderThan(cutoff).execute()
        return len(copied(result.orphanFileLocations()))
