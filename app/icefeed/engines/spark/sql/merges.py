"""The MERGE statements, which are the same for both formats.

In their SQL, `old` is the stored row and `new` is the batch's. Wherever a function takes `deleted`,
that is the query from `deletes.remembered_query`, or None if no deletes are remembered.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame

from icefeed.config.settings import DestinationSettings, Settings
from icefeed.engines.spark.sql.deletes import MergeKey
from icefeed.engines.spark.sql.folding import CHANGE, folded_changes, overlay
from icefeed.engines.spark.sql.history import VANISHES, HistoryQuery
from icefeed.engines.spark.sql.session import SqlSession, default_sql, parenthesized, quoted
from icefeed.engines.spark.sql.table_checks import find_refusals
from icefeed.engines.spark.sql.transform import IS_DELETE, checking_user_sql, storable_columns
from icefeed.engines.spark.sql.unchanged import has_unchanged, is_unchanged
from icefeed.engines.spark.table import Limit, Merge, SparkTable
from icefeed.engines.spark.types import to_spark, type_sql
from icefeed.engines.spark.versions import from_arrow
from icefeed.feed.schema.fields import own_columns
from icefeed.schema.causes import RejectCode
from icefeed.schema.own_columns import (
    SOURCE_MODIFIED_AT,
    VALID_FROM,
    VALIDITY,
    deleted_column,
)
from icefeed.schema.types import Field, Struct
from icefeed.worker.positions import POSITION, RefusedRows

_REMOVED = "_icefeed_removed"


@dataclass(frozen=True)
class SnapshotDelivery:
    """The keys and the time of a delivery that stands for the whole table."""

    keys: DataFrame
    micros: int


def merge_by_keys(
    sql: SqlSession,
    rows: DataFrame,
    table: Struct,
    settings: Settings,
    deleted: str | None,
    snapshot: SnapshotDelivery | None,
    from_path: Collection[str] = (),
) -> Merge:
    """Returns the merge of `rows`, which have the table's types, a position and a delete flag.

    `from_path` names the fields that the paths of their files fill.
    """
    destination = settings.destination
    is_debezium = settings.source.changes == "debezium"
    merge_key = MergeKey.of(table, destination)
    keys = [key.name for key in merge_key.keys]
    if is_debezium and destination.soft_delete:
        rows = _with_bare_deletes(sql, rows, table, merge_key, settings)
    written = [field for field in table.fields if field.name in rows.columns]
    same = merge_key.same_key("`old`", "`new`")

    @contextmanager
    def insert_missing(target: str) -> Iterator[str]:
        window = f"PARTITION BY {', '.join(map(quoted, keys))} ORDER BY {POSITION}"
        with sql.view(rows) as view:
            numbered = f"SELECT *, row_number() OVER ({window}) AS {CHANGE} FROM {view}"
            first = f"(SELECT * FROM ({numbered}) WHERE {CHANGE} = 1)"
            insert = _insert(_inserted_values(table, rows.columns))
            yield _merge(target, first, same, f"WHEN NOT MATCHED THEN {insert}")

    @contextmanager
    def absent(target: str) -> Iterator[str | None]:
        """Yields a query for the stored rows whose keys the snapshot lacks, if there is one."""
        if snapshot is None:
            yield None
            return
        with sql.view(snapshot.keys) as present:
            on = merge_key.same_key("t", "b")
            yield f"SELECT t.* FROM {target} t LEFT ANTI JOIN {present} b ON {on}"

    @contextmanager
    def history(target: str) -> Iterator[str]:
        names = [*(field.name for field in written), *VALIDITY]
        sets = ", ".join(f"`old`.{name} = `new`.{name}" for name in map(quoted, names))
        clauses = f"""WHEN MATCHED AND `new`.{VANISHES} THEN DELETE
            WHEN MATCHED THEN UPDATE SET {sets}
            WHEN NOT MATCHED THEN {_insert(_inserted_values(table, names))}"""
        with sql.view(rows) as view, absent(target) as missing:
            query = HistoryQuery(
                view, Struct(tuple(written)), target, merge_key, settings, from_path
            )
            changes = query.changes(deleted)
            if snapshot and missing:
                time = f"(SELECT max({merge_key.order_column('t')}) FROM {view} t)"
                if destination.order_by == SOURCE_MODIFIED_AT.name:
                    time = f"timestamp_micros({snapshot.micros:d})"
                changes += f" UNION ALL {query.closed(missing, time)}"
            same_version = f"{same} AND `old`.{VALID_FROM} <=> `new`.{VALID_FROM}"
            yield _merge(target, f"({changes})", same_version, clauses)

    @contextmanager
    def upsert(target: str) -> Iterator[str]:
        clauses = _upsert_clauses(table, written, keys, destination, is_debezium)
        with sql.view(rows) as view, absent(target) as missing:
            columns = storable_columns(rows)
            # The fold is inside the MERGE, so that the stored rows are read in its transaction.
            changes = folded_changes(view, columns, target, deleted, merge_key, settings)
            if missing:
                changes += f" UNION ALL {_as_deletes(missing, columns, table, destination)}"
            yield _merge(target, f"({changes})", same, clauses)

    if destination.mode == "upsert":
        return upsert
    if destination.mode == "history":
        return history
    return insert_missing


def replacing_merge(
    sql: SqlSession, rows: DataFrame | None, table: Struct, keys: pa.Table
) -> Merge:
    """Returns the merge that deletes the rows which equal one of `keys`, and adds `rows`."""
    removed = {name: f"{_REMOVED}{name}" for name in keys.column_names}
    source = from_arrow(sql.spark, keys.rename_columns(removed))
    clauses = "WHEN MATCHED THEN DELETE"
    if rows is not None:
        source = rows.unionByName(source, allowMissingColumns=True)
        insert = _insert(_inserted_values(table, rows.columns))
        is_row = f"`new`.{removed[keys.column_names[0]]} IS NULL"
        clauses += f" WHEN NOT MATCHED AND {is_row} THEN {insert}"
    condition = " AND ".join(f"`old`.{name} = `new`.{key}" for name, key in removed.items())

    @contextmanager
    def replace(target: str) -> Iterator[str]:
        with sql.view(source) as view:
            yield _merge(target, view, condition, clauses)

    return replace


def events_without_stored_values(
    sql: SqlSession, rows: DataFrame, table: SparkTable, settings: Settings, deleted: str | None
) -> list[RefusedRows]:
    """Returns Debezium's events that leave a value as it was, where the table has no such value."""
    columns = storable_columns(rows)
    merge_key = MergeKey.of(table.info().schema, settings.destination)
    has_placeholder = f"{has_unchanged('t', columns)} AND NOT t.{IS_DELETE}"
    if sql.select(rows, "1", f"WHERE {has_placeholder}").isEmpty():
        return []
    with sql.view(rows) as view:
        changes = folded_changes(view, columns, table.sql_name, deleted, merge_key, settings)
        joined = f"""{view} t JOIN ({changes}) `new` ON {merge_key.same_key("t", "`new`")}
            LEFT JOIN {table.sql_name} `old` ON {merge_key.same_key("t", "`old`")}"""
        is_lost = f"""{has_placeholder} AND {has_unchanged("`new`", columns)}
            AND NOT `new`.{CHANGE}.deleted
            AND (`new`.{CHANGE}.anew OR {merge_key.key_columns("`old`")[0]} IS NULL)"""
        reason = (
            "it leaves out an unchanged value that the table lacks; retry once the row's earlier "
            "events have loaded, or have Debezium snapshot the row"
        )
        return find_refusals(sql, joined, [Limit(is_lost, None, reason, RejectCode.REQUIRED)])


def soft_deletes_without_row(
    sql: SqlSession, rows: DataFrame, table: SparkTable, settings: Settings, deleted: str | None
) -> list[RefusedRows]:
    """Returns the soft deletes that would insert a row with null in a NOT NULL column."""
    schema = table.info().schema
    merge_key = MergeKey.of(schema, settings.destination)
    required = [
        field.name
        for field in schema.fields
        if field.required and field not in merge_key.keys and field.name in rows.columns
    ]
    if not required or sql.select(rows, "1", f"WHERE {IS_DELETE}").isEmpty():
        return []
    if settings.source.changes == "debezium":
        rows = _with_bare_deletes(sql, rows, schema, merge_key, settings)
    with sql.view(rows) as view:
        changes = folded_changes(
            view, storable_columns(rows), table.sql_name, deleted, merge_key, settings
        )
        joined = f"""{view} t JOIN ({changes}) `new` ON {merge_key.same_key("t", "`new`")}
            LEFT JOIN {table.sql_name} `old` ON {merge_key.same_key("t", "`old`")}"""
        is_new = f"t.{IS_DELETE} AND {merge_key.key_columns('`old`')[0]} IS NULL"
        reason = (
            "it is a soft delete of a row that the table lacks, and a new row needs this value; "
            "retry once the row's earlier changes have loaded"
        )
        limits = [
            Limit(f"{is_new} AND {quoted('new', name)} IS NULL", name, reason, RejectCode.REQUIRED)
            for name in required
        ]
        return find_refusals(sql, joined, limits)


def check_update_when(sql: SqlSession, rows: DataFrame, table: Struct, condition: str) -> None:
    """Raises ConfigError for a mistake in `update_when`, without running it."""
    stored = sql.spark.createDataFrame([], to_spark(table))
    with (
        checking_user_sql("destination.update_when"),
        sql.view(stored) as old,
        sql.view(rows) as new,
    ):
        sql.parser.parseExpression(condition)
        pairs = f"{old} AS `old` CROSS JOIN {new} AS `new`"
        sql(f"SELECT 1 FROM {pairs} WHERE {parenthesized(condition)}")


def _as_deletes(
    absent: str, columns: Struct, table: Struct, destination: DestinationSettings
) -> str:
    """Returns a query that deletes the `absent` rows, with the columns of `folded_changes`."""
    values = ", ".join(
        quoted(f.name) if table.find(f.name) else f"CAST(NULL AS {type_sql(f.type)})"
        for f in columns.fields
    )
    flag = quoted(deleted_column(destination.format).name)
    where = f"WHERE {flag} IS NOT TRUE" if destination.soft_delete else ""
    change = "named_struct('deleted', true, 'whole', false, 'anew', false)"
    return f"SELECT {values}, {change} FROM ({absent}) {where}"


def _with_bare_deletes(
    sql: SqlSession, rows: DataFrame, table: Struct, merge_key: MergeKey, settings: Settings
) -> DataFrame:
    """Sets a delete's values to null, except its key, its order and icefeed's own columns.

    Debezium's delete may hold zeros there, which must not replace the soft-deleted row's values.
    """
    kept = {field.name for field in (*merge_key.keys, *merge_key.order[:1], *own_columns(settings))}
    bare = {field.name for field in table.fields} - kept
    columns = (
        f"IF({IS_DELETE}, NULL, {quoted(name)}) AS {quoted(name)}" if name in bare else quoted(name)
        for name in rows.columns
    )
    return sql.select(rows, ", ".join(columns))


def _upsert_clauses(
    table: Struct,
    written: list[Field],
    keys: list[str],
    destination: DestinationSettings,
    keeps_unchanged: bool,
) -> str:
    """Returns the WHEN clauses of an upsert, whose source is `folded_changes`.

    `written` are the columns that the records have. With `keeps_unchanged`, Debezium's placeholder
    leaves the stored value as it is.
    """
    deleted, whole, anew = (f"`new`.{CHANGE}.{flag}" for flag in ("deleted", "whole", "anew"))
    is_soft = destination.soft_delete
    deletes_rows = destination.removes_rows or (destination.delete_missing and not is_soft)
    inserted = _inserted_values(table, [field.name for field in written])
    updated = {}
    for field in table.fields:
        old, new = (quoted(side, field.name) for side in ("old", "new"))
        if field not in written:
            if deletes_rows and (not field.required or field.name in inserted):
                updated[field.name] = f"IF({anew}, {inserted.get(field.name, 'NULL')}, {old})"
        elif field.name not in keys and (destination.partial or is_soft):
            updated[field.name] = f"IF({whole}, {new}, {overlay(old, new, field.type)})"
        else:
            updated[field.name] = new
        when = is_unchanged("`new`", field) if keeps_unchanged and field in written else None
        if when:
            updated[field.name] = f"IF({when}, {old}, {updated[field.name]})"
    if is_soft:
        flag = deleted_column(destination.format).name
        inserted[flag] = updated[flag] = deleted
    sets = ", ".join(f"`old`.{quoted(name)} = {value}" for name, value in updated.items())
    when = destination.update_when
    guard = f"AND ({deleted} OR {anew} OR {parenthesized(when)})" if when else ""
    delete_clause = ""
    insert_guard = ""
    if deletes_rows:
        delete_clause = f"WHEN MATCHED AND {deleted} THEN DELETE"
        insert_guard = f"AND NOT {deleted}"
    return f"""
        {delete_clause}
        WHEN MATCHED {guard} THEN UPDATE SET {sets}
        WHEN NOT MATCHED {insert_guard} THEN {_insert(inserted)}"""


def _inserted_values(table: Struct, given: Collection[str]) -> dict[str, str]:
    """Returns SQL for each column of a new row: the record's value, or else any default."""
    values = {}
    for field in table.fields:
        if field.name in given:
            values[field.name] = quoted("new", field.name)
        elif field.default is not None:
            values[field.name] = f"CAST({default_sql(field)} AS {type_sql(field.type)})"
    return values


def _insert(values: Mapping[str, str]) -> str:
    return f"INSERT ({', '.join(map(quoted, values))}) VALUES ({', '.join(values.values())})"


def _merge(target: str, source: str, condition: str, clauses: str) -> str:
    return f"MERGE INTO {target} AS `old` USING {source} AS `new` ON {condition} {clauses}"
