"""The queries that gather all rows of each key for `tasks`, and that answer its questions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from pyspark.sql import DataFrame

from icefeed.engines.spark.merging.tasks import (
    HASH,
    HELD_BACK,
    IS_FOLDED,
    KEPT_KEY,
    NEW,
    OLD,
    RECORD,
    REMEMBERED,
    STORED,
    MergeTask,
)
from icefeed.engines.spark.sql.session import SqlSession, parenthesized, quoted
from icefeed.engines.spark.types import type_sql
from icefeed.worker.positions import POSITION


@dataclass(frozen=True)
class Sources:
    """Where the rows of a merge are."""

    records: DataFrame
    table: str
    """The destination's name in SQL."""
    deletes_table: str | None
    """The name of `<table>_deletes`, unless it has no rows or the merge no use for them."""
    kept_keys: DataFrame | None
    has_few_keys: bool
    """Whether the records' keys are to be broadcast, which spares the tables a shuffle."""
    held_back: DataFrame | None = None
    """The result of `held_back_updates`."""


def lines_by_key(sql: SqlSession, task: MergeTask, sources: Sources) -> DataFrame:
    """Returns the lines for the task, partitioned and sorted by the hash of their keys.

    Spark's hash agrees with its equality: it is the same for 0 and -0, and for every NaN.
    """
    frames = {RECORD: sources.records, KEPT_KEY: sources.kept_keys, HELD_BACK: sources.held_back}
    with ExitStack() as views:
        names = {
            kind: views.enter_context(sql.view(frame))
            for kind, frame in frames.items()
            if frame is not None
        }
        names[STORED] = sources.table
        if sources.deletes_table:
            names[REMEMBERED] = sources.deletes_table
        parts = (_select_lines(task, kind, names, sources.has_few_keys) for kind in names)
        return sql.run_own(f"SELECT * FROM ({' UNION ALL '.join(parts)}) CLUSTER BY {HASH}")


def held_back_updates(
    sql: SqlSession, questions: DataFrame, keys: Sequence[str], update_when: str
) -> DataFrame:
    """Returns the position and the key of each question for which the condition is not true."""
    sql.use_feeds_schema()
    key_columns = ", ".join(quoted("old", key) for key in keys)
    with sql.view(questions) as view:
        # As tables and not as structs, they let a column that only one has go by its bare name.
        return sql(f"""
            SELECT {POSITION}, {IS_FOLDED}, {key_columns} FROM {view}
            LATERAL VIEW inline(array({OLD})) `old`
            LATERAL VIEW inline(array({NEW})) `new`
            WHERE {parenthesized(update_when)} IS NOT TRUE""")


def _select_lines(task: MergeTask, kind: str, names: dict[str, str], has_few_keys: bool) -> str:
    """Returns the query for one kind of line. `names` has the table or view of each kind."""
    key_fields = task.key_columns.fields
    paths = [["t", key.name] for key in key_fields]
    if kind == REMEMBERED and task.remembered:
        paths = [["t", task.remembered.key_column, name] for name in task.remembered.key_members]
    keys = [
        f"CAST({quoted(*path)} AS {type_sql(key.type)})"
        for path, key in zip(paths, key_fields, strict=True)
    ]

    columns = task.columns_of(kind)
    members = ", ".join(quoted("t", field.name) for field in columns.fields)
    row = f"CAST(struct({members}) AS {type_sql(columns)})"
    values = ", ".join(f"{row if other == kind else 'NULL'} AS {quoted(other)}" for other in names)
    selected = f"xxhash64({', '.join(keys)}) AS {HASH}, {values} FROM {names[kind]} t"

    rules = task.rules
    if (kind == STORED and rules.reads_all_keys) or (kind == REMEMBERED and rules.is_truncating):
        return f"SELECT {selected} WHERE {' AND '.join(f'{key} IS NOT NULL' for key in keys)}"
    if kind in (STORED, REMEMBERED):
        pairs = zip(keys, key_fields, strict=True)
        same_key = " AND ".join(f"{key} = {quoted('r', field.name)}" for key, field in pairs)
        hint = "/*+ BROADCAST(r) */" if has_few_keys else ""
        return f"SELECT {hint} {selected} LEFT SEMI JOIN {names[RECORD]} r ON {same_key}"
    return f"SELECT {selected}"
