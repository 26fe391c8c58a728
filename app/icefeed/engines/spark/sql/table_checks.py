"""Checks a batch's rows against the table's schema, and counts the records that are left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from icefeed.config.settings import Settings
from icefeed.engines.spark.sql.session import SqlSession, quoted
from icefeed.engines.spark.table import Limit
from icefeed.engines.spark.types import to_spark, type_sql
from icefeed.engines.spark.versions import to_arrow
from icefeed.schema.causes import RejectCode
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
    dotted_name,
)
from icefeed.worker.positions import IS_DELETE, POSITION, ROW_BITS, RefusedRows

_REQUIRED = "a value is required"
_UUID_PATTERN = "'^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$'"


def find_refusals(sql: SqlSession, source: str, limits: Sequence[Limit]) -> list[RefusedRows]:
    """Returns the rows that break any of the limits, each under the first that it breaks.

    `source` is what follows FROM in a query, and has the column POSITION.
    """
    if not limits:
        return []
    cases = " ".join(f"WHEN {limit.condition} THEN {index}" for index, limit in enumerate(limits))
    marked = sql.run_own(f"SELECT {POSITION}, CASE {cases} END AS fault FROM {source}")
    faults = to_arrow(marked.where("fault IS NOT NULL"))
    refusals = []
    for index, limit in enumerate(limits):
        positions = faults.filter(pc.field("fault") == index)[POSITION]
        if len(positions):
            packed = positions.to_numpy().tobytes()
            refusals.append(RefusedRows(limit.field, limit.reason, limit.code, packed))
    return refusals


def surviving_records(sql: SqlSession, rows: DataFrame) -> dict[int, int]:
    """Counts the records that still have a row, by the rank of their piece."""
    counts = f"shiftright({POSITION}, {ROW_BITS}), count(DISTINCT {POSITION})"
    return {row[0]: row[1] for row in sql.select(rows, counts, "GROUP BY 1").collect()}


def in_table_types(rows: DataFrame, table: Struct) -> DataFrame:
    """Gives the table's columns its types and names, at any depth. Others stay as they are."""
    fields = []
    for field in rows.schema:
        column = table.find(field.name)
        fields.append(to_spark(Struct((column,)))[0] if column else field)
    return rows.to(StructType(fields))


def schema_limits(given: Struct, table: Struct, settings: Settings) -> Iterator[Limit]:
    """Yields limits for what the conform step would refuse, had the rows come from a file."""
    destination = settings.destination
    keys = [table.find(key) for key in destination.keys]
    # A change's soft delete needs values only if its row is new, which a later check finds out.
    needs_values = destination.soft_delete and not settings.source.changes
    is_stored = "true" if needs_values else f"NOT {IS_DELETE}"
    for field in given.fields:
        if (column := table.find(field.name)) is None:
            continue
        name = quoted(field.name)
        if column in keys:
            yield Limit(f"{name} IS NULL", column.name, _REQUIRED, RejectCode.REQUIRED)
        elif column.required:
            yield Limit(
                f"{name} IS NULL AND {is_stored}", column.name, _REQUIRED, RejectCode.REQUIRED
            )
        yield from _value_limits(name, field.type, column.type, column.name)
    if destination.order_by and (order := table.path_to(destination.order_by)):
        yield from _order_limits(order, settings)


def _order_limits(fields: Sequence[Field], settings: Settings) -> Iterator[Limit]:
    """Yields limits for the values of `order_by` that cannot be ordered, given its path."""
    names = [field.name for field in fields]
    order = quoted("t", *names)
    path = ".".join(names)
    if fields[-1].type in (FLOAT, DOUBLE):
        yield Limit(
            f"isnan({order})", path, "NaN would outrank every later record", RejectCode.BAD_VALUE
        )
    # A rescued null would pass for the oldest time, and a version must begin at some time.
    if settings.source.bad_rows == "rescue" or settings.destination.mode == "history":
        reason = "destination.order_by needs a value that fits"
        yield Limit(f"{order} IS NULL", path, reason, RejectCode.REQUIRED)


def _value_limits(value: str, given: Type, stored: Type, path: str) -> Iterator[Limit]:
    """Yields the limits for storing the SQL `value`, of the type `given`, as `stored`."""
    match given, stored:
        case Struct(), Struct():
            for member in given.fields:
                if column := stored.find(member.name):
                    inner = f"{value}.{quoted(member.name)}"
                    for limit in _member_limits(
                        inner, member, column, dotted_name(path, column.name)
                    ):
                        yield replace(limit, condition=f"{value} IS NOT NULL AND {limit.condition}")
        case Array(), Array():
            item = f"item{len(value)}"  # Each level of nesting needs a name of its own.
            for limit in _member_limits(item, given.item, stored.item, path):
                yield replace(limit, condition=f"exists({value}, {item} -> {limit.condition})")
        case Map(), Map():
            yield from _value_limits(
                f"map_keys({value})", Array(given.key), Array(stored.key), path
            )
            yield from _value_limits(
                f"map_values({value})", Array(given.value), Array(stored.value), path
            )
        case Scalar(), Scalar() if given.name in NUMBERS and given != stored:
            yield from _number_limits(value, given, stored, path)
        case _ if stored == UUID:
            yield Limit(
                f"{value} NOT RLIKE {_UUID_PATTERN}", path, "it is not a UUID", RejectCode.BAD_VALUE
            )


def _member_limits(value: str, given: Field, stored: Field, path: str) -> Iterator[Limit]:
    if stored.required:
        yield Limit(f"{value} IS NULL", path, _REQUIRED, RejectCode.REQUIRED)
    yield from _value_limits(value, given.type, stored.type, path)


def _number_limits(value: str, given: Scalar, stored: Scalar, path: str) -> Iterator[Limit]:
    """Yields limits for a number that the column's type would lose or change."""
    cast = f"try_cast({value} AS {type_sql(stored)})"
    is_lost = f"{value} IS NOT NULL AND {cast} IS NULL"
    is_changed = f"NOT try_cast({cast} AS {type_sql(given)}) <=> {value}"
    if stored in (FLOAT, DOUBLE):  # These may round a fraction, but not a whole number like an id.
        is_lost = f"({cast} = 0 OR abs({cast}) = double('inf')) AND {is_changed}"
        as_printed = f"try_cast(string({cast}) AS {type_sql(given)})"
        is_changed += f" AND {value} % 1 = 0 AND NOT {as_printed} <=> {value}"
    yield Limit(
        is_lost,
        path,
        f"the transform's value is out of range for {stored}",
        RejectCode.OUT_OF_RANGE,
    )
    yield Limit(
        is_changed,
        path,
        f"the transform's value has more digits than {stored} can hold",
        RejectCode.INEXACT,
    )
