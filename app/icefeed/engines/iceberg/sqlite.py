"""Iceberg's JDBC catalog in a SQLite file, which a batch asks a dozen times."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from weakref import WeakValueDictionary

from pyiceberg.catalog.sql import SqlCatalog, SqlCatalogBaseTable
from pyiceberg.exceptions import NoSuchTableError
from pyiceberg.table import Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Identifier
from sqlalchemy import URL, NullPool, create_engine, event
from sqlalchemy.engine import ExceptionContext

from icefeed.engines.embedded.database import explain_disk_error

_LOCATION = """SELECT metadata_location FROM iceberg_tables
    WHERE catalog_name = ? AND table_namespace = ? AND table_name = ?"""


class SqliteCatalog(SqlCatalog):
    """A metadata file never changes, so one that a handle still holds is not read again."""

    def __init__(self, name: str, file: str, seconds: float, options: Mapping[str, str]) -> None:
        """A lock is waited for so many `seconds`."""
        uri = URL.create(
            "sqlite", database=file, query={"timeout": str(seconds)}
        ).render_as_string()
        self.file = file
        self._seconds = seconds
        super().__init__(name, **{"io-impl": "HadoopFileIO", **options, "uri": uri})
        # A commit that meets a lock stays open, and its connection would read it as done.
        self.engine.dispose()
        self.engine = create_engine(uri, poolclass=NullPool)
        event.listen(self.engine, "handle_error", self._explain)
        self._held = WeakValueDictionary[str, TableMetadata]()

    def create_tables(self) -> None:
        """Feeds and jobs start together, so one at a time looks for the tables and makes them."""
        event.listen(self.engine, "handle_error", self._explain)
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            SqlCatalogBaseTable.metadata.create_all(connection)

    def load_table(self, identifier: str | Identifier) -> Table:
        *levels, name = parts = self.identifier_to_tuple(identifier)
        with closing(sqlite3.connect(self.file, self._seconds)) as database:
            found = database.execute(_LOCATION, (self.name, ".".join(levels), name)).fetchall()
        if not found:
            raise NoSuchTableError(name)
        if (metadata := self._held.get(location := found[0][0])) is not None:
            return Table(
                parts, metadata, location, self._load_file_io(metadata.properties, location), self
            )
        table = super().load_table(identifier)
        self._held[table.metadata_location] = table.metadata
        return table

    def _explain(self, context: ExceptionContext) -> None:
        """Raises icefeed's own error in place of SQLite's, if the disk is at fault."""
        error = context.original_exception
        if isinstance(error, sqlite3.Error) and (own := explain_disk_error(error, self.file)):
            raise own from error
