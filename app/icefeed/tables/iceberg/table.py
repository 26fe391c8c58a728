"""An Iceberg table whose commits carry a job's marker."""

import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from icefeed.errors import IcefeedError, PassingFault
from icefeed.logs import log
from icefeed.schema.reserved import is_reserved
from icefeed.schema.types import BINARY, STRING, Struct, walk
from icefeed.staging.parquet import DataFile
from icefeed.tables.iceberg import history
from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure, as_dict, iceberg, translated
from icefeed.tables.marker import MARKER_PREFIX, Marker, decode_marker
from icefeed.tables.schemas import schema_from_json, schema_to_json, spec_from_json
from icefeed.tables.spark_types import to_spark
from icefeed.tables.sql import SqlSession, quoted
from icefeed.tables.staged import (
    ORPHAN_AGE_SECONDS,
    Merge,
    Shape,
    Staged,
    StagedBranch,
    StagedFiles,
    StaleStaging,
)
from icefeed.tables.table import Limit, RolledBack, TableReplaced, contest, folder_limit, tidying


class IcebergTable:
    def __init__(
        self,
        spark: SparkSession,
        sql: Callable[[], SqlSession],
        parts: tuple[str, ...],
        handle: Any,
        reload: Callable[[], Any],
    ) -> None:
        self.name = ".".join(parts)
        self.sql_name = quoted(*parts)
        self.handle = handle
        self.uuid = str(handle.operations().current().uuid())
        self.accepts_rollback = False
        self._parts = parts
        self._spark = spark
        self._sql = sql
        self._reload = reload

    def refresh(self) -> None:
        with translated(f"read {self.name}"):
            try:
                self.handle.refresh()
                current = self.handle
            except JAVA_ERRORS:
                # Each catalog fails in its own way on a dropped table; a fresh load tells.
                current = self._reload()
            if current is None or str(current.operations().current().uuid()) != self.uuid:
                raise TableReplaced(f"{self.name} was dropped while the job ran.")
            self.handle = current

    def properties(self) -> dict[str, str]:
        return as_dict(self.handle.properties())

    def shape(self) -> Shape:
        metadata = self.handle.operations().current()
        return Shape(
            schema_from_json(json.loads(iceberg("SchemaParser").toJson(metadata.schema()))),
            spec_from_json(json.loads(iceberg("PartitionSpecParser").toJson(metadata.spec()))),
            metadata.currentSchemaId(),
            metadata.defaultSpecId(),
        )

    def folders(self) -> list[str]:
        location = self.handle.location().rstrip("/")
        properties = self.properties()
        return [properties.get(f"write.{k}.path", f"{location}/{k}") for k in ("data", "metadata")]

    def has_rows(self) -> bool:
        return self.total("records") != 0

    def file_count(self) -> int:
        return self.total("data-files") or 0

    def total(self, what: str) -> int | None:
        """None if the last writer did not say."""
        snapshot = self.handle.currentSnapshot()
        total = "0" if snapshot is None else snapshot.summary().get(f"total-{what}")
        return None if total is None else int(total)

    def rows(self) -> DataFrame:
        self._spark.catalog.refreshTable(self.sql_name)
        return self._spark.table(self.sql_name)

    def rows_as_refreshed(self) -> DataFrame:
        present, snapshot = self.rows(), _snapshot_id(self.handle.operations().current())
        if snapshot is None:
            return present.limit(0)
        return self._spark.read.option("versionAsOf", snapshot).table(self.sql_name)

    def marker(self, job: str) -> Marker:
        self.refresh()
        return self._marker_in(self.handle.operations().current(), job)

    def marked_jobs(self) -> list[str]:
        keys = (key for key in self.properties() if key.startswith(MARKER_PREFIX))
        return sorted(key.removeprefix(MARKER_PREFIX) for key in keys)

    def unmarking(self, jobs: Sequence[str]) -> str:
        keys = ", ".join(repr(MARKER_PREFIX + job) for job in jobs)
        return f"ALTER TABLE {self.name} UNSET TBLPROPERTIES ({keys})"

    def last_surviving_batch(self, job: str) -> int | None:
        return history.last_surviving_batch(self.handle.operations().current(), job)

    def stage_through_spark(self, rows: DataFrame, shape: Shape, job: str, batch: int) -> Staged:
        staged = self._new_branch(shape)
        summary = {f"snapshot-property.{k}": v for k, v in _rows_of(job, batch).items()}
        with translated(f"write to {self.name}"):
            if len(rows.columns) < len(shape.schema.fields):
                rows = rows.to(to_spark(shape.schema))
            rows.sparkSession.catalog.refreshTable(self.sql_name)
            rows.writeTo(self._name_of(staged)).options(**summary).append()
        return staged

    def stage_merge(self, merge: Merge, shape: Shape, job: str, batch: int) -> StagedBranch:
        if taken := [field.name for field in shape.schema.fields if is_reserved(field, "iceberg")]:
            raise IcefeedError(
                f"Cannot change rows of {self.name}: Spark would take its column {taken[0]!r} for "
                "Iceberg's own of that name. Rename it with ALTER TABLE."
            )
        staged = self._new_branch(shape)
        prefix = "spark.sql.iceberg.snapshot-property"
        summary = {f"{prefix}.{k}": v for k, v in _rows_of(job, batch).items()}
        with translated(f"merge into {self.name}"), self._sql().setting(summary):
            merge(self._name_of(staged))
        return replace(staged, merge=merge)

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        for _ in contest(self):
            self.refresh()
            with translated(f"commit batch {marker.batch} to {self.name}"):
                transaction = self.handle.newTransaction()
                metadata = transaction.startMetadata()
                found = self._marker_in(metadata, job)
                if found.batch >= marker.batch or only_after not in (None, found.batch):
                    return (found.batch, found.attempt) == (marker.batch, marker.attempt)
                if staged:
                    staged.shape.check_fresh(metadata.currentSchemaId(), metadata.defaultSpecId())
                if isinstance(staged, StagedBranch) and self._redone(staged, metadata, job, marker):
                    continue
                self._add(transaction, staged, job, marker, found)
                try:
                    self._swap(marker, transaction)
                except JAVA_ERRORS as error:
                    if "CommitFailedException" not in JavaFailure(error).classes:
                        if self.marker(job).batch < marker.batch:
                            raise
                        log.warning(
                            "%s: no clear reply to a commit: %s.", self.name, JavaFailure(error)
                        )
                else:
                    break
        return True

    def discard(self, staged: Staged) -> None:
        if isinstance(staged, StagedFiles):
            self.delete_files(staged.files)
        elif isinstance(staged, StagedBranch):
            with tidying(self):
                self.handle.manageSnapshots().removeBranch(staged.branch).commit()

    def delete_files(self, uncommitted: list[DataFile]) -> None:
        with tidying(self):
            for file in uncommitted:
                self.handle.io().deleteFile(file["file-path"])

    def set_properties(self, properties: Mapping[str, str]) -> None:
        with translated(f"set properties of {self.name}"):
            update = self.handle.updateProperties()
            for key, value in properties.items():
                update.set(key, value)
            update.commit()

    def limits(self) -> list[Limit]:
        properties, shape = self.properties(), self.shape()
        if [
            properties.get(f"write.object-storage.{k}") for k in ("enabled", "partitioned-paths")
        ] == ["true", "false"]:
            return []
        paths = {path[-1].id: path for path in walk(shape.schema)}
        limits = []
        for field in (f for f in shape.partitions if f.transform in ("identity", "truncate")):
            path = paths[field.source_id]
            if path[-1].type in (STRING, BINARY):
                names = [step.name for step in path]
                value = f"left({quoted(*names)}, {field.width})" if field.width else quoted(*names)
                text = value if path[-1].type == STRING else f"base64({value})"
                length = f"length(url_encode({text}))"
                limits.append(folder_limit(field.name, length, ".".join(names), self.folders()[0]))
        return limits

    def warning_for(self, schema: Struct) -> None:
        """Every reader of Iceberg follows its schema."""

    def grow_to(self, schema: Struct) -> None:
        with translated(f"change the schema of {self.name}"):
            wanted = iceberg("SchemaParser").fromJson(json.dumps(schema_to_json(schema)))
            self.handle.updateSchema().unionByNameWith(wanted).commit()

    def _new_branch(self, shape: Shape) -> StagedBranch:
        """Spark's writer cannot check a marker, so it writes to a branch of its own."""
        branch = f"icefeed_{uuid.uuid4().hex}"
        self.refresh()
        with translated(f"write to {self.name}"):
            head = self.handle.currentSnapshot()
            base = None if head is None else int(head.snapshotId())
            # A branch is as old as its snapshot, and must not expire before it is written to.
            idle_millis = 0 if head is None else int(time.time() * 1000) - head.timestampMillis()
            life_millis = max(idle_millis, 0) + ORPHAN_AGE_SECONDS * 1000
            cut = (branch,) if base is None else (branch, base)
            snapshots = self.handle.manageSnapshots().createBranch(*cut)
            snapshots.setMaxRefAgeMs(branch, life_millis).commit()
        return StagedBranch(shape, branch, base)

    def _name_of(self, staged: StagedBranch) -> str:
        return f"{self.sql_name}.branch_{staged.branch}"

    def _redone(self, staged: StagedBranch, metadata: Any, job: str, marker: Marker) -> bool:
        """Whether another writer got in, so that the merge had to be run again."""
        if metadata.ref(staged.branch) is None:
            raise StaleStaging("its scratch branch was removed")
        if staged.merge is None or _snapshot_id(metadata) == staged.main_snapshot_id:
            return False
        log.info("%s changed meanwhile, so batch %d is merged again.", self.name, marker.batch)
        try:
            again = self.stage_merge(staged.merge, staged.shape, job, marker.batch)
        except PassingFault as fault:  # It may have cost the rows that Spark held.
            raise StaleStaging(f"of this: {str(fault).rstrip('.')}") from fault
        self.discard(staged)
        staged.branch, staged.main_snapshot_id = again.branch, again.main_snapshot_id
        return True

    def _marker_in(self, metadata: Any, job: str) -> Marker:
        marker = decode_marker(metadata.property(MARKER_PREFIX + job, None), self.name)
        if not self.accepts_rollback and history.was_rolled_back(metadata, marker):
            catalog, *rest = self._parts
            undo = f"set_current_snapshot('{'.'.join(rest)}', {marker.snapshot_id})"
            raise RolledBack(self, marker.batch, f"CALL {catalog}.system.{undo}")
        return marker

    def _add(
        self, transaction: Any, staged: Staged | None, job: str, marker: Marker, found: Marker
    ) -> None:
        """Every marker comes with a snapshot: a REST catalog compares heads, not properties."""
        if isinstance(staged, StagedBranch):
            _publish_branch(transaction, staged)
        # The verdict is in this snapshot's summary, for queries; a branch's own never has one.
        summary = {"job": job, "batch": str(marker.batch), "void": str(marker.void).lower()}
        _append(transaction, staged.files if isinstance(staged, StagedFiles) else [], summary)
        snapshot = transaction.currentMetadata().currentSnapshot()
        place = (snapshot.snapshotId(), snapshot.sequenceNumber())
        if marker.void and history.was_rolled_back(transaction.startMetadata(), found):
            place = (found.snapshot_id, found.sequence_number)  # A void must not cover it up.
        marker = replace(marker, snapshot_id=place[0], sequence_number=place[1])
        transaction.updateProperties().set(MARKER_PREFIX + job, marker.encode()).commit()

    def _swap(self, _marker: Marker, transaction: Any) -> None:
        # Not commitTransaction(), which on a conflict would reapply the change without our check.
        self.handle.operations().commit(transaction.startMetadata(), transaction.currentMetadata())


def _rows_of(job: str, batch: int) -> dict[str, str]:
    return {history.ROWS_OF_JOB: job, history.ROWS_OF_BATCH: str(batch)}


def _snapshot_id(metadata: Any) -> int | None:
    snapshot = metadata.currentSnapshot()
    return None if snapshot is None else int(snapshot.snapshotId())


def _append(transaction: Any, files: list[DataFile], summary: dict[str, str]) -> None:
    append = transaction.newAppend()
    specs = transaction.startMetadata().specsById()
    mapper, parser = iceberg("util.JsonUtil").mapper(), iceberg("ContentFileParser")
    for file in files:
        append.appendFile(parser.fromJson(mapper.readTree(json.dumps(file)), specs))
    for key, value in summary.items():
        append.set(history.SUMMARY_PREFIX + key, value)
    append.commit()


def _publish_branch(transaction: Any, staged: StagedBranch) -> None:
    metadata = transaction.startMetadata()
    snapshots = transaction.manageSnapshots()
    if _snapshot_id(metadata) == staged.main_snapshot_id:
        snapshots.fastForwardBranch("main", staged.branch)
    else:  # Moving `main` to the branch would drop another's commit, or undo a rollback.
        snapshots.cherrypick(metadata.ref(staged.branch).snapshotId())
    snapshots.removeBranch(staged.branch).commit()
