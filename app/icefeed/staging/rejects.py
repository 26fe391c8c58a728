"""The rows of `<table>_rejects`. docs/ledger.md describes each column."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from icefeed.formats.plan import Reject
from icefeed.schema.types import BIGINT, BINARY, STRING, TIMESTAMP, Field, Struct, arrow_schema
from icefeed.storage.files import SourceFile, storable

REJECTS_SCHEMA = Struct(
    (
        Field("job", STRING),
        Field("batch", BIGINT),
        Field("kind", STRING),
        Field("path", STRING),
        Field("etag", STRING),
        Field("line", BIGINT),
        Field("field", STRING),
        Field("reason", STRING),
        Field("record", STRING),
        Field("header", STRING),
        Field("record_bytes", BINARY),
        Field("header_bytes", BINARY),
        Field("message_id", STRING),
        Field("rejected_at", TIMESTAMP),
    )
)


@dataclass(frozen=True)
class BadMessage:
    """A notification that is not understood."""

    id: str
    body: str
    reason: str


@dataclass(frozen=True)
class RejectRows:
    schema: Struct
    """The table's own, which has the field ids."""
    job: str
    batch: int

    def of(self, file: SourceFile, header: bytes | None, rejects: list[Reject]) -> pa.RecordBatch:
        shared = {"path": storable(file.url), "etag": file.etag, **_original("header", header)}
        rows = [
            {
                "line": reject.record.line,
                "field": reject.misfit.field,
                "reason": storable(reject.misfit.reason),
                **_original("record", reject.record.text),
                **shared,
            }
            for reject in rejects
        ]
        return self._batch("row", rows)

    def of_messages(self, messages: Sequence[BadMessage]) -> pa.RecordBatch:
        rows = [
            {"message_id": m.id, "record": storable(m.body), "reason": storable(m.reason)}
            for m in messages
        ]
        return self._batch("message", rows)

    def _batch(self, kind: str, rows: Sequence[Mapping[str, Any]]) -> pa.RecordBatch:
        now = time.time_ns() // 1000
        shared = {"job": self.job, "batch": self.batch, "kind": kind, "rejected_at": now}
        return pa.RecordBatch.from_pylist(
            [{**row, **shared} for row in rows], arrow_schema(self.schema)
        )


def _original(column: str, data: bytes | None) -> dict[str, str | bytes | None]:
    """Text that is not UTF-8 is shown as well as it can be, and kept exactly beside that."""
    try:
        return {column: None if data is None else data.decode()}
    except UnicodeDecodeError as error:
        return {column: error.object.decode(errors="replace"), f"{column}_bytes": data}
