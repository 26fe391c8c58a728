"""Upkeep of a Delta table."""

import math

from pyspark.sql import DataFrame
from pyspark.sql.functions import col, count_if, to_json
from pyspark.sql.functions import max as largest

from icefeed.tables.delta.table import DeltaTable
from icefeed.tables.jvm import translated
from icefeed.tables.sql import SqlSession
from icefeed.tables.staged import ORPHAN_AGE_SECONDS
from icefeed.tables.table import Retention, Table
from icefeed.tables.tiers import size_tiers

_OPTIMIZE = "spark.databricks.delta.optimize"
_TARGET_BYTES = 512 * 1024**2


def retention_properties(retention: Retention) -> dict[str, str]:
    """Never under a day: a slow writer whose version has left the log would commit into the gap,
    and VACUUM would take its files."""
    hours = math.ceil(max(retention.seconds, ORPHAN_AGE_SECONDS) / 3600)
    keys = ("delta.logRetentionDuration", "delta.deletedFileRetentionDuration")
    return dict.fromkeys(keys, f"interval {hours} hours")


class DeltaKeeper:
    def __init__(self, sql: SqlSession, table: DeltaTable) -> None:
        self.table: Table = table
        self._table = table
        self._sql = sql

    def compact(self, fewest_files: int) -> int:
        table, gone = self._table, 0
        table.refresh()
        with translated(f"compact {table.name}"):
            for below_bytes in size_tiers(_TARGET_BYTES):
                if table.file_count() < fewest_files or self._most(below_bytes) < fewest_files:
                    continue
                limits = {"minFileSize": below_bytes, "maxFileSize": _TARGET_BYTES, "maxThreads": 1}
                with self._sql.setting({f"{_OPTIMIZE}.{k}": str(v) for k, v in limits.items()}):
                    done = self._sql.own(f"OPTIMIZE {table.sql_name}").collect()[0].metrics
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

    def _most(self, below_bytes: int) -> int:
        """The most files of under this size that any partition has."""
        files = DataFrame(self._table.snapshot.allFiles().toDF(), self._sql.spark)
        small = count_if(col("size") < below_bytes).alias("small")
        counts = files.groupBy(to_json("partitionValues")).agg(small)
        return int(counts.agg(largest("small")).collect()[0][0] or 0)
