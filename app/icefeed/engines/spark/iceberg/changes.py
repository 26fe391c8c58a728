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
class Change:
    """Of one snapshot, in Java's objects."""

    base_id: int | None
    """Where `main` stood."""
    added: list[Any]
    removed: list[Any]
    added_deletes: list[Any]
    removed_deletes: list[Any]

    @classmethod
    def of(cls, transaction: Any) -> tuple["Change", list[str]]:
        """Also returns the URLs of the snapshot's own metadata, which nothing will refer to."""
        base_id = head_id(transaction.startMetadata())
        if (made_id := head_id(transaction.currentMetadata())) == base_id:
            return cls(base_id, [], [], [], []), []
        made, io = transaction.currentMetadata().currentSnapshot(), transaction.table().io()
        kinds = (
            made.addedDataFiles,
            made.removedDataFiles,
            made.addedDeleteFiles,
            made.removedDeleteFiles,
        )
        change = cls(base_id, *(list(java_list(files(io))) for files in kinds))
        manifests = [
            m.path() for m in java_list(made.allManifests(io)) if m.snapshotId() == made_id
        ]
        return change, [made.manifestListLocation(), *manifests]

    @property
    def urls(self) -> list[str]:
        return [file.location() for file in (*self.added, *self.added_deletes)]

    def applied(self, transaction: Any, replaces_all: bool) -> Any:
        """An update of the transaction, yet to be committed."""
        if replaces_all:
            everything = iceberg("expressions.Expressions").alwaysTrue()
            update = transaction.newOverwrite().overwriteByRowFilter(everything)
            steps = [(update.addFile, self.added)]
        elif self.added_deletes:
            update = transaction.newRowDelta().validateFromSnapshot(self.base_id)
            steps = [(update.addRows, self.added), (update.addDeletes, self.added_deletes)]
            steps.append((update.removeDeletes, self.removed_deletes))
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
    """What Spark wrote."""

    change: Change
    again: Callable[[], Change] | None = None
    """Set for a merge, whose result is right only while `main` stands where it stood."""
    files: list[DataFile] = field(default_factory=list)
    """What workers have written beside it."""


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
    snapshot = metadata.currentSnapshot()
    return None if snapshot is None else int(snapshot.snapshotId())
