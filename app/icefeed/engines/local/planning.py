"""Finds a table's data files, and the delete files that apply to each, in its manifests.

pyiceberg's own scan can miss a delete file that Java applies, in a partition of NaN or outside the
scan's bounds. The deleted rows would then come back when their data file is written again.
"""

import math
from collections import Counter
from itertools import chain
from typing import Any

from pyiceberg.expressions import AlwaysTrue
from pyiceberg.manifest import DataFile, DataFileContent, ManifestContent, ManifestEntry
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.table import ManifestGroupPlanner
from pyiceberg.table import Table as Handle
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from icefeed.engines.local.manifests import live_entries, live_manifests, only_data_file
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.reading import ById, TableFile


def plan_files(handle: Handle, bounds: Any) -> dict[TableFile, DataFile]:
    """Returns the files of `main` that may hold rows within the bounds, oldest first.

    Each has all its position deletes, also those of rows outside the bounds. It maps to its entry
    in the manifest, which a commit needs in order to remove it.
    """
    specs = handle.specs()
    defaults = schemas.initial_defaults(handle.schema())

    deletes = DeleteFileIndex()
    for entry in position_deletes(handle):
        deletes.add_delete_file(entry, _comparable(entry.data_file))
    manifests = live_manifests(handle, ManifestContent.DATA)
    if bounds == AlwaysTrue():
        entries = live_entries(handle, manifests)
    else:
        planner = ManifestGroupPlanner(handle.metadata, handle.io, bounds)
        entries = planner.plan_manifest_entries(manifests)
    files = {}
    for entry in reversed(list(chain.from_iterable(entries))):
        file = entry.data_file
        applying = deletes.for_data_file(entry.sequence_number or 0, file, _comparable(file))
        located = TableFile(
            file.file_path,
            file.file_size_in_bytes,
            frozenset(map(_delete_file, applying)),
            _identity_values(file, specs[file.spec_id]),
            defaults,
            file.record_count,
        )
        files[located] = file
    return files


def listed_twice(handle: Handle) -> set[str]:
    """Returns the URLs of files that `main` lists more than once, so that their rows repeat."""
    entries = live_entries(handle, live_manifests(handle, ManifestContent.DATA))
    counts = Counter(entry.data_file.file_path for entry in chain.from_iterable(entries))
    return {url for url, count in counts.items() if count > 1}


def position_deletes(handle: Handle) -> list[ManifestEntry]:
    """Returns the entries of the position delete files of `main`."""
    entries = live_entries(handle, live_manifests(handle, ManifestContent.DELETES))
    return [
        entry
        for entry in chain.from_iterable(entries)
        if entry.data_file.content == DataFileContent.POSITION_DELETES
    ]


def _delete_file(file: DataFile) -> TableFile:
    is_shared = only_data_file(file) is None
    return TableFile(
        file.file_path, file.file_size_in_bytes, rows=file.record_count, is_shared=is_shared
    )


def _comparable(file: DataFile) -> Record:
    """Returns the file's partition in a form in which NaN equals itself, as it does in Java."""
    values = (file.partition[position] for position in range(len(file.partition)))
    return Record(*("NaN" if isinstance(v, float) and math.isnan(v) else v for v in values))


def _identity_values(file: DataFile, spec: PartitionSpec) -> ById:
    """Returns the values of the file's identity partitions, by their columns' ids."""
    return {
        field.source_id: file.partition[position]
        for position, field in enumerate(spec.fields)
        if isinstance(field.transform, IdentityTransform)
    }
