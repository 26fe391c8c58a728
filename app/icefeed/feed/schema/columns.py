"""From the files' records to the table's rows: which schema each has, and whether they fit."""

import re
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from icefeed.config.destination_keys import column_problems
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.feed.schema.fields import (
    as_configured,
    fields_to_load,
    misfit_error,
    own_columns,
    with_allowed_names,
    with_own_columns,
    with_validity,
)
from icefeed.feed.schema.inferred import (
    INFERRED_KEY,
    awaited_by,
    inferred_properties,
    listed_columns,
    with_exact_marks,
)
from icefeed.formats.csv.header import UNNAMED
from icefeed.formats.plan import PythonTransform
from icefeed.schema.awaited import without_awaited
from icefeed.schema.binding import Binder
from icefeed.schema.growth import grown
from icefeed.schema.infer import decided_struct, merged_struct
from icefeed.schema.own_columns import CHANGE_OP, SOURCE_MODIFIED_AT, VALIDITY, deleted_column
from icefeed.schema.types import NULL, Field, Struct, as_exact, folded, walk, with_each
from icefeed.tables.iceberg import schemas
from icefeed.tables.marker import CREATED_KEY, generation_suffix
from icefeed.tables.table import Table

_RECORDS_KEY = "icefeed.source-schema."

SqlCheck = Callable[["Columns", Struct, Struct], Struct]
"""`Sql.planned`, of an engine that has it."""


class ReadSchemas(NamedTuple):
    """The schemas of a read plan."""

    schema: Struct
    unstored: tuple[Field, ...] = ()
    transform: PythonTransform | None = None


class Columns:
    """Records are read into one schema; a function and then SQL may each give another."""

    def __init__(
        self, settings: Settings, name: str, table: Table | None, sql: SqlCheck | None
    ) -> None:
        """`settings` then have the `order_by` that is in effect for this table."""
        destination = settings.destination
        is_own = table is None or CREATED_KEY in table.properties()
        needs_order = destination.mode == "history" or (is_own and destination.mode == "upsert")
        if needs_order and not destination.order_by:
            destination = destination.model_copy(update={"order_by": SOURCE_MODIFIED_AT.name})
            settings = settings.model_copy(update={"destination": destination})
        self.settings = settings
        self._name = name
        self._table = table
        self._sql = sql
        deleted = deleted_column(settings.destination.format)  # The merge itself sets it.
        self.carried = [field.name for field in own_columns(settings) if field != deleted]
        """Those of icefeed's own that pass any transform."""
        self.carried += [CHANGE_OP.name] * bool(settings.source.changes)
        source, transform = settings.source, settings.transform
        self.is_plain = not transform.has_sql and not settings.destination.is_keyed
        """Whether each record is simply a new row."""
        self.has_source_schema = (
            bool(transform.sql or transform.python) and source.declared != "table"
        )
        """Whether the records have a schema of their own, which the table's does not tell."""
        self._is_stored = self.has_source_schema and (
            source.declared == "infer" or source.new_fields == "add"
        )
        self._computed = Struct(())
        if table and not self.has_source_schema:
            declared = source.declared if isinstance(source.declared, Struct) else None
            table.info().check_leaves_alone(None if source.new_fields == "add" else declared)

    @property
    def awaits_sample(self) -> bool:
        """Only real rows show which columns a function gives."""
        return bool(self.settings.transform.python) and not self._computed.fields

    def for_table(self, table: Table) -> "Columns":
        """Returns the same columns for a draft of the table."""
        columns = copy(self)
        columns._table = table
        return columns

    def learn(self, computed: Iterable[Struct | None]) -> bool:
        """Whether any of these columns of the function is news."""
        before = self._computed
        self._computed = reduce(merged_struct, filter(None, computed), before)
        return self._computed != before

    def records(self, ledger: Table | None) -> Struct | None:
        """Their schema as far as the config, or an earlier sample or growth, has fixed it."""
        key = _RECORDS_KEY + self._key_ending()
        if self._is_stored and ledger and (stored := ledger.properties().get(key)):
            schema = schemas.from_json(stored)
            inferred_key = f"{INFERRED_KEY}.{self._key_ending()}"
            if inferred_key not in ledger.properties():  # An earlier release stored it.
                return self._as_inferred(schema)
            return with_exact_marks(schema, listed_columns(ledger.properties(), inferred_key))
        declared = self.settings.source.declared
        return declared if isinstance(declared, Struct) else None

    def remember(self, records: Struct, ledger: Table) -> None:
        """Stores the records' schema in the ledger, where the table's does not tell it."""
        if not self._is_stored:
            return
        ending = self._key_ending()
        wanted = {
            _RECORDS_KEY + ending: schemas.to_json(records),
            f"{INFERRED_KEY}.{ending}": inferred_properties(records)[INFERRED_KEY],
        }
        if not wanted.items() <= ledger.properties().items():
            ledger.set_properties(wanted)

    def _key_ending(self) -> str:
        """Of the ledger's properties about the records. A rebuild of the table changes it."""
        properties = self._table.properties() if self._table else {}
        return self.settings.job + generation_suffix(properties)

    def schema_of(self, table: Table) -> Struct:
        """The table's schema, with `exact` on the columns whose types icefeed chose."""
        schema = table.info().schema
        properties = table.properties()
        if INFERRED_KEY in properties:
            return with_exact_marks(schema, listed_columns(properties, INFERRED_KEY), table)
        source = self.settings.source
        infers = source.declared == "infer" or (
            source.declared != "table" and source.new_fields == "add"
        )
        if infers and CREATED_KEY in properties and not self.has_source_schema:
            return self._as_inferred(schema)  # An earlier release created it.
        return schema

    def _as_inferred(self, schema: Struct) -> Struct:
        """For a schema without a record: what the config does not type was inferred."""
        source = self.settings.source
        typed = source.declared if isinstance(source.declared, Struct) else source.overlay
        own = {*VALIDITY, *(field.name for field in own_columns(self.settings))}
        fields = (f if f.name in own else as_exact(f) for f in schema.fields)
        return _unless_typed(Struct(tuple(fields)), typed or Struct(()))

    def source_schema(self, table: Struct | None, records: Struct | None) -> Struct:
        """What the files are read into, with all that the config adds."""
        schema = records if self.has_source_schema or table is None else table
        assert schema is not None
        schema = without_awaited(schema, self._cannot_wait)
        return as_configured(self.settings, self._source_name, schema)

    def awaited(self, table: Table) -> frozenset[str]:
        """The names of the fields that get a column with their first value."""
        infers = self.settings.source.declared == "infer" and not self.has_source_schema
        return awaited_by(table) if infers else frozenset()

    def _cannot_wait(self, field: Field) -> bool:
        """Whether a field needs its column from the start: for its position, or for its name."""
        settings = self.settings
        is_by_position = settings.source.file.csv.columns_by == "position"
        if self.has_source_schema or is_by_position or UNNAMED.fullmatch(field.name):
            return True
        to = settings.destination
        texts = [
            settings.transform.where,
            *(check.sql for check in settings.transform.checks.values()),
            to.update_when,
            to.delete_when,
            to.order_by,
            *to.keys,
            *to.track,
            *to.untracked,
            *(partition.column for partition in to.partitions),
        ]
        word = re.compile(rf"(?<!\w){re.escape(field.name)}(?!\w)", re.IGNORECASE)
        return any(word.search(text) for text in texts if text)

    def reading(self, table: Struct | None, records: Struct | None) -> ReadSchemas:
        """For the table as it is, whose owner may have dropped a column since `planned`."""
        settings = self.settings
        source = table
        if source is None or self.has_source_schema:
            source = self.source_schema(None, records)
        if table:
            self._check_computed(table)
        bound, extra = fields_to_load(settings, self._source_name, source)
        function = settings.transform.python
        if self.is_plain and not function:
            return ReadSchemas(bound, extra)
        schema = Struct((*bound.fields, *extra))
        if not function:
            return ReadSchemas(self._for_sql(schema))
        result = self._for_sql(self._result_schema(table or Struct(())))
        return ReadSchemas(
            _all_optional(schema), (), PythonTransform(function, result, self._computed)
        )

    def planned(self, table: Struct | None, records: Struct | None) -> Struct:
        """The table's schema as the config needs it. Raises for any mistake in the user's SQL."""
        settings, wanted = self.settings, table or Struct(())
        source = self.source_schema(table, records)
        if not self.has_source_schema:
            wanted = with_allowed_names(settings, self._name, wanted, source)
        if self.awaits_sample:
            return with_own_columns(settings, wanted)
        if settings.transform.python and not settings.transform.sql:
            wanted = self._holding(self._computed, wanted)
        if self.is_plain:
            return wanted
        reading = self.reading(wanted, records)
        schema = reading.transform.schema if reading.transform else reading.schema
        if taken := [f.name for f in schema.fed if f.name.lower().startswith("_icefeed_")]:
            raise ConfigError(f"The name {taken[0]!r} is icefeed's own. Rename it with `from`.")
        if self._sql and settings.has_sql:
            return self._sql(self, schema, wanted)
        return self.fitting(Struct(tuple(self.filled(schema))), wanted)

    def filled(self, schema: Struct) -> list[Field]:
        """Without the table's other columns, which an update must leave alone."""
        return [replace(f, fed=True) for f in schema.fields if f.fed or f.name in self.carried]

    def fitting(self, given: Struct, table: Struct) -> Struct:
        """The table's schema with what such rows add to it. Raises if they cannot fit."""
        settings = self.settings
        if settings.transform.sql and self.has_source_schema:
            table = self._holding(given, table)
        extra = () if self.has_source_schema else (settings.source.overlay or Struct(())).fields
        unstored = Struct(tuple(field for field in extra if not table.find(field.name)))
        stored = Struct(tuple(field for field in given.fields if not unstored.find(field.name)))
        binder = Binder(feeds_all=False, of_query=True, may_round=not self.has_source_schema)
        bound = binder.bound(stored, table)
        destination = settings.destination
        problems = list(column_problems(list(destination.keys), destination.order_by, bound))
        if problems := (binder.problems if settings.transform.sql else []) + problems:
            raise misfit_error(self._name, problems)
        return with_validity(settings, self._name, table, stored)

    @property
    def _source_name(self) -> str:
        return "the schema that was found in the files" if self.has_source_schema else self._name

    def _holding(self, given: Struct, table: Struct) -> Struct:
        """With `schema = table`, only the table's owner changes it."""
        settings = self.settings
        if self.has_source_schema:
            wanted = with_own_columns(settings, grown(table, self._without_own(given)))
            table = with_allowed_names(settings, self._name, table, wanted)
        self._check_computed(table)
        return table

    def _check_computed(self, table: Struct) -> None:
        """Raises unless the table can hold what the function gives."""
        fields = decided_struct(self._without_own(self._computed), None).fields
        lacking = [field.name for field in fields if not table.find(field.name)]
        if lacking and not self.settings.transform.sql:
            remedy = "Add it, or leave it out of transform.python."
            raise misfit_error(self._name, [f"It has no column {lacking[0]!r}. {remedy}"])

    def _without_own(self, schema: Struct) -> Struct:
        own = {field.name for field in own_columns(self.settings)}
        return Struct(tuple(field for field in schema.fields if field.name not in own))

    def _result_schema(self, table: Struct) -> Struct:
        """What the function's result is conformed to: the table's, unless a query follows."""
        settings, computed = self.settings, self._computed
        if settings.transform.sql:
            table = with_own_columns(settings, decided_struct(computed))
        own = {field.name for field in own_columns(settings)}
        fed = {f.name for f in table.fields if computed.find(f.name) and f.name not in own}
        fields = (*table.fields, *[CHANGE_OP] * bool(settings.source.changes))
        return Struct(tuple(replace(f, fed=f.name in fed) for f in fields))

    def _for_sql(self, schema: Struct) -> Struct:
        """Only Spark can tell whether a record with a gap becomes a row; it then refuses it."""
        may_drop = self.settings.transform.has_sql or self.settings.destination.delete_when
        return _all_optional(schema) if may_drop else schema


def _unless_typed(schema: Struct, typed: Struct) -> Struct:
    """Returns the schema without `exact` on the fields that have a type in `typed`."""

    def names(path: Iterable[Field]) -> tuple[str, ...]:
        return tuple(folded(field.name) for field in path)

    declared = {names(path) for path in walk(typed) if path[-1].type != NULL}
    inferred = (p for p in walk(schema) if p[-1].exact and names(p) not in declared)
    plain = with_each(schema, lambda field: replace(field, exact=False))
    return with_exact_marks(plain, [tuple(field.name for field in path) for path in inferred])


def _all_optional(schema: Struct) -> Struct:
    return Struct(tuple(replace(field, required=False) for field in schema.fields))
