"""From the files' records to the table's rows: which schema each has, and whether they fit."""

import json
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame

from icefeed.config.destination_keys import column_problems
from icefeed.config.settings import Settings
from icefeed.errors import ConfigError
from icefeed.job.schemas import (
    admitted,
    as_configured,
    fields_to_load,
    misfit,
    own_columns,
    with_own,
)
from icefeed.schema.binding import Binder
from icefeed.schema.growth import grown
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT, deleted_column
from icefeed.schema.types import Field, Struct
from icefeed.staging.positions import POSITION
from icefeed.tables import merges
from icefeed.tables.marker import CREATED_KEY
from icefeed.tables.schemas import schema_from_json, schema_to_json
from icefeed.tables.table import Catalog, Table
from icefeed.tables.transform import Transform, columns_of

_RECORDS_KEY = "icefeed.source-schema."


@dataclass(frozen=True)
class Reading:
    schema: Struct
    unstored: tuple[Field, ...] = ()


class Shaping:
    def __init__(self, settings: Settings, catalog: Catalog, table: Table | None) -> None:
        """`settings` then have the `order_by` that is in effect for this table."""
        destination = settings.destination
        is_own = table is None or CREATED_KEY in table.properties()
        if is_own and destination.mode == "upsert" and not destination.order_by:
            destination = destination.model_copy(update={"order_by": SOURCE_MODIFIED_AT.name})
            settings = settings.model_copy(update={"destination": destination})
        self.settings = settings
        self._catalog = catalog
        self._name = catalog.full_name(settings.destination.table)
        deleted = deleted_column(settings.destination.format)  # The merge itself sets it.
        self._carried = [field.name for field in own_columns(settings) if field != deleted]
        source = settings.source
        self.is_plain = not settings.transform and settings.destination.mode == "append"
        """Whether each record is simply a new row."""
        self.is_apart = bool(settings.transform.sql) and source.declared != "table"
        """Whether the records have a schema of their own, which the table's does not tell."""
        self._is_stored = self.is_apart and (
            source.declared == "infer" or source.new_fields == "add"
        )

    def records(self, ledger: Table | None) -> Struct | None:
        """Their schema as far as the config, or an earlier sample or growth, has fixed it."""
        key = _RECORDS_KEY + self.settings.job
        if self._is_stored and ledger and (stored := ledger.properties().get(key)):
            return schema_from_json(json.loads(stored))
        declared = self.settings.source.declared
        return declared if isinstance(declared, Struct) else None

    def remember(self, records: Struct, ledger: Table) -> None:
        key, text = _RECORDS_KEY + self.settings.job, json.dumps(schema_to_json(records))
        if self._is_stored and ledger.properties().get(key) != text:
            ledger.set_properties({key: text})

    def source_schema(self, table: Struct | None, records: Struct | None) -> Struct:
        """What the files are read into, with all that the config adds."""
        schema = records if self.is_apart or table is None else table
        assert schema is not None
        return as_configured(self.settings, self._source_name, schema)

    def reading(self, source: Struct) -> Reading:
        bound, extra = fields_to_load(self.settings, self._source_name, source)
        if self.is_plain:
            return Reading(bound, extra)
        settings = self.settings
        fields = (*bound.fields, *extra)
        if settings.transform or settings.destination.delete_when:
            # Only Spark can tell whether a record with a gap becomes a row; it then refuses it.
            fields = tuple(replace(field, required=False) for field in fields)
        return Reading(Struct(fields))

    def planned(self, table: Struct | None, records: Struct | None) -> Struct:
        """The table's schema as the config needs it. Raises for any mistake in the user's SQL."""
        source = self.source_schema(table, records)
        present = table or Struct(())
        if not self.is_apart:
            source = admitted(self.settings, self._name, present, source)
        if self.is_plain:
            return source
        schema = self.reading(source).schema
        rows = self.rows(self._transform().no_records(schema), schema)
        wanted = self.fitting(rows, present if self.is_apart else source)
        if condition := self.settings.destination.update_when:
            merges.check_update_when(self._catalog.sql, rows, wanted, condition)
        return wanted

    def fitting(self, rows: DataFrame, table: Struct) -> Struct:
        """The table's schema with what these rows add to it. Raises if they cannot fit."""
        settings, given = self.settings, columns_of(rows)
        own = {field.name for field in own_columns(settings)}
        if self.is_apart:
            chosen = Struct(tuple(field for field in given.fields if field.name not in own))
            table = admitted(settings, self._name, table, with_own(settings, grown(table, chosen)))
        extra = () if self.is_apart else (settings.source.overlay or Struct(())).fields
        unstored = Struct(tuple(field for field in extra if not table.find(field.name)))
        stored = Struct(tuple(field for field in given.fields if not unstored.find(field.name)))
        binder = Binder(feeds_all=False, of_query=True)
        bound = binder.bound(stored, table)
        destination = settings.destination
        problems = list(column_problems(list(destination.keys), destination.order_by, bound))
        if problems := (binder.problems if settings.transform.sql else []) + problems:
            raise misfit(self._name, problems)
        return table

    @property
    def _source_name(self) -> str:
        return "the schema that was found in the files" if self.is_apart else self._name

    def _transform(self) -> Transform:
        return Transform(self._catalog.sql, self.settings, self._carried)

    def rows(self, records: DataFrame, schema: Struct) -> DataFrame:
        if taken := [f.name for f in schema.fed if f.name.lower().startswith("_icefeed_")]:
            raise ConfigError(f"The name {taken[0]!r} is icefeed's own. Rename it with `from`.")
        return self._transform().apply(self.filled(records, schema, POSITION))

    def filled(self, records: DataFrame, schema: Struct, *more: str) -> DataFrame:
        """Without the table's other columns, which an update must leave alone."""
        kept = [field.name for field in schema.fields if field.fed or field.name in self._carried]
        unfed = set(records.columns) - {*kept, *more}
        return records.drop(*unfed) if unfed else records
