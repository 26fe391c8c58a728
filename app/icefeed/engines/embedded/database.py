"""Reads the embedded catalog's SQLite file directly, without Iceberg's libraries."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from icefeed.errors import IcefeedError, TransientError

BUSY_SECONDS = 30
"""How long a connection waits for another's lock."""


@dataclass(frozen=True)
class Registered:
    """A table as the catalog lists it."""

    namespace: str
    name: str
    metadata_url: str

    @property
    def metadata_folder(self) -> str:
        return self.metadata_url.rpartition("/")[0]


def registered_in(database: Path) -> list[Registered]:
    """Returns the tables that the catalog has. It has none before Iceberg has set it up."""
    query = """SELECT table_namespace, table_name, metadata_location FROM iceberg_tables
        WHERE metadata_location IS NOT NULL"""
    with connect(database) as connection:
        if not has_table(connection, "iceberg_tables"):
            return []
        return [Registered(*row) for row in connection.execute(query)]


def metadata_urls_at(uri: str) -> list[str]:
    """Returns the metadata files of a catalog's tables, or none if its URI is no SQLite file's."""
    match = re.fullmatch(r"jdbc:sqlite:(.*?)(\?[^?/]*)?", uri)
    if not match or not os.path.isfile(match[1]):
        return []
    return [table.metadata_url for table in registered_in(Path(match[1]))]


def has_table(connection: sqlite3.Connection, name: str) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?"
    return bool(connection.execute(query, [name]).fetchall())


@contextmanager
def connect(database: Path) -> Iterator[sqlite3.Connection]:
    """Opens the file without a transaction, and translates SQLite's errors until it is closed."""
    try:
        with closing(sqlite3.connect(database, BUSY_SECONDS, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            raise TransientError(
                "Cannot open the catalog: another process, perhaps a frozen one, has locked "
                "catalog.db."
            ) from error
        raise explain_disk_error(error, database) or IcefeedError(
            f"Cannot read {database}: {error}. Check destination.warehouse. If the file is "
            "damaged, move it away and run `icefeed adopt CONF --tables`."
        ) from error


def explain_disk_error(error: sqlite3.Error, database: str | Path) -> IcefeedError | None:
    """Returns the error to raise if SQLite's has a cause that the operator can mend."""
    folder = Path(database).parent
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_FULL:
            return IcefeedError(
                f"Cannot write {database}: its disk is full. Free some space there, and run again."
            )
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
            return IcefeedError(
                f"Cannot use {database}: {error}. Check the free space and the permissions of "
                f"{folder}."
            )
    return None
