"""How the config's fields and a table's columns come together. No table is touched here."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import printable
from icefeed.schema.binding import Binder
from icefeed.schema.growth import MOST_ADDED_COLUMNS, grown
from icefeed.schema.infer import merged_struct
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import NULL, STRING, Field, Struct
from icefeed.staging.receipts import FileResult


def as_configured(settings: Settings, table_name: str, table: Struct) -> Struct:
    """The table's schema with what the config adds or widens. Raises if it cannot fit."""
    source = settings.source
    wanted = source.declared if isinstance(source.declared, Struct) else source.overlay
    # With `table`, only the table's owner changes it.
    schema = grown(table, wanted) if wanted and source.declared != "table" else table
    schema = grown(schema, Struct((RESCUED,))) if _rescues(settings) else schema
    fields_to_load(settings, table_name, schema)
    return schema


def fields_to_load(
    settings: Settings, table_name: str, table: Struct
) -> tuple[Struct, tuple[Field, ...]]:
    """The table's schema with the config's options, and the fields that are read but not stored.

    An inferred schema is fixed by creating the table, so from then on it is the table's.
    """
    source = settings.source
    declared = source.declared if isinstance(source.declared, Struct) else None
    fields = (declared or source.overlay or Struct(())).fields
    extra = tuple(f for f in fields if not declared and f.type != NULL and not table.find(f.name))
    binder = Binder(feeds_all=declared is None or source.new_fields == "add")
    bound = binder.bound(Struct(tuple(field for field in fields if field not in extra)), table)
    if _rescues(settings):
        column = table.by_name.get(RESCUED.name)
        if column is None or column.type != STRING or column.required:
            binder.problems.append(f"Rescuing needs a column {RESCUED.name}, an optional string.")
    if _rescues(settings) or not (declared and declared.find(RESCUED.name)):
        unfed = (replace(f, fed=False) if f.name == RESCUED.name else f for f in bound.fields)
        bound = Struct(tuple(unfed))
    if binder.problems:
        lines = "".join(f"\n  {printable(problem)}" for problem in binder.problems)
        raise ConfigError(f"The config does not fit {table_name}:{lines}")
    return bound, extra


def as_wanted_by(results: Iterable[FileResult], table: Struct) -> Struct:
    """For `new_fields = add`."""
    wishes = dict.fromkeys(result.wanted for result in results if result.wanted)
    return grown(table, reduce(merged_struct, wishes, Struct(())), MOST_ADDED_COLUMNS)


def _rescues(settings: Settings) -> bool:
    return "rescue" in (settings.source.new_fields, settings.source.bad_rows)
