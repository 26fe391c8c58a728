"""Compiles the config's conditions for the workers, or says why Spark must run them."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from icefeed.conditions.expressions import Column, Comparison, Constant, Expression, Or
from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import NotSimple
from icefeed.config.settings import Settings
from icefeed.errors import NeedsSpark
from icefeed.merge.update_when import NEW, OLD, SimpleUpdateWhen
from icefeed.schema.own_columns import CHANGE_OP
from icefeed.schema.types import Struct
from icefeed.worker.conditions import BATCH, Check, RowConditions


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
        deletes.append(Comparison("=", Column(BATCH, (CHANGE_OP.name,)), Constant(pa.scalar("D"))))
    if where and settings.deletes_pass_where:
        where = Or((*deletes, where))
    if settings.destination.delete_when:
        deletes.append(compiled("destination.delete_when"))
    checks = tuple(
        Check(name, compiled(f"transform.checks.{name}"), check.otherwise)
        for name, check in settings.transform.checks.items()
    )
    delete_when = Or(tuple(deletes)) if deletes else None
    return RowConditions(records, settings.destination.is_keyed, where, delete_when, checks)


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
