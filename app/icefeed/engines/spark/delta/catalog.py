"""Finds and creates Delta tables: in Spark's metastore, or as folders of a warehouse."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from icefeed.engines.spark.delta.altering import needed_features
from icefeed.engines.spark.delta.drafts import DeltaDraft, DraftFolders
from icefeed.engines.spark.delta.maintenance import DeltaMaintenance, retention_properties
from icefeed.engines.spark.delta.one_writer import Guard
from icefeed.engines.spark.delta.table import DeltaTable, delta
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, java, string_array, translated
from icefeed.engines.spark.sql.session import SqlSession, quoted, string_literal
from icefeed.engines.spark.types import to_spark
from icefeed.errors import IcefeedError
from icefeed.schema.partitions import Partition, source_of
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
        folder_of: Callable[[str], str | None],
        elsewhere: Mapping[str, str],
        guard: Guard | None,
    ) -> None:
        """Without a metastore, a table is in its schema's folder, or else `elsewhere`."""
        self._guard = guard
        self._spark = spark
        self._namespace = namespace
        self._folder_of = folder_of
        self._folder = folder_of(namespace)
        self._elsewhere = elsewhere

    @cached_property
    def sql(self) -> SqlSession:
        return SqlSession(self._spark, self._use_in)

    def full_name(self, table: str) -> str:
        return f"{self._namespace}.{table}"

    def in_schema(self, schema: str) -> "DeltaCatalog":
        return DeltaCatalog(self._spark, schema, self._folder_of, self._elsewhere, self._guard)

    def find(self, table: str) -> DeltaTable | None:
        name = self.full_name(table)
        with translated(f"open {name}"):
            if (handle := self._load(table)) is None:
                return None
            sql_name = quoted(*self._parts(table))
            reload = partial(self._load, table)
            found = DeltaTable(
                self._spark, lambda: self.sql, name, sql_name, handle, reload, self._guard
            )
        if self._guard:
            self._guard.enter(table, found.folders()[0])
        return found

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> DeltaTable:
        session, name = self.sql.spark._jsparkSession, self.full_name(table)
        with translated(f"create {name}"):
            builder = java("io.delta.tables.DeltaTable").createIfNotExists(session)
            if place := self._place(table) or (location and for_hadoop(location)):
                self._check_unused(place, name)
            builder.tableName(quoted(*self._parts(table)[1:]))
            if self._folder is None:
                self.sql.run_own(f"CREATE DATABASE IF NOT EXISTS {quoted(self._namespace)}")
                if place:
                    builder.location(place)
            kind = java("org.apache.spark.sql.types.DataType")
            builder.addColumns(kind.fromJson(to_spark(schema, keeps_required=True).json()))
            if partitions:
                builder.partitionedBy(string_array([source_of(p, schema).name for p in partitions]))
            for key, value in (needed_features(Struct(()), schema) | dict(properties)).items():
                builder.property(key, value)
            try:
                builder.execute()
            except JAVA_ERRORS:
                if self._load(table) is None:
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
        aside = copy(self)
        aside.sql = self.sql  # Bare names in the user's SQL keep their meaning.
        aside._folder = folders.new()
        aside._elsewhere = {}
        aside._guard = None
        # Whoever has created the table decides which features a new column may turn on.
        ownership = {key: "true" for key in table.properties() if key == CREATED_KEY}
        draft = aside.create("draft", schema, partitions, {**ownership, **properties}, None)
        draft.name = draft_name(table.name)
        return DeltaDraft(table, draft, folders, aside._folder)

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        former = self.in_schema(schema)
        old, new = former.full_name(old_name), self.full_name(table)
        if self._folder is not None:
            step = f"move the folder {former._place(old_name)} to {self._place(table)}"
        else:
            found = former.find(old_name)
            assert found
            step = (
                f"run: CREATE TABLE {new} USING delta LOCATION {string_literal(found.folders()[0])}"
            )
        raise IcefeedError(
            f"destination.state_schema has changed, and Delta cannot rename {old} into another "
            f"schema. Set the key back, or {step}."
        )

    def dropping(self, *tables: str) -> str:
        if self._folder is None:
            return "drop " + " and ".join(map(self.full_name, tables))
        return "delete " + " and ".join(str(self._place(table)) for table in tables)

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return retention_properties(retention)

    def maintenance(self, table: str) -> DeltaMaintenance | None:
        found = self.find(table)
        return DeltaMaintenance(self.sql, found) if found else None

    def use(self) -> None:
        self._use_in(self._spark)

    def _use_in(self, spark: SparkSession) -> None:
        with translated(f"open the schema {self._namespace}"):
            catalog = spark._jsparkSession.sessionState().catalog()
            if self._folder is not None:
                self._register(self._folder, catalog)
            if catalog.databaseExists(self._namespace):
                manager = spark._jsparkSession.sessionState().catalogManager()
                manager.setCurrentCatalog("spark_catalog")
                manager.setCurrentNamespace(string_array([self._namespace]))

    def _register(self, folder: str, catalog: Any) -> None:
        """Spark forgets these names when it stops, so each start finds the folders anew."""
        sql = SqlSession(self._spark)
        if not catalog.databaseExists(self._namespace):
            sql.run_own(
                f"CREATE DATABASE {quoted(self._namespace)} LOCATION {string_literal(folder)}"
            )
        known = set(map(str.lower, self._known(catalog)))
        for table in sorted(HadoopFolder(self._spark, folder).names() | self._elsewhere.keys()):
            place = str(self._place(table))
            # Spark's own catalog takes no other names.
            is_plain = table.isascii() and table.replace("_", "a").isalnum()
            if is_plain and table.lower() not in known and self._is_table(place):
                name = quoted(self._namespace, table)
                sql.run_own(
                    f"CREATE TABLE IF NOT EXISTS {name} USING delta LOCATION {string_literal(place)}"
                )

    def _known(self, catalog: Any) -> list[str]:
        names = catalog.externalCatalog().listTables(self._namespace).mkString("/")
        return list(names.split("/"))

    def _place(self, table: str) -> str | None:
        if self._folder is None:
            return None
        return for_hadoop(self._elsewhere.get(table) or f"{self._folder}/{table}")

    def _parts(self, table: str) -> tuple[str, ...]:
        place = self._place(table)
        return ("spark_catalog", *(("delta", place) if place else (self._namespace, table)))

    def _is_table(self, place: str) -> bool:
        return _LOG_FOLDER in HadoopFolder(self._spark, place).names()

    def _check_unused(self, place: str, name: str) -> None:
        """VACUUM deletes whatever else is in a table's folder."""
        names = HadoopFolder(self._spark, place).names()
        if names and _LOG_FOLDER not in names:
            raise IcefeedError(
                f"Cannot create {name}: {place} holds other files, perhaps an Iceberg table. "
                "Choose another destination.table or destination.location."
            )

    def _load(self, table: str) -> Any:
        _, namespace, name = self._parts(table)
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
        if not delta("catalog.DeltaTableV2")._java_lang_class.isInstance(handle):
            raise IcefeedError(
                f"{self.full_name(table)} exists but is not a Delta table. Choose another "
                "destination.table."
            )
        return handle if handle.update().version() >= 0 else None
