"""Reads a table's manifests.

Each merge needs all those of `main`, and each expiry those of every snapshot. pyiceberg takes
milliseconds to open one, however small. A manifest never changes, so the small ones are kept in
memory, and so are the lists of them.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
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
_MOST_ENTRY_LISTS_KEPT = 256
# These hold the whole history of a few tables, all of which each expiry must read.
_MOST_LISTS_KEPT = 4096
_MOST_MANIFESTS_KEPT = 4 * _MOST_LISTS_KEPT

Entries = Sequence[ManifestEntry]


def live_manifests(handle: Handle, content: ManifestContent) -> list[ManifestFile]:
    """Returns the manifests of data or of deletes, without those that only record a removal."""
    head = handle.current_snapshot()
    return [
        listed
        for listed in (read_list(head.manifest_list, handle.io) if head else [])
        if listed.content == content and (listed.has_added_files() or listed.has_existing_files())
    ]


def live_entries(handle: Handle, manifests: Iterable[ManifestFile]) -> Iterator[Entries]:
    """Yields for each manifest the entries of the files that it adds or keeps."""

    def read(listed: ManifestFile) -> Entries:
        if listed.manifest_length > _LARGEST_KEPT_BYTES:
            return listed.fetch_manifest_entry(handle.io)
        return _kept_entries(listed, handle.io)

    return ExecutorFactory.get_or_create().map(read, manifests)


def live_urls(listed: ManifestFile, io: FileIO) -> Sequence[str]:
    """Returns the URLs of the files that a manifest adds or keeps."""
    if listed.manifest_length > _LARGEST_KEPT_BYTES:
        return _read_urls(listed, io)
    return _kept_urls(listed, io)


def _cache_key(listed: ManifestFile, *_: object) -> object:
    """Tells manifests apart. If one is added again, its files inherit another sequence number."""
    return listed.manifest_path, listed.sequence_number


@cached(LRUCache(_MOST_LISTS_KEPT), lambda url, _io: url, Lock())
def read_list(url: str, io: FileIO) -> Sequence[ManifestFile]:
    """Returns the manifests in a snapshot's manifest list."""
    return tuple(map(_first_copy, read_manifest_list(io.new_input(url))))


@cached(LRUCache(_MOST_MANIFESTS_KEPT), _cache_key, Lock())
def _first_copy(listed: ManifestFile) -> ManifestFile:
    """Returns one object for a manifest, since a hundred lists may name it."""
    return listed


@cached(LRUCache(_MOST_ENTRY_LISTS_KEPT), _cache_key, Lock())
def _kept_entries(listed: ManifestFile, io: FileIO) -> Entries:
    return listed.fetch_manifest_entry(io)


@cached(LRUCache(_MOST_MANIFESTS_KEPT), _cache_key, Lock())
def _kept_urls(listed: ManifestFile, io: FileIO) -> Sequence[str]:
    return _read_urls(listed, io)


def _read_urls(listed: ManifestFile, io: FileIO) -> Sequence[str]:
    return [sys.intern(entry.data_file.file_path) for entry in listed.fetch_manifest_entry(io)]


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
