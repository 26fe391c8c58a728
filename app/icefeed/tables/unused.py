"""The one gate through which upkeep deletes a file in a table's folder, in either format.

A file goes only if the table's whole metadata does not name it, and its name, place and age show
that a writer of this table made it. Any other file is kept, and the log says why.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote, unquote_plus

from icefeed.logs import counted, log
from icefeed.storage.files import SourceFile, canonical, is_local, resolve_links
from icefeed.tables.staged import ORPHAN_AGE_SECONDS

UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


@dataclass(frozen=True)
class OwnFolder:
    """A folder of a table, and the paths that the table's writers give to files in it."""

    url: str
    names: str
    """A regular expression for a file's name."""
    partitionings: Collection[Sequence[str]] = ((),)
    """The field names of each partitioning that the table has had."""
    prefix: str = ""
    """A regular expression for the folders that a writer may put first, such as hashed ones."""

    def has_writers_path(self, url: str) -> bool:
        """Whether a writer of the table would put a file at this canonical URL."""
        folder = _as_folder(self.url)
        if not url.startswith(folder):
            return False
        path = url.removeprefix(folder)
        if self._is_partitioned_path(path):
            return True
        prefix = re.match(self.prefix, path)
        return prefix is not None and self._is_partitioned_path(path[prefix.end() :])

    def _is_partitioned_path(self, path: str) -> bool:
        """Whether the path is a writer's file name, alone or in the folders of a partition."""
        *folders, name = path.split("/")
        if not re.fullmatch(self.names, _without_checksum_suffix(name)):
            return False
        return not folders or any(
            len(folders) == len(fields) and all(map(_is_partition_folder, folders, fields))
            for fields in self.partitionings
        )


@dataclass(frozen=True)
class Proof:
    """What is known about which files are a table's own, and which of them it still uses."""

    table: str
    location: str
    folders: Sequence[OwnFolder]
    used_names: Container[str]
    """The files that the table's whole metadata names, without their folders.

    A folder's URL can be spelled in several ways, which must not make a file look unused.
    """
    since_micros: int
    """A file that is older than this may be older than the table."""
    spared: Collection[str]
    """Folders that belong to something else: a source, an archive, a checkpoint, another table."""


def delete_unused(
    files: Iterable[SourceFile],
    proof: Proof,
    delete: Callable[[str], object],
    at_any_age: bool = False,
) -> int:
    """Deletes those of the files that the proof covers, and returns how many went.

    A file that may not have been committed yet could belong to a write in progress, so it must
    also be a day old. `at_any_age` is for files that were committed, or that never can be.
    """
    newest_micros = (time.time() - ORPHAN_AGE_SECONDS) * 1e6
    spared = {place: _as_folder(resolve_links(canonical(place))) for place in proof.spared}
    spared_with_files: list[str] = []
    unproven: dict[str, list[str]] = defaultdict(list)
    deleted = 0
    for file in files:
        name = _without_checksum_suffix(file.name)
        if name in proof.used_names:
            continue
        if not at_any_age and file.modified_micros >= newest_micros:
            continue
        real_url = resolve_links(canonical(file.url))
        place = next((place for place, real in spared.items() if real_url.startswith(real)), None)
        if place:
            spared_with_files.append(place)
        elif reason := _doubt_about(file, real_url, proof):
            unproven[reason].append(file.url)
        else:
            delete(file.url)
            if name == file.name:  # A checksum file is not counted.
                deleted += 1
    _log_kept(proof.table, spared_with_files, unproven)
    return deleted


def is_own(file: SourceFile, proof: Proof) -> bool:
    """Whether the file's name, place and age show that a writer of the table made it."""
    return _doubt_about(file, resolve_links(canonical(file.url)), proof) is None


def _log_kept(table: str, spared: Iterable[str], unproven: Mapping[str, list[str]]) -> None:
    """Logs a line for each spared folder, and one for each reason in `unproven`."""
    for place in dict.fromkeys(spared):
        log.warning(
            "Unused files of %s are not deleted, as far as they lie in %s: that folder is not "
            "the table's alone.",
            table,
            place,
        )
    for reason, urls in unproven.items():
        log.info(
            "Kept %s that %s does not use, such as %s: %s.",
            counted(len(urls), "file"),
            table,
            urls[0],
            reason,
        )


def _doubt_about(file: SourceFile, real_url: str, proof: Proof) -> str | None:
    """Returns why the file may not be the table's own, or None if it is."""
    url = canonical(file.url)
    home = _as_folder(proof.location)
    if not url.startswith(home):
        return "it is outside the table's location"
    if real_url != _as_folder(resolve_links(home)) + url.removeprefix(home):
        return "it is reached through a link"
    if not any(folder.has_writers_path(url) for folder in proof.folders):
        return "its name and folder do not show that it was written for this table"
    since_micros = proof.since_micros
    if not is_local(url):
        since_micros -= since_micros % 10**6  # An object store's times are whole seconds.
    if file.modified_micros < since_micros:
        return "it may be older than the table"
    return None


def _as_folder(url: str) -> str:
    return canonical(url).rstrip("/") + "/"


def _is_partition_folder(folder: str, field: str) -> bool:
    key, equals, _ = folder.partition("=")
    return bool(equals) and field in (key, unquote(key), unquote_plus(key))


def _without_checksum_suffix(name: str) -> str:
    """Returns `x` for `.x.crc`, the checksum that Hadoop writes beside a local file `x`."""
    if name.startswith(".") and name.endswith(".crc"):
        return name[1:].removesuffix(".crc")
    return name
