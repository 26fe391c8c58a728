"""Iceberg's JDBC catalog in a SQLite file.

pyiceberg has one too, but importing its SQLAlchemy takes a sixth of a short run. Both, and Java's,
keep the same two SQL tables, so each opens what the others wrote.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from pyiceberg import exceptions
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER, SortOrder
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties
from typing_extensions import override

from icefeed.engines.embedded.database import explain_disk_error

_DEFINITIONS = (
    """CREATE TABLE IF NOT EXISTS iceberg_tables (
        catalog_name VARCHAR(255) NOT NULL,
        table_namespace VARCHAR(255) NOT NULL,
        table_name VARCHAR(255) NOT NULL,
        metadata_location VARCHAR(1000),
        previous_metadata_location VARCHAR(1000),
        iceberg_type VARCHAR(5),
        PRIMARY KEY (catalog_name, table_namespace, table_name))""",
    """CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (
        catalog_name VARCHAR(255) NOT NULL,
        namespace VARCHAR(255) NOT NULL,
        property_key VARCHAR(255) NOT NULL,
        property_value VARCHAR(1000) NOT NULL,
        PRIMARY KEY (catalog_name, namespace, property_key))""",
)
_IS_THE_TABLE = "catalog_name = ? AND table_namespace = ? AND table_name = ?"
_NAMESPACES = """
    SELECT table_namespace FROM iceberg_tables WHERE catalog_name = :catalog
    UNION SELECT namespace FROM iceberg_namespace_properties WHERE catalog_name = :catalog"""


class SqliteCatalog(MetastoreCatalog):
    """The part of a catalog that icefeed uses, for several threads and processes at once.

    A metadata file never changes, so one that a handle still holds is not read again.
    """

    def __init__(
        self, name: str, file: str, busy_seconds: float, options: Mapping[str, str]
    ) -> None:
        """Opens the catalog in `file`. A request waits up to `busy_seconds` for a lock."""
        super().__init__(name, **options)
        self.file = file
        self._busy_seconds = busy_seconds
        self._metadata_in_use = WeakValueDictionary[str, TableMetadata]()
        with self._connect() as database:
            for definition in _DEFINITIONS:
                database.execute(definition)
            columns = database.execute("PRAGMA table_info(iceberg_tables)").fetchall()
        # The first version of the layout has no views, and lacks the column that marks them.
        self._has_types = any(column["name"] == "iceberg_type" for column in columns)

    @override
    def load_table(self, identifier: str | Identifier) -> Table:
        location = self._metadata_location(identifier)
        metadata = self._metadata_in_use.get(location)
        if metadata is None:
            file = self._load_file_io(EMPTY_DICT, location).new_input(location)
            metadata = self._metadata_in_use[location] = FromInputFile.table_metadata(file)
        file_io = self._load_file_io(metadata.properties, location)
        return Table(self.identifier_to_tuple(identifier), metadata, location, file_io, self)

    @override
    def create_table(
        self,
        identifier: str | Identifier,
        schema: Schema,
        location: str | None = None,
        partition_spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC,
        sort_order: SortOrder = UNSORTED_SORT_ORDER,
        properties: Properties = EMPTY_DICT,
    ) -> Table:
        """Creates a table, by default in the folder where Java's JDBC catalog would put it."""
        if not location:
            warehouse = self.properties["warehouse"].rstrip("/")
            location = "/".join([warehouse, *self.identifier_to_tuple(identifier)])
        location = location.rstrip("/")
        url = load_location_provider(location, properties).new_table_metadata_file_location()
        metadata = new_table_metadata(schema, partition_spec, sort_order, location, properties)
        self._write_metadata(metadata, self._load_file_io(properties, url), url)
        return self.register_table(identifier, url)

    @override
    def register_table(
        self, identifier: str | Identifier, metadata_location: str, overwrite: bool = False
    ) -> Table:
        """Adds a table. It never takes the place of another, whatever `overwrite` says."""
        self.add_table(identifier, metadata_location)
        return self.load_table(identifier)

    def add_table(self, identifier: str | Identifier, metadata_location: str) -> None:
        """Adds a table without reading its metadata, which pyiceberg cannot always parse."""
        values = [*self._key(identifier), metadata_location]
        columns = "catalog_name, table_namespace, table_name, metadata_location"
        insert = f"INSERT INTO iceberg_tables ({columns}) VALUES (?, ?, ?, ?)"
        if self._has_types:
            insert = (
                f"INSERT INTO iceberg_tables ({columns}, iceberg_type) VALUES (?, ?, ?, ?, 'TABLE')"
            )
        with _unless_taken(identifier), self._connect() as database:
            database.execute(insert, values)

    @override
    def rename_table(
        self, from_identifier: str | Identifier, to_identifier: str | Identifier
    ) -> Table:
        self._metadata_location(from_identifier)  # It raises NoSuchTableError for a view too.
        _, namespace, name = self._key(to_identifier)
        update = (
            f"UPDATE iceberg_tables SET table_namespace = ?, table_name = ? WHERE {_IS_THE_TABLE}"
        )
        with _unless_taken(to_identifier), self._connect() as database:
            database.execute(update, [namespace, name, *self._key(from_identifier)])
        return self.load_table(to_identifier)

    @override
    def commit_table(
        self,
        table: Table,
        requirements: tuple[TableRequirement, ...],
        updates: tuple[TableUpdate, ...],
    ) -> CommitTableResponse:
        """Writes the next metadata file, and points the table at it unless another was first."""
        current = self.load_table(table.name())
        staged = self._update_and_stage_table(current, table.name(), requirements, updates)
        if staged.metadata == current.metadata:
            return _response(current)
        old, new = current.metadata_location, staged.metadata_location
        self._write_metadata(staged.metadata, staged.io, new)
        swap = f"""UPDATE iceberg_tables SET metadata_location = ?, previous_metadata_location = ?
            WHERE {_IS_THE_TABLE} AND metadata_location = ?"""
        with self._connect() as database:
            swapped = database.execute(swap, [new, old, *self._key(table.name()), old]).rowcount
        if not swapped:
            raise exceptions.CommitFailedException("Another process has changed the table.")
        self._metadata_in_use[new] = staged.metadata
        return _response(staged)

    @override
    def create_namespace(
        self, namespace: str | Identifier, properties: Properties = EMPTY_DICT
    ) -> None:
        name = self.namespace_to_string(namespace)
        # A namespace is only its rows of properties, so it needs one.
        rows = [(self.name, name, *pair) for pair in (properties or {"exists": "true"}).items()]
        with self._connect() as database:
            database.executemany(
                "INSERT INTO iceberg_namespace_properties VALUES (?, ?, ?, ?)", rows
            )

    @override
    def load_namespace_properties(self, namespace: str | Identifier) -> Properties:
        """Returns the properties. A namespace also exists if a table or namespace is within it."""
        name = self.namespace_to_string(namespace)
        query = """SELECT property_key, property_value FROM iceberg_namespace_properties
            WHERE catalog_name = ? AND namespace = ?"""
        with self._connect() as database:
            known = database.execute(_NAMESPACES, {"catalog": self.name}).fetchall()
            if not any(f"{other}.".startswith(f"{name}.") for (other,) in known):
                raise exceptions.NoSuchNamespaceError(name)
            return dict(database.execute(query, [self.name, name]).fetchall())

    @override
    def list_namespaces(self, namespace: str | Identifier = ()) -> list[Identifier]:
        parent = self.identifier_to_tuple(namespace)
        with self._connect() as database:
            rows = database.execute(_NAMESPACES, {"catalog": self.name}).fetchall()
        known = [self.identifier_to_tuple(name) for (name,) in rows]
        depth = len(parent)
        below = {levels[: depth + 1] for levels in known if levels[:depth] == parent}
        return sorted(below - {parent})

    @override
    def list_tables(self, namespace: str | Identifier) -> list[Identifier]:
        """Returns the namespace's tables, and its views too."""
        levels = self.identifier_to_tuple(namespace)
        query = (
            "SELECT table_name FROM iceberg_tables WHERE catalog_name = ? AND table_namespace = ?"
        )
        with self._connect() as database:
            rows = database.execute(query, [self.name, ".".join(levels)]).fetchall()
        return [(*levels, name) for (name,) in rows]

    def _unused(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise NotImplementedError("icefeed drops nothing, and has no views.")

    drop_table = drop_namespace = update_namespace_properties = _unused
    load_view = register_view = drop_view = list_views = view_exists = _unused

    def _metadata_location(self, identifier: str | Identifier) -> str:
        query = f"SELECT * FROM iceberg_tables WHERE {_IS_THE_TABLE}"
        with self._connect() as database:
            row = dict(database.execute(query, self._key(identifier)).fetchone() or {})
        if row.get("iceberg_type") == "VIEW" or not row.get("metadata_location"):
            raise exceptions.NoSuchTableError(_dotted(identifier))
        return str(row["metadata_location"])

    def _key(self, identifier: str | Identifier) -> tuple[str, str, str]:
        *levels, name = self.identifier_to_tuple(identifier)
        return self.name, ".".join(levels), name

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Opens a connection for one request, and commits it unless that raises an error.

        None is kept: a commit that meets a lock stays open, and would then be read as done.
        """
        try:
            with closing(sqlite3.connect(self.file, self._busy_seconds)) as database, database:
                database.row_factory = sqlite3.Row
                yield database
        except sqlite3.Error as error:
            if explanation := explain_disk_error(error, self.file):
                raise explanation from error
            raise


@contextmanager
def _unless_taken(identifier: str | Identifier) -> Iterator[None]:
    """Raises pyiceberg's error in place of SQLite's, if a table or view has that name."""
    try:
        yield
    except sqlite3.IntegrityError as error:
        raise exceptions.TableAlreadyExistsError(f"{_dotted(identifier)} exists") from error


def _dotted(identifier: str | Identifier) -> str:
    return ".".join(MetastoreCatalog.identifier_to_tuple(identifier))


def _response(table: Table) -> CommitTableResponse:
    return CommitTableResponse(metadata=table.metadata, metadata_location=table.metadata_location)
