"""Reads rejects, and deletes those that no longer count. Both deletions are safe to repeat."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import col, unix_micros

from icefeed.formats.kept import Kept
from icefeed.formats.plan import Record, Reject
from icefeed.ledger.entries import Entry
from icefeed.ledger.tables import Tables
from icefeed.schema.text import Code, Misfit
from icefeed.staging.rejects import REJECTS_SCHEMA
from icefeed.storage.files import SourceFile, storable
from icefeed.tables.frames import with_columns_of
from icefeed.tables.jvm import translated
from icefeed.tables.sql import string
from icefeed.tables.table import Table

# Format 1 has no codes, and these kinds must not be retried as rows.
_CODES_IN_FORMAT_1 = {
    "it continues the line before": Code.FRAGMENT,
    "it has no array": Code.NO_ARRAY,
    "its int96 time": Code.MISREAD,
}


def of_entries(tables: Tables, job: str, entries: Sequence[Entry]) -> DataFrame:
    keys = {
        "batch": pa.array([entry.batch for entry in entries], pa.int64()),
        "path": pa.array([storable(entry.file.url) for entry in entries], pa.string()),
    }
    rows = with_columns_of(REJECTS_SCHEMA, tables.rejects.rows()).where(col("job") == job)
    rows = rows.withColumn("rejected_at", unix_micros("rejected_at"))
    return rows.join(rows.sparkSession.createDataFrame(pa.table(keys)), list(keys), "left_semi")


def kept_of(
    tables: Tables, job: str, entries: Sequence[Entry]
) -> dict[SourceFile, tuple[Kept, ...]]:
    """No two of the entries may share a path."""
    if not entries:
        return {}
    with translated(f"read {tables.rejects.name}"):
        found = of_entries(tables, job, entries).toArrow()
    groups: dict[str, dict[tuple[str | None, bytes | None], list[dict[str, Any]]]] = defaultdict(
        dict
    )
    for row in found.sort_by("line").to_pylist():
        groups[row["path"]].setdefault((row["member"], _original(row, "header")), []).append(row)
    return {
        entry.file: tuple(_kept(entry, *key, rows) for key, rows in members.items())
        for entry in entries
        if (members := groups.get(storable(entry.file.url)))
    }


def first_of(tables: Tables, job: str, entry: Entry, most: int) -> list[tuple[str | None, Reject]]:
    """Each with its archive's member."""
    with translated(f"read {tables.rejects.name}"):
        rows = of_entries(tables, job, [entry]).orderBy("member", "line").limit(most)
        return [(row["member"], _reject(row)) for row in rows.toArrow().to_pylist()]


def _kept(
    entry: Entry, member: str | None, header: bytes | None, rows: list[dict[str, Any]]
) -> Kept:
    detected = entry.result.detected
    return Kept(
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
    misfit = Misfit(row["field"], reason, row["code"] or next(of_format_1, ""))
    return Reject(Record(row["line"], _original(row, "record") or b""), misfit)


def _original(row: dict[str, Any], column: str) -> bytes | None:
    return row[f"{column}_bytes"] or (None if row[column] is None else row[column].encode())


def delete_void(tables: Tables, job: str, batch: int) -> None:
    """With the deletes that the batch remembered."""
    where = f"job = {string(job)} AND batch = {batch:d}"
    for table in tables.beside:
        _run(tables, table, f"DELETE FROM {table.sql_name} WHERE {where}")


def delete_superseded(tables: Tables, job: str, batch: int) -> None:
    """Those of the files that this batch replaced, reloaded, retried or undid."""
    _run(
        tables,
        tables.rejects,
        f"""MERGE INTO {tables.rejects.sql_name} r USING (
              SELECT DISTINCT job, amends_batch, path FROM {tables.ledger.sql_name}
              WHERE job = {string(job)} AND batch = {batch:d} AND amends_batch IS NOT NULL
            ) f ON r.job = f.job AND r.batch = f.amends_batch AND r.path = f.path
            WHEN MATCHED THEN DELETE""",
    )


def _run(tables: Tables, table: Table, statement: str) -> None:
    table.refresh()
    if table.has_rows():
        with translated(f"delete from {table.name}"):
            tables.catalog.sql.own(statement)
