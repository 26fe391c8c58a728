"""A rebuild's draft through pyiceberg: a table in memory, and the commit that lands it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast
from uuid import uuid4

from pyiceberg.catalog import Catalog
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import CommitTableResponse
from pyiceberg.table import Table as Handle
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.refs import MAIN_BRANCH
from pyiceberg.table.update import (
    AddPartitionSpecUpdate,
    AddSchemaUpdate,
    AssertCurrentSchemaId,
    AssertDefaultSpecId,
    AssertLastAssignedFieldId,
    AssertRefSnapshotId,
    AssertTableUUID,
    RemovePropertiesUpdate,
    SetCurrentSchemaUpdate,
    SetDefaultSpecUpdate,
    SetPropertiesUpdate,
    SetSnapshotRefUpdate,
    TableUpdate,
    UpdatesAndRequirements,
    update_table_metadata,
)

from icefeed.engines.local.snapshots import main_update, new_snapshot
from icefeed.tables.iceberg.definitions import Definition, Json
from icefeed.tables.iceberg.table import Marking, StagedDraft

_LAST_ADDED = -1
"""As the id in an update, it means the schema or spec that the same commit has just added."""


class _MemoryCatalog:
    """Stands in for the catalog of one table, and keeps its metadata in memory."""

    def __init__(self, original: Handle, metadata: TableMetadata) -> None:
        self._original = original
        self._metadata = metadata
        self._version = uuid4().hex

    def load_table(self, *_: object) -> Handle:
        original = self._original
        catalog = cast(Catalog, self)
        return Handle(original.name(), self._metadata, self._version, original.io, catalog)

    def commit_table(
        self, _table: Handle, _requirements: object, updates: tuple[TableUpdate, ...]
    ) -> CommitTableResponse:
        self._metadata = update_table_metadata(self._metadata, updates)
        self._version = uuid4().hex
        response: dict[str, Any] = {"metadata": self._metadata, "metadata-location": self._version}
        return CommitTableResponse(**response)

    def _delete_old_metadata(self, *_: object) -> None:
        """pyiceberg calls this after each commit. There is no file to delete."""


def in_memory(original: Handle, metadata: Json) -> Handle:
    """Returns a table with this metadata, which reaches its files as the original does."""
    return _MemoryCatalog(original, TableMetadataUtil.parse_obj(metadata)).load_table()


def draft_commit(
    handle: Handle,
    staged: StagedDraft,
    replaced: Collection[str],
    summary: Mapping[str, str],
    marking: Marking,
) -> UpdatesAndRequirements:
    """Returns the commit that gives the table a draft's definition and files.

    `replaced` are the URLs of the data files that it removes.
    """
    metadata = handle.metadata
    definition = staged.definition
    files = list(staged.files.values())
    if definition is None:
        return new_snapshot(handle, files, replaced, summary, marking)

    redefining = tuple(_definition_updates(metadata, definition))
    redefined = update_table_metadata(metadata, redefining)
    if definition.starts_history:
        refs = {name: ref for name, ref in redefined.refs.items() if name != MAIN_BRANCH}
        redefined = redefined.model_copy(update={"refs": refs, "current_snapshot_id": None})
        replaced = ()
    # The snapshot is written for the table as it will be, and `main` keeps its present retention.
    future = _MemoryCatalog(handle, redefined).load_table()
    snapshot_updates, _ = new_snapshot(future, files, replaced, summary, marking)
    updates = list(redefining)
    for update in snapshot_updates:
        if isinstance(update, SetSnapshotRefUpdate):
            update = main_update(metadata, update.snapshot_id)
        updates.append(update)
    requirements = (
        AssertTableUUID(uuid=metadata.table_uuid),
        AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=metadata.current_snapshot_id),
        AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
        AssertDefaultSpecId(default_spec_id=metadata.default_spec_id),
        AssertLastAssignedFieldId(last_assigned_field_id=metadata.last_column_id),
    )
    return tuple(updates), requirements


def _definition_updates(metadata: TableMetadata, definition: Definition) -> Iterator[TableUpdate]:
    """Yields the updates that make the definition current."""
    schema = Schema.model_validate(definition.schema)
    if metadata.schema_by_id(schema.schema_id) is None:
        yield AddSchemaUpdate(schema=schema)
        yield SetCurrentSchemaUpdate(schema_id=_LAST_ADDED)
    else:
        yield SetCurrentSchemaUpdate(schema_id=schema.schema_id)

    spec = PartitionSpec.model_validate(definition.spec)
    if spec.spec_id not in metadata.specs():
        yield AddPartitionSpecUpdate(spec=spec)
        yield SetDefaultSpecUpdate(spec_id=_LAST_ADDED)
    else:
        yield SetDefaultSpecUpdate(spec_id=spec.spec_id)

    properties = definition.properties
    if updates := {key: value for key, value in properties.items() if value is not None}:
        yield SetPropertiesUpdate(updates=updates)
    if removals := [k for k, v in properties.items() if v is None and k in metadata.properties]:
        yield RemovePropertiesUpdate(removals=removals)
