"""The rows of `<table>_rejects`. docs/ledger.md describes each column."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from icefeed.formats.plan import Policy
from icefeed.formats.reader import Piece
from icefeed.formats.rows.fitting import Part
from icefeed.schema.text import Code
from icefeed.schema.types import BIGINT, BINARY, STRING, TIMESTAMP, Field, Struct, arrow_schema
from icefeed.storage.files import storable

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
        Field("code", STRING),
        Field("member", STRING),
        Field("record_key", BINARY),
        Field("version", STRING),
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

    def of(self, piece: Piece, part: Part, policy: Policy) -> pa.RecordBatch:
        shared: dict[str, Any] = {"path": storable(piece.file.url), "etag": piece.file.etag}
        shared["version"] = piece.file.version
        shared["member"] = part.member and storable(part.member)
        if piece.stored:
            shared["rejected_at"] = min(stored.rejected_micros for stored in piece.stored)
        # What format 1 rejected could not be found in its file again, and has its text already.
        has_text = policy.keeps_text or any(stored.detected is None for stored in piece.stored)
        shared |= _original("header", part.header) if has_text else {}
        rows = [
            {
                "line": one.record.line,
                "field": one.cause.field and storable(one.cause.field),
                "code": one.cause.code,
                "reason": storable(policy.told(one.cause.reason)),
                **(
                    _original("record", one.record.text)
                    if has_text
                    else {"record_key": one.record.key}
                ),
                **shared,
            }
            for one in part.rejects
        ]
        return self._batch("row", rows)

    def of_messages(self, messages: Sequence[BadMessage]) -> pa.RecordBatch:
        rows = [
            {"message_id": m.id, "record": storable(m.body), "reason": storable(m.reason)}
            for m in messages
        ]
        return self._batch("message", [row | {"code": Code.BAD_MESSAGE} for row in rows])

    def _batch(self, kind: str, rows: Sequence[Mapping[str, Any]]) -> pa.RecordBatch:
        now = time.time_ns() // 1000
        shared = {"job": self.job, "batch": self.batch, "kind": kind, "rejected_at": now}
        return pa.RecordBatch.from_pylist(
            [{**shared, **row} for row in rows], arrow_schema(self.schema)
        )


def _original(column: str, data: bytes | None) -> dict[str, str | bytes | None]:
    """Text that is not UTF-8 is shown as well as it can be, and kept exactly beside that."""
    try:
        return {column: None if data is None else data.decode()}
    except UnicodeDecodeError as error:
        return {column: error.object.decode(errors="replace"), f"{column}_bytes": data}
