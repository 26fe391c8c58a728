"""Reads rejects, and deletes those that no longer count. Both deletions are safe to repeat."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.plan import Record, Reject
from icefeed.formats.stored_rejects import StoredRejects
from icefeed.ledger.entries import Entries, Entry
from icefeed.ledger.reader import LedgerReader, read
from icefeed.ledger.tables import Tables
from icefeed.schema.text import BadRow, Code
from icefeed.staging.rejects import REJECTS_SCHEMA
from icefeed.storage.files import SourceFile, storable
from icefeed.tables.table import Where

# Format 1 has no codes, and these kinds must not be retried as rows.
_CODES_IN_FORMAT_1 = {
    "it continues the line before": Code.FRAGMENT,
    "it has no array": Code.NO_ARRAY,
    "its int96 time": Code.MISREAD,
}


def _of_entries(
    tables: Tables, job: str, entries: Sequence[Entry], most: int | None = None
) -> list[dict[str, Any]]:
    """In the order of their files."""
    keys = {(entry.batch, storable(entry.file.url)) for entry in entries}
    batches, paths = map(set, zip(*keys, strict=True))
    where = {"job": [job], "batch": batches, "path": paths}
    rows = read(tables.rejects, REJECTS_SCHEMA, list(REJECTS_SCHEMA.by_name), where)
    rows = _in_micros(rows).sort_by([("member", "ascending"), ("line", "ascending")])[:most]
    return [row for row in rows.to_pylist() if (row["batch"], row["path"]) in keys]


def _in_micros(rows: pa.Table) -> pa.Table:
    at = rows.schema.get_field_index("rejected_at")
    return rows.set_column(at, "rejected_at", rows[at].cast(pa.int64()))


def stored_for(
    tables: Tables, job: str, entries: Sequence[Entry]
) -> dict[SourceFile, tuple[StoredRejects, ...]]:
    """No two of the entries may share a path."""
    if not entries:
        return {}
    groups: dict[str, dict[tuple[str | None, bytes | None], list[dict[str, Any]]]] = defaultdict(
        dict
    )
    for row in _of_entries(tables, job, entries):
        groups[row["path"]].setdefault((row["member"], _original(row, "header")), []).append(row)
    return {
        entry.file: tuple(_stored(entry, *key, rows) for key, rows in members.items())
        for entry in entries
        if (members := groups.get(storable(entry.file.url)))
    }


def first_of(tables: Tables, job: str, entry: Entry, most: int) -> list[tuple[str | None, Reject]]:
    """Each with its archive's member."""
    return [(row["member"], _reject(row)) for row in _of_entries(tables, job, [entry], most)]


def standing(tables: Tables, entries: Entries, columns: Sequence[str]) -> Iterator[pa.Table]:
    """In pages, without those that a crash has kept from being deleted. Times are microseconds."""
    job = entries.job
    superseded = _superseded(tables, job, entries.last_landed()).drop_columns("job")
    fields = [REJECTS_SCHEMA.by_name[name] for name in columns]
    for page in tables.rejects.scan(fields, {"job": [job], "batch": range(entries.last + 1)}):
        page = page.filter(~pc.field("batch").isin(pa.array(entries.void, pa.int64())))
        yield _in_micros(page).join(superseded, ["batch", "path"], join_type="left anti")


def rejected_messages(tables: Tables, job: str, last: int, message_ids: Sequence[str]) -> set[str]:
    """A batch above `last` may yet be voided, so its rejects do not count."""
    where: Where = {"job": [job], "batch": range(last + 1), "message_id": message_ids}
    return set(read(tables.rejects, REJECTS_SCHEMA, ["message_id"], where)[0].to_pylist())


def _stored(
    entry: Entry, member: str | None, header: bytes | None, rows: list[dict[str, Any]]
) -> StoredRejects:
    detected = entry.result.detected
    return StoredRejects(
        member,
        header,
        None if detected is None else json.loads(detected).get(member or "", {}),
        [_reject(row) for row in rows if row["record_key"] is None],
        [(row["line"], row["record_key"]) for row in rows if row["record_key"] is not None],
        min(row["rejected_at"] for row in rows),
    )


def _reject(row: dict[str, Any]) -> Reject:
    reason = row["reason"]
    of_format_1 = (code for start, code in _CODES_IN_FORMAT_1.items() if reason.startswith(start))
    cause = BadRow(row["field"], reason, row["code"] or next(of_format_1, ""))
    return Reject(Record(row["line"], _original(row, "record") or b""), cause)


def _original(row: dict[str, Any], column: str) -> bytes | None:
    return row[f"{column}_bytes"] or (None if row[column] is None else row[column].encode())


def delete_void(tables: Tables, job: str, batch: int) -> None:
    """With the deletes that the batch remembered."""
    for table in tables.beside:
        table.delete(pa.table({"job": [job], "batch": [batch]}))


def delete_superseded(tables: Tables, job: str, batch: int) -> None:
    if keys := _superseded(tables, job, batch):
        tables.rejects.delete(keys)


def _superseded(tables: Tables, job: str, batch: int) -> pa.Table:
    """The entries of the files that this batch replaced, reloaded, retried or undid."""
    rows = LedgerReader(tables.ledger, job).rows(("job", "amends_batch", "path"), batch=[batch])
    keys = rows.drop_null().rename_columns({"amends_batch": "batch"})
    return keys.group_by(keys.column_names).aggregate([])
