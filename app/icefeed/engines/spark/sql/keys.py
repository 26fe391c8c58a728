"""Compares the keys of a table with those of its draft."""

from collections.abc import Sequence

from icefeed.engines.spark.sql.session import quoted
from icefeed.engines.spark.table import SparkTable
from icefeed.engines.spark.types import type_sql

_EXAMPLES = 3


def some_keys_not_in(table: SparkTable, draft: SparkTable, keys: Sequence[str]) -> list[str]:
    """Returns a few of the table's keys that the draft lacks, compared in the table's types.

    A key column that the table does not have yet is left out, and without any nothing matches.
    """
    schema = table.info().schema
    columns = [column for key in keys if (column := schema.find(key))]
    if not columns:
        return ["any, since the table lacks the key's columns"] if table.has_rows() else []
    names = [quoted(column.name) for column in columns]
    same = " AND ".join(
        f"t.{name} <=> try_cast(d.{name} AS {type_sql(column.type)})"
        for name, column in zip(names, columns, strict=True)
    )
    key = f"to_json(struct({', '.join(f't.{name}' for name in names)}))"
    with table.sql.view(table.rows()) as old, table.sql.view(draft.rows()) as new:
        query = f"SELECT {key} FROM {old} t LEFT ANTI JOIN {new} d ON {same} LIMIT {_EXAMPLES}"
        return [row[0] for row in table.sql.run_own(query).collect()]
