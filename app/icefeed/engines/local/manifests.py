"""Reads the manifests of a table's `main`."""

from collections.abc import Sequence

from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestFile,
)
from pyiceberg.table import Table as Handle
from pyiceberg.table.delete_file_index import _referenced_data_file_path


def live_manifests(handle: Handle, content: ManifestContent) -> list[ManifestFile]:
    """Returns the manifests of data or of deletes, without those that only record a removal."""
    head = handle.current_snapshot()
    return [
        listed
        for listed in (head.manifests(handle.io) if head else [])
        if listed.content == content and (listed.has_added_files() or listed.has_existing_files())
    ]


def live_entries(handle: Handle, listed: ManifestFile) -> Sequence[ManifestEntry]:
    """Returns the entries of the files that a manifest adds or keeps."""
    return listed.fetch_manifest_entry(handle.io)


def only_data_file(file: DataFile) -> str | None:
    """Returns the URL of the one data file that a position delete file is for, if it is for one."""
    if file.content != DataFileContent.POSITION_DELETES:
        return None
    return _referenced_data_file_path(file)
