"""An Iceberg table whose commits carry a job's marker."""

import json
import random
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from icefeed.errors import IcefeedError, PassingFault
from icefeed.logs import log
from icefeed.schema.types import Struct
from icefeed.staging.parquet import DataFile
from icefeed.tables.history import was_rolled_back
from icefeed.tables.jvm import JAVA_ERRORS, JavaFailure, as_dict, iceberg, translated
from icefeed.tables.marker import MARKER_PREFIX, Marker, decode_marker
from icefeed.tables.schemas import schema_from_json, schema_to_json, spec_from_json
from icefeed.tables.staged import Shape, Staged, StagedBranch, StagedFiles, StaleStaging

# An orphan clean-up spares files for a day at the least.
OLDEST_STAGING_SECONDS = 12 * 3600
_BRANCH_LIFE_MILLIS = 24 * 3600 * 1000
_TRIES_IN_A_CONTEST = 20


class TableReplaced(IcefeedError):
    """The table was dropped, and perhaps made again, since it was opened."""


class RolledBack(IcefeedError):
    def __init__(self, table: "IcebergTable", marker: Marker) -> None:
        super().__init__(f"{table.name} was rolled back to before batch {marker.batch}.")
        self.table = table
        self.marker = marker


class IcebergTable:
    def __init__(
        self, spark: SparkSession, parts: tuple[str, ...], handle: Any, reload: Callable[[], Any]
    ) -> None:
        self.name = ".".join(parts)
        self.parts = parts
        self.handle = handle
        self.uuid = str(handle.operations().current().uuid())
        self._spark = spark
        self._reload = reload
        self._sql_name = ".".join(f"`{part}`" for part in parts)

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
        """As of the last refresh, like `shape` and `has_rows`."""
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
        """Where the table keeps its files."""
        location = self.handle.location().rstrip("/")
        properties = self.properties()
        return [properties.get(f"write.{k}.path", f"{location}/{k}") for k in ("data", "metadata")]

    def has_rows(self) -> bool:
        snapshot = self.handle.currentSnapshot()
        return snapshot is not None and as_dict(snapshot.summary()).get("total-records") != "0"

    def marker(self, job: str) -> Marker:
        """Asks the catalog, never a cache. Raises RolledBack if its commit has left `main`."""
        self.refresh()
        return self._marker_in(self.handle.operations().current(), job)

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        """Commit the rows and the marker together, if the table's marker is below this one's
        (and is exactly `only_after`, when given).

        An exception does not prove that the commit failed. Calling again is safe and tells: it
        returns True while the table still holds this attempt's marker.
        """
        for attempt in range(_TRIES_IN_A_CONTEST):
            self.refresh()
            with translated(f"commit batch {marker.batch} to {self.name}"):
                transaction = self.handle.newTransaction()
                found = self._marker_in(transaction.startMetadata(), job)
                if found.batch >= marker.batch or only_after not in (None, found.batch):
                    return (found.batch, found.attempt) == (marker.batch, marker.attempt)
                self._add(transaction, staged, job, marker)
                try:
                    self._swap(transaction)
                except JAVA_ERRORS as error:
                    if "CommitFailedException" not in JavaFailure(error).classes:
                        if self.marker(job).batch < marker.batch:
                            raise
                        log.warning(
                            "%s: no clear reply to a commit: %s.", self.name, JavaFailure(error)
                        )
                else:
                    return True
            time.sleep(random.uniform(0, 0.05 * attempt))
        raise PassingFault(f"Other writers keep changing {self.name}.")

    def stage_through_spark(self, rows: DataFrame, shape: Shape) -> StagedBranch:
        """Spark's writer cannot check a marker, so it writes to a branch of its own."""
        branch = f"icefeed_{uuid.uuid4().hex}"
        self.refresh()
        with translated(f"write to {self.name}"):
            base = _snapshot_id(self.handle.operations().current())
            cut = (branch,) if base is None else (branch, base)
            snapshots = self.handle.manageSnapshots().createBranch(*cut)
            snapshots.setMaxRefAgeMs(branch, _BRANCH_LIFE_MILLIS).commit()
            self._spark.catalog.refreshTable(self._sql_name)
            rows.writeTo(f"{self._sql_name}.branch_{branch}").append()
        return StagedBranch(shape, branch, base)

    def discard(self, staged: Staged) -> None:
        """Only for rows that are known not to be committed, now or later."""
        if isinstance(staged, StagedFiles):
            self.delete_files(staged.files)
            return
        with self._tidying():
            self.handle.manageSnapshots().removeBranch(staged.branch).commit()

    def delete_files(self, uncommitted: list[DataFile]) -> None:
        with self._tidying():
            for file in uncommitted:
                self.handle.io().deleteFile(file["file-path"])

    def set_properties(self, properties: Mapping[str, str]) -> None:
        with translated(f"set properties of {self.name}"):
            update = self.handle.updateProperties()
            for key, value in properties.items():
                update.set(key, value)
            update.commit()

    def grow_to(self, schema: Struct) -> None:
        """Adds and widens fields, by name."""
        with translated(f"change the schema of {self.name}"):
            wanted = iceberg("SchemaParser").fromJson(json.dumps(schema_to_json(schema)))
            self.handle.updateSchema().unionByNameWith(wanted).commit()

    def rows(self) -> DataFrame:
        self._spark.catalog.refreshTable(self._sql_name)
        return self._spark.table(self._sql_name)

    def delete_batch(self, job: str, batch: int) -> None:
        # As hex, the job's name cannot be taken for SQL or for a variable.
        name = f"CAST(X'{job.encode().hex()}' AS STRING)"
        with translated(f"delete batch {batch} from {self.name}"):
            self._spark.catalog.refreshTable(self._sql_name)
            self._spark.sql(
                f"DELETE FROM {self._sql_name} WHERE job = {name} AND batch = {batch:d}"
            )

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        try:
            with translated(f"remove what was staged for {self.name}"):
                yield
        except IcefeedError as error:
            log.warning("%s It is not part of the table, and only takes space.", error)

    def _marker_in(self, metadata: Any, job: str) -> Marker:
        marker = decode_marker(metadata.property(MARKER_PREFIX + job, None), self.name)
        if was_rolled_back(metadata, marker):
            raise RolledBack(self, marker)
        return marker

    def _add(self, transaction: Any, staged: Staged | None, job: str, marker: Marker) -> None:
        """Every marker comes with a snapshot: a REST catalog compares heads, not properties."""
        metadata = transaction.startMetadata()
        if staged:
            _check_fresh(staged, metadata)
        if isinstance(staged, StagedBranch):
            _publish_branch(transaction, staged)
        # The verdict is in this snapshot's summary, for queries; a branch's own never has one.
        summary = {"job": job, "batch": str(marker.batch), "void": str(marker.void).lower()}
        _append(transaction, staged.files if isinstance(staged, StagedFiles) else [], summary)
        snapshot = transaction.currentMetadata().currentSnapshot()
        marker = replace(
            marker, snapshot_id=snapshot.snapshotId(), sequence_number=snapshot.sequenceNumber()
        )
        transaction.updateProperties().set(MARKER_PREFIX + job, marker.encode()).commit()

    def _swap(self, transaction: Any) -> None:
        # Not commitTransaction(), which on a conflict would reapply the change without our check.
        self.handle.operations().commit(transaction.startMetadata(), transaction.currentMetadata())


def _snapshot_id(metadata: Any) -> int | None:
    snapshot = metadata.currentSnapshot()
    return None if snapshot is None else int(snapshot.snapshotId())


def _check_fresh(staged: Staged, metadata: Any) -> None:
    shape = staged.shape
    if (metadata.currentSchemaId(), metadata.defaultSpecId()) != (shape.schema_id, shape.spec_id):
        raise StaleStaging("the table's schema or partitioning changed meanwhile")
    if time.time() - shape.read_at > OLDEST_STAGING_SECONDS:
        raise StaleStaging("its files are over 12 hours old, so a clean-up may have taken them")
    if isinstance(staged, StagedBranch) and metadata.ref(staged.branch) is None:
        raise StaleStaging("its scratch branch was removed")


def _append(transaction: Any, files: list[DataFile], summary: dict[str, str]) -> None:
    append = transaction.newAppend()
    specs = transaction.startMetadata().specsById()
    mapper, parser = iceberg("util.JsonUtil").mapper(), iceberg("ContentFileParser")
    for file in files:
        append.appendFile(parser.fromJson(mapper.readTree(json.dumps(file)), specs))
    for key, value in summary.items():
        append.set(f"icefeed.{key}", value)
    append.commit()


def _publish_branch(transaction: Any, staged: StagedBranch) -> None:
    metadata = transaction.startMetadata()
    snapshots = transaction.manageSnapshots()
    if _snapshot_id(metadata) == staged.main_snapshot_id:
        snapshots.fastForwardBranch("main", staged.branch)
    else:  # Moving `main` to the branch would drop another's commit, or undo a rollback.
        snapshots.cherrypick(metadata.ref(staged.branch).snapshotId())
    snapshots.removeBranch(staged.branch).commit()
