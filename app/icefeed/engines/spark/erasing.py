"""Finds and removes erased rows on Spark. The SQL, which Spark's UI shows, has only hashes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from icefeed.config.settings import DestinationSettings
from icefeed.engines.spark.frames import with_missing_columns
from icefeed.engines.spark.jvm import translating_errors
from icefeed.engines.spark.sql.replacing import replacing_merge
from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.sql.transform import storable_columns
from icefeed.engines.spark.table import SparkTable
from icefeed.engines.spark.types import type_sql
from icefeed.engines.spark.versions import from_arrow, to_arrow
from icefeed.feed.schema.erased import keeps_deletes
from icefeed.schema.erased import FRACTION_ZEROS, HASH_DIGITS, ErasedValues
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import NUMBERS, Field, Scalar, Struct, plain_arrow
from icefeed.storage.files import SourceFile
from icefeed.storage.store import RangeStream
from icefeed.tables.purging import Path, RowMatch
from icefeed.worker.erased import scalar_path
from icefeed.worker.positions import IS_DELETE


class SparkRows:
    """The steps of a `Purger` that deal with rows."""

    _table: SparkTable

    def count_matching(self, match: RowMatch, by: Sequence[Field]) -> pa.Table:
        wanted = Struct(tuple(by))
        with translating_errors(f"read {self._table.name}"):
            rows = with_missing_columns(wanted, self._table.rows().where(_condition(match)))
            return to_arrow(rows.groupBy(*wanted.by_name).agg(functions.count("*")))

    def delete_matching(self, match: RowMatch) -> None:
        table = self._table
        with translating_errors(f"delete from {table.name}", may_conflict=True):
            table.sql.run_own(f"DELETE FROM {table.sql_name} WHERE {_condition(match)}")

    def replace_rows(self, keys: pa.Table, rows: pa.RecordBatch) -> None:
        table = self._table
        schema = table.info().schema
        with translating_errors(f"write to {table.name}", may_conflict=True):
            frame = from_arrow(table.sql.spark, pa.table(rows).cast(pa.schema(plain_arrow(schema))))
            with replacing_merge(table.sql, frame, schema, keys)(table.sql_name) as statement:
                table.sql.run_own(statement)


def without_erased(
    rows: DataFrame, erased: Sequence[ErasedValues], destination: DestinationSettings
) -> DataFrame:
    """Leaves out those of a transform's rows that have an erased value."""
    for values in erased:
        if scalar_path(storable_columns(rows), values.column):
            is_erased = _has_hash(values.path, values.salt, values.hashes)
            if keeps_deletes(values, destination):
                is_erased += f" AND NOT {IS_DELETE}"
            rows = rows.where(f"({is_erased}) IS NOT TRUE")
    return rows


class JavaFile(RangeStream):
    """A file that is read through one of Java's streams that can seek."""

    def __init__(self, file: SourceFile, open_stream: Callable[[], Any]) -> None:
        self._attempt = f"read {file.name}"
        super().__init__(file.size)
        self._stream = None
        with translating_errors(self._attempt):
            self._stream = open_stream()

    def _read_range(self, start: int, end: int) -> bytes:
        assert self._stream
        with translating_errors(self._attempt):
            self._stream.seek(start)
            return bytes(self._stream.readNBytes(end - start))

    def close(self) -> None:
        if self._stream and not self.closed:
            with translating_errors(self._attempt):
                self._stream.close()
        super().close()


def _condition(match: RowMatch) -> str:
    conditions = [_has_hash(path, match.salt, match.hashes) for path in match.paths]
    if match.rescued_hashes:
        is_rescued = _has_hash((RESCUED,), match.salt, match.rescued_hashes)
        conditions += [f"({_sql_name(path)} IS NULL AND {is_rescued})" for path in match.paths]
    return " OR ".join(conditions)


def _has_hash(path: Path, salt: str, hashes: Collection[str]) -> str:
    """Returns SQL for whether a column's value, in the table's type, has one of the hashes."""
    if not hashes:
        return "false"
    type_ = path[-1].type
    text = f"CAST(try_cast({_sql_name(path)} AS {type_sql(type_)}) AS STRING)"
    if isinstance(type_, Scalar) and type_.name in NUMBERS:
        text = f"regexp_replace({text}, r'{FRACTION_ZEROS}', '$1')"
    salted = f"concat(X'{salt.encode().hex()}', CAST({text} AS BINARY))"
    listed = ", ".join(f"'{digits}'" for digits in sorted(hashes))
    return f"left(sha2({salted}, 256), {HASH_DIGITS}) IN ({listed})"


def _sql_name(path: Path) -> str:
    return quoted(*(field.name for field in path))
