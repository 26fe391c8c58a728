"""Finds and creates tables in one of Spark's Iceberg catalogs.

All through Iceberg's API: Spark's SQL parser would expand a `${...}` in a column's name.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from icefeed.config.settings import DestinationSettings
from icefeed.engines.embedded.lost import CATALOG_KEY
from icefeed.engines.embedded.moved import record_home
from icefeed.engines.local.catalog import LocalCatalog
from icefeed.engines.spark.conf import settings_of
from icefeed.engines.spark.iceberg.direct import DirectAccess
from icefeed.engines.spark.iceberg.maintenance import IcebergMaintenance
from icefeed.engines.spark.iceberg.table import JavaTable
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    iceberg,
    java,
    string_array,
    translated,
)
from icefeed.engines.spark.session import Session
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.errors import ConfigError, IcefeedError, TransientError
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.drafts import IcebergDraft
from icefeed.tables.iceberg.layout import is_reachable
from icefeed.tables.iceberg.table import not_iceberg
from icefeed.tables.iceberg.upkeep import upkeep_properties
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.table import Retention, Table, not_moved

_SESSION = "spark_catalog"


class IcebergCatalog:
    """The Iceberg tables of one schema."""

    def __init__(self, session: Session, destination: DestinationSettings) -> None:
        self.name = name = session.choice.name
        self._spark = spark = session.spark
        self._session = session
        self._direct = DirectAccess(spark.sparkContext, destination.writer != "spark")
        self._levels = destination.namespace.split(".")
        with translated(f"open the catalog {name}"):
            self._plugin = spark._jsparkSession.sessionState().catalogManager().catalog(name)
            kind = iceberg("spark.source.HasIcebergCatalog")._java_lang_class
            if not kind.isInstance(self._plugin):
                raise ConfigError(
                    f"Spark's catalog {name} is not an Iceberg catalog. Set destination.catalog "
                    "to one that is."
                )
            self._catalog = self._plugin.icebergCatalog()

    @cached_property
    def sql(self) -> SqlSession:
        return SqlSession(self._spark, self._use_in)

    def full_name(self, table: str) -> str:
        return ".".join([self.name, *self._levels, table])

    def in_schema(self, schema: str) -> "IcebergCatalog":
        other = copy(self)
        other._levels = schema.split(".")
        return other

    def find(self, table: str) -> JavaTable | None:
        with translated(f"open {self.full_name(table)}"):
            handle = self._load(table)
            if handle is None:
                return None
            parts = (self.name, *self._levels, table)
            reload = partial(self._load, table)
            return JavaTable(self._spark, lambda: self.sql, parts, handle, reload, self._direct)

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> JavaTable:
        spec = schemas.to_spec(partition_fields(partitions, with_ids(schema)))
        database = self._session.choice.embedded_database
        if database:
            record_home(database)
        if database and location:
            properties = {**properties, CATALOG_KEY: str(database)}
        if database and is_reachable(location or ""):
            levels = ".".join(self._levels)
            with closing(
                LocalCatalog(self._session.choice, self._session.conf, levels, False)
            ) as same:
                same.prepare_for(table, location)
        with translated(f"create {self.full_name(table)}"):
            java_schema = iceberg("SchemaParser").fromJson(schemas.to_json(schema))
            spec_json = spec.model_dump_json()
            builder = (
                self._catalog.buildTable(self._identifier(table), java_schema)
                .withPartitionSpec(iceberg("PartitionSpecParser").fromJson(java_schema, spec_json))
                .withProperties(dict(properties))
                .withLocation(location)
            )
            self._create_namespace(self._namespaces)
            try:
                builder.create()
            except JAVA_ERRORS as error:
                if self._load(table) is None:
                    if "AlreadyExistsException" not in JavaFailure(error).classes:
                        raise
                    raise not_iceberg(self.full_name(table)) from error
        created = self.find(table)
        if created is None:
            raise IcefeedError(f"{self.full_name(table)} was dropped as it was made. Start again.")
        return created

    def draft(
        self,
        table: Table,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
    ) -> IcebergDraft:
        assert isinstance(table, JavaTable)
        return IcebergDraft(table, schema, partitions, properties)

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        former = self.in_schema(schema)
        old = former.full_name(old_name)
        try:
            with translated(f"rename {old}"):
                self._create_namespace(self._namespaces)
                self._catalog.renameTable(former._identifier(old_name), self._identifier(table))
        except TransientError:
            raise
        except IcefeedError as error:
            raise not_moved(old, self.full_name(table), error) from error

    def dropping(self, *tables: str) -> str:
        return "drop " + " and ".join(map(self.full_name, tables))

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return upkeep_properties(table)

    def maintenance(self, table: str) -> IcebergMaintenance | None:
        found = self.find(table)
        return IcebergMaintenance(self.sql, found) if found else None

    def use(self) -> None:
        self._use_in(self._spark)

    def _use_in(self, spark: SparkSession) -> None:
        with translated(f"open the catalog {self.name}"):
            manager = spark._jsparkSession.sessionState().catalogManager()
            manager.setCurrentCatalog(self.name)
            levels = string_array(self._levels)
            forgets = spark.conf.get("spark.sql.catalogImplementation") == "in-memory"
            if self.name == _SESSION and forgets and self._namespaces.namespaceExists(levels):
                self._create_namespace(self._plugin)
            if self._plugin.namespaceExists(levels):
                manager.setCurrentNamespace(levels)

    @cached_property
    def _namespaces(self) -> Any:
        """As `spark_catalog`, Iceberg leaves these to Spark's metastore, which may be another."""
        if self.name != _SESSION:
            return self._plugin
        prefix, conf = f"spark.sql.catalog.{_SESSION}.", settings_of(self._spark)
        options = {k.removeprefix(prefix): v for k, v in conf.items() if k.startswith(prefix)}
        own = iceberg("spark.SparkCatalog")()
        own.initialize(
            _SESSION, java("org.apache.spark.sql.util.CaseInsensitiveStringMap")(options)
        )
        return own

    def _create_namespace(self, plugin: Any) -> None:
        levels = string_array(self._levels)
        if not plugin.namespaceExists(levels):
            try:
                plugin.createNamespace(levels, {})
            except JAVA_ERRORS:
                if not plugin.namespaceExists(levels):
                    raise

    def _identifier(self, table: str) -> Any:
        return iceberg("catalog.TableIdentifier").of(string_array([*self._levels, table]))

    def _load(self, table: str) -> Any:
        identifier = self._identifier(table)
        self._catalog.invalidateTable(identifier)
        try:
            return self._catalog.loadTable(identifier)
        except JAVA_ERRORS as error:
            if JavaFailure(error).classes & {"NoSuchTableException", "NoSuchNamespaceException"}:
                return None
            raise
