"""Finds and creates tables in one of Spark's Iceberg catalogs.

All through Iceberg's API: Spark's SQL parser would expand a `${...}` in a column's name.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from icefeed.errors import ConfigError, IcefeedError
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.tables import schemas
from icefeed.tables.iceberg.keeper import IcebergKeeper
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure, iceberg, java, strings, translated
from icefeed.tables.sql import SqlSession
from icefeed.tables.table import Retention

_SESSION = "spark_catalog"


class IcebergCatalog:
    def __init__(self, spark: SparkSession, name: str, namespace: str) -> None:
        self.name = name
        self._spark = spark
        self._levels = namespace.split(".")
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

    def find(self, table: str) -> IcebergTable | None:
        with translated(f"open {self.full_name(table)}"):
            handle = self._load(table)
            if handle is None:
                return None
            parts = (self.name, *self._levels, table)
            reload = partial(self._load, table)
            return IcebergTable(self._spark, lambda: self.sql, parts, handle, reload)

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> IcebergTable:
        node = schemas.schema_to_json(schema)
        fields = schemas.partition_fields(partitions, schemas.schema_from_json(node))
        with translated(f"create {self.full_name(table)}"):
            java_schema = iceberg("SchemaParser").fromJson(json.dumps(node))
            spec_json = json.dumps(schemas.spec_to_json(fields))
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
                    raise IcefeedError(
                        f"{self.full_name(table)} exists but is not an Iceberg table. Choose "
                        "another destination.table."
                    ) from error
        created = self.find(table)
        if created is None:
            raise IcefeedError(f"{self.full_name(table)} was dropped as it was made. Start again.")
        return created

    def dropping(self, *tables: str) -> str:
        return "drop " + " and ".join(map(self.full_name, tables))

    def upkeep_properties(self, retention: Retention) -> dict[str, str]:
        return {"write.metadata.delete-after-commit.enabled": "true"}

    def keeper(self, table: str) -> IcebergKeeper | None:
        found = self.find(table)
        return IcebergKeeper(self.sql, found) if found else None

    def use(self) -> None:
        self._use_in(self._spark)

    def _use_in(self, spark: SparkSession) -> None:
        with translated(f"open the catalog {self.name}"):
            manager = spark._jsparkSession.sessionState().catalogManager()
            manager.setCurrentCatalog(self.name)
            levels = strings(self._levels)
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
        prefix, conf = f"spark.sql.catalog.{_SESSION}.", self._spark.conf.getAll
        options = {k.removeprefix(prefix): v for k, v in conf.items() if k.startswith(prefix)}
        own = iceberg("spark.SparkCatalog")()
        own.initialize(
            _SESSION, java("org.apache.spark.sql.util.CaseInsensitiveStringMap")(options)
        )
        return own

    def _create_namespace(self, plugin: Any) -> None:
        levels = strings(self._levels)
        if not plugin.namespaceExists(levels):
            try:
                plugin.createNamespace(levels, self._namespace_properties())
            except JAVA_ERRORS:
                if not plugin.namespaceExists(levels):
                    raise

    def _namespace_properties(self) -> dict[str, str]:
        return {}

    def _identifier(self, table: str) -> Any:
        return iceberg("catalog.TableIdentifier").of(strings([*self._levels, table]))

    def _load(self, table: str) -> Any:
        identifier = self._identifier(table)
        self._catalog.invalidateTable(identifier)
        try:
            return self._catalog.loadTable(identifier)
        except JAVA_ERRORS as error:
            if JavaFailure(error).classes & {"NoSuchTableException", "NoSuchNamespaceException"}:
                return None
            raise
