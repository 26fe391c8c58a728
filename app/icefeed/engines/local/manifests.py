"""Reads the manifests of a table's `main`.

Each merge needs them all, and pyiceberg takes milliseconds to open one, however small. A manifest
never changes, so the small ones are kept in memory, and so are the latest lists of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

from pyiceberg import conversions
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestFile,
    read_manifest_list,
)
from pyiceberg.table import Table as Handle
from pyiceberg.table.delete_file_index import _referenced_data_file_path
from pyiceberg.utils.concurrent import ExecutorFactory

from icefeed.schema.types import Field
from icefeed.tables.iceberg import schemas

_LARGEST_KEPT_BYTES = 32 * 1024
_MOST_KEPT = 256
_MOST_LISTS_KEPT = 32

_File = TypeVar("_File")
Entries = Sequence[ManifestEntry]


def live_manifests(handle: Handle, content: ManifestContent) -> list[ManifestFile]:
    """Returns the manifests of data or of deletes, without those that only record a removal."""
    head = handle.current_snapshot()
    return [
        listed
        for listed in (_read_list(_Readable(head.manifest_list, handle.io)) if head else [])
        if listed.content == content and (listed.has_added_files() or listed.has_existing_files())
    ]


def live_entries(handle: Handle, manifests: Iterable[ManifestFile]) -> Iterator[Entries]:
    """Yields for each manifest the entries of the files that it adds or keeps."""

    def read(listed: ManifestFile) -> Entries:
        if listed.manifest_length > _LARGEST_KEPT_BYTES:
            return listed.fetch_manifest_entry(handle.io)
        return _read_and_keep(_Readable(listed, handle.io))

    return ExecutorFactory.get_or_create().map(read, manifests)


@dataclass(frozen=True)
class _Readable(Generic[_File]):
    """A file with the means to read it, which may differ for each version of its table."""

    file: _File
    io: FileIO = field(compare=False)


@lru_cache(_MOST_KEPT)
def _read_and_keep(manifest: _Readable[ManifestFile]) -> Entries:
    return manifest.file.fetch_manifest_entry(manifest.io)


@lru_cache(_MOST_LISTS_KEPT)
def _read_list(url: _Readable[str]) -> list[ManifestFile]:
    return list(read_manifest_list(url.io.new_input(url.file)))


def only_data_file(file: DataFile) -> str | None:
    """Returns the URL of the one data file that a position delete file is for, if it is for one."""
    if file.content != DataFileContent.POSITION_DELETES:
        return None
    return _referenced_data_file_path(file)


def value_bounds(file: DataFile, field: Field) -> tuple[Any, Any] | None:
    """Returns the lower and upper bound of a column's values in the file, if they are known."""
    assert field.id is not None
    low = (file.lower_bounds or {}).get(field.id)
    high = (file.upper_bounds or {}).get(field.id)
    if low is None or high is None:
        return None
    kind = schemas.iceberg_type(field.type)
    return conversions.from_bytes(kind, low), conversions.from_bytes(kind, high)
