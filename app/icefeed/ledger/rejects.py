"""Reads rejects, and deletes those that no longer count. Both deletions are safe to repeat."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import col

from icefeed.formats.kept import Kept
from icefeed.formats.plan import Record, Reject
from icefeed.ledger.entries import Entry
from icefeed.ledger.tables import Tables
from icefeed.schema.text import Misfit
from icefeed.storage.files import SourceFile, storable
from icefeed.tables.jvm import translated
from icefeed.tables.sql import string


def of_entries(tables: Tables, job: str, entries: Sequence[Entry]) -> DataFrame:
    keys = {
        "batch": pa.array([entry.batch for entry in entries], pa.int64()),
        "path": pa.array([storable(entry.file.url) for entry in entries], pa.string()),
    }
    rows = tables.rejects.rows().where(col("job") == job)
    return rows.join(rows.sparkSession.createDataFrame(pa.table(keys)), list(keys), "left_semi")


def kept_of(
    tables: Tables, job: str, entries: Sequence[Entry]
) -> dict[SourceFile, tuple[Kept, ...]]:
    """No two of the entries may share a path."""
    if not entries:
        return {}
    with translated(f"read {tables.rejects.name}"):
        found = of_entries(tables, job, entries).drop("rejected_at").toArrow()
    files = {storable(entry.file.url): entry.file for entry in entries}
    groups: dict[SourceFile, dict[bytes | None, list[Reject]]] = defaultdict(dict)
    for row in found.sort_by("line").to_pylist():
        groups[files[row["path"]]].setdefault(_original(row, "header"), []).append(_reject(row))
    return {file: tuple(Kept(*pair) for pair in by.items()) for file, by in groups.items()}


def first_of(tables: Tables, job: str, entry: Entry, most: int) -> list[Reject]:
    with translated(f"read {tables.rejects.name}"):
        rows = of_entries(tables, job, [entry]).drop("rejected_at").orderBy("line").limit(most)
        return [_reject(row) for row in rows.toArrow().to_pylist()]


def _reject(row: dict[str, Any]) -> Reject:
    record = Record(row["line"], _original(row, "record") or b"")
    return Reject(record, Misfit(row["field"], row["reason"]))


def _original(row: dict[str, Any], column: str) -> bytes | None:
    return row[f"{column}_bytes"] or (None if row[column] is None else row[column].encode())


def delete_void(tables: Tables, job: str, batch: int) -> None:
    where = f"job = {string(job)} AND batch = {batch:d}"
    _run(tables, f"DELETE FROM {tables.rejects.sql_name} WHERE {where}")


def delete_superseded(tables: Tables, job: str, batch: int) -> None:
    """Those of the files that this batch replaced, reloaded, retried or undid."""
    _run(
        tables,
        f"""MERGE INTO {tables.rejects.sql_name} r USING (
              SELECT DISTINCT job, amends_batch, path FROM {tables.ledger.sql_name}
              WHERE job = {string(job)} AND batch = {batch:d} AND amends_batch IS NOT NULL
            ) f ON r.job = f.job AND r.batch = f.amends_batch AND r.path = f.path
            WHEN MATCHED THEN DELETE""",
    )


def _run(tables: Tables, statement: str) -> None:
    tables.rejects.refresh()
    if tables.rejects.has_rows():
        with translated(f"delete from {tables.rejects.name}"):
            tables.catalog.sql.own(statement)
