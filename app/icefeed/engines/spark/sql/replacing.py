"""The MERGE that takes out the rows of replaced files, and adds a batch's rows in their place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyspark.sql import DataFrame

from icefeed.engines.spark.sql.session import SqlSession, default_sql, quoted
from icefeed.engines.spark.table import Merge
from icefeed.engines.spark.types import type_sql
from icefeed.engines.spark.versions import from_arrow
from icefeed.schema.types import Struct

_REMOVED = "_icefeed_removed"


def replacing_merge(
    sql: SqlSession, rows: DataFrame | None, table: Struct, keys: pa.Table
) -> Merge:
    """Returns the merge that deletes the rows which equal one of `keys`, and adds `rows`."""
    removed = {name: f"{_REMOVED}{name}" for name in keys.column_names}
    source = from_arrow(sql.spark, keys.rename_columns(removed))
    clauses = "WHEN MATCHED THEN DELETE"
    if rows is not None:
        source = rows.unionByName(source, allowMissingColumns=True)
        is_row = f"`new`.{removed[keys.column_names[0]]} IS NULL"
        clauses += f" WHEN NOT MATCHED AND {is_row} THEN {_insert(table, rows.columns)}"
    condition = " AND ".join(f"`old`.{name} = `new`.{key}" for name, key in removed.items())

    @contextmanager
    def replace(target: str) -> Iterator[str]:
        with sql.view(source) as view:
            yield f"MERGE INTO {target} AS `old` USING {view} AS `new` ON {condition} {clauses}"

    return replace


def _insert(table: Struct, given: Collection[str]) -> str:
    """Returns the INSERT of a new row, with the record's values, or else any defaults."""
    values = {}
    for field in table.fields:
        if field.name in given:
            values[field.name] = quoted("new", field.name)
        elif field.default is not None:
            values[field.name] = f"CAST({default_sql(field)} AS {type_sql(field.type)})"
    return f"INSERT ({', '.join(map(quoted, values))}) VALUES ({', '.join(values.values())})"
