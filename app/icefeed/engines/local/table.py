"""An Iceberg table through pyiceberg."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
from pyiceberg import exceptions, expressions, manifest
from pyiceberg.expressions.visitors import _InclusiveMetricsEvaluator
from pyiceberg.table import Table as Handle
from pyiceberg.table.update import (
    AssertLastAssignedFieldId,
    AssertTableUUID,
    SetPropertiesUpdate,
    UpdatesAndRequirements,
)

from icefeed.engines.iceberg.applying import TOLERATED_SKEW_MILLIS, latest_millis
from icefeed.engines.iceberg.failures import translated
from icefeed.engines.iceberg.file_io import StoreIO
from icefeed.engines.local.drafts import in_memory, landing
from icefeed.engines.local.limits import Limits, parsing
from icefeed.engines.local.planning import planned
from icefeed.engines.local.snapshots import new_snapshot
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.logs import log
from icefeed.schema.growth import differences, grown
from icefeed.schema.types import Field, Struct, plain_arrow
from icefeed.storage.files import is_in_table_bucket
from icefeed.storage.store import Stores, put
from icefeed.tables.iceberg import reading, schemas
from icefeed.tables.iceberg.definitions import Json
from icefeed.tables.iceberg.history import Snapshot
from icefeed.tables.iceberg.layout import layout_of
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict, IcebergTable, Marking, StagedDraft, written
from icefeed.tables.partitions import with_ids
from icefeed.tables.staged import Staged, StagedFiles, TableInfo
from icefeed.tables.table import TableReplaced, Where, contest, tidying
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile, TableWriter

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
        self._limits = Limits(self.name)
        self._is_for_writing = False
        self._has_warned_of_clock = False
        self._kept: dict[TableFile, manifest.DataFile] = {}
        self._kept_for = ""

    @property
    def io(self) -> StoreIO:
        return cast(StoreIO, self.handle.io)

    def refresh(self) -> None:
        """Reads the table's metadata again, and raises NeedsSpark if it has come to need that.

        With a REST catalog, this also renews the keys that it hands out.
        """
        try:
            with parsing(self.name), translated(f"read {self.name}"):
                handle = self.handle.catalog.load_table(self.handle.name())
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            handle = None
        if handle is None or str(handle.metadata.table_uuid) != self.uuid:
            raise TableReplaced(f"{self.name} was dropped while the job ran.")
        self.handle = handle
        if self._is_for_writing:
            self._limits.check_writable(handle)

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
        summary = {}
        if found.summary:
            operation = found.summary.operation.value
            summary = {"operation": operation, **found.summary.additional_properties}
        place = found.parent_snapshot_id, found.sequence_number or 0
        return Snapshot(found.snapshot_id, *place, summary, found.timestamp_ms)

    def metadata(self) -> Json:
        return dict(json.loads(self.handle.metadata.model_dump_json()))

    def in_memory(self, metadata: Json) -> "LocalTable":
        return LocalTable(self._parts, in_memory(self.handle, metadata))

    def data_files(self) -> dict[str, manifest.DataFile]:
        return {file.url: entry for file, entry in self.files().items()}

    def manifest_urls(self) -> set[str]:
        urls = set()
        with translated(f"read {self.name}"):
            for snapshot in self.handle.metadata.snapshots:
                urls.add(snapshot.manifest_list)
                urls.update(one.manifest_path for one in snapshot.manifests(self.io))
        return urls

    def layout(self, info: TableInfo) -> TableLayout:
        """How to write the table's files. Raises NeedsSpark, as from now on does `refresh`."""
        self._is_for_writing = True
        self._limits.check_writable(self.handle)
        return layout_of(info, self.properties(), self.location(), self.folders()[0], self.io.store)

    def files(self, where: Where | None = None) -> dict[TableFile, manifest.DataFile]:
        """Those that may hold such rows, as of the last refresh."""
        bounds: Any = expressions.AlwaysTrue()
        for name, values in (where or {}).items():
            ends = (values[0], values[-1]) if isinstance(values, range) else values
            bounds &= expressions.GreaterThanOrEqual(name, min(ends))
            bounds &= expressions.LessThanOrEqual(name, max(ends))
        with translated(f"read {self.name}"):
            self._limits.check_readable(self.handle)
            return self._planned(bounds)

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        self.refresh()
        return reading.scan(
            list(self.files(where)), self.io.store, self.info().schema, columns, where
        )

    def row_counts(self, by: Field | None = None) -> dict[Any, int]:
        files, schema = self.files(), self.info().schema
        if by is None:
            rows = (
                file.record_count - len(reading.deleted_positions(one, self.io.store))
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
        if isinstance(staged, StagedDraft):
            self.remove(list(staged.files))
            return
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
            with suppress(Conflict):
                return self.swap(self._growing_to(schema))
            self.refresh()
        return None

    def swap(self, change: UpdatesAndRequirements) -> None:
        """Once, and only if its requirements hold. Raises Conflict."""
        self._limits.check_writable(self.handle)
        self._warn_if_clock_is_behind()
        before = self.handle.metadata_location
        try:
            with translated(f"commit to {self.name}"):
                self.handle._do_commit(*change)
        except (exceptions.CommitFailedException, exceptions.NoSuchTableError) as error:
            raise Conflict from error
        except TransientError:
            raise
        except (ValueError, exceptions.ValidationError, IcefeedError) as error:
            # Another writer may have changed what no requirement covers, such as another branch.
            self.refresh()
            if self.handle.metadata_location != before:
                raise Conflict from error
            raise

    def _growing_to(self, schema: Struct) -> UpdatesAndRequirements:
        old = self.info().schema
        changes = differences(old, grown(old, schema))
        try:
            update = self.handle.transaction().update_schema()
            for change in changes:
                numbered = with_ids(Struct((Field("new", change.new),)))
                kind = schemas.iceberg_type(numbered.fields[0].type)
                if change.old is None:
                    update.add_column(change.path, kind)
                else:
                    update.update_column(change.path, kind)
            updates, requirements = update._commit()
        except (ValueError, exceptions.ValidationError) as error:
            raise NeedsSpark(
                f"pyiceberg cannot change the schema of {self.name} ({error})"
            ) from error
        pins = (
            AssertTableUUID(uuid=self.handle.metadata.table_uuid),
            # Or a new column could take the id and values of one that came and went meanwhile.
            AssertLastAssignedFieldId(last_assigned_field_id=self.handle.metadata.last_column_id),
        )
        return updates, (*requirements, *pins)

    def _warn_if_clock_is_behind(self) -> None:
        behind_millis = latest_millis(self.handle.metadata) - time.time() * 1000
        if behind_millis > TOLERATED_SKEW_MILLIS and not self._has_warned_of_clock:
            self._has_warned_of_clock = True
            log.warning(
                "This machine's clock is %d s behind the last commit to %s, so new commits take "
                "their time from that one. Check the clocks of the table's writers.",
                behind_millis // 1000,
                self.name,
            )

    def _planned(self, bounds: Any) -> dict[TableFile, manifest.DataFile]:
        """A start reads the ledger three times, and a small table's manifests only once."""
        handle = self.handle
        if not 0 < self.file_count() <= _MOST_FILES_KEPT:
            return planned(handle, bounds)
        if self._kept_for != handle.metadata_location:
            self._kept = planned(handle, expressions.AlwaysTrue())
            self._kept_for = handle.metadata_location
        may_match = _InclusiveMetricsEvaluator(handle.schema(), bounds).eval
        return {file: entry for file, entry in self._kept.items() if may_match(entry)}

    def _prepare(
        self, staged: Staged | None, summary: Mapping[str, str], marking: Marking
    ) -> Callable[[], None]:
        if isinstance(staged, StagedDraft):
            replaced = list(self.data_files().values()) if staged.replaces_all else []
            return partial(self.swap, landing(self.handle, staged, replaced, summary, marking))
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
        keys = removal.keys.drop_null()  # As in SQL, null equals nothing.
        done = removal.rewritten
        if not keys.num_rows:
            return [], []
        self._limits.check_rewritable(removal.info)
        files = self.files({name: keys[name].to_pylist() for name in keys.column_names})
        for file in files.keys() - done.keys():
            done[file] = without_rows(file, keys, self.layout(removal.info), self.io.store)
        changed = [file for file in files if done[file] is not None]
        return [new for file in changed for new in done[file] or ()], [
            files[file] for file in changed
        ]


def without_rows(
    file: TableFile, keys: pa.Table, layout: TableLayout, stores: Stores
) -> list[DataFile] | None:
    """The file written again, or None if none of its rows equals one of the keys."""

    def matches(rows: pa.RecordBatch) -> Any:
        numbered = (
            pa.table(rows).select(keys.column_names).append_column("#", [np.arange(len(rows))])
        )
        return numbered.join(typed_keys, keys.column_names, join_type="left semi")["#"].to_numpy()

    key_columns = Struct(tuple(layout.schema.by_name[name] for name in keys.column_names))
    typed_keys = keys.cast(pa.schema(plain_arrow(key_columns)))
    if not any(len(matches(rows)) for rows in reading.read_rows(file, stores, key_columns)):
        return None
    with TableWriter(layout) as writer:
        for rows in reading.read_rows(file, stores, layout.schema):
            writer.write(rows.take(np.setdiff1d(np.arange(len(rows)), matches(rows))))
    return writer.files
