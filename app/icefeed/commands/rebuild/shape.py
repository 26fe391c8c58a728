"""The schema and partitioning that a rebuild gives a table, and how they differ from its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from icefeed.commands.rebuild.drafts import Shape
from icefeed.commands.rebuild.retyping import Fitted, Retyper, is_inferred
from icefeed.errors import IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.schema.fields import as_configured, fields_to_load
from icefeed.feed.schema.inferred import awaited_by
from icefeed.feed.schema.opening import check_partitions, columns_for
from icefeed.feed.schema.sampling import computed_columns
from icefeed.formats.plan import CELL_FORMATS
from icefeed.formats.reader import Piece
from icefeed.schema.binding import overlaid
from icefeed.schema.own_columns import CHANGE_ORDER, STAMPS, VALIDITY, deleted_column
from icefeed.schema.partitions import Partition
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import (
    NULL,
    STRING,
    Field,
    Scalar,
    Struct,
    all_exact,
    as_exact,
    walk,
    with_each,
)
from icefeed.storage.files import SourceFile
from icefeed.tables.marker import CREATED_KEY
from icefeed.tables.partitions import partitions_of
from icefeed.tables.staged import TableInfo


class Reshaper:
    """Keeps the names that the files have loaded under, and chooses the inferred types anew."""

    def __init__(
        self,
        feed: OpenFeed,
        loaded: Sequence[SourceFile],
        others: Sequence[SourceFile],
        copies: Mapping[SourceFile, SourceFile],
    ) -> None:
        """The types must also suit the `others`, which a wrong type may have kept from loading."""
        self._feed = feed
        self._settings = feed.settings
        self._source = source = feed.settings.source
        self._table = feed.tables.destination
        self._loaded = loaded
        self._copies = copies
        self._columns = columns_for(feed.settings, feed.engine, self._table)
        self._retyper = Retyper(feed.engine, feed.source, [*loaded, *others], copies)
        self._declared = source.declared if isinstance(source.declared, Struct) else None
        self._configured = self._declared or source.overlay or Struct(())
        self._is_own = CREATED_KEY in self._table.properties()

    def shape(self) -> Shape:
        """Returns what a new table would get. Another owner's keeps what the config leaves open."""
        table, columns = self._table, self._columns
        info = table.info()
        for name, kind in info.foreign.items():
            raise IcefeedError(
                f"The column {name!r} of {table.name} has the type {kind}, which icefeed cannot "
                "write, so it cannot be rebuilt. Load the files into a new destination.table."
            )
        kept = self._kept_columns()
        records = self._records() if kept is None or columns.has_source_schema else self._declared
        self._learn_computed(kept, records)
        schema = columns.planned(kept, records)
        if kept:
            schema = _in_order_of(info.schema, schema)
        needed = table.undroppable_columns()
        left = (f for f in info.schema.fields if f.name in needed and not schema.find(f.name))
        schema = Struct((*schema.fields, *(replace(field, required=False) for field in left)))
        self._check_order(info.schema, schema)
        check_partitions(self._settings, schema)
        partitions = list(self._settings.destination.partitions)
        if not (partitions or self._is_own):
            partitions = partitions_of(info.partitions, info.schema)
        return Shape(schema, partitions, records, columns)

    def _kept_columns(self) -> Struct | None:
        """The columns of a table whose owner decides on them, or None if the config does."""
        if self._is_own and self._source.declared != "table":
            return None
        schema = self._columns.schema_of(self._table)
        if self._columns.has_source_schema:
            return schema
        if self._source.declared != "table":
            typed = Struct(tuple(f for f in self._configured.fields if f.type != NULL))
            schema = Struct(tuple(f for f in schema.fields if not typed.find(f.name)))
        if not any(map(is_inferred, schema.fields)) or self._settings.transform.python:
            return schema
        return self._retyper.fitted(self._retyper.with_sampled_types(schema), self._bound).schema

    def _bound(self, table: Struct) -> Struct:
        settings, name = self._settings, self._table.name
        return fields_to_load(settings, name, as_configured(settings, name, table))[0]

    def _records(self) -> Struct:
        """The schema that the files are read into."""
        if self._declared and self._source.new_fields != "add":
            return self._declared
        known = self._known_fields()
        if self._declared is None:
            return self._inferred(known)
        if all(self._declared.reads(field.name) for field in known.fields):
            return self._declared
        fitted = self._fitted(self._retyper.with_sampled_types(known))
        return self._with(self._configured, fitted.schema)

    def _inferred(self, known: Struct) -> Struct:
        """The schema for `infer`, given the fields that the files have been read into so far."""
        options = self._feed.source.options
        if not self._loaded:
            return self._with(self._configured, known)
        if options.header is False and options.format in CELL_FORMATS:
            # Cells go by position, so the old names tell nothing.
            return self._with(self._configured, self._with_new_names(Struct(())))

        # A type that someone else has chosen stays, unless a value does not read back from it.
        fitted = self._fitted(all_exact(self._retyper.with_sampled_types(known)))
        fields, absent = [], set()
        for field in fitted.schema.fields:
            old = known.find(field.name)
            if old is None or self._configured.find(field.name):
                fields.append(field)
            elif is_inferred(old) and field.name not in fitted.present:
                absent.add(field.name)
            else:
                stays = not is_inferred(old) and field == as_exact(old)
                fields.append(old if stays else field)
        schema = Struct(tuple(fields))
        if not fitted.present:
            return self._with(self._configured, self._with_new_names(schema))
        awaited = sorted(absent | awaited_by(self._table))
        waiting = (Field(name, STRING, awaited=True) for name in awaited)
        return Struct((*self._with(self._configured, schema).fields, *waiting))

    def _fitted(self, schema: Struct) -> Fitted:
        """Tries the schema on all files. A type that the config names does not change."""
        options = with_each(self._configured, lambda field: replace(field, exact=False))
        return self._retyper.fitted(self._with(options, schema))

    def _with_new_names(self, schema: Struct) -> Struct:
        """Adds the sample's fields, since the config now finds other names, as with a header."""
        sampled = self._retyper.sampled
        if all(field.awaited for field in sampled.fields):
            raise IcefeedError(
                f"None of the files that {self._table.name} stands on has a record to infer its "
                "schema from. Nothing was changed. Check the config with `icefeed preview`."
            )
        new = (field for field in sampled.fields if not schema.find(field.name))
        return self._retyper.fitted(Struct((*schema.fields, *new))).schema

    def _known_fields(self) -> Struct:
        """The fields that the files have been read into so far."""
        schema = self._columns.schema_of(self._table)
        if self._columns.has_source_schema:
            schema = self._columns.records(self._feed.tables.ledger) or schema
        own = (*STAMPS, RESCUED, CHANGE_ORDER, deleted_column(self._settings.destination.format))
        names = {*VALIDITY, *(field.name for field in own)}
        fields = tuple(field for field in schema.fields if field.name not in names)
        known = with_each(Struct(fields), lambda field: replace(field, id=None, required=False))
        if self._source.declared == "infer" and not any(map(is_inferred, known.fields)):
            return all_exact(known)  # An earlier config has declared or computed them.
        return known

    def _with(self, configured: Struct, schema: Struct) -> Struct:
        """Lays the config's fields over the schema. A field list comes first, in its order."""
        schema = overlaid(schema, configured)
        return _in_order_of(self._declared, schema) if self._declared else schema

    def _check_order(self, old: Struct, new: Struct) -> None:
        """Raises if inference has made text of the column that orders a merge."""
        name = self._settings.destination.order_by or ""
        before, after = old.path_to(name), new.path_to(name)
        configured = self._configured.path_to(name)
        is_declared = configured is not None and configured[-1].type != NULL
        if before and after and not is_declared and before[-1].type != after[-1].type == STRING:
            raise IcefeedError(
                f"Some values of {name!r} are no {before[-1].type}, and as text it would put "
                "records in another order. Nothing was changed. Give the field a type in "
                "source.fields, and add texts that mean null to its `null_values`."
            )

    def _learn_computed(self, kept: Struct | None, records: Struct | None) -> None:
        columns, feed = self._columns, self._feed
        if columns.awaits_sample:
            trial = feed.source.plan(*columns.reading(kept, records))
            pieces = [Piece(self._copies[file]) for file in self._loaded]
            columns.learn([computed_columns(feed.engine.map, feed.source, trial, pieces)])
        if columns.awaits_sample:
            raise IcefeedError(
                "transform.python gives no row for the table's files, so its columns are not "
                "known. Nothing was changed. Try it with `icefeed preview`."
            )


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


def _in_order_of(old: Struct, new: Struct) -> Struct:
    places = {field.name.lower(): place for place, field in enumerate(old.fields)}
    return Struct(tuple(sorted(new.fields, key=lambda f: places.get(f.name.lower(), len(places)))))


def _types_by_name(schema: Struct) -> dict[str, str]:
    leaves = (path for path in walk(schema) if isinstance(path[-1].type, Scalar))
    return {".".join(field.name for field in path): str(path[-1].type) for path in leaves}


def _spelled(partitions: Sequence[Partition]) -> str:
    return ", ".join(map(str, partitions)).lower() or "nothing"
