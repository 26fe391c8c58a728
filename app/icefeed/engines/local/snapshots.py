"""Writes a snapshot's manifests with pyiceberg, and leaves the commit to the caller.

pyiceberg's own commit would repeat the change on a newer head, without checking the marker again.
This module extends its private classes, so its version is pinned.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pyiceberg import manifest
from pyiceberg.manifest import ManifestContent, ManifestEntry, ManifestEntryStatus, ManifestFile
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table as Handle
from pyiceberg.table import Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import (
    Operation,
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
    TableUpdate,
    UpdatesAndRequirements,
)
from pyiceberg.table.update.snapshot import _ManifestMergeManager, _MergeAppendFiles
from pyiceberg.transforms import VoidTransform
from pyiceberg.typedef import EMPTY_DICT, Record
from pyiceberg.types import IntegerType, NestedField, StructType, UnknownType
from typing_extensions import override

from icefeed.engines.iceberg.applying import latest_millis
from icefeed.engines.local.manifests import Entries, live_entries, live_manifests, only_data_file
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


class _DeletesWriter(_WriterV2):
    """Writes a manifest of delete files, where pyiceberg's writer knows only data files."""

    @override
    def content(self) -> ManifestContent:
        return ManifestContent.DELETES

    @property
    @override
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


class _Producer(_MergeAppendFiles):
    """Produces a snapshot that adds and removes data files and delete files, as Java does.

    pyiceberg's own producers know no delete files, and their search for the manifests of a removed
    file fails on nested partitions.
    """

    def __init__(
        self,
        handle: Handle,
        added: Sequence[manifest.DataFile],
        removed_urls: Collection[str],
        summary: Mapping[str, str],
        forgets_removed: bool = False,
    ) -> None:
        transaction = _ReadOnlyTransaction(handle)
        super().__init__(
            Operation.APPEND, transaction, handle.io, snapshot_properties=dict(summary)
        )
        # Java's default, without which each commit would list a manifest more.
        merges = handle.properties.get("commit.manifest-merge.enabled", "true")
        self._merge_enabled = merges.lower() == "true"
        self._compression = _MANIFEST_CODEC
        self._handle = handle
        self._added = added
        self._removed_urls = set(removed_urls)
        self._removed: list[manifest.DataFile] = []
        self._forgets_removed = forgets_removed

    def writer(self, content: ManifestContent, spec_id: int) -> manifest.ManifestWriter:
        """Returns the writer of a new manifest."""
        metadata = self._handle.metadata
        spec = self.spec(spec_id)
        writer: type[_WriterV1 | _WriterV2] = _WriterV2
        if content == ManifestContent.DELETES:
            writer = _DeletesWriter
        elif metadata.format_version == 1:
            writer = _WriterV1
        return writer(
            NullableSpec(*spec.fields, spec_id=spec_id),
            schema_for(spec, metadata) or metadata.schema(),
            self.new_manifest_output(),
            self._snapshot_id,
            self._compression,
        )

    @override
    def _manifests(self) -> list[ManifestFile]:
        """Writes the manifests. The delete files of a data file that is removed go with it."""
        of_data = self._kept(
            ManifestContent.DATA, lambda file: file.file_path in self._removed_urls
        )
        keeps_data = any(kept.has_added_files() or kept.has_existing_files() for kept in of_data)

        def is_dead(deletes: manifest.DataFile) -> bool:
            urls = (deletes.file_path, only_data_file(deletes))
            return not (keeps_data and self._removed_urls.isdisjoint(urls))

        of_deletes = self._kept(ManifestContent.DELETES, is_dead)
        missing = self._removed_urls - {file.file_path for file in self._removed}
        assert not missing, f"The head has no files {missing} to remove."
        merger = _ManifestMerger(
            self._target_size_bytes, self._min_count_to_merge, self._merge_enabled, self
        )
        return [
            *merger.merge_manifests(self._new(ManifestContent.DATA) + of_data),
            *merger.merge_manifests(self._new(ManifestContent.DELETES) + of_deletes),
        ]

    def _new(self, content: ManifestContent) -> list[ManifestFile]:
        """Writes a manifest of the added data files, or delete files, for each partition spec."""
        by_spec = defaultdict(list)
        for file in self._added:
            if _is_data(file) == (content == ManifestContent.DATA):
                # The files of a draft are written for the spec that the table is about to have.
                spec_id = self._handle.metadata.default_spec_id if _is_data(file) else file.spec_id
                by_spec[spec_id].append(file)
        manifests = []
        for spec_id, files in by_spec.items():
            with self.writer(content, spec_id) as writer:
                for file in files:
                    writer.add(ManifestEntry.from_args(data_file=file))
            manifests.append(writer.to_manifest_file())
        return manifests

    def _kept(
        self, content: ManifestContent, is_removed: Callable[[manifest.DataFile], bool]
    ) -> list[ManifestFile]:
        """Returns the head's manifests, and writes those again that list a file to be removed."""
        manifests = live_manifests(self._handle, content)
        if not (self._removed_urls or self._forgets_removed):
            return manifests
        with_entries = zip(manifests, live_entries(self._handle, manifests), strict=True)
        return [self._without(listed, entries, is_removed) for listed, entries in with_entries]

    def _without(
        self,
        listed: ManifestFile,
        entries: Entries,
        is_removed: Callable[[manifest.DataFile], bool],
    ) -> ManifestFile:
        must_forget = self._forgets_removed and listed.deleted_files_count != 0
        if not (must_forget or any(is_removed(entry.data_file) for entry in entries)):
            return listed
        with self.writer(listed.content, listed.partition_spec_id) as writer:
            for entry in entries:
                if is_removed(entry.data_file):
                    writer.delete(entry)
                    self._removed.append(entry.data_file)
                else:
                    writer.existing(entry)
        return writer.to_manifest_file()

    @override
    def _summary(self, snapshot_properties: dict[str, str] = EMPTY_DICT) -> Summary:
        """Counts what `_manifests` has added and removed.

        It leaves out the partitions' names, which pyiceberg cannot spell beyond the year 9999.
        """
        metrics = UpdateMetrics()
        for file in self._added:
            metrics.add_file(file)
        for file in self._removed:
            metrics.remove_file(file)
        operation = Operation.APPEND
        if self._removed or metrics.added_delete_files:
            operation = Operation.OVERWRITE if metrics.added_data_files else Operation.DELETE
        summary = Summary(operation, **metrics.to_dict(), **snapshot_properties)
        parent = self._handle.current_snapshot()
        if parent and not parent.summary:
            return summary  # The totals are not known, and pyiceberg would count from 0.
        return update_snapshot_summaries(summary, parent.summary if parent else None)


class _ManifestMerger(_ManifestMergeManager[Any]):
    """Merges the manifests of data files or those of delete files, once there are many."""

    _snapshot_producer: _Producer

    @override
    def _create_manifest(self, spec_id: int, manifest_bin: list[ManifestFile]) -> ManifestFile:
        producer = self._snapshot_producer
        with producer.writer(manifest_bin[0].content, spec_id) as writer:
            for listed in manifest_bin:
                for entry in producer.fetch_manifest_entry(listed, discard_deleted=False):
                    if entry.snapshot_id != producer.snapshot_id:
                        if entry.status != ManifestEntryStatus.DELETED:
                            writer.existing(entry)
                    elif entry.status == ManifestEntryStatus.DELETED:
                        writer.delete(entry)
                    else:
                        writer.add(entry)
        return writer.to_manifest_file()


def _is_data(file: manifest.DataFile) -> bool:
    return file.content == manifest.DataFileContent.DATA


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
    removed_urls: Collection[str] = (),
    summary: Mapping[str, str] | None = None,
    marking: Marking | None = None,
    is_compaction: bool = False,
    forgets_removed: bool = False,
) -> UpdatesAndRequirements:
    """Writes a snapshot's manifests, and returns the updates that put it on `main`.

    They hold only while `main`, the schema and the partitioning stay as they are. With
    `forgets_removed`, no manifest keeps the entry of a file that an earlier snapshot has removed.
    """
    metadata = handle.metadata
    files = [to_iceberg_file(file) if isinstance(file, DataFile) else file for file in added]
    producer = _Producer(handle, files, removed_urls, summary or {}, forgets_removed)
    (addition, *_), requirements = producer._commit()
    assert isinstance(addition, AddSnapshotUpdate)
    snapshot = addition.snapshot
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


def to_iceberg_file(file: DataFile) -> manifest.DataFile:
    """Describes a data file for a manifest."""
    described = _described(file, manifest.DataFileContent.DATA, Record(*file.partition.stored), 0)
    described.spec_id = file.spec_id
    return described


def position_delete_file(file: DataFile, data_file: manifest.DataFile) -> manifest.DataFile:
    """Describes a delete file for a manifest. It takes its data file's spec and partition."""
    content = manifest.DataFileContent.POSITION_DELETES
    described = _described(file, content, data_file.partition, sort_order_id=None)
    described.spec_id = data_file.spec_id
    return described


def _described(
    file: DataFile, content: manifest.DataFileContent, partition: Record, sort_order_id: int | None
) -> manifest.DataFile:
    statistics: dict[str, Any] = {k.replace("-", "_"): v for k, v in file.statistics.items()}
    return manifest.DataFile.from_args(
        content=content,
        file_path=file.url,
        file_format=manifest.FileFormat.PARQUET,
        partition=partition,
        record_count=file.rows,
        file_size_in_bytes=file.size,
        split_offsets=file.split_offsets,
        sort_order_id=sort_order_id,
        **statistics,
    )
