"""The schema and partitioning that a rebuild gives a table, and how they differ from its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.feed.drafts import Shape
from icefeed.feed.feed import OpenFeed
from icefeed.feed.opening import check_partitions, columns_for
from icefeed.feed.sampling import computed_columns, inferred_from_all
from icefeed.formats.reader import Piece
from icefeed.schema.partitions import Partition
from icefeed.schema.types import NULL, Field, Scalar, Struct, walk
from icefeed.storage.files import SourceFile
from icefeed.tables.marker import CREATED_KEY
from icefeed.tables.partitions import partitions_of
from icefeed.tables.staged import TableInfo


def shape_of(
    feed: OpenFeed, files: Sequence[SourceFile], copies: Mapping[SourceFile, SourceFile]
) -> Shape:
    """Returns what a new table would get. Of another owner's, what the config leaves open stays."""
    settings, table = feed.settings, feed.tables.destination
    info = table.info()
    for name, kind in info.foreign.items():
        raise IcefeedError(
            f"The column {name!r} of {table.name} has the type {kind}, which icefeed cannot write, "
            "so it cannot rebuild the table. Load the files into a new destination.table."
        )
    is_own = CREATED_KEY in table.properties()
    columns = columns_for(settings, feed.engine, table)
    kept = _kept_columns(settings, columns.schema_of(table), is_own, columns.has_source_schema)
    infer = partial(inferred_from_all, feed.engine.map, settings, feed.source, files, copies)
    records = columns.records(None)
    if settings.source.declared == "infer" and (kept is None or columns.has_source_schema):
        records = infer()
        if records is None or all(field.awaited for field in records.fields):
            raise IcefeedError(
                f"None of the files that {table.name} stands on has a record to infer its schema "
                "from. Nothing was changed. Check the config with `icefeed preview`."
            )
    elif kept is None or columns.has_source_schema:
        assert records
        earlier = columns.records(feed.tables.ledger) if columns.has_source_schema else None
        added = _added_columns(earlier or columns.schema_of(table), records)
        if settings.source.new_fields == "add":
            records = Struct((*records.fields, *_inferred_anew(added, infer)))
    else:
        added = _added_columns(kept, records or Struct(()))
        others = (field for field in kept.fields if field not in added)
        kept = Struct((*others, *_inferred_anew(added, infer)))
    if columns.awaits_sample:
        trial = feed.source.plan(*columns.reading(kept, records))
        pieces = [Piece(copies.get(file, file)) for file in files]
        columns.learn([computed_columns(feed.engine.map, feed.source, trial, pieces)])
    if columns.awaits_sample:
        raise IcefeedError(
            "transform.python gives no row for the table's files, so its columns are not known. "
            "Nothing was changed. Try it with `icefeed preview`."
        )
    schema = columns.planned(kept, records)
    if kept:
        schema = _in_order_of(info.schema, schema)
    check_partitions(settings, schema)
    partitions = list(settings.destination.partitions)
    if not (partitions or is_own):
        partitions = partitions_of(info.partitions, info.schema)
    return Shape(schema, partitions, records, columns)


def changes_to(old: TableInfo, schema: Struct, partitions: Sequence[Partition]) -> list[str]:
    """Says in words what the rebuild changes."""
    before, after = _types_by_name(old.schema), _types_by_name(schema)
    changes = [f"drop {name} ({type_})" for name, type_ in before.items() if name not in after]
    for name, type_ in after.items():
        if name not in before:
            changes.append(f"add {name} ({type_})")
        elif before[name] != type_:
            changes.append(f"change {name} from {before[name]} to {type_}")
    if (was := _spelled(partitions_of(old.partitions, old.schema))) != _spelled(partitions):
        changes.append(f"partition by {_spelled(partitions)}, in place of {was}")
    return changes


def _kept_columns(
    settings: Settings, schema: Struct, is_own: bool, is_computed: bool
) -> Struct | None:
    """The table's columns that stay as they are, or None if the config decides on all."""
    source = settings.source
    if source.declared == "table":
        return schema
    if is_own:
        return None
    typed = source.declared if isinstance(source.declared, Struct) else source.overlay
    if is_computed or typed is None:
        return schema
    retyped = Struct(tuple(field for field in typed.fields if field.type != NULL))
    return Struct(tuple(field for field in schema.fields if not retyped.find(field.name)))


def _added_columns(schema: Struct, declared: Struct) -> list[Field]:
    """The columns that files have brought, and whose types icefeed has chosen."""
    inferred = {path[0].name for path in walk(schema) if path[-1].exact}
    return [f for f in schema.fields if f.name in inferred and not declared.reads(f.name)]


def _inferred_anew(columns: list[Field], infer: Callable[[], Struct | None]) -> list[Field]:
    """Returns the columns with the types that all the files show, or else as they are."""
    found = (infer() if columns else None) or Struct(())
    anew = (found.find(column.name) for column in columns)
    return [
        replace(new, name=old.name) if new and not new.awaited else old
        for old, new in zip(columns, anew, strict=True)
    ]


def _in_order_of(old: Struct, new: Struct) -> Struct:
    places = {field.name.lower(): place for place, field in enumerate(old.fields)}
    return Struct(tuple(sorted(new.fields, key=lambda f: places.get(f.name.lower(), len(places)))))


def _types_by_name(schema: Struct) -> dict[str, str]:
    leaves = (path for path in walk(schema) if isinstance(path[-1].type, Scalar))
    return {".".join(field.name for field in path): str(path[-1].type) for path in leaves}


def _spelled(partitions: Sequence[Partition]) -> str:
    return ", ".join(map(str, partitions)).lower() or "nothing"
