"""The rows of `<table>_rejects`. docs/ledger.md describes each column."""

import time
from dataclasses import dataclass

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
class RejectRows:
    schema: Struct
    """The table's own, which has the field ids."""
    job: str
    batch: int

    def of(self, file: SourceFile, header: bytes | None, rejects: list[Reject]) -> pa.RecordBatch:
        shared = {
            "job": self.job,
            "batch": self.batch,
            "kind": "row",
            "path": storable(file.url),
            "etag": file.etag,
            "rejected_at": time.time_ns() // 1000,
            **_original("header", header),
        }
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
        return pa.RecordBatch.from_pylist(rows, arrow_schema(self.schema))


def _original(column: str, data: bytes | None) -> dict[str, str | bytes | None]:
    """Text that is not UTF-8 is shown as well as it can be, and kept exactly beside that."""
    try:
        return {column: None if data is None else data.decode()}
    except UnicodeDecodeError as error:
        return {column: error.object.decode(errors="replace"), f"{column}_bytes": data}
