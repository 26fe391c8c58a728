"""Gives keys one order and one hash, in which values are equal exactly if they are in SQL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg_core import transform

from icefeed.merge.arrays import canonical_floats

Key = tuple[tuple[bool, Any], ...]
"""A key as Python compares it: for each column, whether it is null, and its `comparable` value."""
Hashes = npt.NDArray[np.uint64]

_MOST_BUCKETS = 2**31 - 1
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def comparable(values: pa.Array) -> pa.Array:
    """Returns integers, text, bytes or decimals, which Arrow and Python sort in the same way.

    A date or a time becomes the number that Iceberg stores. Floats do not keep their order.
    """
    kind = values.type
    if pa.types.is_boolean(kind):
        return values.cast(pa.int32())
    if pa.types.is_floating(kind):
        values = canonical_floats(values)
    if pa.types.is_floating(kind) or pa.types.is_temporal(kind):
        return values.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    return values


def key_columns(rows: pa.RecordBatch, names: Sequence[str]) -> list[pa.Array]:
    return [comparable(rows[name]) for name in names]


def key_at(columns: Sequence[pa.Array], row: int) -> Key:
    """Returns a row's key, given the `key_columns`."""
    values = (column[row].as_py() for column in columns)
    return tuple((value is None, value) for value in values)


def sorted_by_key(rows: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    """Returns the rows in the order of their `Key`."""
    keys = pa.record_batch(key_columns(rows, names), list(names))
    order = [(pc.field(name), "ascending") for name in names]
    return rows.take(pc.sort_indices(keys, order))


def hashes(columns: Sequence[pa.Array]) -> Hashes:
    """Returns a hash of each row's key, given the `key_columns`. Its high bits are the best."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if pa.types.is_decimal(column.type):
            # A mapped file aligns them to 8 bytes, and the transform crashes unless it is 16.
            column = column.view(pa.binary(16)).cast(pa.binary())
        if not pa.types.is_integer(column.type):
            column = transform.bucket(column, _MOST_BUCKETS)
        mixed ^= column.fill_null(0).to_numpy().astype(np.uint64)
        mixed = rehashed(mixed)
    return mixed


def rehashed(hashes: Hashes) -> Hashes:
    """Returns other hashes, whose high bits depend on all the bits of these."""
    return (hashes ^ (hashes >> np.uint64(32))) * _MIXER
