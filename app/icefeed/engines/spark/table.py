"""What Iceberg's and Delta's tables share on Spark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_plus

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.functions import col

from icefeed.engines.spark.frames import with_missing_columns
from icefeed.engines.spark.jvm import translated
from icefeed.engines.spark.sql.session import SqlSession, quoted
from icefeed.engines.spark.versions import from_arrow, to_arrow
from icefeed.schema.text import Code
from icefeed.schema.types import Field, Struct, plain_arrow
from icefeed.storage.files import is_local
from icefeed.tables.staged import Staged, TableInfo
from icefeed.tables.table import Table, Where

_LONGEST_LOCAL_NAME = 255
_LONGEST_PART_OF_A_KEY = 768  # Of 1,024.
_MOST_LITERALS = 20

Merge = Callable[[str], AbstractContextManager[str]]
"""Gives one MERGE into the table of this SQL name, which is also the one that it reads."""


@dataclass(frozen=True)
class Limit:
    """What a table cannot store."""

    condition: str
    """SQL that is true for such a row."""
    field: str | None
    reason: str
    code: str = Code.UNSTORABLE


def folder_limit(name: str, length: str, column: str, location: str) -> Limit:
    """`length` is SQL for the bytes that a partition's value takes in its folder's name."""
    most = _LONGEST_LOCAL_NAME if is_local(location) else _LONGEST_PART_OF_A_KEY
    reason = "it is too long to name a partition's folder; partition by a shorter value"
    return Limit(f"{length} > {most - len(quote_plus(name)) - 1}", column, reason)


class SparkTable(Table, ABC):
    """A table that Spark's own writer and MERGE can stage rows for."""

    _spark: SparkSession
    _sql: Callable[[], SqlSession]

    @property
    def sql(self) -> SqlSession:
        """A session in which bare names mean the tables beside this one."""
        return self._sql()

    @property
    @abstractmethod
    def sql_name(self) -> str: ...

    @abstractmethod
    def rows(self, as_refreshed: bool = False) -> DataFrame: ...

    @abstractmethod
    def stage_through_spark(self, rows: DataFrame, info: TableInfo) -> Staged:
        """`rows` have the table's names and types."""

    @abstractmethod
    def stage_merge(self, merge: Merge, info: TableInfo) -> Staged:
        """`merge` may be run again, until the batch is committed or discarded."""

    @abstractmethod
    def limits(self) -> list[Limit]:
        """What Spark's writer would fail on, or store as something else."""

    def stage(self, rows: pa.RecordBatch, info: TableInfo) -> Staged:
        plain = pa.schema(plain_arrow(info.schema))
        with translated(f"write to {self.name}"):
            frame = from_arrow(self._spark, pa.table(rows).cast(plain))
        return self.stage_through_spark(frame.coalesce(1), info)

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        wanted = Struct(tuple(columns))
        with translated(f"read {self.name}"):
            found = to_arrow(self._selected(wanted, where))
        yield found.cast(pa.schema(plain_arrow(wanted)))

    def count_by(self, columns: Sequence[Field], where: Where) -> pa.Table:
        wanted = Struct(tuple(columns))
        with translated(f"read {self.name}"):
            rows = self._selected(wanted, where)
            return to_arrow(rows.groupBy(*wanted.by_name).agg(functions.count("*")))

    def _selected(self, wanted: Struct, where: Where) -> DataFrame:
        rows = self.rows()
        for name, values in where.items():
            if isinstance(values, range):
                rows = rows.where(col(name).between(values.start, values.stop - 1))
            elif len(values) <= _MOST_LITERALS:
                rows = rows.where(col(name).isin(list(values)))
            else:
                keys = from_arrow(self._spark, pa.table({name: list(values)}))
                rows = rows.join(keys, name, "left_semi")
        return with_missing_columns(wanted, rows).select(*wanted.by_name)

    def row_counts(self, by: Field | None = None) -> dict[Any, int]:
        with translated(f"read {self.name}"):
            rows = self.rows(as_refreshed=True)
            if by is None:
                return {None: rows.count()}
            counts = to_arrow(rows.groupBy(by.name).agg(functions.count("*")))
        return dict(zip(*(column.to_pylist() for column in counts.columns), strict=True))

    def delete(self, keys: pa.Table) -> None:
        self.refresh()
        if self.has_rows():
            with (
                translated(f"delete from {self.name}", may_conflict=True),
                self._deleting(keys, self.sql_name) as statement,
            ):
                self.sql.run_own(statement)

    @contextmanager
    def _deleting(self, keys: pa.Table, target: str) -> Iterator[str]:
        same = " AND ".join(f"t.{n} = k.{n}" for n in map(quoted, keys.column_names))
        with self.sql.view(from_arrow(self.sql.spark, keys)) as view:
            yield f"MERGE INTO {target} t USING {view} k ON {same} WHEN MATCHED THEN DELETE"
