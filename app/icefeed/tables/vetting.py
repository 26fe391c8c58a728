"""Holds a transform's rows against the table: which cannot be stored, and how many are left."""

from collections.abc import Iterator

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from icefeed.config.settings import Destination
from icefeed.schema.types import NULL, Scalar, Struct
from icefeed.staging.positions import POSITION, ROW_BITS, Refusal
from icefeed.tables.spark_types import to_spark, type_sql
from icefeed.tables.sql import SqlSession, quoted
from icefeed.tables.transform import DELETES, columns_of


def refusals(
    sql: SqlSession, rows: DataFrame, table: Struct, destination: Destination
) -> list[Refusal]:
    checks = list(_checks(columns_of(rows), table, destination))
    if not checks:
        return []
    cases = " ".join(f"WHEN {check} THEN {index}" for index, (check, _, _) in enumerate(checks))
    marked = sql.select(rows, f"{POSITION}, CASE {cases} END AS fault")
    found = marked.where("fault IS NOT NULL").toArrow()
    return [
        Refusal(field, reason, positions.to_numpy().tobytes())
        for index, (_, field, reason) in enumerate(checks)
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


def _checks(
    given: Struct, table: Struct, destination: Destination
) -> Iterator[tuple[str, str, str]]:
    """A condition that refuses a row, with the field and the reason."""
    keys = [table.find(key) for key in destination.keys]
    for field in given.fields:
        if (column := table.find(field.name)) is None:
            continue
        name = quoted(field.name)
        if column in keys:
            yield f"{name} IS NULL", column.name, "a value is required"
        elif column.required:
            is_stored = "true" if destination.soft_delete else f"NOT {DELETES}"
            yield f"{name} IS NULL AND {is_stored}", column.name, "a value is required"
        if isinstance(field.type, Scalar) and field.type not in (column.type, NULL):
            lost = f"{name} IS NOT NULL AND try_cast({name} AS {type_sql(column.type)}) IS NULL"
            yield lost, column.name, f"the transform's value is out of range for {column.type}"
