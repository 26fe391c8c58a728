"""Deletes the rejects that no longer count. Both deletions are safe to repeat."""

from icefeed.ledger.tables import Tables
from icefeed.tables.jvm import translated
from icefeed.tables.sql import string


def delete_void(tables: Tables, job: str, batch: int) -> None:
    where = f"job = {string(job)} AND batch = {batch:d}"
    _run(tables, f"DELETE FROM {tables.rejects.sql_name} WHERE {where}")


def delete_superseded(tables: Tables, job: str, batch: int) -> None:
    """Those of the files that this batch replaced, reloaded or undid."""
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
