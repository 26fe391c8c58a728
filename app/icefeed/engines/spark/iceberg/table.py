"""An Iceberg table through Iceberg's Java library."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
from pyiceberg.partitioning import PartitionSpec
from pyspark.sql import DataFrame, SparkSession

from icefeed.engines.spark.iceberg.direct import DirectAccess
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, as_dict, copied, iceberg, translated
from icefeed.engines.spark.sql.session import SqlSession, quoted
from icefeed.engines.spark.table import Limit, Merge, SparkTable, folder_limit
from icefeed.engines.spark.types import to_spark
from icefeed.errors import IcefeedError, TransientError
from icefeed.logs import log
from icefeed.schema.reserved import is_reserved
from icefeed.schema.types import BINARY, STRING, Field, Struct, walk
from icefeed.staging.layout import TableLayout
from icefeed.staging.parquet import DataFile
from icefeed.storage.files import canonical
from icefeed.tables.iceberg import history, reading, schemas
from icefeed.tables.iceberg.history import Snapshot
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict, IcebergTable, Marking, written
from icefeed.tables.staged import ORPHAN_AGE_SECONDS, Staged, StagedFiles, StaleStaging, TableInfo
from icefeed.tables.table import TableReplaced, Where, tidying

# They are read one after another, so beyond this Spark is faster.
_MOST_FILES_TO_READ = 500


@dataclass
class StagedBranch(Staged):
    """What Spark wrote."""

    branch: str
    main_snapshot_id: int | None
    """Where `main` stood when the branch was cut."""
    again: Callable[[], "StagedBranch"] | None = None
    """Set if the branch holds a merge's result, which is right only while `main` stands there."""


class JavaTable(IcebergTable, SparkTable):
    """Python reads and writes its files where `direct` allows, and Spark elsewhere."""

    def __init__(
        self,
        spark: SparkSession,
        sql: Callable[[], SqlSession],
        parts: tuple[str, ...],
        handle: Any,
        reload: Callable[[], Any],
        direct: DirectAccess,
    ) -> None:
        self._take(handle)
        super().__init__(parts, str(self._metadata.uuid()))
        self.sql_name = quoted(*parts)
        self._spark = spark
        self._sql = sql
        self._reload = reload
        self._direct = direct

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
            self._take(current)

    def properties(self) -> dict[str, str]:
        return as_dict(self._metadata.properties())

    def location(self) -> str:
        return str(self._metadata.location())

    def info(self) -> TableInfo:
        metadata = self._metadata
        spec = PartitionSpec.model_validate_json(
            iceberg("PartitionSpecParser").toJson(metadata.spec())
        )
        return TableInfo(
            schemas.from_json(iceberg("SchemaParser").toJson(metadata.schema())),
            schemas.from_spec(spec),
            metadata.currentSchemaId(),
            metadata.defaultSpecId(),
        )

    def snapshot(self, snapshot_id: int | None) -> Snapshot | None:
        metadata = self._metadata
        found = (
            metadata.currentSnapshot() if snapshot_id is None else metadata.snapshot(snapshot_id)
        )
        if found is None:
            return None
        said = json.loads(iceberg("SnapshotParser").toJson(found))
        place = said.get("parent-snapshot-id"), said.get("sequence-number", 0)
        return Snapshot(said["snapshot-id"], *place, said.get("summary", {}))

    def rows(self, as_refreshed: bool = False) -> DataFrame:
        self._spark.catalog.refreshTable(self.sql_name)
        if as_refreshed and (head := self.snapshot(None)):
            return self._spark.read.option("versionAsOf", head.id).table(self.sql_name)
        rows = self._spark.table(self.sql_name)
        return rows.limit(0) if as_refreshed else rows

    def scan(self, columns: Sequence[Field], where: Where) -> Iterator[pa.Table]:
        self.refresh()
        files = self._plain_files(where)
        if files is None or (files and not self._direct.can_read(self, files[0].url)):
            return super().scan(columns, where)
        return reading.scan(
            files, partial(self._direct.store, self), self.info().schema, columns, where
        )

    def layout(self, info: TableInfo) -> TableLayout | None:
        return self._direct.layout(self, info)

    def stage(self, rows: pa.RecordBatch, info: TableInfo, job: str, batch: int) -> Staged:
        if layout := self._direct.layout(self, info, on_driver=True):
            return written(rows, info, layout)
        return super().stage(rows, info, job, batch)

    def stage_through_spark(self, rows: DataFrame, info: TableInfo, job: str, batch: int) -> Staged:
        staged = self._new_branch(info)
        summary = {f"snapshot-property.{k}": v for k, v in _rows_of(job, batch).items()}
        with translated(f"write to {self.name}"):
            if len(rows.columns) < len(info.schema.fields):
                rows = rows.to(to_spark(info.schema))
            rows.sparkSession.catalog.refreshTable(self.sql_name)
            rows.writeTo(self._name_of(staged)).options(**summary).append()
        return staged

    def stage_merge(self, merge: Merge, info: TableInfo, job: str, batch: int) -> StagedBranch:
        if taken := [field.name for field in info.schema.fields if is_reserved(field, "iceberg")]:
            raise IcefeedError(
                f"Cannot change rows of {self.name}: Spark would take its column {taken[0]!r} for "
                "Iceberg's own of that name. Rename it with ALTER TABLE."
            )
        staged = self._new_branch(info)
        prefix = "spark.sql.iceberg.snapshot-property"
        summary = {f"{prefix}.{k}": v for k, v in _rows_of(job, batch).items()}
        with translated(f"merge into {self.name}"), self._sql().setting(summary):
            merge(self._name_of(staged))
        return replace(staged, again=partial(self.stage_merge, merge, info, job, batch))

    def discard(self, staged: Staged) -> None:
        with tidying(), translated(f"remove what was staged for {self.name}"):
            if isinstance(staged, StagedBranch):
                self.handle.manageSnapshots().removeBranch(staged.branch).commit()
            for file in staged.files if isinstance(staged, StagedFiles) else ():
                self.handle.io().deleteFile(file.url)

    def set_properties(self, properties: Mapping[str, str]) -> None:
        with translated(f"set properties of {self.name}"):
            update = self.handle.updateProperties()
            for key, value in properties.items():
                update.set(key, value)
            update.commit()
        self._take(self.handle)

    def limits(self) -> list[Limit]:
        properties, info = self.properties(), self.info()
        if [
            properties.get(f"write.object-storage.{k}") for k in ("enabled", "partitioned-paths")
        ] == ["true", "false"]:
            return []
        paths = {path[-1].id: path for path in walk(info.schema)}
        limits = []
        for field in (f for f in info.partitions if f.transform in ("identity", "truncate")):
            path = paths[field.source_id]
            if path[-1].type in (STRING, BINARY):
                names = [step.name for step in path]
                value = f"left({quoted(*names)}, {field.width})" if field.width else quoted(*names)
                text = value if path[-1].type == STRING else f"base64({value})"
                length = f"length(url_encode({text}))"
                limits.append(folder_limit(field.name, length, ".".join(names), self.folders()[0]))
        return limits

    def evolve(self, schema: Struct) -> None:
        with translated(f"change the schema of {self.name}"):
            wanted = iceberg("SchemaParser").fromJson(schemas.to_json(schema))
            self.handle.updateSchema().unionByNameWith(wanted).commit()
        self._take(self.handle)

    def _take(self, handle: Any) -> None:
        """Spark may refresh the handle at any time, so what was checked is held apart."""
        self.handle, self._metadata = handle, handle.operations().current()

    def _plain_files(self, where: Where) -> list[TableFile] | None:
        """Those that may hold such rows. None unless they alone tell what the table holds."""
        with translated(f"read {self.name}"):
            scan, expressions = self.handle.newScan(), iceberg("expressions.Expressions")
            for name, values in where.items():
                if all(isinstance(value, int) for value in islice(values, 1)):
                    ends = (values[0], values[-1]) if isinstance(values, range) else values
                    scan = scan.filter(expressions.greaterThanOrEqual(name, min(ends)))
                    scan = scan.filter(expressions.lessThanOrEqual(name, max(ends)))
            tasks = copied(scan.planFiles())
            if len(tasks) > _MOST_FILES_TO_READ or not all(t.deletes().isEmpty() for t in tasks):
                return None
            files = [TableFile(canonical(t.file().location()), t.length()) for t in tasks]
        return files if all(file.url.endswith(".parquet") for file in files) else None

    def _new_branch(self, info: TableInfo) -> StagedBranch:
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
        return StagedBranch(info, branch, base)

    def _name_of(self, staged: StagedBranch) -> str:
        return f"{self.sql_name}.branch_{staged.branch}"

    def _prepare(
        self, staged: Staged | None, summary: Mapping[str, str], marking: Marking
    ) -> Callable[[], None]:
        with translated(f"commit to {self.name}"):
            transaction = self.handle.newTransaction()  # It refreshes.
            if (
                transaction.startMetadata().metadataFileLocation()
                != self._metadata.metadataFileLocation()
            ):
                raise Conflict
            if isinstance(staged, StagedBranch):
                self._check_branch(staged)
                _publish_branch(transaction, staged)
            # The verdict is in this snapshot's summary, for queries; a branch's own never has one.
            _append(transaction, staged.files if isinstance(staged, StagedFiles) else [], summary)
            snapshot, update = (
                transaction.currentMetadata().currentSnapshot(),
                transaction.updateProperties(),
            )
            for key, value in marking(snapshot.snapshotId(), snapshot.sequenceNumber()).items():
                update.set(key, value)
            update.commit()
        return partial(self._swap, transaction)

    def _swap(self, transaction: Any) -> None:
        """Not commitTransaction(), which on a conflict would reapply the change unchecked."""
        with translated(f"commit to {self.name}"):
            try:
                self.handle.operations().commit(
                    transaction.startMetadata(), transaction.currentMetadata()
                )
            except JAVA_ERRORS as error:
                if "CommitFailedException" in JavaFailure(error).classes:
                    raise Conflict from error
                raise
            self._take(self.handle)

    def _check_branch(self, staged: StagedBranch) -> None:
        """If another writer got in, a merge is run again."""
        if self._metadata.ref(staged.branch) is None:
            raise StaleStaging("its scratch branch was removed")
        if staged.again and _snapshot_id(self._metadata) != staged.main_snapshot_id:
            log.info("%s changed meanwhile, so the batch is merged again.", self.name)
            try:
                again = staged.again()
            except TransientError as fault:  # It may have cost the rows that Spark held.
                raise StaleStaging(f"of this: {str(fault).rstrip('.')}") from fault
            self.discard(staged)
            staged.branch, staged.main_snapshot_id = again.branch, again.main_snapshot_id
            raise Conflict


def _rows_of(job: str, batch: int) -> dict[str, str]:
    return {history.ROWS_OF_JOB: job, history.ROWS_OF_BATCH: str(batch)}


def _snapshot_id(metadata: Any) -> int | None:
    snapshot = metadata.currentSnapshot()
    return None if snapshot is None else int(snapshot.snapshotId())


def _append(transaction: Any, files: list[DataFile], summary: Mapping[str, str]) -> None:
    append = transaction.newAppend()
    specs = transaction.startMetadata().specsById()
    mapper, parser = iceberg("util.JsonUtil").mapper(), iceberg("ContentFileParser")
    for file in files:
        append.appendFile(parser.fromJson(mapper.readTree(_as_json(file)), specs))
    for key, value in summary.items():
        append.set(key, value)
    append.commit()


def _publish_branch(transaction: Any, staged: StagedBranch) -> None:
    metadata = transaction.startMetadata()
    snapshots = transaction.manageSnapshots()
    if _snapshot_id(metadata) == staged.main_snapshot_id:
        snapshots.fastForwardBranch("main", staged.branch)
    else:  # Moving `main` to the branch would drop another's commit, or undo a rollback.
        snapshots.cherrypick(metadata.ref(staged.branch).snapshotId())
    snapshots.removeBranch(staged.branch).commit()


def _as_json(file: DataFile) -> str:
    """As Iceberg's ContentFileParser reads it."""
    statistics = {
        name: {
            "keys": list(by_id),
            "values": [v.hex().upper() if isinstance(v, bytes) else v for v in by_id.values()],
        }
        for name, by_id in file.statistics.items()
    }
    described = {
        "content": "data",
        "file-path": file.url,
        "file-format": "parquet",
        "spec-id": file.spec_id,
        "partition": file.partition.values,
        "file-size-in-bytes": file.size,
        "record-count": file.rows,
        "split-offsets": file.split_offsets,
        "sort-order-id": 0,
    }
    return json.dumps(described | statistics)
