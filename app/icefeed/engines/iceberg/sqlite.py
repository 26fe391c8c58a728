"""Iceberg's JDBC catalog in a SQLite file, which a batch asks a dozen times."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from weakref import WeakValueDictionary

from pyiceberg.catalog.sql import SqlCatalog, SqlCatalogBaseTable
from pyiceberg.exceptions import NoSuchTableError
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.typedef import Identifier
from sqlalchemy import URL, NullPool, create_engine, event
from sqlalchemy.engine import ExceptionContext
from typing_extensions import override

from icefeed.engines.embedded.database import explain_disk_error

_LOCATION = """SELECT metadata_location FROM iceberg_tables
    WHERE catalog_name = ? AND table_namespace = ? AND table_name = ?"""


class SqliteCatalog(SqlCatalog):
    """pyiceberg's SQL catalog, made safe for several processes and quick to ask again.

    A metadata file never changes, so one that a handle still holds is not read again.
    """

    def __init__(
        self, name: str, file: str, busy_seconds: float, options: Mapping[str, str]
    ) -> None:
        """Opens the catalog in `file`. A request waits up to `busy_seconds` for a lock."""
        uri = URL.create(
            "sqlite", database=file, query={"timeout": str(busy_seconds)}
        ).render_as_string()
        self.file = file
        self._busy_seconds = busy_seconds
        super().__init__(name, **{"io-impl": "HadoopFileIO", **options, "uri": uri})
        # A commit that meets a lock stays open, and its connection would read it as done.
        self.engine.dispose()
        self.engine = create_engine(uri, poolclass=NullPool)
        event.listen(self.engine, "handle_error", self._explain)
        self._metadata_in_use = WeakValueDictionary[str, TableMetadata]()

    @override
    def create_tables(self) -> None:
        """Creates the catalog's own SQL tables under a lock, as feeds and jobs start together."""
        event.listen(self.engine, "handle_error", self._explain)
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            SqlCatalogBaseTable.metadata.create_all(connection)

    @override
    def load_table(self, identifier: str | Identifier) -> Table:
        parts = self.identifier_to_tuple(identifier)
        *levels, name = parts
        with closing(sqlite3.connect(self.file, self._busy_seconds)) as database:
            rows = database.execute(_LOCATION, (self.name, ".".join(levels), name)).fetchall()
        if not rows:
            raise NoSuchTableError(name)
        location = rows[0][0]
        metadata = self._metadata_in_use.get(location)
        if metadata is not None:
            file_io = self._load_file_io(metadata.properties, location)
            return Table(parts, metadata, location, file_io, self)
        table = super().load_table(identifier)
        self._metadata_in_use[table.metadata_location] = table.metadata
        return table

    @override
    def commit_table(
        self,
        table: Table,
        requirements: tuple[TableRequirement, ...],
        updates: tuple[TableUpdate, ...],
    ) -> CommitTableResponse:
        committed = super().commit_table(table, requirements, updates)
        self._metadata_in_use[committed.metadata_location] = committed.metadata
        return committed

    def _explain(self, context: ExceptionContext) -> None:
        """Raises icefeed's own error in place of SQLite's, if the disk is at fault."""
        error = context.original_exception
        if not isinstance(error, sqlite3.Error):
            return
        if explanation := explain_disk_error(error, self.file):
            raise explanation from error
