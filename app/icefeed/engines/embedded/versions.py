"""Reads the versions of tables that lie in a folder of metadata, without asking a catalog."""

import gzip
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from icefeed.engines.iceberg.file_io import StoreIO, list_files
from icefeed.errors import FileGone
from icefeed.logs import log
from icefeed.storage.files import SourceFile
from icefeed.tables.marker import MARKER_PREFIX, decode_marker


@dataclass(frozen=True, eq=False)
class Version:
    """One metadata file of a table, with its content. It may stem from a commit that failed."""

    file: SourceFile
    metadata: dict[str, Any]

    @property
    def number(self) -> int:
        return version_number(self.file.name)

    @property
    def uuid(self) -> str:
        return str(self.metadata.get("table-uuid"))

    @property
    def millis(self) -> int:
        return int(self.metadata["last-updated-ms"])

    @property
    def location(self) -> str:
        return str(self.metadata["location"]).rstrip("/")

    @property
    def folder(self) -> str:
        return self.file.url.rpartition("/")[0]

    @property
    def earlier_names(self) -> list[str]:
        """The names of the versions that it follows, with its parent last."""
        entries = self.metadata.get("metadata-log", ())
        return [entry["metadata-file"].rpartition("/")[2] for entry in entries]

    @property
    def jobs(self) -> list[str]:
        """The jobs that have a marker in it."""
        keys = (key for key in self.properties if key.startswith(MARKER_PREFIX))
        return [key.removeprefix(MARKER_PREFIX) for key in keys]

    @property
    def properties(self) -> dict[str, str]:
        return dict(self.metadata.get("properties", {}))

    @property
    def head(self) -> dict[str, Any]:
        """The current snapshot, which is empty if there is none."""
        current = self.metadata.get("current-snapshot-id")
        snapshots = self.metadata.get("snapshots", ())
        return next((snapshot for snapshot in snapshots if snapshot["snapshot-id"] == current), {})

    def batch(self, job: str) -> int:
        """Returns the number of the job's last batch in this version."""
        return decode_marker(self.properties.get(MARKER_PREFIX + job), self.file.url).batch


def version_number(name: str) -> int:
    """Returns the version's number, or -1 for a file that is not a table's metadata."""
    match = re.fullmatch(r"(\d+)-.*\.metadata\.json", name)
    return int(match[1]) if match else -1


def read_versions(files: StoreIO, listed: Iterable[SourceFile]) -> list[Version]:
    """Reads metadata files, leaving out any that was just removed, or that a crash cut short."""
    versions = []
    for file in listed:
        try:
            content = files.store(file.url).read(file.url)
            if file.name.endswith(".gz.metadata.json"):
                content = gzip.decompress(content)
            versions.append(Version(file, json.loads(content)))
        except (FileGone, ValueError, EOFError, gzip.BadGzipFile) as error:
            log.debug("%s is no version of a table: %s", file.url, error)
    return versions


def later_versions(files: StoreIO, metadata_url: str) -> list[Version]:
    """Returns the same table's versions beside this metadata file that have higher numbers."""
    folder, _, name = metadata_url.rpartition("/")
    listed = list(list_files(files, f"{folder}/"))
    later = read_versions(
        files, (file for file in listed if version_number(file.name) > version_number(name))
    )
    if later and (known := version_at(files, metadata_url)):
        # A renamed table may have left its versions in the same folder.
        return [version for version in later if version.uuid == known.uuid]
    return later


def version_at(files: StoreIO, url: str) -> Version | None:
    """Reads one metadata file, or returns None if it cannot. The file's size and time are 0."""
    return next(iter(read_versions(files, [SourceFile(url, 0, 0)])), None)
