"""Upkeep of a Delta table."""

import math
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.functions import col, count, first, to_json

from icefeed.engines.spark.delta.drafts import DraftFolders
from icefeed.engines.spark.delta.table import DeltaTable
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    from_seq,
    hadoop_path,
    translating_errors,
)
from icefeed.engines.spark.sql.session import SqlSession, quoted, string_literal
from icefeed.storage.files import SourceFile
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention, Table, size_tiers
from icefeed.tables.unused import UUID, OwnFolder, Proof, delete_unused

_OPTIMIZE = "spark.databricks.delta.optimize"
_LISTING_TASKS = "spark.sql.sources.parallelPartitionDiscovery.parallelism"
_TARGET_BYTES = 512 * 1024**2
_DATA_NAMES = rf"part-\d{{5,}}-{UUID}[.-]c\d{{3,}}(\.\w+)?\.parquet"
_CHANGE_NAMES = rf"(cdc|part)-\d{{5,}}-{UUID}[.-]c\d{{3,}}(\.\w+)?\.parquet"
_VECTOR_NAMES = rf"deletion_vector_{UUID}\.bin"


def retention_properties(retention: Retention) -> dict[str, str]:
    """Returns the properties that say how long Delta keeps its log and its removed files.

    That is never under a day: a slow writer whose version has left the log would commit into the
    gap, and VACUUM would take its files.
    """
    hours = math.ceil(max(retention.seconds, ORPHAN_AGE_SECONDS) / 3600)
    keys = ("delta.logRetentionDuration", "delta.deletedFileRetentionDuration")
    return dict.fromkeys(keys, f"interval {hours} hours")


class DeltaMaintenance:
    """Compacts by OPTIMIZE, and finds unused files by VACUUM."""

    def __init__(self, sql: SqlSession, table: DeltaTable) -> None:
        self.table: Table = table
        self._table = table
        self._sql = sql

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table = self._table
        table.refresh()
        files_saved = 0
        with translating_errors(f"compact {table.name}"):
            for below_bytes in size_tiers(_TARGET_BYTES):
                if table.file_count() < fewest_files:
                    break
                crowded = self._crowded_partitions(below_bytes, fewest_files, most_partitions)
                if not crowded:
                    continue
                is_partitioned = bool(crowded[0])
                where = ""
                if most_partitions and is_partitioned:
                    where = f"WHERE {' OR '.join(map(_partition_condition, crowded))}"
                files_saved += self._optimize(below_bytes, where)
                table.refresh()
        return files_saved

    def _optimize(self, below_bytes: int, where: str) -> int:
        """Merges the files of under this size, and returns how many fewer the table then has."""
        table = self._table
        settings = {
            f"{_OPTIMIZE}.minFileSize": str(below_bytes),
            f"{_OPTIMIZE}.maxFileSize": str(_TARGET_BYTES),
            f"{_OPTIMIZE}.maxThreads": "1",
        }
        with self._sql.setting(settings | table.zone_for_writing()):
            metrics = self._sql.run_own(f"OPTIMIZE {table.sql_name} {where}").collect()[0].metrics
        return int(metrics.numFilesRemoved - metrics.numFilesAdded)

    def expire(self, retention: Retention, spared: Collection[str]) -> int:
        """Does nothing: Delta trims its log by the table's properties at each checkpoint."""
        return 0

    def sweep(self, spared: Collection[str]) -> int:
        """Deletes the table's own among the files that VACUUM finds unused.

        VACUUM reads the whole log and keeps to the table's retention, but left to itself it would
        delete everything else in the folder too.
        """
        table = self._table
        table.refresh()
        DraftFolders(self._sql.spark, table).delete_abandoned()
        with translating_errors(f"vacuum {table.name}"):
            # By default, Spark would list the folder in 10,000 tasks, however small it is.
            cores = self._sql.spark.sparkContext.defaultParallelism
            with self._sql.setting({_LISTING_TASKS: str(cores)}):
                unused = self._sql.run_own(f"VACUUM {table.sql_name} DRY RUN").collect()
            described = (self._describe(row.path) for row in unused)
            files = [file for file in described if file]
            if not files:
                return 0
            return delete_unused(files, self._proof(files, spared), self._delete)

    def _proof(self, unused: Iterable[SourceFile], spared: Collection[str]) -> Proof:
        table = self._table
        home = table.folders()[0].rstrip("/")
        others = {*spared, *self._nested_tables(unused)}
        return Proof(table.name, home, self._own_folders(), (), self._created_micros(), others)

    def _delete(self, url: str) -> None:
        self._file_system.delete(hadoop_path(url), False)

    def _own_folders(self) -> list[OwnFolder]:
        """Returns where Delta puts each kind of the table's files, and how it names them."""
        table = self._table
        home = table.folders()[0].rstrip("/")
        properties = table.properties()
        metadata = table.snapshot.metadata()
        partitionings = [
            from_seq(metadata.partitionColumns()),
            from_seq(metadata.physicalPartitionColumns()),
        ]
        prefix = ""
        is_mapped = properties.get("delta.columnMapping.mode", "none") != "none"
        if is_mapped or properties.get("delta.randomizeFilePrefixes", "").lower() == "true":
            prefix = f"[A-Za-z0-9]{{{int(properties.get('delta.randomPrefixLength', 2))}}}/"
        return [
            OwnFolder(home, _DATA_NAMES, partitionings, prefix),
            OwnFolder(home, _VECTOR_NAMES, prefix="[A-Za-z0-9]+/"),
            OwnFolder(f"{home}/_change_data", _CHANGE_NAMES, partitionings, prefix),
        ]

    def _nested_tables(self, files: Iterable[SourceFile]) -> list[str]:
        """Returns the other Delta tables, below this one, in which any of these files lie."""
        home = self._table.folders()[0].rstrip("/")
        folders = set()
        for file in files:
            folder = file.url.rpartition("/")[0]
            while folder.startswith(f"{home}/"):
                folders.add(folder)
                folder = folder.rpartition("/")[0]
        return [
            folder
            for folder in folders
            if self._file_system.exists(hadoop_path(f"{folder}/_delta_log"))
        ]

    def _created_micros(self) -> int:
        """Returns the earliest time at which the table is known to have existed."""
        table = self._table
        # Files get their times from the store's clock, which may be behind the writer's.
        millis = table._history.oldest_commit_millis()
        created = table.snapshot.metadata().createdTime()
        if created.isDefined():
            millis = min(millis, int(created.get()))
        return millis * 1000

    def _describe(self, url: str) -> SourceFile | None:
        """Returns a file's size and time, or None for a folder and for a file that is gone."""
        try:
            status = self._file_system.getFileStatus(hadoop_path(url))
        except JAVA_ERRORS as error:
            if "FileNotFoundException" in JavaFailure(error).classes:
                return None
            raise
        if status.isDirectory():
            return None
        return SourceFile(url, status.getLen(), status.getModificationTime() * 1000)

    @cached_property
    def _file_system(self) -> Any:
        log = self._table.snapshot.deltaLog()
        return log.dataPath().getFileSystem(log.newDeltaHadoopConf())

    def _crowded_partitions(
        self, below_bytes: int, fewest_files: int, most_partitions: int | None
    ) -> list[dict[str, str | None]]:
        """Returns the values of the partitions that have the most files of under this size.

        Without `most_partitions` it returns at most one, which shows that there is work to do.
        """
        files = DataFrame(self._table.snapshot.allFiles().toDF(), self._sql.spark)
        crowded = (
            files.where(col("size") < below_bytes)
            .groupBy(to_json("partitionValues"))
            .agg(first("partitionValues").alias("partition"), count("*").alias("files"))
            .where(col("files") >= fewest_files)
            .orderBy(col("files").desc())
            .limit(most_partitions or 1)
        )
        metadata = self._table.snapshot.metadata()
        names = from_seq(metadata.partitionColumns())
        physical_names = from_seq(metadata.physicalPartitionColumns())
        return [
            dict(zip(names, map(row.partition.get, physical_names), strict=True))
            for row in crowded.collect()
        ]


def _partition_condition(partition: dict[str, str | None]) -> str:
    tests = (
        f"{quoted(name)} <=> {string_literal(value) if value else 'NULL'}"
        for name, value in partition.items()
    )
    return f"({' AND '.join(tests)})"
