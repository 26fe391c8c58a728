"""Holds a batch's rows against the table: which cannot be stored, and how many are left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from icefeed.config.settings import Settings
from icefeed.engines.spark.sql.deletes import MergeKey
from icefeed.engines.spark.sql.session import SqlSession, quoted
from icefeed.engines.spark.sql.transform import IS_DELETE
from icefeed.engines.spark.table import Limit
from icefeed.engines.spark.types import to_spark, type_sql
from icefeed.engines.spark.versions import to_arrow
from icefeed.schema.text import Code
from icefeed.schema.types import (
    DOUBLE,
    FLOAT,
    NUMBERS,
    UUID,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    Type,
    joined,
)
from icefeed.worker.positions import POSITION, ROW_BITS, RefusedRows

_REQUIRED = "a value is required"
_A_UUID = "'^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$'"


def find_refusals(sql: SqlSession, source: str, limits: Sequence[Limit]) -> list[RefusedRows]:
    """Each row of `source` under the first limit that it breaks."""
    if not limits:
        return []
    cases = " ".join(f"WHEN {limit.condition} THEN {index}" for index, limit in enumerate(limits))
    marked = sql.run_own(f"SELECT {POSITION}, CASE {cases} END AS fault FROM {source}")
    found = to_arrow(marked.where("fault IS NOT NULL"))
    return [
        RefusedRows(limit.field, limit.reason, limit.code, positions.to_numpy().tobytes())
        for index, limit in enumerate(limits)
        if len(positions := found.filter(pc.field("fault") == index)[POSITION])
    ]


def surviving_records(sql: SqlSession, rows: DataFrame) -> dict[int, int]:
    """By the rank of their piece."""
    counts = f"shiftright({POSITION}, {ROW_BITS}), count(DISTINCT {POSITION})"
    return {row[0]: row[1] for row in sql.select(rows, counts, "GROUP BY 1").collect()}


def in_table_types(rows: DataFrame, table: Struct) -> DataFrame:
    """And under its names, at any depth. Other columns stay as they are."""
    fields = [
        to_spark(Struct((column,)))[0] if (column := table.find(field.name)) else field
        for field in rows.schema
    ]
    return rows.to(StructType(fields))


def schema_limits(given: Struct, table: Struct, settings: Settings) -> Iterator[Limit]:
    """What the conform step would refuse, had the rows come from a file as they are."""
    destination = settings.destination
    merge_key = MergeKey.of(table, destination)
    # A change's soft delete needs values only if its row is new, which a later check finds out.
    needs_values = destination.soft_delete and not settings.source.changes
    is_stored = "true" if needs_values else f"NOT {IS_DELETE}"
    for field in given.fields:
        if (column := table.find(field.name)) is None:
            continue
        name = quoted(field.name)
        if column in merge_key.keys:
            yield Limit(f"{name} IS NULL", column.name, _REQUIRED, Code.REQUIRED)
        elif column.required:
            yield Limit(f"{name} IS NULL AND {is_stored}", column.name, _REQUIRED, Code.REQUIRED)
        yield from _inside(name, field.type, column.type, column.name)
    if merge_key.order:
        order, path = merge_key.order_column("t"), ".".join(field.name for field in merge_key.order)
        if merge_key.order[-1].type in (FLOAT, DOUBLE):
            yield Limit(
                f"isnan({order})", path, "NaN would outrank every later record", Code.BAD_VALUE
            )
        # A rescued null would pass for the oldest time, and a version must begin at some time.
        if settings.source.bad_rows == "rescue" or destination.mode == "history":
            reason = "destination.order_by needs a value that fits"
            yield Limit(f"{order} IS NULL", path, reason, Code.REQUIRED)


def _inside(value: str, given: Type, stored: Type, path: str) -> Iterator[Limit]:
    match given, stored:
        case Struct(), Struct():
            for member in given.fields:
                if column := stored.find(member.name):
                    inner = f"{value}.{quoted(member.name)}"
                    for limit in _member(inner, member, column, joined(path, column.name)):
                        yield replace(limit, condition=f"{value} IS NOT NULL AND {limit.condition}")
        case Array(), Array():
            item = f"item{len(value)}"
            for limit in _member(item, given.item, stored.item, path):
                yield replace(limit, condition=f"exists({value}, {item} -> {limit.condition})")
        case Map(), Map():
            yield from _inside(f"map_keys({value})", Array(given.key), Array(stored.key), path)
            yield from _inside(
                f"map_values({value})", Array(given.value), Array(stored.value), path
            )
        case Scalar(), Scalar() if given.name in NUMBERS and given != stored:
            yield from _of_numbers(value, given, stored, path)
        case _ if stored == UUID:
            yield Limit(f"{value} NOT RLIKE {_A_UUID}", path, "it is not a UUID", Code.BAD_VALUE)


def _member(value: str, given: Field, stored: Field, path: str) -> Iterator[Limit]:
    if stored.required:
        yield Limit(f"{value} IS NULL", path, _REQUIRED, Code.REQUIRED)
    yield from _inside(value, given.type, stored.type, path)


def _of_numbers(value: str, given: Scalar, stored: Scalar, path: str) -> Iterator[Limit]:
    cast = f"try_cast({value} AS {type_sql(stored)})"
    is_lost = f"{value} IS NOT NULL AND {cast} IS NULL"
    is_changed = f"NOT try_cast({cast} AS {type_sql(given)}) <=> {value}"
    if stored in (FLOAT, DOUBLE):  # They round a fraction by nature, but not an id.
        is_lost = f"({cast} = 0 OR abs({cast}) = double('inf')) AND {is_changed}"
        as_printed = f"try_cast(string({cast}) AS {type_sql(given)})"
        is_changed += f" AND {value} % 1 = 0 AND NOT {as_printed} <=> {value}"
    yield Limit(
        is_lost, path, f"the transform's value is out of range for {stored}", Code.OUT_OF_RANGE
    )
    yield Limit(
        is_changed,
        path,
        f"the transform's value has more digits than {stored} can hold",
        Code.INEXACT,
    )
