"""Parquet, and the int96 times that Spark, Hive and Impala write.

Arrow gives an int96 either in nanoseconds, which wrap outside the years 1677 to 2262, or in
microseconds, which drop digits. So such columns are read both ways and compared.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icefeed.errors import BrokenFile
from icefeed.formats.annotations import (
    Calendar,
    ColumnPath,
    apply_annotation,
    decoded_metadata,
    field_annotation,
    leaves,
    map_leaves,
    spark_types,
    stated_type,
)
from icefeed.formats.bytes.streams import BLOCK_BYTES
from icefeed.formats.plan import Chunk, Findings
from icefeed.formats.typed_files import (
    TypedRows,
    check_count,
    joined_files_error,
    needed_columns,
    note_schema,
    rows_at_once,
    section_chunks,
    unreadable_as,
)
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.typed import outside_storable_years
from icefeed.schema.types import Struct, Type

UNFIT_INT96 = "its int96 time is outside the years 1 to 9999"
_SPARK_SCHEMA = "org.apache.spark.sql.parquet.row.metadata"
_JOINT = b"PAR1PAR1"
_BUFFER_BYTES = 1024**2
_FIRST_ROWS = 4


def parquet_chunks(file: Any, schema: Struct | None, found: Findings) -> Iterator[Chunk]:
    with unreadable_as("Parquet"):
        parquet = _Parquet(file, found)
        note_schema(parquet.own_schema(), found)
        parquet.refuse_variants(schema)
        columns = needed_columns(schema, found)
        for index in range(parquet.footer.num_row_groups):
            yield from section_chunks(partial(parquet.read, index), columns, "Parquet", found)
        # Some writers leave the total at 0.
        check_count(found.lines, parquet.footer.num_rows or found.lines, "the file")


class _Parquet:
    def __init__(self, file: Any, found: Findings) -> None:
        self._file = file
        self._found = found
        self.footer = footer = pq.read_metadata(file)
        self._schema = self._opened("us").schema_arrow
        self._leaves = list(leaves(self._schema))
        metadata = decoded_metadata(footer.metadata)
        self._calendar = Calendar.of(metadata)
        found.avro_schema = metadata.get("parquet.avro.schema")
        of_spark = dict(spark_types(json.loads(metadata.get(_SPARK_SCHEMA, "{}"))))
        self._variants = [path for path, name in of_spark.items() if name == "variant"]
        self._annotations = {p: name for p, name in of_spark.items() if name.startswith("interval")}
        self._int96: set[ColumnPath] = set()
        for index, (path, field) in enumerate(self._leaves):
            column = footer.schema.column(index)
            if column.physical_type == "INT96":
                self._int96.add(path)
            if annotation := (
                "duration" if column.converted_type == "INTERVAL" else field_annotation(field)
            ):
                self._annotations[path] = annotation
        self._has_changes = self._int96 or self._annotations or self._calendar != Calendar()
        self._check_single()

    def own_schema(self) -> Type:
        return stated_type(self._schema, self._as_meant if self._has_changes else None)

    def refuse_variants(self, schema: Struct | None) -> None:
        """Arrow gives the two parts of their encoding, which suits only a struct of those."""
        for path in self._variants:
            name = ".".join(path)
            is_raw = schema and schema.path_to(f"{name}.metadata")
            if (schema is None or schema.reads(path[0])) and not is_raw:
                raise BrokenFile(
                    f"its column {name} is a variant, which icefeed cannot read; write it with "
                    "to_json(), or declare a schema without it"
                )

    def read(self, index: int, columns: list[str] | None) -> Iterator[TypedRows]:
        """A few rows first: a column's size in the footer is that of its encoding."""
        group = self.footer.row_group(index)
        size = values = 0
        for place, (path, _) in enumerate(self._leaves):
            chunk = group.column(place)
            if self.footer.schema.column(place).max_repetition_level == 0:
                check_count(chunk.num_values, group.num_rows, f"its column {path[0]}")
            if columns is None or path[0] in columns:
                size, values = size + chunk.total_uncompressed_size, values + chunk.num_values
        most = rows_at_once(group.num_rows, size, values)
        int96 = sorted({path[0] for path in self._int96 if columns is None or path[0] in columns})
        # Each reading needs a reader of its own, which holds the size of its next batch.
        readers = [self._opened(unit) for unit in ["us", *["ns"] * bool(int96)]]
        count, step = 0, min(most, _FIRST_ROWS)
        twins: Any = (
            readers[-1].iter_batches(step, [index], int96, False) if int96 else repeat(None)
        )
        for batch, twin in zip(
            readers[0].iter_batches(step, [index], columns, False), twins, strict=False
        ):
            count += batch.num_rows
            step = min(most, 16 * step, rows_at_once(batch.num_rows, batch.get_total_buffer_size()))
            for reader in readers:
                reader.reader.set_batch_size(step)
            faults: dict[int, BadRow] = {}
            for name in int96:
                faults |= self._int96_faults(batch[name], twin[name], name)
            yield TypedRows(
                map_leaves(batch, self._as_meant) if self._has_changes else batch, faults
            )
        check_count(count, group.num_rows, f"its row group {index + 1}")

    def _opened(self, int96_unit: str) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._file,
            metadata=self.footer,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    def _as_meant(self, column: pa.Array, path: ColumnPath) -> pa.Array:
        calendar, kind = self._calendar, column.type
        if path in self._int96:  # An instant, though Arrow gives it no zone.
            column = column.view(pa.timestamp(kind.unit, "UTC"))
            is_julian = calendar.int96
        else:
            is_julian = (
                calendar.dates
                if pa.types.is_date32(kind)
                else calendar.times and bool(getattr(kind, "tz", None))
            )
        return (
            calendar.rebased(column)
            if is_julian
            else apply_annotation(column, self._annotations.get(path))
        )

    def _int96_faults(self, coarse: pa.Array, fine: pa.Array, name: str) -> dict[int, BadRow]:
        micros, nanos = _times(coarse, fine)
        rest = nanos - micros * 1000  # Both sides wrap alike.
        is_unfit = (rest < 0) | (rest >= 1000)
        if (is_far := outside_storable_years(pa.array(micros, pa.timestamp("us")))) is not None:
            is_unfit |= is_far.to_numpy(zero_copy_only=False)
        if (rest[~is_unfit]).any():
            self._found.note_times_cut(name)
        if is_unfit.any() and pa.types.is_nested(coarse.type):
            raise BrokenFile(f"inside {name}, {UNFIT_INT96}; write it with TIMESTAMP_MICROS")
        return dict.fromkeys(
            np.flatnonzero(is_unfit).tolist(), BadRow(name, UNFIT_INT96, RejectCode.MISREAD)
        )

    def _check_single(self) -> None:
        """The footer of a file that was joined on would be taken for the first one's. What it
        does not account for is then at least as long as that first file."""
        footer, file = self.footer, self._file
        groups = map(footer.row_group, range(footer.num_row_groups))
        used = sum(g.column(i).total_compressed_size for g in groups for i in range(g.num_columns))
        unused = file.seek(0, os.SEEK_END) - footer.serialized_size - used
        for start in range(0, unused, BLOCK_BYTES):
            file.seek(start)
            if _JOINT in file.read(min(unused - start, BLOCK_BYTES) + len(_JOINT)):
                raise joined_files_error("Parquet")


def _times(coarse: pa.Array, fine: pa.Array) -> Any:
    """Two rows of integers: the int96 values at any depth, as each has them; 0 for null."""
    kind = coarse.type
    if kind == fine.type:
        return np.zeros((2, 0), np.int64)
    if pa.types.is_timestamp(kind):
        return np.stack([one.cast(pa.int64()).fill_null(0).to_numpy() for one in (coarse, fine)])
    inner = [one.flatten() if pa.types.is_struct(kind) else [one.values] for one in (coarse, fine)]
    return np.concatenate(list(map(_times, *inner)), axis=1)
