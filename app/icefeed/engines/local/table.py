"""An Iceberg table through pyiceberg."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyiceberg import exceptions, expressions, manifest
from pyiceberg.expressions.visitors import _InclusiveMetricsEvaluator
from pyiceberg.table import FileScanTask
from pyiceberg.table import Table as Handle
from pyiceberg.table.update import AssertTableUUID, SetPropertiesUpdate, UpdatesAndRequirements

from icefeed.engines.local.client import translated
from icefeed.engines.local.files import StoreIO
from icefeed.engines.local.snapshots import new_snapshot
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.schema.growth import differences, grown
from icefeed.schema.types import Field, Struct
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import DataFile, TableWriter
from icefeed.storage.files import is_in_table_bucket
from icefeed.storage.store import Stores, put
from icefeed.tables.iceberg import reading, schemas
from icefeed.tables.iceberg.history import Snapshot
from icefeed.tables.iceberg.layout import layout_of
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict, IcebergTable, Marking, written
from icefeed.tables.partitions import with_ids
from icefeed.tables.staged import Staged, StagedFiles, TableInfo
from icefeed.tables.table import TableReplaced, Where, contest, tidying

_MOST_FILES_KEPT = 50


@dataclass
class StagedRemoval(StagedFiles):
    """New files, and the table's own written again without the rows that equal one of `keys`."""

    keys: pa.Table
    rewritten: dict[TableFile, list[DataFile] | None] = field(default_factory=dict)
    """None for a file that has no such row."""


class LocalTable(IcebergTable):
    """It removes rows by writing their files again, so its readers need know no delete files."""

    def __init__(self, parts: tuple[str, ...], handle: Handle) -> None:
        super().__init__(parts, str(handle.metadata.table_uuid))
        self.handle = handle
        self._tasks: tuple[str, list[FileScanTask]] = "", []

    @property
    def io(self) -> StoreIO:
        return cast(StoreIO, self.handle.io)

    def refresh(self) -> None:
        """With a REST catalog, this also renews the keys that it hands out."""
        try:
            with translated(f"read {self.name}"):
                handle = self.handle.catalog.load_table(self.handle.name())
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            handle = None
        if handle is None or str(handle.metadata.table_uuid) != self.uuid:
            raise TableReplaced(f"{self.name} was dropped while the job ran.")
        self.handle = handle

    def properties(self) -> dict[str, str]:
        return dict(self.handle.properties)

    def location(self) -> str:
        return self.handle.location()

    def metadata_url(self) -> str:
        return self.handle.metadata_location

    def info(self) -> TableInfo:
        schema = self.handle.schema()
        return schemas.table_info(schema.fields, schema.schema_id, self.handle.spec())

    def snapshot(self, snapshot_id: int | None) -> Snapshot | None:
        metadata = self.handle.metadata
        found = (
            metadata.current_snapshot()
            if snapshot_id is None
            else metadata.snapshot_by_id(snapshot_id)
        )
        if found is None:
            return None
        summary = found.summary.additional_properties if found.summary else {}
        place = found.parent_snapshot_id, found.sequence_number or 0
        return Snapshot(found.snapshot_id, *place, summary, found.timestamp_ms)

    def layout(self, info: TableInfo) -> TableLayout:
        if self.handle.format_version > 2:
            raise NeedsSpark(f"{self.name} has format version {self.handle.format_version}")
        if self.handle.sort_order().fields:
            raise NeedsSpark(f"{self.name} has a sort order")
        return layout_of(info, self.properties(), self.location(), self.folders()[0], self.io.store)

    def files(self, where: Where | None = None) -> dict[TableFile, manifest.DataFile]:
        """Those that may hold such rows, as of the last refresh."""
        if self.total("equality-deletes"):
            raise NeedsSpark(f"{self.name} has equality deletes")
        bounds: Any = expressions.AlwaysTrue()
        for name, values in (where or {}).items():
            ends = (values[0], values[-1]) if isinstance(values, range) else values
            bounds &= expressions.GreaterThanOrEqual(name, min(ends))
            bounds &= expressions.LessThanOrEqual(name, max(ends))
        with translated(f"read {self.name}"):
            tasks = self._planned(bounds)
        return {_located(task.file, task.delete_files): task.file for task in reversed(tasks)}

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        self.refresh()
        return reading.scan(
            list(self.files(where)), self.io.store, self.info().schema, columns, where
        )

    def row_counts(self, by: Field | None = None) -> dict[Any, int]:
        files, schema = self.files(), self.info().schema
        if by is None:
            rows = (
                file.record_count - len(reading.deleted(one, self.io.store))
                for one, file in files.items()
            )
            return {None: sum(rows)}
        counts = Counter[Any]()
        for page in reading.scan(list(files), self.io.store, schema, [by], {}):
            counts.update(
                {one["values"]: one["counts"] for one in page[0].value_counts().to_pylist()}
            )
        return counts

    def stage(self, rows: pa.RecordBatch, info: TableInfo) -> Staged:
        return written(rows, info, self.layout(info))

    def stage_removal(self, staged: StagedFiles, keys: pa.Table) -> StagedRemoval:
        """The work is done now, so that the batch is not in doubt for long."""
        removal = StagedRemoval(staged.info, staged.files, keys)
        self._removal(removal)
        return removal

    def discard(self, staged: Staged) -> None:
        assert isinstance(staged, StagedFiles)
        rewritten = staged.rewritten.values() if isinstance(staged, StagedRemoval) else ()
        self.remove([file.url for file in chain(staged.files, *filter(None, rewritten))])

    def touch(self, url: str) -> None:
        put(self.io.store(url), url, b"")

    def remove(self, urls: Sequence[str]) -> None:
        with tidying():
            for url in (url for url in urls if not is_in_table_bucket(url)):
                self.io.delete(url)

    def delete(self, keys: pa.Table) -> None:
        self.refresh()
        removal = StagedRemoval(self.info(), [], keys)
        for _ in contest(self):
            added, removed = self._removal(removal)
            with suppress(Conflict):
                return self.swap(new_snapshot(self.handle, added, removed)) if removed else None
            self.refresh()
        return None

    def set_properties(self, properties: Mapping[str, str]) -> None:
        pin = AssertTableUUID(uuid=self.handle.metadata.table_uuid)
        for _ in contest(self):
            with suppress(Conflict):
                return self.swap(((SetPropertiesUpdate(updates=dict(properties)),), (pin,)))
            self.refresh()
        return None

    def evolve(self, schema: Struct) -> None:
        for _ in contest(self):
            old = self.info().schema
            change = self.handle.transaction().update_schema()
            for one in differences(old, grown(old, schema)):
                kind = schemas.iceberg_type(
                    with_ids(Struct((Field("new", one.new),))).fields[0].type
                )
                (change.add_column if one.old is None else change.update_column)(one.path, kind)
            with suppress(Conflict):
                return self.swap(change._commit())
            self.refresh()
        return None

    def swap(self, change: UpdatesAndRequirements) -> None:
        """Once, and only if its requirements hold. Raises Conflict."""
        before = self.handle.metadata_location
        try:
            with translated(f"commit to {self.name}"):
                self.handle._do_commit(*change)
        except (exceptions.CommitFailedException, exceptions.NoSuchTableError) as error:
            raise Conflict from error
        except TransientError:
            raise
        except (ValueError, IcefeedError) as error:
            # A commit to another branch has taken the sequence number, which no requirement tells.
            self.refresh()
            if self.handle.metadata_location != before:
                raise Conflict from error
            raise

    def _planned(self, bounds: Any) -> list[FileScanTask]:
        """A start reads the ledger three times, and a small table's manifests only once."""
        handle = self.handle
        if not 0 < self.file_count() <= _MOST_FILES_KEPT:
            return list(handle.scan(bounds).plan_files())
        if self._tasks[0] != handle.metadata_location:
            self._tasks = handle.metadata_location, list(handle.scan().plan_files())
        may_match = _InclusiveMetricsEvaluator(handle.schema(), bounds).eval
        return [task for task in self._tasks[1] if may_match(task.file)]

    def _prepare(
        self, staged: Staged | None, summary: Mapping[str, str], marking: Marking
    ) -> Callable[[], None]:
        added = list(staged.files) if isinstance(staged, StagedFiles) else []
        rewritten, removed = (
            self._removal(staged) if isinstance(staged, StagedRemoval) else ([], [])
        )
        if staged and staged.replaces_all:
            removed = list(self.files().values())
        return partial(
            self.swap, new_snapshot(self.handle, added + rewritten, removed, summary, marking)
        )

    def _removal(self, removal: StagedRemoval) -> tuple[list[DataFile], list[manifest.DataFile]]:
        """The files to add and to remove at the present head. Each is only ever written once."""
        keys, done = removal.keys, removal.rewritten
        for name, kind in removal.info.foreign.items():
            raise NeedsSpark(f"rows are to be removed, and the column {name!r} has the type {kind}")
        files = self.files({name: keys[name].to_pylist() for name in keys.column_names})
        for file in files.keys() - done.keys():
            done[file] = without_rows(file, keys, self.layout(removal.info), self.io.store)
        changed = [file for file in files if done[file] is not None]
        return [new for file in changed for new in done[file] or ()], [
            files[file] for file in changed
        ]


def _located(file: manifest.DataFile, deletes: Collection[manifest.DataFile] = ()) -> TableFile:
    return TableFile(file.file_path, file.file_size_in_bytes, frozenset(map(_located, deletes)))


def without_rows(
    file: TableFile, keys: pa.Table, layout: TableLayout, stores: Stores
) -> list[DataFile] | None:
    """The file written again, or None if none of its rows equals one of the keys."""

    def matches(rows: pa.RecordBatch) -> Any:
        numbered = (
            pa.table(rows).select(keys.column_names).append_column("#", [np.arange(len(rows))])
        )
        return numbered.join(keys, keys.column_names, join_type="left semi")["#"].to_numpy()

    key_columns = Struct(tuple(layout.schema.by_name[name] for name in keys.column_names))
    if not any(len(matches(rows)) for rows in reading.rows_of(file, stores, key_columns)):
        return None
    with TableWriter(layout) as writer:
        for rows in reading.rows_of(file, stores, layout.schema):
            writer.write(rows.take(np.setdiff1d(np.arange(len(rows)), matches(rows))))
    return writer.files
