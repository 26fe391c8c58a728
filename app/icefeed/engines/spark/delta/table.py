"""A Delta table whose commits carry a job's marker, as transaction ids."""

import json
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from icefeed import hooks
from icefeed.engines.spark.delta.altering import alterations, needed_features, physical_paths
from icefeed.engines.spark.delta.history import VOID_PREFIX, DeltaHistory
from icefeed.engines.spark.delta.limits import table_limits
from icefeed.engines.spark.delta.one_writer import Guard
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    from_seq,
    java,
    scala_none,
    to_seq,
    translated,
)
from icefeed.engines.spark.sql.session import ZONE_KEY, SqlSession, parenthesized, string_literal
from icefeed.engines.spark.table import Limit, Merge, SparkTable
from icefeed.engines.spark.types import UnknownType, from_spark, type_sql
from icefeed.engines.spark.versions import DELTA_WIDENS, to_arrow
from icefeed.errors import ConfigError, IcefeedError, TransientError
from icefeed.logs import log
from icefeed.schema.growth import differences, grown
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Field, Scalar, Struct
from icefeed.tables.commits import Commit
from icefeed.tables.marker import CREATED_KEY, MARKER_PREFIX, Marker
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.staged import Staged, StaleStaging, TableInfo, not_optional
from icefeed.tables.table import RolledBack, TableReplaced, contest, tidying

_ATTEMPT_PREFIX = "icefeed.attempt."
_ATTEMPT_DIGITS = 15  # As many as a transaction's version can hold.
_EXPIRY_KEY = "delta.setTransactionRetentionDuration"
_CONFLICT = "DeltaConcurrentModificationException"


def delta(name: str) -> Any:
    return java(f"org.apache.spark.sql.delta.{name}")


def to_python(scala_value: Any) -> Any:
    return json.loads(delta("util.JsonUtils").mapper().writeValueAsString(scala_value))


@dataclass
class StagedActions(Staged):
    """What Spark wrote, and the open transaction that it belongs to."""

    transaction: Any
    actions: Any


@dataclass
class StagedMerge(Staged):
    """Delta's MERGE commits by itself, so it is only run when the batch is due."""

    merge: Merge


class DeltaTable(SparkTable):
    """All its rows pass through Spark."""

    widens = DELTA_WIDENS

    def __init__(
        self,
        spark: SparkSession,
        sql: Callable[[], SqlSession],
        name: str,
        sql_name: str,
        handle: Any,
        reload: Callable[[], Any],
        guard: Guard | None,
    ) -> None:
        """`handle` is a DeltaTableV2."""
        self.name = name
        self._sql_name = sql_name
        self.accepts_rollback = False
        self._spark = spark
        self._sql = sql
        self._reload = reload
        self._entry = handle.catalogTable()
        self._log = handle.deltaLog()
        self._history = DeltaHistory(self._log, self._version_at)
        self._take(handle.update())
        self.uuid = str(self.metadata["id"])
        self._guard = guard

    @property
    def sql_name(self) -> str:
        return self._sql_name

    def refresh(self) -> None:
        with translated(f"read {self.name}"):
            # A metastore can drop a table and leave its log.
            is_gone = self._entry.isDefined() and self._reload() is None
            snapshot = self._log.unsafeVolatileSnapshot()
            if not (self._shows_each_commit() and self._history.ends_with(snapshot)):
                snapshot = self._log.update(False, scala_none(), self._entry)
            if not is_gone and not snapshot.equals(self.snapshot):
                self._take(snapshot)
        if is_gone or self._version < 0 or self.metadata["id"] != self.uuid:
            raise TableReplaced(f"{self.name} was dropped while the job ran.")

    def properties(self) -> dict[str, str]:
        """With the protocol's features, as Spark shows them."""
        features = to_python(self.snapshot.protocol()).get("writerFeatures") or ()
        supported = {f"delta.feature.{feature}": "supported" for feature in features}
        return supported | dict(self.metadata["configuration"])

    def info(self) -> TableInfo:
        fields, foreign = [], {}
        columns = StructType.fromJson(json.loads(self.metadata["schemaString"]))
        for column in columns:
            default = column.metadata.get("CURRENT_DEFAULT")
            try:
                (field,) = from_spark(StructType([column]), True).fields
            except UnknownType as error:
                foreign[column.name] = column.dataType.simpleString()
                if default or not column.nullable:
                    raise not_optional(column.name, foreign[column.name]) from error
            else:
                fields.append(replace(field, default=default and self._computed(default, field)))
        schema = with_ids(_with_required_parents(Struct(tuple(fields))))
        partitions = [Partition(column) for column in self.metadata["partitionColumns"]]
        return TableInfo(
            schema,
            tuple(partition_fields(partitions, schema)),
            *self._ids(),
            foreign,
            physical_names=dict(physical_paths(columns)),
        )

    def folders(self) -> list[str]:
        return [str(self._log.dataPath().toString())]

    def metadata_url(self) -> str:
        return str(self._log.logPath().toString())

    def oldest_version_millis(self) -> int:
        """The log may outlast the data files of its versions."""
        with translated(f"read {self.name}"):
            return max(self._history.first_millis(), int(self.snapshot.minFileRetentionTimestamp()))

    def commits(self) -> Iterator[Commit]:
        with translated(f"read {self.name}"):
            yield from self._history.commits(self._version)

    def stage_old_definition(self, job: str, surviving: int, batch: int) -> None:
        """RESTORE has brought it back."""

    def has_rows(self) -> bool:
        return self.file_count() > 0

    def file_count(self) -> int:
        with translated(f"read {self.name}"):
            summary = self.snapshot.checksumOpt()
            return int(
                summary.get().numFiles() if summary.isDefined() else self.snapshot.numOfFiles()
            )

    def rows(self, as_refreshed: bool = False) -> DataFrame:
        reader = self._spark.read
        return (reader.option("versionAsOf", self._version) if as_refreshed else reader).table(
            self.sql_name
        )

    def layout(self, info: TableInfo) -> None:
        return None

    def marker(self, job: str) -> Marker:
        if self._guard:  # Every commit, and every step of upkeep, begins here.
            self._guard.check()
        self.refresh()
        if _EXPIRY_KEY in self.metadata["configuration"]:
            raise IcefeedError(
                f"{self.name} sets {_EXPIRY_KEY}, which would erase the record of what was "
                f"loaded. Run: ALTER TABLE {self.name} UNSET TBLPROPERTIES ('{_EXPIRY_KEY}')."
            )
        with translated(f"read {self.name}"):
            found = self._transactions()
            batch = found.get(MARKER_PREFIX + job, 0)
            rollback = batch and self._history.rollback(job, self._version)
        if rollback and not self.accepts_rollback:
            undo = f"RESTORE TABLE {self.name} TO VERSION AS OF {rollback.version_before}"
            raise RolledBack(self, rollback.batch, undo)
        attempt = f"{found.get(_ATTEMPT_PREFIX + job, 0):0{_ATTEMPT_DIGITS}x}"
        return Marker(batch, found.get(VOID_PREFIX + job) == batch, attempt)

    def marked_jobs(self) -> list[str]:
        with translated(f"read {self.name}"):
            ids = (id_ for id_ in self._transactions() if id_.startswith(MARKER_PREFIX))
            return sorted(id_.removeprefix(MARKER_PREFIX) for id_ in ids)

    def unmarking(self, jobs: Sequence[str]) -> None:
        """Delta has no statement that removes a transaction id."""

    def last_surviving_batch(self, job: str) -> int | None:
        with translated(f"read {self.name}"):
            return self._history.last_surviving_batch(job, self._version)

    def stage_through_spark(self, rows: DataFrame, info: TableInfo) -> Staged:
        with translated(f"write to {self.name}"):
            transaction, sql = self.begin(self.snapshot), self._sql()
            with sql.setting(self.zone_for_writing()):
                own = sql.frame(rows._jdf.queryExecution().analyzed())
                return StagedActions(info, transaction, transaction.writeFiles(own._jdf))

    def begin(self, snapshot: Any) -> Any:
        """Starts a transaction at a snapshot that was checked. Delta examines each later commit."""
        return self._log.startTransaction(self._entry, java("scala.Option").apply(snapshot))

    def zone_for_writing(self) -> dict[str, str]:
        """Spark spells a partition's time in the session's zone, where an hour may occur twice."""
        fields = json.loads(self.metadata["schemaString"])["fields"]
        times = {field["name"] for field in fields if field["type"] == "timestamp"}
        return {ZONE_KEY: "UTC"} if times.intersection(self.metadata["partitionColumns"]) else {}

    def stage_merge(self, merge: Merge, info: TableInfo) -> Staged:
        return StagedMerge(info, merge)

    def commit(
        self, job: str, marker: Marker, staged: Staged | None, only_after: int | None = None
    ) -> bool:
        failure: JavaFailure | None = None
        for _ in contest(self):
            found = self.marker(job)
            if found.batch >= marker.batch or only_after not in (None, found.batch):
                break
            if failure and isinstance(staged, StagedActions):
                raise StaleStaging("the table's properties or markers changed meanwhile")
            if staged:
                staged.info.check_fresh(*self._ids())
            try:
                failure = self._try(job, marker, staged)
            except TransientError as fault:
                if not isinstance(staged, StagedMerge):
                    raise
                # It may have cost the rows that Spark held. If it landed, the void is refused.
                raise StaleStaging(f"of this: {str(fault).rstrip('.')}") from fault
            if failure is None and not isinstance(staged, StagedMerge):
                return True
        # Delta skips a repeated MERGE in silence, but only a batch's own driver ever runs one.
        is_own = isinstance(staged, StagedMerge) or marker.attempt.startswith(found.attempt)
        return (found.batch, found.void) == (marker.batch, marker.void) and is_own

    def discard(self, staged: Staged) -> None:
        if isinstance(staged, StagedActions):
            with tidying(), translated(f"remove what was staged for {self.name}"):
                system = self._log.dataPath().getFileSystem(self._log.newDeltaHadoopConf())
                for index in range(staged.actions.size()):
                    system.delete(staged.actions.apply(index).absolutePath(self._log), False)

    def try_writing(self) -> None:
        folder, name = HadoopFolder(self._spark, self.folders()[0]), f"_{uuid.uuid4()}.probe"
        folder.touch(name)
        folder.delete(name)

    def set_properties(self, properties: Mapping[str, str]) -> None:
        if self._guard:
            self._guard.check()
        pairs = ", ".join(
            f"{string_literal(key)} = {string_literal(value)}" for key, value in properties.items()
        )
        with translated(f"set properties of {self.name}"):
            self._sql().run_own(f"ALTER TABLE {self.sql_name} SET TBLPROPERTIES ({pairs})")
        self.refresh()

    def limits(self) -> list[Limit]:
        return list(table_limits(self.metadata, self.folders()[0]))

    def warning_for(self, schema: Struct) -> str | None:
        missing = self._missing_features(schema)
        return self._cost_of(missing) if missing else None

    def enable_features_for(self, schema: Struct) -> bool:
        """Turns on what a schema needs that replaces the table's along with its rows.

        Returns whether there was anything. Such a schema widens no column.
        """
        missing = self._missing_features(schema)
        missing.pop("delta.enableTypeWidening", None)
        self._enable(missing)
        return bool(missing)

    def evolve(self, schema: Struct) -> None:
        old = self.info().schema
        for change in (c for c in differences(old, schema) if c.old and not self.widens):
            raise ConfigError(
                f"Delta 3 cannot widen {'.'.join(change.path)!r} of {self.name} to {change.new}. "
                f"Keep it {change.old}, or run `icefeed rebuild`."
            )
        self._enable(self._missing_features(schema))
        try:
            with translated(f"change the schema of {self.name}"):
                for alteration in alterations(old, schema):
                    self._sql().run_own(f"ALTER TABLE {self.sql_name} {alteration}")
        except IcefeedError as error:
            self.refresh()
            if grown(now := self.info().schema, schema) == now:
                return  # Another writer made the same change.
            raise error if now == old else TransientError(str(error)) from error.__cause__
        self.refresh()

    def _computed(self, default: str, field: Field) -> Any:
        if not isinstance(field.type, Scalar):
            raise not_optional(field.name, str(field.type))
        with translated(f"compute the default of {field.name}"):
            value = self.sql.run_own(
                f"SELECT CAST({parenthesized(default)} AS {type_sql(field.type)})"
            )
            return to_arrow(value)[0][0].as_py()

    def _missing_features(self, schema: Struct) -> dict[str, str]:
        present, features = self.properties(), needed_features(self.info().schema, schema)
        return {
            key: value for key, value in features.items() if present.get(key) not in (value, "id")
        }

    def _cost_of(self, features: Mapping[str, str]) -> str:
        return (
            f"that sets {', '.join(features)} on {self.name}, which shuts out readers that lack "
            "the feature, as the deltalake package lacks type widening"
        )

    def _enable(self, missing: Mapping[str, str]) -> None:
        if missing and CREATED_KEY not in self.properties():
            pairs = ", ".join(f'"{key}" = {value}' for key, value in missing.items())
            raise ConfigError(
                f"The schema of {self.name} must change in a way that older readers of Delta may "
                f"not follow. To allow that, add to destination.properties: {pairs}."
            )
        if missing:
            log.warning("The schema is about to change, and %s.", self._cost_of(missing))
            self.set_properties(missing)

    def _try(self, job: str, marker: Marker, staged: Staged | None) -> JavaFailure | None:
        """Returns why it did not land, if another writer won or the reply is unclear."""
        with translated(f"commit batch {marker.batch} to {self.name}"):
            write: Callable[[], None]
            if isinstance(staged, StagedMerge):
                write = partial(self._merge, job, marker, staged)
            else:
                write = self._prepared(job, marker, staged)
            try:
                with hooks.around("commit", self.name, marker):
                    write()
            except JAVA_ERRORS as error:
                failure = JavaFailure(error)
                if _CONFLICT not in failure.classes:
                    if self.marker(job).batch < marker.batch:
                        if staged:
                            staged.info.check_fresh(*self._ids())
                        raise
                    log.warning("%s: no clear reply to a commit: %s.", self.name, failure)
                return failure
        return None

    def _merge(self, job: str, marker: Marker, staged: StagedMerge) -> None:
        prefix = "spark.databricks.delta.write"
        ids = {f"{prefix}.txnAppId": MARKER_PREFIX + job, f"{prefix}.txnVersion": str(marker.batch)}
        with (
            self.sql.setting(ids | self.zone_for_writing()),
            staged.merge(self.sql_name) as statement,
        ):
            self.sql(statement)

    def _prepared(self, job: str, marker: Marker, staged: Staged | None) -> Callable[[], None]:
        if isinstance(staged, StagedActions):
            transaction, actions = staged.transaction, staged.actions
        else:
            transaction, actions = self.begin(self.snapshot), to_seq([])
        # Delta then refuses the commit if this id was set since the transaction's snapshot.
        # txnVersion() would note that too, but replays the log in a Spark job.
        getattr(transaction.readTxn(), "$plus$eq")(MARKER_PREFIX + job)
        versions = {
            MARKER_PREFIX: marker.batch,
            _ATTEMPT_PREFIX: int(marker.attempt[:_ATTEMPT_DIGITS], 16),
        } | ({VOID_PREFIX: marker.batch} if marker.void else {})
        for prefix, version in versions.items():
            transaction.updateSetTransaction(prefix + job, version, scala_none())
        mode = java("org.apache.spark.sql.streaming.OutputMode").Append()
        if staged and staged.replaces_all:  # Having read them, it conflicts with any other write.
            stored = from_seq(transaction.filterFiles())
            actions = to_seq([*from_seq(actions), *(file.remove() for file in stored)])
            mode = java("org.apache.spark.sql.streaming.OutputMode").Complete()
        operation = delta("DeltaOperations$StreamingUpdate")(mode, job, marker.batch, scala_none())
        return partial(transaction.commit, actions, operation)

    def _shows_each_commit(self) -> bool:
        """As a file, at once. On S3, DynamoDB may have it first, and so may a catalog that
        coordinates commits, which needs times in them."""
        has_times = self.metadata["configuration"].get("delta.enableInCommitTimestamps")
        return not (has_times == "true" or self.folders()[0].startswith("s3"))

    def _take(self, snapshot: Any) -> None:
        self.snapshot = snapshot
        self._version = int(snapshot.version())
        self.metadata = to_python(snapshot.metadata())

    def _ids(self) -> tuple[int, int]:
        texts = (self.metadata["schemaString"], json.dumps(self.metadata["partitionColumns"]))
        schema_id, spec_id = (zlib.crc32(text.encode()) for text in texts)
        return schema_id, spec_id

    def _transactions(self) -> dict[str, int]:
        summary = self.snapshot.checksumOpt()
        known = summary.get().setTransactions() if summary.isDefined() else summary
        found = known.get() if known.isDefined() else self.snapshot.setTransactions()
        return {entry["appId"]: entry["version"] for entry in to_python(found)}

    def _version_at(self, timestamp: str) -> int:
        query = f"SELECT * FROM {self.sql_name} TIMESTAMP AS OF {string_literal(timestamp)}"
        relation = (
            self._sql().run_own(query)._jdf.queryExecution().analyzed().collectLeaves().head()
        )
        return int(relation.relation().location().getSnapshot().version())


def _with_required_parents(struct: Struct) -> Struct:
    """To Delta, a NOT NULL member is null when its struct is."""
    fields = []
    for field in struct.fields:
        if isinstance(field.type, Struct):
            inner = _with_required_parents(field.type)
            is_required = field.required or any(member.required for member in inner.fields)
            field = replace(field, type=inner, required=is_required)
        fields.append(field)
    return Struct(tuple(fields))
