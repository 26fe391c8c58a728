"""How the config's fields and a table's columns come together. No table is touched here."""

from collections.abc import Collection, Iterable, Iterator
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
    CHANGE_COLUMN_NAMES,
    CHANGE_OP,
    CHANGE_ORDER,
    LOADED_AT,
    SOURCE_FILE,
    SOURCE_MODIFIED_AT,
    STAMPS,
    VALIDITY,
    deleted_column,
)
from icefeed.schema.rescue import RESCUED
from icefeed.schema.reserved import is_reserved, reserved_by, with_readable_name
from icefeed.schema.types import NULL, Field, Struct, children
from icefeed.worker.receipts import FileResult


def with_configured_fields(settings: Settings, table_name: str, table: Struct) -> Struct:
    """Returns the table's schema with what the config adds or widens. Raises if it cannot fit."""
    source = settings.source
    wanted = source.declared if isinstance(source.declared, Struct) else source.overlay
    # With `schema = table`, only the table's owner changes it.
    schema = grown(table, wanted) if wanted and source.declared != "table" else table
    schema = with_own_columns(settings, schema)
    fields_to_load(settings, table_name, schema)  # It raises if the config does not fit.
    return schema


def fields_to_load(
    settings: Settings, table_name: str, table: Struct
) -> tuple[Struct, tuple[Field, ...]]:
    """Returns the table's schema with the config's options, and the fields that are not stored.

    Those are read all the same. An inferred schema is fixed by creating the table, so from then on
    it is the table's. Raises if the config does not fit the table.
    """
    source = settings.source
    declared = source.declared if isinstance(source.declared, Struct) else None
    fields = (declared or source.overlay or Struct(())).fields
    unstored: tuple[Field, ...] = ()
    if not declared:
        unstored = tuple(f for f in fields if f.type != NULL and not table.find(f.name))
    binder = Binder(feeds_all=declared is None or source.new_fields == "add")
    bound = binder.bind(Struct(tuple(f for f in fields if f not in unstored)), table)
    problems = [*binder.problems, *_own_column_problems(settings, table)]
    if problems:
        raise misfit_error(table_name, problems)
    if source.changes:
        change_fields = [f for f in (CHANGE_OP, CHANGE_ORDER) if not table.find(f.name)]
        unstored += tuple(replace(field, optional=True) for field in change_fields)
    bound = _with_own_columns_unfed(settings, bound, declared)
    return _with_keys_demanded(settings, bound), unstored


def _own_column_problems(settings: Settings, table: Struct) -> Iterator[str]:
    """Yields a sentence for each of icefeed's own columns that the table lacks, or has wrong."""
    for field in own_columns(settings):
        column = table.by_name.get(field.name)
        if column is None:
            yield (
                f"The column {field.name} was dropped or renamed, and the config needs it. Rename "
                "it back, or start the job again, which adds it anew."
            )
        elif column.type != field.type or column.required:
            yield (
                f"The config needs a column {field.name}, an optional {field.type}. Rename the "
                "one that has this name."
            )


def _with_own_columns_unfed(settings: Settings, schema: Struct, declared: Struct | None) -> Struct:
    """Returns the schema such that no file fills the columns that icefeed fills itself."""
    destination = settings.destination
    unfed = {field.name for field in own_columns(settings)}
    if destination.mode == "history":
        unfed.update(VALIDITY)
    if not (declared and declared.find(RESCUED.name)):
        unfed.add(RESCUED.name)
    # Under an earlier config these were icefeed's own, so no file has renamed them.
    formerly_own = {f.name for f in (*STAMPS, CHANGE_ORDER, deleted_column(destination.format))}
    fields = []
    for field in schema.fields:
        is_fed = field.fed and field.name not in unfed
        if settings.source.changes and field.name == CHANGE_ORDER.name:
            is_fed = True  # The reader of change files fills it.
        is_optional = field.optional or field.name in formerly_own
        fields.append(replace(field, fed=is_fed, optional=is_optional))
    return Struct(tuple(fields))


def _with_keys_demanded(settings: Settings, schema: Struct) -> Struct:
    """Returns the schema such that a record without its key is rejected as it is read."""
    # After a transform, a key may be another value, or belong to a record that is left out.
    if settings.transform.has_sql or settings.transform.python:
        return schema
    keys = [schema.find(key) for key in settings.destination.keys]
    return Struct(tuple(replace(f, demanded=True) if f in keys else f for f in schema.fields))


def own_columns(settings: Settings) -> tuple[Field, ...]:
    """Returns the columns that icefeed itself adds to the table under this config."""
    source, destination = settings.source, settings.destination
    columns = []
    if "rescue" in (source.new_fields, source.bad_rows):
        columns.append(RESCUED)
    if destination.lineage:
        columns += [SOURCE_FILE, LOADED_AT]
    if destination.order_by == SOURCE_MODIFIED_AT.name:
        columns.append(SOURCE_MODIFIED_AT)
    if destination.order_by == CHANGE_ORDER.name:
        columns.append(CHANGE_ORDER)
    if destination.soft_delete:
        columns.append(deleted_column(destination.format))
    return tuple(columns)


def with_own_columns(settings: Settings, schema: Struct) -> Struct:
    return grown(schema, Struct(own_columns(settings)))


def with_validity(settings: Settings, table_name: str, table: Struct, given: Struct) -> Struct:
    """Returns a history's schema with the columns that say when each row was valid.

    Any other table's is returned as it is. Raises if records with the `given` columns do not fit.
    """
    destination = settings.destination
    if destination.mode != "history":
        return table
    order = (table.path_to(destination.order_by or "") or ())[-1]
    table = grown(table, Struct(tuple(Field(name, order.type) for name in VALIDITY)))
    problems = []
    for name in VALIDITY:
        if (
            given.find(name)
            or table.by_name[name].required
            or table.by_name[name].type != order.type
        ):
            problems.append(
                f"A history needs a column {name}, an optional {order.type} that no record fills."
            )
    for key, names in (("track", destination.track), ("untracked", destination.untracked)):
        for name in names:
            if not given.find(name):
                problems.append(f"destination.{key}: {name!r} is not a loaded column.")
    if problems:
        raise misfit_error(table_name, problems)
    return table


def with_allowed_names(
    settings: Settings, table_name: str, table: Struct, wanted: Struct
) -> Struct:
    """Returns `wanted`, with its new columns spelled as the table's format lets them be named.

    Raises if one of them has a reserved name.
    """
    table_format = settings.destination.format
    new = {field.name for field in wanted.fields} - table.by_name.keys()
    problems = [
        f"{reserved_by(field)} keeps the name {field.name!r} for itself. Give the field another, "
        f'with `from: "{field.name}"` in source.schema or source.fields, or with AS in '
        "transform.sql."
        for field in wanted.fields
        if field.name in new and is_reserved(field, table_format)
    ]
    if problems:
        raise misfit_error(table_name, problems)
    return Struct(
        tuple(with_readable_name(f, table_format) if f.name in new else f for f in wanted.fields)
    )


def misfit_error(table_name: str, problems: Iterable[str]) -> ConfigError:
    """Returns the error that lists why the config does not fit the table."""
    lines = "".join(f"\n  {printable(problem)}" for problem in problems)
    return ConfigError(f"The config does not fit {table_name}:{lines}")


def grown_for_files(
    results: Iterable[FileResult],
    table: Struct,
    table_format: str,
    taken: Iterable[str] = (),
    widens: bool = True,
    only: Collection[str] | None = None,
) -> Struct:
    """Returns the table's schema with the fields and wider types that these files ask for.

    With `only`, just the awaited fields of those names are added. A name that is reserved, or that
    clashes with a column or with `taken`, is left out, or any file could stop the job.
    """
    wishes = dict.fromkeys(result.wanted for result in results if result.wanted)
    wanted = reduce(merged_struct, wishes, Struct(())).fields
    if only is not None:
        wanted = children(only_awaited(Struct(wanted), table, only))
    allowed = (
        with_readable_name(field, table_format)
        for field in wanted
        if table.find(field.name)
        or not (is_reserved(field, table_format) or field.name in CHANGE_COLUMN_NAMES)
    )
    addable = without_clashes(Struct(tuple(allowed)), table, taken)
    return grown(table, addable, MOST_ADDED_COLUMNS, widens, exact=True)
