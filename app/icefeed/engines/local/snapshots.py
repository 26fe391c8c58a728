"""Writes a snapshot's manifests with pyiceberg, and leaves the commit to the caller.

pyiceberg's own commit would repeat the change on a newer head, without checking the marker again.
This module extends its private classes, so its version is pinned.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pyiceberg import manifest
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table as Handle
from pyiceberg.table import Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import (
    Operation,
    Snapshot,
    Summary,
    UpdateMetrics,
    update_snapshot_summaries,
)
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    AssertCurrentSchemaId,
    AssertDefaultSpecId,
    AssertTableUUID,
    SetPropertiesUpdate,
    SetSnapshotRefUpdate,
    TableRequirement,
    TableUpdate,
    UpdatesAndRequirements,
)
from pyiceberg.table.update.snapshot import _MergeAppendFiles, _OverwriteFiles, _SnapshotProducer
from pyiceberg.transforms import VoidTransform
from pyiceberg.typedef import EMPTY_DICT, Record
from pyiceberg.types import IntegerType, NestedField, StructType, UnknownType
from typing_extensions import override

from icefeed.engines.iceberg.applying import latest_millis
from icefeed.tables.iceberg.table import Marking
from icefeed.worker.parquet import DataFile

# Every reader knows this codec. pyiceberg would take `write.avro.compression-codec`, which is meant
# for data files.
_MANIFEST_CODEC: Any = "deflate"


class _ReadOnlyTransaction(Transaction):
    """A transaction that only shows the table's metadata as it is.

    pyiceberg's own copies the table's whole history whenever it is asked for a property.
    """

    @property
    @override
    def table_metadata(self) -> TableMetadata:
        return self._table.metadata


class NullableSpec(PartitionSpec):
    """A spec whose values may all be null, as in Java's manifests.

    pyiceberg makes a value required if its column is, though `void` and a null struct give null.
    """

    @override
    def partition_type(self, schema: Schema) -> StructType:
        fields = []
        for field in super().partition_type(schema).fields:
            is_of_dropped_column = isinstance(field.field_type, UnknownType)
            kind = IntegerType() if is_of_dropped_column else field.field_type
            fields.append(NestedField(field.field_id, field.name, kind, required=False))
        return StructType(*fields)


class _Writer(manifest.ManifestWriter):
    @override
    def add_entry(self, entry: manifest.ManifestEntry) -> manifest.ManifestWriter:
        """Writes null, as Java does, for a partition whose column no schema has any more."""
        for position, field in enumerate(self._spec.fields):
            if self._schema.find_column_name(field.source_id) is None:
                entry.data_file.partition[position] = None
        return super().add_entry(entry)


class _WriterV1(_Writer, manifest.ManifestWriterV1):
    pass


class _WriterV2(_Writer, manifest.ManifestWriterV2):
    pass


class _Producer(_SnapshotProducer[Any]):
    """Writes manifests and summaries as Java does, where pyiceberg's way differs."""

    def __init__(self, operation: Operation, handle: Handle, summary: Mapping[str, str]) -> None:
        super().__init__(
            operation, _ReadOnlyTransaction(handle), handle.io, snapshot_properties=dict(summary)
        )
        self._compression = _MANIFEST_CODEC

    @override
    def new_manifest_writer(self, spec: PartitionSpec) -> manifest.ManifestWriter:
        metadata = self._transaction.table_metadata
        writer = _WriterV1 if metadata.format_version == 1 else _WriterV2
        return writer(
            NullableSpec(*spec.fields, spec_id=spec.spec_id),
            schema_for(spec, metadata) or metadata.schema(),
            self.new_manifest_output(),
            self._snapshot_id,
            self._compression,
        )

    @override
    def _summary(self, snapshot_properties: dict[str, str] = EMPTY_DICT) -> Summary:
        """Leaves out the partitions' names, which pyiceberg cannot spell beyond the year 9999."""
        metrics = UpdateMetrics()
        for file in self._added_data_files:
            metrics.add_file(file)
        for file in self._deleted_data_files:
            metrics.remove_file(file)
        summary = Summary(self._operation, **metrics.to_dict(), **snapshot_properties)
        parent = self._transaction.table_metadata.current_snapshot()
        if parent and not parent.summary:
            return summary  # The totals are not known, and pyiceberg would count from 0.
        return update_snapshot_summaries(summary, parent.summary if parent else None)


class _Append(_Producer, _MergeAppendFiles):
    """Produces a snapshot that only adds files."""

    def __init__(self, handle: Handle, summary: Mapping[str, str]) -> None:
        super().__init__(Operation.APPEND, handle, summary)
        # Java's default, without which each commit would list a manifest more.
        merges = handle.properties.get("commit.manifest-merge.enabled", "true")
        self._merge_enabled = merges.lower() == "true"


class _Overwrite(_Producer, _OverwriteFiles):
    """Produces a snapshot that removes files, and may add some.

    It looks in every manifest: pyiceberg's filter, which would spare some, fails on nested
    partitions.
    """

    def __init__(self, handle: Handle, summary: Mapping[str, str]) -> None:
        super().__init__(Operation.OVERWRITE, handle, summary)

    @override
    def _build_delete_files_partition_predicate(self) -> None:
        return None

    @override
    def _build_manifest_evaluator(self, spec_id: int) -> Callable[[manifest.ManifestFile], bool]:
        return _has_live_files

    @override
    def _existing_manifests(self) -> list[manifest.ManifestFile]:
        """Returns the manifests to keep, without those that only record an earlier removal."""
        return list(filter(_has_live_files, super()._existing_manifests()))


def _has_live_files(listed: manifest.ManifestFile) -> bool:
    return listed.has_added_files() or listed.has_existing_files()


def schema_for(spec: PartitionSpec, metadata: TableMetadata) -> Schema | None:
    """Returns the newest schema that has the spec's columns, which may since have been dropped."""
    sources = {
        field.source_id for field in spec.fields if not isinstance(field.transform, VoidTransform)
    }
    for schema in (metadata.schema(), *reversed(metadata.schemas)):
        if not sources or sources <= index_by_id(schema).keys():
            return schema
    return None


def new_snapshot(
    handle: Handle,
    added: Sequence[DataFile | manifest.DataFile],
    removed: Collection[manifest.DataFile] = (),
    summary: Mapping[str, str] | None = None,
    marking: Marking | None = None,
    is_compaction: bool = False,
) -> UpdatesAndRequirements:
    """Writes a snapshot's manifests, and returns the updates that put it on `main`.

    They hold only while `main`, the schema and the partitioning stay as they are.
    """
    metadata = handle.metadata
    snapshot, requirements = _write_snapshot(handle, added, removed, summary or {})
    # The clock may have stepped back, or be behind that of the last writer.
    millis = max(snapshot.timestamp_ms, latest_millis(metadata) + 1)
    snapshot = snapshot.model_copy(update={"timestamp_ms": millis})
    # Streaming readers pass over a snapshot of the kind `replace`, but stop at an overwrite.
    if is_compaction and snapshot.summary:
        replacing = Summary(Operation.REPLACE, **snapshot.summary.additional_properties)
        snapshot = snapshot.model_copy(update={"summary": replacing})
    updates: list[TableUpdate] = [
        AddSnapshotUpdate(snapshot=snapshot),
        main_update(metadata, snapshot.snapshot_id),
    ]
    if marking:
        marker = marking(snapshot.snapshot_id, snapshot.sequence_number or 0)
        updates.append(SetPropertiesUpdate(updates=marker))
    pins = (
        AssertTableUUID(uuid=metadata.table_uuid),
        AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
        AssertDefaultSpecId(default_spec_id=metadata.default_spec_id),
    )
    return tuple(updates), (*requirements, *pins)


def _write_snapshot(
    handle: Handle,
    added: Sequence[DataFile | manifest.DataFile],
    removed: Collection[manifest.DataFile],
    summary: Mapping[str, str],
) -> tuple[Snapshot, tuple[TableRequirement, ...]]:
    """Has pyiceberg write the manifests. Returns the snapshot, and what its commit requires."""
    producer = _Overwrite(handle, summary) if removed else _Append(handle, summary)
    for file in added:
        producer.append_data_file(_to_iceberg_file(file) if isinstance(file, DataFile) else file)
    for file in removed:
        producer.delete_data_file(file)
    (addition, *_), requirements = producer._commit()
    assert isinstance(addition, AddSnapshotUpdate)
    return addition.snapshot, requirements


def main_update(metadata: TableMetadata, snapshot_id: int) -> SetSnapshotRefUpdate:
    """Returns the update that moves `main` to this snapshot.

    It replaces the whole branch, so it must repeat the branch's retention.
    """
    main = metadata.refs.get(MAIN_BRANCH)
    return SetSnapshotRefUpdate(
        ref_name=MAIN_BRANCH,
        type=SnapshotRefType.BRANCH,
        snapshot_id=snapshot_id,
        min_snapshots_to_keep=main.min_snapshots_to_keep if main else None,
        max_snapshot_age_ms=main.max_snapshot_age_ms if main else None,
        max_ref_age_ms=main.max_ref_age_ms if main else None,
    )


def _to_iceberg_file(file: DataFile) -> manifest.DataFile:
    statistics: dict[str, Any] = {k.replace("-", "_"): v for k, v in file.statistics.items()}
    return manifest.DataFile.from_args(
        content=manifest.DataFileContent.DATA,
        file_path=file.url,
        file_format=manifest.FileFormat.PARQUET,
        partition=Record(*file.partition.stored),
        record_count=file.rows,
        file_size_in_bytes=file.size,
        split_offsets=file.split_offsets,
        sort_order_id=0,
        **statistics,
    )
