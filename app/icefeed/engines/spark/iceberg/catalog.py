"""Finds and creates tables in one of Spark's Iceberg catalogs.

It uses Iceberg's API and no SQL, since Spark's parser would expand a `${...}` in a column's name.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from icefeed.config.settings import DestinationSettings
from icefeed.engines.embedded.lost import CATALOG_KEY, prepare_for_new_table
from icefeed.engines.embedded.moved import record_home
from icefeed.engines.spark.conf import session_conf
from icefeed.engines.spark.iceberg.direct import DirectAccess
from icefeed.engines.spark.iceberg.maintenance import IcebergMaintenance
from icefeed.engines.spark.iceberg.table import JavaTable
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    iceberg,
    is_instance,
    java,
    string_array,
    translating_errors,
)
from icefeed.engines.spark.session import Session
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import why_iceberg_lacks_variant
from icefeed.errors import ConfigError, IcefeedError, TransientError
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct, variant_names
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.drafts import IcebergDraft
from icefeed.tables.iceberg.layout import is_reachable
from icefeed.tables.iceberg.table import not_iceberg_error
from icefeed.tables.iceberg.upkeep import upkeep_properties
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.table import Retention, Table, not_moved_error

_SESSION_CATALOG = "spark_catalog"


class IcebergCatalog:
    """The Iceberg tables of one schema."""

    def __init__(self, session: Session, destination: DestinationSettings) -> None:
        name = session.choice.name
        spark = session.spark
        self.name = name
        self._spark = spark
        self._session = session
        self._direct = DirectAccess(
            spark.sparkContext,
            session.choice.properties(session.conf),
            is_wanted=destination.writer != "spark",
        )
        self._levels = destination.namespace.split(".")
        with translating_errors(f"open the catalog {name}"):
            self._plugin = spark._jsparkSession.sessionState().catalogManager().catalog(name)
            if not is_instance(self._plugin, iceberg("spark.source.HasIcebergCatalog")):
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

    def list_schemas(self, parent: Sequence[str]) -> list[str]:
        plugin, levels = self._namespace_plugin, string_array(list(parent))
        with translating_errors(f"list the schemas of {self.name}"):
            if parent and not plugin.namespaceExists(levels):
                return []
            return [list(schema)[-1] for schema in plugin.listNamespaces(levels)]

    def list_tables(self) -> list[str]:
        plugin, levels = self._namespace_plugin, string_array(self._levels)
        with translating_errors(f"list {self.full_name('*')}"):
            if not plugin.namespaceExists(levels):
                return []
            return [identifier.name() for identifier in plugin.listTables(levels)]

    def find(self, table: str) -> JavaTable | None:
        with translating_errors(f"open {self.full_name(table)}"):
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
        if variants := variant_names(schema):
            if why := why_iceberg_lacks_variant():
                raise ConfigError(f"{variants[0]!r} is a variant, and {why}")
            properties = {"format-version": "3", **properties}
        database = self._session.choice.embedded_database
        if database:
            record_home(database)
            if location:
                properties = {**properties, CATALOG_KEY: str(database)}
            if is_reachable(location or ""):
                session = self._session
                namespace = ".".join(self._levels)
                prepare_for_new_table(session.choice, session.conf, namespace, table, location)
        with translating_errors(f"create {self.full_name(table)}"):
            java_schema = iceberg("SchemaParser").fromJson(schemas.to_json(schema))
            spec_json = spec.model_dump_json()
            builder = (
                self._catalog.buildTable(self._identifier(table), java_schema)
                .withPartitionSpec(iceberg("PartitionSpecParser").fromJson(java_schema, spec_json))
                .withProperties(dict(properties))
                .withLocation(location)
            )
            self._create_namespace(self._namespace_plugin)
            try:
                builder.create()
            except JAVA_ERRORS as error:
                if self._load(table) is None:  # Otherwise another driver has created it.
                    if "AlreadyExistsException" not in JavaFailure(error).classes:
                        raise
                    raise not_iceberg_error(self.full_name(table)) from error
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
            with translating_errors(f"rename {old}"):
                self._create_namespace(self._namespace_plugin)
                self._catalog.renameTable(former._identifier(old_name), self._identifier(table))
        except TransientError:
            raise
        except IcefeedError as error:
            raise not_moved_error(old, self.full_name(table), error) from error

    def drop_instruction(self, *tables: str) -> str:
        return "drop " + " and ".join(map(self.full_name, tables))

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return upkeep_properties(table)

    def maintenance(self, table: str) -> IcebergMaintenance | None:
        found = self.find(table)
        return IcebergMaintenance(self.sql, found) if found else None

    def use(self) -> None:
        """Makes this catalog and schema the current ones of the feed's session."""
        self._use_in(self._spark)

    def _use_in(self, spark: SparkSession) -> None:
        with translating_errors(f"open the catalog {self.name}"):
            manager = spark._jsparkSession.sessionState().catalogManager()
            manager.setCurrentCatalog(self.name)
            levels = string_array(self._levels)
            # A metastore in memory starts without the schemas that Iceberg's catalog has.
            is_in_memory = spark.conf.get("spark.sql.catalogImplementation") == "in-memory"
            is_forgetful = self.name == _SESSION_CATALOG and is_in_memory
            if is_forgetful and self._namespace_plugin.namespaceExists(levels):
                self._create_namespace(self._plugin)
            if self._plugin.namespaceExists(levels):
                manager.setCurrentNamespace(levels)

    @cached_property
    def _namespace_plugin(self) -> Any:
        """The plugin that keeps the schemas of Iceberg's catalog.

        As `spark_catalog`, Iceberg's plugin leaves schemas to Spark's metastore, which may be
        another catalog. So a second plugin is opened with the same options.
        """
        if self.name != _SESSION_CATALOG:
            return self._plugin
        prefix = f"spark.sql.catalog.{_SESSION_CATALOG}."
        options = {
            key.removeprefix(prefix): value
            for key, value in session_conf(self._spark).items()
            if key.startswith(prefix)
        }
        java_options = java("org.apache.spark.sql.util.CaseInsensitiveStringMap")(options)
        plugin = iceberg("spark.SparkCatalog")()
        plugin.initialize(_SESSION_CATALOG, java_options)
        return plugin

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
        """Loads Java's table past the catalog's cache. Returns None if there is none."""
        identifier = self._identifier(table)
        self._catalog.invalidateTable(identifier)
        try:
            return self._catalog.loadTable(identifier)
        except JAVA_ERRORS as error:
            if JavaFailure(error).classes & {"NoSuchTableException", "NoSuchNamespaceException"}:
                return None
            raise
