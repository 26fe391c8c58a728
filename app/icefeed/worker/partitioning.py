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
    values: tuple[PartitionValue, ...] = ()
    """In Iceberg's JSON form for single values."""
    folders: str = ""
    stored: tuple[object, ...] = field(default=(), compare=False)
    """As a manifest holds them: a date or time is a number."""


def leaf_column(rows: pa.RecordBatch | pa.Table, path: tuple[Field, ...]) -> pa.Array:
    """A column inside structs, null wherever one of them is."""
    names = [field.name for field in path]
    return reduce(lambda c, name: pc.struct_field(c, [name]), names[1:], rows.column(names[0]))


class Partitioner:
    def __init__(self, layout: TableLayout) -> None:
        paths = {path[-1].id: path for path in walk(layout.schema)}
        self._fields = [(field, paths.get(field.source_id, ())) for field in layout.partitions]

    def split(self, rows: pa.RecordBatch) -> Iterator[tuple[PartitionKey, pa.RecordBatch]]:
        if not self._fields:
            yield PartitionKey(), rows
            return
        columns = {
            str(index): _transformed(rows, field, path)
            for index, (field, path) in enumerate(self._fields)
        }
        keyed = pa.table(columns | {"row": np.arange(rows.num_rows)})
        groups = keyed.group_by(list(columns), use_threads=False).aggregate([("row", "list")])
        for group, positions in enumerate(groups["row_list"]):
            scalars = tuple(groups[name][group] for name in columns)
            values = tuple(map(_json_value, scalars))
            folders = "".join(map(_folder, (field for field, _ in self._fields), values))
            part = rows if groups.num_rows == 1 else rows.take(positions.values)
            yield PartitionKey(values, folders, tuple(map(_stored, scalars))), part


def _transformed(rows: pa.RecordBatch, field: PartitionField, path: tuple[Field, ...]) -> pa.Array:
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
        return _iso(value.value, "D")
    if pa.types.is_timestamp(value.type):
        return _iso(value.value, "us") + ("+00:00" if value.type.tz else "")
    plain = value.as_py()
    if isinstance(plain, bytes):
        return plain.hex().upper()
    return plain if isinstance(plain, str | int) else f"{plain:f}"


def _stored(value: pa.Scalar) -> object:
    return value.value if value.is_valid and pa.types.is_temporal(value.type) else value.as_py()


def _iso(since_1970: int, unit: str) -> str:
    # Python's own dates end with 9999, which a last-day-of-9999 in New York passes in UTC.
    text = str(np.datetime64(since_1970, unit))  # type: ignore[call-overload]
    return "+" + text if text[:5].isdigit() else text


def _folder(field: PartitionField, value: PartitionValue) -> str:
    if isinstance(value, int) and field.transform in _TIME_UNITS:
        value = _iso(value, _TIME_UNITS[field.transform]).replace("T", "-")
    text = (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
    escaped = [*map(quote_plus, field.name), "=", *map(quote_plus, text[:_LONGEST_FOLDER])]
    ends = accumulate(map(len, escaped))  # Half an escape would make the path no URI.
    return "".join(compress(escaped, (end <= _LONGEST_FOLDER for end in ends))) + "/"
