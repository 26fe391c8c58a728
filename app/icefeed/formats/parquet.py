"""Parquet, and the int96 times that Spark, Hive and Impala write.

Arrow gives an int96 either in nanoseconds, which wrap outside the years 1677 to 2262, or in
microseconds, which drop digits. So such columns are read both ways and compared.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icefeed.errors import BrokenFile
from icefeed.formats.plan import Chunk, Findings
from icefeed.formats.typed_files import (
    UNFIT_INT96,
    chunk_rows,
    note_schema,
    typed_chunks,
    unreadable_as,
)
from icefeed.schema.text import Misfit
from icefeed.schema.typed import table_type

_YEARS_1_TO_9999 = (-62_135_596_800 * 10**6, 253_402_300_800 * 10**6)
_MOST_MICROS_AS_NANOS = 2**63 // 1000 - 1
_BUFFER_BYTES = 1024**2


def parquet_chunks(file: Any, found: Findings) -> Iterator[Chunk]:
    with unreadable_as("Parquet"):
        coarse, fine = (_opened(file, unit) for unit in ("us", "ns"))
        pairs = list(zip(coarse.schema_arrow, fine.schema_arrow, strict=True))
        int96 = [field.name for field, twin in pairs if field.type != twin.type]
        fields = [f.with_type(_in_utc(f.type)) if f.name in int96 else f for f, _ in pairs]
        note_schema(table_type(pa.struct(fields)), found)
        # By row groups, since the footer's own count of rows may be wrong.
        for index in range(coarse.num_row_groups):
            group = coarse.metadata.row_group(index)
            size = chunk_rows(group.num_rows, group.total_byte_size)
            twins: Any = fine.iter_batches(size, [index], int96, False) if int96 else repeat(None)
            for batch, twin in zip(
                coarse.iter_batches(size, [index], None, False), twins, strict=False
            ):
                faults: dict[int, Misfit] = {}
                for name in int96:
                    column = _int96(batch[name], twin[name], name, faults)
                    batch = batch.set_column(batch.schema.get_field_index(name), name, column)
                yield from typed_chunks(batch, found, faults)


def _opened(file: Any, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _int96(coarse: pa.Array, fine: pa.Array, name: str, faults: dict[int, Misfit]) -> pa.Array:
    micros, nanos = _times(coarse, fine)
    is_finer = nanos != micros * 1000  # Both sides wrap alike.
    if is_finer.any() and (np.abs(micros) <= _MOST_MICROS_AS_NANOS).all():
        return fine.cast(_in_utc(fine.type))
    is_unfit = is_finer | (micros < _YEARS_1_TO_9999[0]) | (micros >= _YEARS_1_TO_9999[1])
    if is_unfit.any() and pa.types.is_nested(coarse.type):
        raise BrokenFile(f"inside {name!r}, {UNFIT_INT96}; write it with TIMESTAMP_MICROS")
    faults |= dict.fromkeys(np.flatnonzero(is_unfit).tolist(), Misfit(name, UNFIT_INT96))
    return coarse.cast(_in_utc(coarse.type))


def _times(coarse: pa.Array, fine: pa.Array) -> Any:
    """Two rows of integers: the int96 values at any depth, as each has them; 0 for null."""
    kind = coarse.type
    if kind == fine.type:
        return np.zeros((2, 0), np.int64)
    if pa.types.is_timestamp(kind):
        return np.stack([one.cast(pa.int64()).fill_null(0).to_numpy() for one in (coarse, fine)])
    inner = [one.flatten() if pa.types.is_struct(kind) else [one.values] for one in (coarse, fine)]
    return np.concatenate(list(map(_times, *inner)), axis=1)


def _in_utc(kind: pa.DataType) -> pa.DataType:
    """An int96 is an instant, though Arrow gives it no zone."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_utc(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_in_utc(kind.key_type), _in_utc(kind.item_type))
    if pa.types.is_list(kind):
        return pa.list_(_in_utc(kind.value_type))
    return pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) else kind
