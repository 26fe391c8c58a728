"""Splits rows by Iceberg partition."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, compress
from urllib.parse import quote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg_core import transform as transforms

from icefeed.schema.types import Field, walk
from icefeed.worker.layout import PartitionField, TableLayout

PartitionValue = str | int | bool | None

# Readers take the value from the manifest; the folder is for people, and must fit a file system.
_LONGEST_FOLDER = 120
_TIME_UNITS = {"year": "Y", "month": "M", "hour": "h"}


@dataclass(frozen=True)
class PartitionKey:
    """Identifies one partition of a table."""

    values: tuple[PartitionValue, ...] = ()
    """The partition's values, in Iceberg's JSON form for single values."""
    folders: str = ""
    """The path of its data files below the table's, such as `day=2026-01-05/`."""
    stored: tuple[object, ...] = field(default=(), compare=False)
    """The values as a manifest holds them, where a date or time is a number."""


def leaf_column(rows: pa.RecordBatch | pa.Table, path: tuple[Field, ...]) -> pa.Array:
    """Returns a column that may lie inside structs. It is null wherever one of those is."""
    names = [field.name for field in path]
    return reduce(lambda c, name: pc.struct_field(c, [name]), names[1:], rows.column(names[0]))


class Partitioner:
    """Splits batches of rows by the partition spec of one table."""

    def __init__(self, layout: TableLayout) -> None:
        paths = {path[-1].id: path for path in walk(layout.schema)}
        self._fields = [(field, paths.get(field.source_id, ())) for field in layout.partitions]

    def split(self, rows: pa.RecordBatch) -> Iterator[tuple[PartitionKey, pa.RecordBatch]]:
        if not self._fields:
            yield PartitionKey(), rows
            return
        columns = {
            str(index): _apply_transform(rows, field, path)
            for index, (field, path) in enumerate(self._fields)
        }
        keyed = pa.table(columns | {"row": np.arange(rows.num_rows)})
        groups = keyed.group_by(list(columns), use_threads=False).aggregate([("row", "list")])
        for group, positions in enumerate(groups["row_list"]):
            scalars = tuple(groups[name][group] for name in columns)
            values = tuple(map(_json_value, scalars))
            folders = "".join(map(_folder, (field for field, _ in self._fields), values))
            part = rows if groups.num_rows == 1 else rows.take(positions.values)
            yield PartitionKey(values, folders, tuple(map(_manifest_value, scalars))), part


def _apply_transform(
    rows: pa.RecordBatch, field: PartitionField, path: tuple[Field, ...]
) -> pa.Array:
    """Returns each row's value for one field of the partition spec."""
    if field.transform == "void":
        return pa.nulls(rows.num_rows, pa.int32())
    column = leaf_column(rows, path)
    if field.transform == "identity":
        return column
    arguments = () if field.width is None else (field.width,)
    return getattr(transforms, field.transform)(column, *arguments)


def _json_value(value: pa.Scalar) -> PartitionValue:
    if not value.is_valid:
        return None
    if pa.types.is_date(value.type):
        return _iso_text(value.value, "D")
    if pa.types.is_timestamp(value.type):
        return _iso_text(value.value, "us") + ("+00:00" if value.type.tz else "")
    plain = value.as_py()
    if isinstance(plain, bytes):
        return plain.hex().upper()
    return plain if isinstance(plain, str | int) else f"{plain:f}"


def _manifest_value(value: pa.Scalar) -> object:
    return value.value if value.is_valid and pa.types.is_temporal(value.type) else value.as_py()


def _iso_text(since_1970: int, unit: str) -> str:
    # Python's own dates end with 9999, which a last-day-of-9999 in New York passes in UTC.
    text = str(np.datetime64(since_1970, unit))  # type: ignore[call-overload]
    return "+" + text if text[:5].isdigit() else text


def _folder(field: PartitionField, value: PartitionValue) -> str:
    """Returns the folder `name=value/`, escaped and cut to a length that file systems take."""
    if isinstance(value, int) and field.transform in _TIME_UNITS:
        value = _iso_text(value, _TIME_UNITS[field.transform]).replace("T", "-")
    if value is None:
        text = "null"
    elif isinstance(value, bool):
        text = str(value).lower()
    else:
        text = str(value)
    # It is cut between characters, since half an escape would make the path no URI.
    escaped = [*map(quote_plus, field.name), "=", *map(quote_plus, text[:_LONGEST_FOLDER])]
    ends = accumulate(map(len, escaped))
    return "".join(compress(escaped, (end <= _LONGEST_FOLDER for end in ends))) + "/"
