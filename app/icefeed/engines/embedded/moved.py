"""Refuses an embedded catalog that is not where it was made.

Iceberg names every file by its absolute path. So a copy of `catalog.db` would write into the
original's tables, and its upkeep would delete the files that the original still uses.
"""

import os
import shlex
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from icefeed.engines.embedded.database import Registered, connect, has_table, registered_in
from icefeed.errors import IcefeedError
from icefeed.storage.files import is_local, local_path

_HOME_TABLE = "icefeed_home"


class _CopiedFolder(NamedTuple):
    copy: Path
    original: Path


def check_home(database: Path, locations: Mapping[str, str]) -> bool:
    """Raises if the catalog was copied or moved. Returns whether it has recorded its folder.

    `locations` are the folders that `destination.location` gives to tables, by their names.
    """
    with connect(database) as connection:
        recorded = _recorded_home(connection)
    if recorded:
        as_written, real = recorded
        if _is_home(database, as_written):
            return True
        # The path may have been that of a link which has since been removed.
        if os.path.lexists(as_written) or not _is_home(database, real):
            raise not_at_home(database.parent, as_written, has_location=bool(locations))
    # A catalog of release 0.2.0 or before has no record, but its tables' paths tell.
    for table in registered_in(database):
        if moved := _find_copy(table, database, locations.get(table.name)):
            raise not_at_home(moved.copy, moved.original, has_location=bool(locations))
    return recorded is not None


def record_home(database: Path) -> None:
    """Stores the catalog's folder in it, unless it has one."""
    with connect(database) as connection:
        if _recorded_home(connection):
            return
        connection.execute("BEGIN IMMEDIATE")
        connection.execute(f"CREATE TABLE IF NOT EXISTS {_HOME_TABLE} (folder BLOB, real BLOB)")
        if _recorded_home(connection) is None:
            home = os.fsencode(database.parent)
            row = (home, os.path.realpath(home))
            connection.execute(f"INSERT INTO {_HOME_TABLE} VALUES (?, ?)", row)
        connection.commit()


def is_same_folder(one: Path, other: Path) -> bool:
    """Whether both paths lead to one folder, perhaps through a link or another mount."""
    return os.path.isdir(one) and os.path.isdir(other) and os.path.samefile(one, other)


def not_at_home(here: Path, home: Path, has_location: bool) -> IcefeedError:
    """Returns the refusal for a folder `here`, whose tables were made in `home`."""
    new_folders = "destination.warehouse to a new folder"
    if has_location:
        new_folders = "destination.warehouse and destination.location to new folders"
    cause = (
        f"{here} was copied or moved from {home}. Its catalog still names the original's files, "
        "so icefeed does not use it, and has changed nothing. "
        f"If it is a copy, set {new_folders}, where the files then load anew."
    )
    if os.path.lexists(home):
        return IcefeedError(f"{cause} If it was moved, move it back.")
    # Where a whole project has moved, one link serves for all its folders.
    while home.name == here.name and not os.path.lexists(home.parent):
        home = home.parent
        here = here.parent
    link = shlex.join(["ln", "-s", str(here), str(home)])
    if not os.path.lexists(home.parent):
        link = f"{shlex.join(['mkdir', '-p', str(home.parent)])} && {link}"
    return IcefeedError(f"{cause} If it was moved, move it back, or run: {link}")


def _is_home(database: Path, home: Path) -> bool:
    """Whether the catalog's file lies in this folder, or is a link to the one that does."""
    real_folder = Path(os.path.realpath(database)).parent
    return is_same_folder(home, database.parent) or is_same_folder(home, real_folder)


def _find_copy(table: Registered, database: Path, location: str | None) -> _CopiedFolder | None:
    """Returns the folder that is a copy and its original, if the table's path shows one."""
    if not is_local(table.metadata_url):
        return None
    metadata = Path(local_path(table.metadata_url))
    folder = metadata.parent.parent
    if location and is_local(location):
        wanted = Path(local_path(location))
        if not is_same_folder(wanted, folder) and (wanted / "metadata" / metadata.name).exists():
            return _CopiedFolder(copy=wanted, original=folder)
        if is_same_folder(wanted, folder):
            return None
    # By default a table lies at <warehouse>/<schema>/<table>, and it stays there if it is renamed.
    for levels in sorted({1, len(table.namespace.split("."))}):
        if levels >= len(folder.parents):
            continue
        home = folder.parents[levels]
        if _is_home(database, home):
            return None
        twin = database.parent / metadata.parent.relative_to(home)
        if _is_copy(twin, metadata.parent) or _has_same_table(home / database.name, table):
            return _CopiedFolder(copy=database.parent, original=home)
    return None


def _is_copy(twin: Path, original: Path) -> bool:
    """Whether a folder of metadata, whose files have unique names, came from the original."""
    if not os.path.isdir(twin) or is_same_folder(twin, original):
        return False
    if not os.path.isdir(original):
        return True
    return not set(os.listdir(twin)).isdisjoint(os.listdir(original))


def _has_same_table(database: Path, table: Registered) -> bool:
    """Whether another catalog's file is there, and has a table in this table's folder."""
    if not os.path.isfile(database):
        return False
    return any(other.metadata_folder == table.metadata_folder for other in registered_in(database))


def _recorded_home(connection: sqlite3.Connection) -> tuple[Path, Path] | None:
    """Returns the folder as the config named it, and with its links resolved."""
    if not has_table(connection, _HOME_TABLE):
        return None
    rows = connection.execute(f"SELECT folder, real FROM {_HOME_TABLE}").fetchall()
    if not rows:
        return None
    as_written, real = rows[0]
    return Path(os.fsdecode(as_written)), Path(os.fsdecode(real))
