"""How the config's fields and a table's columns come together. No table is touched here."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce

from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.logs import printable
from icefeed.schema.awaited import only_awaited
from icefeed.schema.binding import Binder
from icefeed.schema.growth import MOST_ADDED_COLUMNS, grown, without_clashes
from icefeed.schema.infer import merged_struct
from icefeed.schema.own_columns import (
    CHANGE_OP,
    CHANGE_ORDER,
    LOADED_AT,
    OF_CHANGES,
    SOURCE_FILE,
    SOURCE_MODIFIED_AT,
    STAMPS,
    VALIDITY,
    deleted_column,
)
from icefeed.schema.rescue import RESCUED
from icefeed.schema.reserved import is_reserved, keeper_of, respelled
from icefeed.schema.types import NULL, Field, Struct, children
from icefeed.worker.receipts import FileResult


def as_configured(settings: Settings, table_name: str, table: Struct) -> Struct:
    """The table's schema with what the config adds or widens. Raises if it cannot fit."""
    source = settings.source
    wanted = source.declared if isinstance(source.declared, Struct) else source.overlay
    # With `table`, only the table's owner changes it.
    schema = grown(table, wanted) if wanted and source.declared != "table" else table
    schema = with_own_columns(settings, schema)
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
    own = own_columns(settings)
    binder = Binder(feeds_all=declared is None or source.new_fields == "add")
    wanted = Struct(tuple(f for f in fields if f not in extra))
    bound = binder.bound(wanted, table)
    for field in own:
        column = table.by_name.get(field.name)
        if column is None:
            binder.problems.append(
                f"The column {field.name} was dropped or renamed, and the config needs it. Rename "
                "it back, or start the job again, which adds it anew."
            )
        elif column.type != field.type or column.required:
            binder.problems.append(
                f"The config needs a column {field.name}, an optional {field.type}. Rename the "
                "one that has this name."
            )
    unfed = {field.name for field in own} | {*VALIDITY * (settings.destination.mode == "history")}
    unfed |= set() if declared and declared.find(RESCUED.name) else {RESCUED.name}
    # Under an earlier config these were icefeed's own, so no file has renamed them.
    former = {f.name for f in (*STAMPS, CHANGE_ORDER, deleted_column(settings.destination.format))}
    if is_changes := bool(source.changes):
        extra += tuple(
            replace(f, optional=True) for f in (CHANGE_OP, CHANGE_ORDER) if not table.find(f.name)
        )
    bound = Struct(
        tuple(
            replace(
                f,
                fed=(f.fed and f.name not in unfed) or (is_changes and f.name == CHANGE_ORDER.name),
                optional=f.optional or f.name in former,
            )
            for f in bound.fields
        )
    )
    if binder.problems:
        raise misfit_error(table_name, binder.problems)
    # After a transform, a key may be another value, or belong to a record that is left out.
    keys = (
        []
        if settings.transform.has_sql or settings.transform.python
        else [bound.find(key) for key in settings.destination.keys]
    )
    return Struct(tuple(replace(f, demanded=True) if f in keys else f for f in bound.fields)), extra


def own_columns(settings: Settings) -> tuple[Field, ...]:
    source, destination = settings.source, settings.destination
    return (
        *[RESCUED] * ("rescue" in (source.new_fields, source.bad_rows)),
        *[SOURCE_FILE, LOADED_AT] * destination.lineage,
        *[SOURCE_MODIFIED_AT] * (destination.order_by == SOURCE_MODIFIED_AT.name),
        *[CHANGE_ORDER] * (destination.order_by == CHANGE_ORDER.name),
        *[deleted_column(destination.format)] * destination.soft_delete,
    )


def with_own_columns(settings: Settings, schema: Struct) -> Struct:
    return grown(schema, Struct(own_columns(settings)))


def with_validity(settings: Settings, table_name: str, table: Struct, given: Struct) -> Struct:
    """For a history whose records have the `given` columns. Raises if they do not fit."""
    to = settings.destination
    if to.mode != "history":
        return table
    order = (table.path_to(to.order_by or "") or ())[-1]
    table = grown(table, Struct(tuple(Field(name, order.type) for name in VALIDITY)))
    problems = [
        f"A history needs a column {name}, an optional {order.type} that no record fills."
        for name in VALIDITY
        if given.find(name) or (column := table.by_name[name]).required or column.type != order.type
    ]
    problems += [
        f"destination.{key}: {name!r} is not a loaded column."
        for key, names in (("track", to.track), ("untracked", to.untracked))
        for name in names
        if not given.find(name)
    ]
    if problems:
        raise misfit_error(table_name, problems)
    return table


def with_allowed_names(
    settings: Settings, table_name: str, table: Struct, wanted: Struct
) -> Struct:
    """`wanted`, with its new columns as the table's format lets them be named."""
    table_format = settings.destination.format
    new = {field.name for field in wanted.fields} - table.by_name.keys()
    if problems := [
        f"{keeper_of(field)} keeps the name {field.name!r} for itself. Give the field another, "
        f'with `from: "{field.name}"` in source.schema or source.fields, or with AS in '
        "transform.sql."
        for field in wanted.fields
        if field.name in new and is_reserved(field, table_format)
    ]:
        raise misfit_error(table_name, problems)
    return Struct(tuple(respelled(f, table_format) if f.name in new else f for f in wanted.fields))


def misfit_error(table_name: str, problems: Iterable[str]) -> ConfigError:
    lines = "".join(f"\n  {printable(problem)}" for problem in problems)
    return ConfigError(f"The config does not fit {table_name}:{lines}")


def as_wanted_by(
    results: Iterable[FileResult],
    table: Struct,
    table_format: str,
    taken: Iterable[str] = (),
    widens: bool = True,
    only: Collection[str] | None = None,
) -> Struct:
    """Returns the table's schema with the fields and wider types that these files ask for.

    With `only`, just the awaited fields of those names are added. A name that cannot be is left
    out, or any file could stop the job.
    """
    wishes = dict.fromkeys(result.wanted for result in results if result.wanted)
    wanted = reduce(merged_struct, wishes, Struct(())).fields
    if only is not None:
        wanted = children(only_awaited(Struct(wanted), table, only))
    allowed = (
        respelled(field, table_format)
        for field in wanted
        if table.find(field.name)
        or not (is_reserved(field, table_format) or field.name in OF_CHANGES)
    )
    addable = without_clashes(Struct(tuple(allowed)), table, taken)
    return grown(table, addable, MOST_ADDED_COLUMNS, widens, exact=True)
