"""Lets Spark's writer and MERGE stage rows, although they commit and cannot check a marker.

They are given a table inside a transaction that is never committed. The files that they add and
remove there are then put into the marker's own commit. No catalog sees any of it before that.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from icefeed.engines.spark.jvm import iceberg, java, java_list
from icefeed.tables.iceberg.definitions import Definition
from icefeed.tables.staged import Staged
from icefeed.worker.parquet import DataFile


@dataclass
class FileChange:
    """The data and delete files that one snapshot adds and removes, as Java's objects."""

    base_id: int | None
    """The head of `main` on which the change was made."""
    added: list[Any] = field(default_factory=list)
    removed: list[Any] = field(default_factory=list)
    added_deletes: list[Any] = field(default_factory=list)
    removed_deletes: list[Any] = field(default_factory=list)

    @classmethod
    def made_in(cls, transaction: Any) -> tuple["FileChange", list[str]]:
        """Returns what Spark has changed in a transaction, and the URLs of leftover files.

        Those are the new snapshot's manifests and manifest list, which nothing will refer to.
        """
        base_id = head_id(transaction.startMetadata())
        snapshot_id = head_id(transaction.currentMetadata())
        if snapshot_id == base_id:
            return cls(base_id), []
        snapshot = transaction.currentMetadata().currentSnapshot()
        io = transaction.table().io()
        change = cls(
            base_id,
            added=list(java_list(snapshot.addedDataFiles(io))),
            removed=list(java_list(snapshot.removedDataFiles(io))),
            added_deletes=list(java_list(snapshot.addedDeleteFiles(io))),
            removed_deletes=list(java_list(snapshot.removedDeleteFiles(io))),
        )
        manifests = [
            manifest.path()
            for manifest in java_list(snapshot.allManifests(io))
            if manifest.snapshotId() == snapshot_id
        ]
        return change, [snapshot.manifestListLocation(), *manifests]

    @property
    def added_urls(self) -> list[str]:
        return [file.location() for file in (*self.added, *self.added_deletes)]

    def as_update(self, transaction: Any, replaces_all: bool) -> Any:
        """Returns an update of the transaction that makes this change, not yet committed."""
        if replaces_all:
            everything = iceberg("expressions.Expressions").alwaysTrue()
            update = transaction.newOverwrite().overwriteByRowFilter(everything)
            steps = [(update.addFile, self.added)]
        elif self.added_deletes:
            update = transaction.newRowDelta().validateFromSnapshot(self.base_id)
            steps = [
                (update.addRows, self.added),
                (update.addDeletes, self.added_deletes),
                (update.removeDeletes, self.removed_deletes),
            ]
        elif self.removed:
            update = transaction.newOverwrite().validateFromSnapshot(self.base_id)
            steps = [(update.addFile, self.added), (update.deleteFile, self.removed)]
        else:
            update = transaction.newAppend()
            steps = [(update.appendFile, self.added)]
        for step, files in steps:
            for file in files:
                step(file)
        return update


@dataclass
class StagedChange(Staged):
    """The files that Spark's writer or a merge has written."""

    change: FileChange
    merge_again: Callable[[], FileChange] | None = None
    """Set for a merge, whose result is right only while the head of `main` has not moved."""
    files: list[DataFile] = field(default_factory=list)
    """The data files that Python's workers have written for the same commit."""


def with_definition(metadata: Any, definition: Definition) -> Any:
    """Returns the table's metadata with this definition, and with the changes that led to it."""
    schema = iceberg("SchemaParser").fromJson(json.dumps(definition.schema))
    spec = iceberg("PartitionSpecParser").fromJson(schema, json.dumps(definition.spec))
    properties = definition.properties
    builder = iceberg("TableMetadata").buildFrom(metadata)
    builder.setCurrentSchema(schema, max(definition.last_column_id, metadata.lastColumnId()))
    builder.setDefaultPartitionSpec(spec)
    builder.setProperties({key: value for key, value in properties.items() if value is not None})
    removed = [key for key, value in properties.items() if value is None]
    builder.removeProperties(java("java.util.HashSet")(removed))
    if definition.starts_history:
        builder.removeRef("main")
    return builder.build()


def head_id(metadata: Any) -> int | None:
    """Returns the id of the current snapshot in Java's table metadata, if it has one."""
    snapshot = metadata.currentSnapshot()
    return None if snapshot is None else int(snapshot.snapshotId())
