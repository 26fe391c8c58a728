"""Finds a table's data files, and the delete files that apply to each, in its manifests.

pyiceberg's own scan misses delete files that Java applies, and deleted rows would then come back
when their data file is written again.
"""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

from pyiceberg.manifest import DataFile, DataFileContent, ManifestContent
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import index_by_id
from pyiceberg.table import ManifestGroupPlanner
from pyiceberg.table import Table as Handle
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.reading import ById, TableFile


def planned(handle: Handle, bounds: Any) -> dict[TableFile, DataFile]:
    """The files of `main` that may hold rows within the bounds, oldest first.

    Each has all its position deletes, also those of rows outside the bounds.
    """
    head = handle.current_snapshot()
    manifests = head.manifests(handle.io) if head else []
    specs = handle.specs()
    columns = index_by_id(handle.schema())
    defaults = schemas.initial_defaults(handle.schema())

    deletes = DeleteFileIndex()
    for manifest in manifests:
        if manifest.content == ManifestContent.DELETES:
            spec = specs[manifest.partition_spec_id]
            for entry in manifest.fetch_manifest_entry(handle.io):
                if entry.data_file.content == DataFileContent.POSITION_DELETES:
                    deletes.add_delete_file(entry, _comparable(entry.data_file, spec, columns))

    of_data = [manifest for manifest in manifests if manifest.content != ManifestContent.DELETES]
    planner = ManifestGroupPlanner(handle.metadata, handle.io, bounds)
    files = {}
    for entry in reversed(list(chain.from_iterable(planner.plan_manifest_entries(of_data)))):
        file = entry.data_file
        spec = specs[file.spec_id]
        partition = _comparable(file, spec, columns)
        applying = deletes.for_data_file(entry.sequence_number or 0, file, partition)
        located = TableFile(
            file.file_path,
            file.file_size_in_bytes,
            frozenset(TableFile(one.file_path, one.file_size_in_bytes) for one in applying),
            _identity_values(file, spec),
            defaults,
        )
        files[located] = file
    return files


def _comparable(file: DataFile, spec: PartitionSpec, columns: Mapping[int, object]) -> Record:
    """The file's partition, such that two are equal if Java takes them to be.

    Java writes null for a dropped column whenever it writes a manifest again, and its NaN equals
    itself.
    """
    values = []
    for position, field in enumerate(spec.fields):
        value = file.partition[position]
        if field.source_id in columns:
            values.append("NaN" if isinstance(value, float) and math.isnan(value) else value)
    return Record(*values)


def _identity_values(file: DataFile, spec: PartitionSpec) -> ById:
    return {
        field.source_id: file.partition[position]
        for position, field in enumerate(spec.fields)
        if isinstance(field.transform, IdentityTransform)
    }
