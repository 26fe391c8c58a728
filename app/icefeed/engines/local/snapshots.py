"""Writes a snapshot's manifests with pyiceberg, and leaves the commit to the caller.

pyiceberg's own commit would repeat the change on a newer head, without our look at the marker. This
takes its private classes, so its version is pinned.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pyiceberg import manifest
from pyiceberg.table import Table as Handle
from pyiceberg.table import Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation, Summary, UpdateMetrics, update_snapshot_summaries
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    AssertCurrentSchemaId,
    AssertDefaultSpecId,
    AssertTableUUID,
    SetPropertiesUpdate,
    UpdatesAndRequirements,
)
from pyiceberg.table.update.snapshot import _MergeAppendFiles, _OverwriteFiles, _SnapshotProducer
from pyiceberg.typedef import EMPTY_DICT, Record

from icefeed.staging.parquet import DataFile
from icefeed.tables.iceberg.table import Marking


class _Unchanging(Transaction):
    """The real one copies the table's whole history whenever it is asked for a property."""

    @property
    def table_metadata(self) -> TableMetadata:
        return self._table.metadata


class _Summarising(_SnapshotProducer[Any]):
    def _summary(self, snapshot_properties: dict[str, str] = EMPTY_DICT) -> Summary:
        """Without the partitions' names, which pyiceberg cannot spell beyond the year 9999."""
        metrics, parent = UpdateMetrics(), self._transaction.table_metadata.current_snapshot()
        for file in self._added_data_files:
            metrics.add_file(file)
        for file in self._deleted_data_files:
            metrics.remove_file(file)
        own = Summary(self._operation, **metrics.to_dict(), **snapshot_properties)
        return update_snapshot_summaries(own, parent.summary if parent else None)


class _Append(_Summarising, _MergeAppendFiles):
    pass


class _Overwrite(_Summarising, _OverwriteFiles):
    """It looks in every manifest: the filter that would spare some fails on nested partitions."""

    def _build_delete_files_partition_predicate(self) -> None:
        return None

    def _build_manifest_evaluator(self, spec_id: int) -> Callable[[manifest.ManifestFile], bool]:
        return lambda _manifest: True


def new_snapshot(
    handle: Handle,
    added: Sequence[DataFile],
    removed: Collection[manifest.DataFile] = (),
    summary: Mapping[str, str] | None = None,
    marking: Marking | None = None,
    is_compaction: bool = False,
) -> UpdatesAndRequirements:
    """They hold only while `main`, the schema and the partitioning stay as they are."""
    metadata, said = handle.metadata, dict(summary or {})
    producer: _Overwrite | _Append
    if removed:
        producer = _Overwrite(
            Operation.OVERWRITE, _Unchanging(handle), handle.io, snapshot_properties=said
        )
    else:
        producer = _Append(
            Operation.APPEND, _Unchanging(handle), handle.io, snapshot_properties=said
        )
        # Java's default, without which each commit would list a manifest more.
        producer._merge_enabled = (
            metadata.properties.get("commit.manifest-merge.enabled") != "false"
        )
    for file in added:
        producer.append_data_file(_described(file))
    for gone in removed:
        producer.delete_data_file(gone)
    (addition, *updates), requirements = producer._commit()
    assert isinstance(addition, AddSnapshotUpdate)
    snapshot = addition.snapshot
    # Streaming readers pass over that, and stop at an overwrite.
    if is_compaction and snapshot.summary:
        replacing = Summary(Operation.REPLACE, **snapshot.summary.additional_properties)
        addition = AddSnapshotUpdate(snapshot=snapshot.model_copy(update={"summary": replacing}))
    if marking:
        updates.append(
            SetPropertiesUpdate(
                updates=marking(snapshot.snapshot_id, snapshot.sequence_number or 0)
            )
        )
    pins = (
        AssertTableUUID(uuid=metadata.table_uuid),
        AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
        AssertDefaultSpecId(default_spec_id=metadata.default_spec_id),
    )
    return (addition, *updates), (*requirements, *pins)


def _described(file: DataFile) -> manifest.DataFile:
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
