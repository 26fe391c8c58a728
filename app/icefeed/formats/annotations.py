"""What a writer recorded beside a typed file's columns: the types that the format lacks, and the
calendar."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.times import EPOCH
from icefeed.schema.typed import PER_DAY, simplified, since_1970, table_type
from icefeed.schema.types import Type
from icefeed.schema.zones import parse_zone

ColumnPath = tuple[str, ...]
"""Through structs; a list or a map adds no step."""
LeafChange = Callable[[pa.Array, ColumnPath], pa.Array]

_FIRST_GREGORIAN_DAY = -141_427  # 15 October 1582
_FIRST_DAY = -719_164  # 1 January of the year 1, in the Julian calendar
# Before 1900, Java's old classes know no local mean time.
_FIRST_DAY_OF_1900 = -25_567
_SECOND = timedelta(seconds=1)
_SPARK = "org.apache.spark."


@dataclass(frozen=True)
class Calendar:
    """Which of a file's values count days as Java's old classes do: by the Julian calendar
    before 1582. 0001-01-01, a common stand-in for no date, would be off by two days."""

    dates: bool = False
    times: bool = False
    int96: bool = False
    zone: tzinfo = UTC

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Calendar":
        if version := metadata.get(_SPARK + "version"):
            is_old = version < "3.0" or _SPARK + "legacyDateTime" in metadata
            int96 = version < "3.1" or _SPARK + "legacyINT96" in metadata
            return cls(is_old, is_old, int96, parse_zone(metadata.get(_SPARK + "timeZone", "UTC")))
        is_hives = "false" in (
            metadata.get("writer.date.proleptic"),
            metadata.get("writer.proleptic"),
        )
        return cls(is_hives, is_hives, is_hives)

    def gregorian(self, value: int, unit: str) -> int:
        """The number that gives the same date and time of day in today's calendar."""
        per_day = PER_DAY[unit]
        if not (_FIRST_DAY - 1) * per_day <= value < _FIRST_DAY_OF_1900 * per_day:
            return value
        zone = UTC if unit == "D" else self.zone
        now = datetime.now(zone)
        standard = (now.utcoffset() or timedelta()) - (now.dst() or timedelta())
        day, rest = divmod(value + standard // _SECOND * per_day // 86_400, per_day)
        day = _gregorian_day(day)
        noon = EPOCH + timedelta(days=max(day, _FIRST_DAY + 3), hours=12)
        offset = noon.replace(tzinfo=zone).utcoffset() or timedelta()
        return day * per_day + rest - offset // _SECOND * per_day // 86_400

    def rebased(self, column: pa.Array) -> pa.Array:
        numbers, unit = since_1970(column)
        is_old = pc.less(numbers, _FIRST_DAY_OF_1900 * PER_DAY[unit]).fill_null(False)
        if not is_old.true_count:
            return column
        old = numbers.filter(is_old).dictionary_encode()
        new = pa.array([self.gregorian(n, unit) for n in old.dictionary.to_pylist()], column.type)
        return pc.replace_with_mask(column, is_old, new.take(old.indices))


def map_leaves(batch: pa.RecordBatch, change: LeafChange) -> pa.RecordBatch:
    """With `change` applied to every column that is not nested, at any depth."""
    names = batch.schema.names
    columns = [_changed(c, (name,), change) for name, c in zip(names, batch.columns, strict=True)]
    return pa.RecordBatch.from_arrays(columns, names)


def stated_type(schema: pa.Schema, change: LeafChange | None) -> Type:
    if change:
        empty = pa.RecordBatch.from_arrays([pa.nulls(0, f.type) for f in schema], schema.names)
        schema = map_leaves(empty, change).schema
    return table_type(pa.struct(schema))


def leaves(fields: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, pa.Field]]:
    """Of a schema or a struct, in the order of Parquet's columns."""
    for field in fields:
        yield from _leaves(field, (*path, field.name))


def apply_annotation(column: pa.Array, annotation: str | None) -> pa.Array:
    """`annotation` is the name of one of Spark's types, or `period` or `duration`."""
    kind, _, detail = (annotation or "").partition(" ")
    if kind == "period":
        import pandas as pd

        column = simplified(column)
        periods = pd.PeriodIndex.from_ordinals(column.fill_null(0).to_numpy(), freq=detail)
        return pc.if_else(column.is_valid(), pa.array(periods.astype(str), pa.string()), None)
    if kind == "duration":
        return pa.array([data and duration_text(data) for data in column.to_pylist()], pa.string())
    if kind == "timestamp_ntz" and column.type == pa.int64():
        return column.view(pa.timestamp("us"))
    if kind == "interval" and column.type == pa.int32():
        return pc.binary_join_element_wise("P", column.cast(pa.string()), "M", "")
    return (
        column.view(pa.duration("us"))
        if kind == "interval" and column.type == pa.int64()
        else column
    )


def field_annotation(field: pa.Field) -> str | None:
    metadata = decoded_metadata(field.metadata)
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return f"period {field.type.freq}"
    if metadata.get("ARROW:extension:name") == "pandas.period":
        return f"period {json.loads(metadata['ARROW:extension:metadata'])['freq']}"
    return metadata.get("spark.sql.catalyst.type")


def spark_types(type_: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, str]]:
    """From the schema that Spark puts in a Parquet file, as JSON."""
    match type_:
        case {"fields": fields}:
            for field in fields:
                yield from spark_types(field["type"], (*path, field["name"]))
        case {"elementType": inner} | {"valueType": inner}:
            yield from spark_types(inner, path)
        case str():
            yield path, type_


def duration_text(data: bytes) -> str:
    months, days, millis = struct.unpack("<III", data)
    return f"P{months}M{days}DT{millis // 1000}.{millis % 1000:03}S"


def decoded_metadata(metadata: Mapping[bytes, bytes] | None) -> dict[str, str]:
    return {
        k.decode(errors="replace"): v.decode(errors="replace") for k, v in (metadata or {}).items()
    }


def _gregorian_day(day: int) -> int:
    if day >= _FIRST_GREGORIAN_DAY:
        return day
    # Years that start in March end with their leap day.
    year, day_of_year = divmod(4 * (day + 719_470) + 3, 1461)
    return int(np.datetime64(f"{year:04}-03-01").astype(int)) + day_of_year // 4


def _leaves(field: pa.Field, path: ColumnPath) -> Iterator[tuple[ColumnPath, pa.Field]]:
    kind = getattr(field.type, "storage_type", field.type)
    if pa.types.is_struct(kind):
        yield from leaves(kind, path)
    elif pa.types.is_map(kind):
        yield from _leaves(kind.key_field, (*path, ""))
        yield from _leaves(kind.item_field, path)
    elif hasattr(kind, "value_field"):
        yield from _leaves(kind.value_field, path)
    else:
        yield path, field


def _changed(column: pa.Array, path: ColumnPath, change: LeafChange) -> pa.Array:
    if not pa.types.is_nested(column.type) or pa.types.is_union(column.type):
        return change(column, path)
    column = simplified(column)
    kind, mask = column.type, column.is_null() if column.null_count else None
    if pa.types.is_struct(kind):
        members = [_changed(column.field(i), (*path, f.name), change) for i, f in enumerate(kind)]
        return pa.StructArray.from_arrays(members, kind.names, mask=mask) if members else column
    offsets = column.offsets.to_numpy()
    if pa.types.is_map(kind):
        keys, items = (
            _changed(column.keys, (*path, ""), change),
            _changed(column.items, path, change),
        )
        return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
    return pa.ListArray.from_arrays(offsets, _changed(column.values, path, change), mask=mask)
