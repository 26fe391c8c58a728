"""Finds and creates Delta tables: in Spark's metastore, or as folders of a warehouse."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from icefeed.engines.spark.delta.altering import needed_features
from icefeed.engines.spark.delta.drafts import DeltaDraft, DraftFolders
from icefeed.engines.spark.delta.maintenance import retention_properties
from icefeed.engines.spark.delta.one_writer import WriterGuard
from icefeed.engines.spark.delta.purging import DeltaPurger
from icefeed.engines.spark.delta.table import DeltaTable, delta
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    is_instance,
    java,
    string_array,
    translating_errors,
)
from icefeed.engines.spark.sql.session import SqlSession, quoted, string_literal
from icefeed.engines.spark.types import to_spark
from icefeed.errors import IcefeedError
from icefeed.schema.partitions import Partition, partition_source
from icefeed.schema.types import Struct
from icefeed.storage.files import for_hadoop
from icefeed.tables.marker import CREATED_KEY
from icefeed.tables.table import Retention, Table, draft_name

_LOG_FOLDER = "_delta_log"


class DeltaCatalog:
    """The Delta tables of one schema."""

    def __init__(
        self,
        spark: SparkSession,
        namespace: str,
        schema_folder: Callable[[str], str | None],
        locations: Mapping[str, str],
        guard: WriterGuard | None,
    ) -> None:
        """`schema_folder` returns where a schema's tables are, or None if a metastore knows them.

        Without a metastore, a table is in that folder, unless `locations` names another for it.
        """
        self._guard = guard
        self._spark = spark
        self._namespace = namespace
        self._schema_folder = schema_folder
        self._folder = schema_folder(namespace)
        self._locations = locations

    @cached_property
    def sql(self) -> SqlSession:
        return SqlSession(self._spark, self._use_in)

    def full_name(self, table: str) -> str:
        return f"{self._namespace}.{table}"

    def in_schema(self, schema: str) -> "DeltaCatalog":
        return DeltaCatalog(self._spark, schema, self._schema_folder, self._locations, self._guard)

    def list_schemas(self, parent: Sequence[str]) -> list[str]:
        """Returns the metastore's schemas, which have one level."""
        with translating_errors("list the schemas"):
            catalog = self._spark._jsparkSession.sessionState().catalog()
            return [] if parent else _names(catalog.listDatabases())

    def list_tables(self) -> list[str]:
        """Returns the tables that the metastore has in this schema."""
        with translating_errors(f"list {self.full_name('*')}"):
            catalog = self._spark._jsparkSession.sessionState().catalog()
            if not catalog.databaseExists(self._namespace):
                return []
            return _names(catalog.externalCatalog().listTables(self._namespace))

    def find(self, table: str) -> DeltaTable | None:
        name = self.full_name(table)
        with translating_errors(f"open {name}"):
            if (handle := self._load(table)) is None:
                return None
            sql_name = quoted(*self._name_parts(table))
            reload = partial(self._load, table)
            found = DeltaTable(
                self._spark, lambda: self.sql, name, sql_name, handle, reload, self._guard
            )
        if self._guard:
            self._guard.on_table_opened(table, found.folders()[0])
        return found

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> DeltaTable:
        session = self.sql.spark._jsparkSession
        name = self.full_name(table)
        with translating_errors(f"create {name}"):
            builder = java("io.delta.tables.DeltaTable").createIfNotExists(session)
            place = self._table_folder(table)
            if not place and location:
                place = for_hadoop(location)
            if place:
                self._check_unused(place, name)
            builder.tableName(quoted(*self._name_parts(table)[1:]))
            if self._folder is None:
                self.sql.run_own(f"CREATE DATABASE IF NOT EXISTS {quoted(self._namespace)}")
                if place:
                    builder.location(place)
            data_type = java("org.apache.spark.sql.types.DataType")
            builder.addColumns(data_type.fromJson(to_spark(schema, keeps_required=True).json()))
            if partitions:
                builder.partitionedBy(
                    string_array([partition_source(p, schema).name for p in partitions])
                )
            for key, value in (needed_features(Struct(()), schema) | dict(properties)).items():
                builder.property(key, value)
            try:
                builder.execute()
            except JAVA_ERRORS:
                if self._load(table) is None:  # Otherwise another driver has created it.
                    raise
        created = self.find(table)
        if created is None:
            raise IcefeedError(f"{name} was dropped as it was made. Start again.")
        return created

    def draft(
        self,
        table: Table,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
    ) -> DeltaDraft:
        assert isinstance(table, DeltaTable)
        table.enable_features_for(schema)
        folders = DraftFolders(self._spark, table)
        folders.delete_abandoned()
        folder = folders.new_url()
        drafts = copy(self)  # A catalog whose one table is the draft.
        drafts.sql = self.sql  # Unqualified names in the user's SQL keep their meaning.
        drafts._folder = folder
        drafts._locations = {}
        drafts._guard = None
        # Whoever has created the table decides which features a new column may turn on.
        if CREATED_KEY in table.properties():
            properties = {CREATED_KEY: "true", **properties}
        draft = drafts.create("draft", schema, partitions, properties, location=None)
        draft.name = draft_name(table.name)
        return DeltaDraft(table, draft, folders, folder)

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        former = self.in_schema(schema)
        old, new = former.full_name(old_name), self.full_name(table)
        if self._folder is not None:
            step = (
                f"move the folder {former._table_folder(old_name)} to {self._table_folder(table)}"
            )
        else:
            old_table = former.find(old_name)
            assert old_table
            location = string_literal(old_table.folders()[0])
            step = f"run: CREATE TABLE {new} USING delta LOCATION {location}"
        raise IcefeedError(
            f"destination.state_schema has changed, and Delta cannot rename {old} into another "
            f"schema. Set the key back, or {step}."
        )

    def drop_instruction(self, *tables: str) -> str:
        if self._folder is None:
            return "drop " + " and ".join(map(self.full_name, tables))
        return "delete " + " and ".join(str(self._table_folder(table)) for table in tables)

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return retention_properties(retention)

    def maintenance(self, table: str) -> DeltaPurger | None:
        found = self.find(table)
        return DeltaPurger(self.sql, found) if found else None

    def use(self) -> None:
        """Makes this schema the current one of the feed's session."""
        self._use_in(self._spark)

    def _use_in(self, spark: SparkSession) -> None:
        with translating_errors(f"open the schema {self._namespace}"):
            catalog = spark._jsparkSession.sessionState().catalog()
            if self._folder is not None:
                self._register_tables(self._folder, catalog)
            if catalog.databaseExists(self._namespace):
                manager = spark._jsparkSession.sessionState().catalogManager()
                manager.setCurrentCatalog("spark_catalog")
                manager.setCurrentNamespace(string_array([self._namespace]))

    def _register_tables(self, folder: str, catalog: Any) -> None:
        """Gives each table in the schema's folder its name in Spark's own catalog.

        Spark forgets these names when it stops, so each start finds the folders again.
        """
        sql = SqlSession(self._spark)
        if not catalog.databaseExists(self._namespace):
            sql.run_own(
                f"CREATE DATABASE {quoted(self._namespace)} LOCATION {string_literal(folder)}"
            )
        known = set(map(str.lower, self.list_tables()))
        for table in sorted(HadoopFolder(self._spark, folder).names() | self._locations.keys()):
            place = str(self._table_folder(table))
            # Spark's own catalog takes only names of letters, digits and underscores.
            is_plain = table.isascii() and table.replace("_", "a").isalnum()
            if is_plain and table.lower() not in known and self._is_table(place):
                name = quoted(self._namespace, table)
                location = string_literal(place)
                sql.run_own(f"CREATE TABLE IF NOT EXISTS {name} USING delta LOCATION {location}")

    def _table_folder(self, table: str) -> str | None:
        """Returns the table's folder, or None if a metastore decides it."""
        if self._folder is None:
            return None
        return for_hadoop(self._locations.get(table) or f"{self._folder}/{table}")

    def _name_parts(self, table: str) -> tuple[str, ...]:
        """Returns the parts of the table's name in SQL. One in a folder is named by its path."""
        if place := self._table_folder(table):
            return "spark_catalog", "delta", place
        return "spark_catalog", self._namespace, table

    def _is_table(self, place: str) -> bool:
        return _LOG_FOLDER in HadoopFolder(self._spark, place).names()

    def _check_unused(self, place: str, name: str) -> None:
        """Raises if the folder for a new table holds other files, which VACUUM would delete."""
        names = HadoopFolder(self._spark, place).names()
        if names and _LOG_FOLDER not in names:
            raise IcefeedError(
                f"Cannot create {name}: {place} holds other files, perhaps an Iceberg table. "
                "Choose another destination.table or destination.location."
            )

    def _load(self, table: str) -> Any:
        """Returns Java's DeltaTableV2, or None if the table does not exist."""
        _, namespace, name = self._name_parts(table)
        manager = self._spark._jsparkSession.sessionState().catalogManager()
        identifier = java("org.apache.spark.sql.connector.catalog.Identifier")
        try:
            handle = manager.catalog("spark_catalog").loadTable(
                identifier.of(string_array([namespace]), name)
            )
        except JAVA_ERRORS as error:
            absent = {"NoSuchTableException", "NoSuchNamespaceException", "NoSuchDatabaseException"}
            if JavaFailure(error).classes & absent:
                return None
            raise
        if not is_instance(handle, delta("catalog.DeltaTableV2")):
            raise IcefeedError(
                f"{self.full_name(table)} exists but is not a Delta table. Choose another "
                "destination.table."
            )
        return handle if handle.update().version() >= 0 else None


def _names(sequence: Any) -> list[str]:
    """Fetches a Scala sequence of names in one call."""
    return [name for name in sequence.mkString("/").split("/") if name]
