"""Upkeep of a Delta table."""

import math

from pyspark.sql import DataFrame
from pyspark.sql.functions import col, count, first, to_json

from icefeed.engines.spark.delta.table import DeltaTable
from icefeed.engines.spark.jvm import listed, translated
from icefeed.engines.spark.sql.session import SqlSession, quoted, string
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention, Table, size_tiers

_OPTIMIZE = "spark.databricks.delta.optimize"
_TARGET_BYTES = 512 * 1024**2


def retention_properties(retention: Retention) -> dict[str, str]:
    """Never under a day: a slow writer whose version has left the log would commit into the gap,
    and VACUUM would take its files."""
    hours = math.ceil(max(retention.seconds, ORPHAN_AGE_SECONDS) / 3600)
    keys = ("delta.logRetentionDuration", "delta.deletedFileRetentionDuration")
    return dict.fromkeys(keys, f"interval {hours} hours")


class DeltaMaintenance:
    """By OPTIMIZE and VACUUM."""

    def __init__(self, sql: SqlSession, table: DeltaTable) -> None:
        self.table: Table = table
        self._table = table
        self._sql = sql

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table, gone = self._table, 0
        table.refresh()
        with translated(f"compact {table.name}"):
            for below_bytes in size_tiers(_TARGET_BYTES):
                if table.file_count() < fewest_files:
                    break
                if not (due := self._crowded(below_bytes, fewest_files, most_partitions)):
                    continue
                where = (
                    f"WHERE {' OR '.join(map(_is_in, due))}" if most_partitions and due[0] else ""
                )
                limits = {"minFileSize": below_bytes, "maxFileSize": _TARGET_BYTES, "maxThreads": 1}
                settings = {f"{_OPTIMIZE}.{k}": str(v) for k, v in limits.items()}
                with self._sql.setting(settings | table.writing_zone()):
                    done = self._sql.own(f"OPTIMIZE {table.sql_name} {where}").collect()[0].metrics
                gone += done.numFilesRemoved - done.numFilesAdded
                table.refresh()
        return gone

    def expire(self, retention: Retention) -> int:
        """Delta trims its log by `retention_properties` whenever it writes a checkpoint."""
        return 0

    def sweep(self) -> int:
        table = self._table
        with translated(f"vacuum {table.name}"):
            found = len(self._sql.own(f"VACUUM {table.sql_name} DRY RUN").collect())
            if found:
                self._sql.own(f"VACUUM {table.sql_name}")
        return found

    def _crowded(
        self, below_bytes: int, fewest: int, most: int | None
    ) -> list[dict[str, str | None]]:
        """The values of the partitions with the most files of under this size."""
        files = DataFrame(self._table.snapshot.allFiles().toDF(), self._sql.spark)
        groups = files.where(col("size") < below_bytes).groupBy(to_json("partitionValues"))
        counts = groups.agg(first("partitionValues").alias("of"), count("*").alias("files"))
        crowded = counts.where(col("files") >= fewest).orderBy(col("files").desc()).limit(most or 1)
        metadata = self._table.snapshot.metadata()
        logical, physical = (
            listed(metadata.partitionColumns()),
            listed(metadata.physicalPartitionColumns()),
        )
        return [
            dict(zip(logical, map(row.of.get, physical), strict=True)) for row in crowded.collect()
        ]


def _is_in(partition: dict[str, str | None]) -> str:
    tests = (f"{quoted(k)} <=> {string(v) if v else 'NULL'}" for k, v in partition.items())
    return f"({' AND '.join(tests)})"
