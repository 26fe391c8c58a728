"""Removes every stored copy of erased rows from a Delta table."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import closing

from pyspark.sql import DataFrame

from icefeed import hooks
from icefeed.engines.iceberg.file_io import StoreIO, list_files
from icefeed.engines.spark.delta.drafts import DraftFolders
from icefeed.engines.spark.delta.history import ERASED_COMMIT
from icefeed.engines.spark.delta.maintenance import DeltaMaintenance, retention_properties
from icefeed.engines.spark.delta.table import DeltaTable
from icefeed.engines.spark.erasing import JavaFile, SparkRows
from icefeed.engines.spark.jvm import hadoop_path, java, translating_errors
from icefeed.storage.files import SourceFile, canonical, is_local
from icefeed.tables.purging import (
    ERASED_AT_KEY,
    Cleaned,
    FileSearch,
    RowMatch,
    Traces,
    describe_leftovers,
    remove_empty_partitions,
)
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention

_REMOVED_FILES_KEY = "delta.deletedFileRetentionDuration"
_DELTAS_DEFAULT = "interval 1 week"
# It holds the table's own value of the key above, for as long as an erasure has set that to zero.
_SAVED_KEY = "icefeed.retention-before-erasure"
_VERSION = re.compile(r"\d{20}(?=\.)")


class DeltaPurger(SparkRows, DeltaMaintenance):
    """The `Purger` of a Delta table.

    The log has each file's bounds and partition, so it is cut back to a new checkpoint.
    """

    _table: DeltaTable

    def delete_matching(self, match: RowMatch) -> None:
        with self._table.sql.setting(self._table.zone_for_writing()):
            super().delete_matching(match)

    def clean(self, retention: Retention) -> Cleaned:
        table = self._table
        table.refresh()
        properties = table.properties()
        with translating_errors(f"rewrite {table.name}"):
            if "delta.feature.deletionVectors" in properties:
                with self._sql.setting(table.zone_for_writing()):
                    self._sql.run_own(f"REORG TABLE {table.sql_name} APPLY (PURGE)")
            if self._own_retention(retention):
                return Cleaned([])
            # A checkpoint names the removed files and their partitions until they are this old.
            saved = properties.get(_SAVED_KEY) or properties.get(
                _REMOVED_FILES_KEY, _DELTAS_DEFAULT
            )
            changes = {ERASED_AT_KEY: str(time.time_ns() // 10**6)}
            is_partitioned = bool(table.metadata["partitionColumns"] or properties.get(_SAVED_KEY))
            if is_partitioned:
                changes |= {_SAVED_KEY: saved, _REMOVED_FILES_KEY: "interval 0 hours"}
            table.set_properties(changes)
            log = table.snapshot.deltaLog()
            log.checkpoint()
            version = int(table.snapshot.version())
            hooks.reach("erase_checkpointed")
            if is_partitioned:
                table.set_properties({_SAVED_KEY: "", _REMOVED_FILES_KEY: saved})
            return Cleaned(list(self._list()), version)

    def purge(
        self, cleaned: Cleaned, traces: Traces, retention: Retention, spared: Collection[str]
    ) -> list[str]:
        table = self._table
        table.refresh()
        if key := self._own_retention(retention):
            return [
                f"The older versions of {table.name} may hold them, and its own {key} keeps those. "
                "To overrule that, set destination.maintenance.keep_snapshots_for."
            ]
        # A rebuild that began before the erasure can no longer land.
        age_seconds = time.time() - traces.started_micros / 1e6
        DraftFolders(self._sql.spark, table).delete_abandoned(age_seconds)
        log_folder = canonical(table.metadata_url()) + "/"
        in_log = [file for file in cleaned.files if canonical(file.url).startswith(log_folder)]
        with translating_errors(f"remove the older versions of {table.name}"):
            live = DataFrame(table.snapshot.allFiles().toDF(), self._sql.spark).select("path")
            used = {row.path.rpartition("/")[2] for row in live.collect()}
            candidates = (
                file for file in set(cleaned.files) - set(in_log) if file.name not in used
            )
            unused = [file for file in candidates if self._describe(file.url)]
            proof = self._proof(unused, spared)
            self._trim_log(in_log, cleaned.version)
            hooks.reach("erase_expired")
            search = FileSearch(traces, self._open, table.info().physical_names)
            leftovers = search.delete_holders(unused, proof, self._delete, tag="")
        remove_empty_partitions(table.folders()[0], traces)
        return describe_leftovers(table.name, leftovers)

    def _own_retention(self, retention: Retention) -> str | None:
        """Returns a property by which the table's owner keeps its older versions, if any stands."""
        if retention.names_seconds:
            return None
        properties = self._table.properties()
        if saved := properties.get(_SAVED_KEY):
            properties[_REMOVED_FILES_KEY] = saved
        defaults = retention_properties(retention).items()
        is_own = {k: properties.get(k, v) not in (v, _DELTAS_DEFAULT) for k, v in defaults}
        return next((key for key in is_own if is_own[key]), None)

    def _trim_log(self, files: Collection[SourceFile], first_kept: int) -> None:
        """Deletes the log's files of earlier versions, the oldest first, as Delta itself does.

        A recent commit's file is overwritten instead. A writer that read the version before it
        would otherwise find its name free, and commit there, where nobody reads it.
        """
        recent_micros = (time.time() - ORPHAN_AGE_SECONDS) * 1e6
        for file in sorted(files, key=lambda file: file.name):
            version = _VERSION.match(file.name)
            if not version or int(version[0]) >= first_kept:
                continue
            is_later_commit = file.name == f"{version[0]}.json" and int(version[0]) > 0
            if is_later_commit and file.modified_micros > recent_micros:
                self._overwrite(file.url, ERASED_COMMIT)
            else:
                self._delete(file.url)

    def _overwrite(self, url: str, text: str) -> None:
        with closing(self._file_system.create(hadoop_path(url), True)) as stream:
            stream.write(text.encode())

    def _list(self) -> Iterator[SourceFile]:
        """Yields the files at any depth of the table's folder."""
        home = self._table.folders()[0]
        if is_local(home):  # On a disk, Hadoop starts a process for each file.
            yield from list_files(StoreIO(), home)
            return
        statuses = self._file_system.listFiles(hadoop_path(home), True)
        # py4j can call only a public class, which the iterator's own is not.
        public = java("org.apache.hadoop.util.functional.RemoteIterators").toList(statuses)
        for status in public:
            url = str(status.getPath().toString())
            yield SourceFile(url, status.getLen(), status.getModificationTime() * 1000)

    def _open(self, file: SourceFile) -> JavaFile:
        return JavaFile(file, lambda: self._file_system.open(hadoop_path(file.url)))
