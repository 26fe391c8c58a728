"""Reads what the job has recorded: its ledger, rejects and markers."""

import json
import re

from tests.support.feed.tables import TableReader
from tests.support.processes import ROOT


class LedgerReader(TableReader):
    def ledger(self, *columns):
        """The named columns of every file's row, in order; `file` is the path's last part."""
        rows = [row for row in self.rows("_files") if row["path"]]
        rows.sort(key=lambda row: (row["batch"], row["path"]))
        for row in rows:
            row["file"] = row["path"].rpartition("/")[2]
        return [tuple(row[column] for column in columns) for row in rows]

    def rejects(self, *columns):
        return sorted(tuple(row[column] for column in columns) for row in self.rows("_rejects"))

    def rejected_ids(self):
        return sorted(json.loads(row["record"])["id"] for row in self.rows("_rejects"))

    def marker(self, suffix=""):
        key = f"icefeed.marker.default.{self.table}"
        if self.format == "delta":
            batch = self.delta(suffix).transaction_version(key)
            return batch and {"batch": batch}
        return json.loads(self.properties(suffix).get(key, "null"))

    def present_state(self):
        """Returns each file's outcome, by the query in the docs if there is a Spark to run it."""
        if self.spark is None:
            return self._present_state()
        page = (ROOT / "docs" / "ledger.md").read_text()
        query = re.search(r"```sql\n(WITH .*?)```", page, re.DOTALL)[1]
        if self.format == "delta":
            snapshots = re.search(r"SELECT summary.*snapshots", query, re.DOTALL)[0]
            variant = re.search(r"```sql\n(SELECT .*?)```", page, re.DOTALL)[1]
            # No query can read Delta's markers, so the last batch's verdict is handed in.
            job, table = f"default.{self.table}", self.delta()
            last, void = (
                table.transaction_version(f"icefeed.{k}.{job}") for k in ("marker", "void")
            )
            verdict = f"UNION SELECT '{job}', {last}, {last == void}" if last else ""
            query = query.replace(snapshots, f"{variant} {verdict}")
        else:
            self.session.catalog.refreshTable(self.name)
        rows = self.sql(query.replace("default.orders", "{t}"))
        return {row.path.rpartition("/")[2]: (row.outcome, row.confirmed) for row in rows}

    def _present_state(self):
        rows, marker = self.rows("_files"), self.marker() or {"batch": 0, "void": False}
        void = {row["batch"] - 1 for row in rows if row["previous_void"]}
        void |= {marker["batch"]} if marker["void"] else set()
        entries = self.ledger("batch", "file", "outcome")
        return {f: (outcome, n <= marker["batch"]) for n, f, outcome in entries if n not in void}
