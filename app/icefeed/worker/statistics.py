"""A data file's column statistics, as Iceberg's manifests hold them.

They come from the Parquet footer, except for floats: a footer has no NaN count, and without one
Spark answers `max(x)` from the bounds and misses the NaN.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icefeed.schema.types import DOUBLE, FLOAT, Field, Scalar, Struct, walk
from icefeed.worker.layout import TableLayout
from icefeed.worker.partitioning import leaf_column

_STRUCT_FORMATS = {
    "boolean": "<?",
    "int": "<i",
    "date": "<i",
    "bigint": "<q",
    "timestamp": "<q",
    "timestamp_ntz": "<q",
    "float": "<f",
    "double": "<d",
}


class Statistics:
    """Collects the column statistics of one data file while it is written."""

    def __init__(self, layout: TableLayout) -> None:
        self._modes = layout.metrics_modes
        self._leaves = [path for path in walk(layout.schema) if isinstance(path[-1].type, Scalar)]
        self._floats = [
            p for p in self._leaves if p[-1].type in (FLOAT, DOUBLE) and _has_one_value_a_row(p)
        ]
        self._nan_counts: dict[int | None, int] = {path[-1].id: 0 for path in self._floats}
        self._float_extremes: dict[int | None, list[float]] = defaultdict(list)

    def add(self, rows: pa.Table) -> None:
        """Takes in a row group's floats, of which the footer will say too little."""
        for path in self._floats:
            values = leaf_column(rows, path).drop_null().to_numpy()
            numbers = values[~np.isnan(values)]
            self._nan_counts[path[-1].id] += len(values) - len(numbers)
            # Each sign by itself, since numpy takes -0.0 for 0.0 and Iceberg orders them.
            negative = np.signbit(numbers)
            for side in (numbers[negative], numbers[~negative]):
                if len(side):
                    self._float_extremes[path[-1].id] += [float(side.min()), float(side.max())]

    def summarize(self, footer: pq.FileMetaData) -> dict[str, dict[int, Any]]:
        """Returns the finished file's statistics, by Iceberg's name for each and by field id."""
        statistics: dict[str, dict[int, Any]] = defaultdict(dict)
        row_groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        for index, path in enumerate(self._leaves):
            for name, value in self._column_statistics(
                path, [group.column(index) for group in row_groups]
            ):
                statistics[name][path[-1].id or 0] = value
        return dict(statistics)

    def _column_statistics(
        self, path: tuple[Field, ...], chunks: list[Any]
    ) -> Iterator[tuple[str, Any]]:
        field = path[-1]
        mode = self._modes.get(field.id or 0, "none")
        if mode == "none":
            return
        yield "column-sizes", sum(chunk.total_compressed_size for chunk in chunks)
        if not _has_one_value_a_row(path) or not all(chunk.is_stats_set for chunk in chunks):
            return
        yield "value-counts", sum(chunk.num_values for chunk in chunks)
        yield "null-value-counts", sum(chunk.statistics.null_count for chunk in chunks)
        if field.id in self._nan_counts:
            yield "nan-value-counts", self._nan_counts[field.id]
            extremes = sorted(
                self._float_extremes[field.id], key=lambda v: (v, math.copysign(1, v))
            )
        else:
            extremes = sorted(_footer_extremes(chunks, field))
        if extremes and mode != "counts":
            length = int(mode[len("truncate(") : -1]) if mode.startswith("truncate") else None
            yield "lower-bounds", _lower_bound(extremes[0], field, length)
            if (upper := _upper_bound(extremes[-1], field, length)) is not None:
                yield "upper-bounds", upper


def _has_one_value_a_row(path: tuple[Field, ...]) -> bool:
    """Whether the column is outside any list or map. Iceberg keeps no bounds for the others."""
    return all(isinstance(field.type, Struct) for field in path[:-1])


def _footer_extremes(chunks: list[Any], field: Field) -> list[Any]:
    """Returns the least and greatest value of each row group, or nothing if any lacks them."""
    filled = [c.statistics for c in chunks if c.statistics.null_count < c.num_values]
    if not all(statistics.has_min_max for statistics in filled):
        return []  # Parquet leaves out very long values; bounds from the rest would hide rows.
    extremes = [value for s in filled for value in (s.min_raw, s.max_raw)]
    if str(field.type).startswith("decimal"):
        return [int.from_bytes(v, signed=True) if isinstance(v, bytes) else v for v in extremes]
    return extremes


def _lower_bound(value: Any, field: Field, length: int | None) -> bytes:
    """Returns the value in Iceberg's binary form, with text or bytes cut to `length`."""
    if isinstance(value, bytes):
        return value[:length] if str(field.type) == "binary" else value.decode()[:length].encode()
    if packing := _STRUCT_FORMATS.get(str(field.type)):
        return struct.pack(packing, value)
    # A decimal's unscaled value, in the fewest bytes of two's complement.
    magnitude = value + 1 if value < 0 else value
    return bytes(value.to_bytes(magnitude.bit_length() // 8 + 1, signed=True))


def _upper_bound(value: Any, field: Field, length: int | None) -> bytes | None:
    """Returns an upper bound in Iceberg's binary form, or None if none is as short as `length`.

    A value that is cut has its last character or byte raised, so that it still is a bound.
    """
    if not isinstance(value, bytes) or length is None:
        return _lower_bound(value, field, None)
    is_text = str(field.type) != "binary"
    codes = [ord(char) for char in value.decode()] if is_text else list(value)
    if len(codes) <= length:
        return value
    codes = codes[:length]
    while codes and codes[-1] == (0x10FFFF if is_text else 0xFF):
        codes.pop()
    if not codes:
        return None
    # The code points between these two are surrogates, which UTF-8 cannot encode.
    codes[-1] = 0xE000 if codes[-1] == 0xD7FF else codes[-1] + 1
    return "".join(map(chr, codes)).encode() if is_text else bytes(codes)
