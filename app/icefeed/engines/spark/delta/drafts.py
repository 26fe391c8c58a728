"""A rebuild's draft on Delta: a table of its own next to the original, whose rows are then copied.

Delta's MERGE works only on a table that has a log on storage.
"""

import json
import re
import time
import uuid
from typing import Any

from pyspark.sql import SparkSession

from icefeed.engines.spark.delta.table import DeltaTable, StagedActions, delta
from icefeed.engines.spark.frames import with_missing_columns
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import analyzed_plan, translating_errors
from icefeed.engines.spark.types import to_spark
from icefeed.errors import TransientError
from icefeed.schema.types import Struct
from icefeed.tables.marker import Marker
from icefeed.tables.staged import ORPHAN_AGE_SECONDS, Staged
from icefeed.tables.table import Table, best_effort_cleanup

_JOB = "draft"
# Properties that start like this are not copied from the draft to the original.
_DRAFT_ONLY_PREFIXES = ("delta.columnMapping.", "delta.enableTypeWidening")


class DraftFolders:
    """The folders of a table's drafts, which lie next to the table's own.

    Delta would take a folder inside the table for a partition.
    """

    def __init__(self, spark: SparkSession, table: DeltaTable) -> None:
        self._parent, _, name = table.folders()[0].rstrip("/").rpartition("/")
        self._folder = HadoopFolder(spark, self._parent)
        self._prefix = f"{name}-draft-{table.uuid[:8]}-"

    def new_url(self) -> str:
        return f"{self._parent}/{self._prefix}{int(time.time())}-{uuid.uuid4().hex[:8]}"

    def delete(self, folder: str) -> None:
        with best_effort_cleanup():
            self._folder.delete_tree(folder.rpartition("/")[2])

    def delete_abandoned(self, age_seconds: float = ORPHAN_AGE_SECONDS) -> None:
        """Deletes the drafts that killed rebuilds of this table have left so long ago."""
        for name in self._folder.names():
            match = re.fullmatch(rf"{re.escape(self._prefix)}(\d+)-[0-9a-f]{{8}}", name)
            if match and time.time() - int(match[1]) > age_seconds:
                self.delete(name)


class DeltaDraft:
    """A draft on storage. Its commit conflicts with any write to the original since its start."""

    def __init__(
        self, original: DeltaTable, draft: DeltaTable, folders: DraftFolders, folder: str
    ) -> None:
        self.table: Table = draft
        self._draft = draft
        self._original = original
        self._info = original.info()
        self._snapshot = original.snapshot
        self._metadata = original.metadata
        self._folders = folders
        self._folder = folder
        self._steps = 0

    def add(self, staged: Staged) -> None:
        self._steps += 1
        self._draft.commit(_JOB, Marker(self._steps, attempt=uuid.uuid4().hex), staged)
        self._draft.refresh()  # A commit does not, and `has_rows` answers as of the last refresh.

    def stage_replacement(self, job: str, batch: int) -> Staged:
        original, draft = self._original, self._draft
        draft.refresh()  # This raises if the draft has been deleted as abandoned.
        if original.enable_features_for(draft.info().schema):
            raise TransientError(f"{original.name} needed a feature, so its rebuild starts again.")
        with translating_errors(f"write to {original.name}"):
            transaction = original.start_transaction(self._snapshot)
            action = json.dumps({"metaData": self._new_metadata()})
            transaction.updateMetadata(delta("actions.Action").fromJson(action), False)
            with original.sql.setting(draft.zone_for_writing()):
                rows = original.sql.frame(analyzed_plan(draft.rows()))
                actions = transaction.writeFiles(rows._jdf)
        return StagedActions(self._info, transaction, actions, replaces_all=True)

    def stage_addition(self) -> Staged:
        original, draft = self._original, self._draft
        draft.refresh()  # This raises if the draft has been deleted as abandoned.
        original.evolve(draft.info().schema)
        info = original.info()
        return original.stage_through_spark(with_missing_columns(info.schema, draft.rows()), info)

    def close(self) -> None:
        self._folders.delete(self._folder)

    def _new_metadata(self) -> dict[str, Any]:
        """Returns the original's metadata with the draft's schema, partitions and properties."""
        draft = self._draft
        old: dict[str, Any] = self._metadata
        properties = {
            key: value
            for key, value in draft.metadata["configuration"].items()
            if not key.startswith(_DRAFT_ONLY_PREFIXES)
        }
        schema = draft.info().schema
        return old | {
            "schemaString": json.dumps({"type": "struct", "fields": self._columns(schema)}),
            "partitionColumns": draft.metadata["partitionColumns"],
            "configuration": old["configuration"] | properties,
        }

    def _columns(self, schema: Struct) -> list[dict[str, Any]]:
        """Returns the schema's fields in Delta's JSON.

        A column that keeps its type keeps all its metadata too. Any other keeps only its comment.
        """
        stored_fields = json.loads(self._metadata["schemaString"])["fields"]
        stored = {column["name"]: column for column in stored_fields}
        old = {field.name: field for field in to_spark(self._info.schema, keeps_required=True)}
        columns = []
        for field in to_spark(schema, keeps_required=True):
            column = field.jsonValue()
            before = stored.get(field.name)
            if before and old[field.name].dataType == field.dataType:
                column = before | {"nullable": field.nullable}
            elif before and "comment" in before["metadata"]:
                column["metadata"] = {"comment": before["metadata"]["comment"]}
            columns.append(column)
        return columns
