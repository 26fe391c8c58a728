"""Compiles the config's conditions for the workers, or says why Spark must run them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from icefeed.conditions.expressions import (
    And,
    ColumnValue,
    Comparison,
    Constant,
    Expression,
    Or,
    columns_in,
)
from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import NotSimple
from icefeed.config.settings import Settings
from icefeed.errors import NeedsSpark
from icefeed.merge.undecided import IsPlaceholder, assuming, is_undecided, reason_and_code
from icefeed.merge.update_when import NEW, OLD, SimpleUpdateWhen
from icefeed.schema.own_columns import CHANGE_OP
from icefeed.schema.types import Struct
from icefeed.worker.conditions import BATCH, Check, RowConditions, RowLimit


def record_conditions(
    settings: Settings, session: SessionSettings, records: Struct
) -> RowConditions:
    """Compiles `where`, `delete_when` and the checks for these columns. May raise NeedsSpark."""
    if reason := settings.reason_for_sql:
        raise NeedsSpark(reason)

    def compiled(key: str) -> Expression:
        return _compile(key, settings.record_conditions[key], {BATCH: records}, session)

    where = compiled("transform.where") if settings.transform.where else None
    deletes: list[Expression] = []
    if settings.source.changes:
        deletes.append(
            Comparison("=", ColumnValue(BATCH, (CHANGE_OP.name,)), Constant(pa.scalar("D")))
        )
    if where and settings.deletes_pass_where:
        where = Or((*deletes, where))
    if settings.destination.delete_when:
        deletes.append(compiled("destination.delete_when"))
    checks = tuple(
        Check(name, compiled(f"transform.checks.{name}"), check.otherwise)
        for name, check in settings.transform.checks.items()
    )
    delete_when = Or(tuple(deletes)) if deletes else None
    conditions = RowConditions(records, settings.destination.is_keyed, where, delete_when, checks)
    if settings.source.changes == "debezium" and conditions.is_keyed:
        return _minding_placeholders(conditions)
    return conditions


def _minding_placeholders(conditions: RowConditions) -> RowConditions:
    """Has a value that Debezium did not send pass a check, and decide no other condition."""
    where = conditions.where
    undecided: list[RowLimit] = []
    if where:
        undecided += _undecided_limits("transform.where", where)
        where = assuming(True, where)
    if conditions.delete_when:
        undecided += _undecided_limits("destination.delete_when", conditions.delete_when)
    checks = tuple(replace(c, condition=assuming(True, c.condition)) for c in conditions.checks)
    return replace(conditions, where=where, checks=checks, undecided=tuple(undecided))


def _undecided_limits(key: str, condition: Expression) -> Iterator[RowLimit]:
    """Yields a limit for each column that the condition reads."""
    for column in columns_in(condition):
        if column.path == (CHANGE_OP.name,):
            continue
        is_broken = And((IsPlaceholder(column), is_undecided(condition)))
        yield RowLimit(is_broken, ".".join(column.path), *reason_and_code(key))


def compile_update_when(
    text: str, session: SessionSettings, records: Struct, table: Struct
) -> SimpleUpdateWhen:
    """Compiles `update_when` for records with these columns. May raise NeedsSpark."""
    schemas = {OLD: table, NEW: records}
    return SimpleUpdateWhen(_compile("destination.update_when", text, schemas, session))


def appended_columns(schema: Struct, table: Struct) -> Struct:
    """Returns the fields of a `row_schema` that the table stores, as required as they are there."""
    stored = (field for field in schema.fields if field.name in table.by_name)
    return Struct(tuple(replace(f, required=table.by_name[f.name].required) for f in stored))


def _compile(
    key: str, text: str, schemas: Mapping[str, Struct], session: SessionSettings
) -> Expression:
    from icefeed.conditions.compiler import compile_condition  # It imports sqlglot, which is slow.

    try:
        return compile_condition(key, text, schemas, session)
    except NotSimple as why:
        raise NeedsSpark(f"{key} {why}") from why
