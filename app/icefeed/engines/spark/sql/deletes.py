"""Writes and reads `<table>_deletes`, which a late record is compared with besides the table.

It remembers the keys that an upsert has deleted, or the time of each record of a history.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from icefeed.config.settings import DestinationSettings
from icefeed.engines.spark.sql.session import SqlSession, quoted, string_literal
from icefeed.engines.spark.sql.transform import IS_DELETE
from icefeed.engines.spark.table import SparkTable
from icefeed.schema.types import Field, Struct

DELETED_AS_OF = "_icefeed_deleted_as_of"


@dataclass(frozen=True)
class MergeKey:
    """The columns that identify and order a table's rows, under the table's own names."""

    keys: Sequence[Field]
    order: Sequence[Field]
    """The path to the field of `order_by`. It is empty without one."""

    @classmethod
    def of(cls, table: Struct, destination: DestinationSettings) -> "MergeKey":
        keys = [field for key in destination.keys if (field := table.find(key))]
        order = table.path_to(destination.order_by) if destination.order_by else None
        return cls(keys, order or ())

    @property
    def order_name(self) -> str:
        """The name under which `<table>_deletes` keeps the value of `order_by`."""
        return "_".join(field.name for field in self.order)

    def key_columns(self, alias: str) -> list[str]:
        return [f"{alias}.{quoted(key.name)}" for key in self.keys]

    def order_column(self, alias: str) -> str:
        return f"{alias}.{quoted(*(field.name for field in self.order))}"

    def same_key(self, left: str, right: str) -> str:
        """Returns a condition: that the rows under these two aliases have the same key."""
        pairs = zip(self.key_columns(left), self.key_columns(right), strict=True)
        return " AND ".join(f"{ours} = {theirs}" for ours, theirs in pairs)


def rows_to_remember(
    sql: SqlSession,
    rows: DataFrame,
    merge_key: MergeKey,
    destination: DestinationSettings,
    job: str,
    batch: int,
    suffix: str = "",
) -> DataFrame:
    """Returns the rows to remember. `suffix` ends the names of the columns `key` and `order_by`."""
    keys = ", ".join(merge_key.key_columns("t"))
    order = merge_key.order_column("t")
    if destination.mode == "history":
        which = f"GROUP BY {keys}, {order}"
    else:
        which = f"WHERE {IS_DELETE} AND {order} IS NOT NULL GROUP BY {keys}"
    with sql.view(rows) as view:
        return sql.run_own(f"""
            SELECT {string_literal(job)} AS job, {batch:d}L AS batch, now() AS deleted_at,
                struct({keys}) AS key{suffix},
                struct(max({order}) AS {quoted(merge_key.order_name)}) AS order_by{suffix}
            FROM {view} t {which}""")


def remembered_query(
    deletes: SparkTable,
    merge_key: MergeKey,
    destination: DestinationSettings,
    job: str,
    batch: int,
    suffix: str = "",
) -> str:
    """Returns a query for the remembered keys, each with its DELETED_AS_OF.

    It leaves out this batch's own, which may be committed before the query runs.
    """
    order = quoted(f"order_by{suffix}", merge_key.order_name)
    this_batch = f"job = CAST(X'{job.encode().hex()}' AS STRING) AND batch >= {batch:d}"
    keys = ", ".join(merge_key.key_columns(f"key{suffix}"))
    groups = f"{keys}, {order}" if destination.mode == "history" else keys
    return f"""SELECT {keys}, max({order}) AS {DELETED_AS_OF} FROM {deletes.sql_name}
        WHERE deleted_at >= {_oldest_sql(destination)} AND NOT ({this_batch})
            AND key{suffix} IS NOT NULL
        GROUP BY {groups}"""


def forget_old(sql: SqlSession, deletes: SparkTable, destination: DestinationSettings) -> None:
    """Deletes the remembered keys that are older than `keep_deletes_for`."""
    if destination.keep_deletes_for_seconds is not None and deletes.has_rows():
        sql.run_own(f"DELETE FROM {deletes.sql_name} WHERE deleted_at < {_oldest_sql(destination)}")


def oldest_micros(destination: DestinationSettings) -> int:
    """Returns the time before which deletes are forgotten: 0 if they are kept for ever."""
    if destination.keep_deletes_for_seconds is None:
        return 0
    return int((time.time() - destination.keep_deletes_for_seconds) * 1e6)


def _oldest_sql(destination: DestinationSettings) -> str:
    return f"timestamp_micros({oldest_micros(destination)})"
