"""A source folder, a config and its tables. Results are read with pyiceberg, not by the job."""

import json
import os
import re
import uuid
from contextlib import closing

from pyiceberg.catalog.sql import SqlCatalog

from icefeed.config.load import load_settings
from icefeed.retry import Patience
from tests.support.processes import ROOT


class Feed:
    slow_batch_seconds = 0

    def __init__(self, folder, warehouse, session=None):
        self.folder = folder
        self.source = folder / "landing"
        self.source.mkdir()
        self.warehouse = warehouse
        self.session = session
        self.table = f"t{uuid.uuid4().hex[:10]}"
        self.name = f"icefeed.default.{self.table}"
        self.conf = folder / "job.conf"
        self.conf.write_text(f"""
            source.file {{ format = json, path = "{self.source}", min_file_age = 0 }}
            source.schema = [{{ name: id, type: int }}, {{ name: note, type: string }}]
            destination {{ table = {self.table}, warehouse = "{warehouse}" }}
            processing_time.interval = 0
        """)
        self.reader = lambda: SqlCatalog("icefeed", uri=f"sqlite:///{warehouse}/catalog.db")

    def set(self, *lines):
        self.conf.write_text("\n".join([self.conf.read_text(), *lines]))
        return self

    def write(self, name, content, modified=None):
        path = self.source / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.folder / "draft"
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if modified is not None:
            os.utime(draft, (modified, modified))
        draft.rename(path)
        return path

    def upload(self, name, ids, modified=None):
        """An id that is text does not fit, and becomes a reject."""
        return self.write(name, lines_of(ids), modified)

    def is_done(self):
        """A folder has nothing to acknowledge, unlike a queue."""
        return True

    def job(self, *overrides, once=True):
        from icefeed.job.job import Job

        patience = Patience(give_up_after_seconds=60, first_pause_seconds=0.01)
        return Job(load_settings(self.conf, overrides), self.session, patience, once)

    def run(self, *overrides):
        with closing(self.job(*overrides)) as job:
            job.drain()
        return job.totals

    def sql(self, text):
        """`{t}` stands for the destination."""
        return self.session.spark.sql(text.replace("{t}", self.name)).collect()

    def iceberg(self, suffix=""):
        return self.reader().load_table(f"default.{self.table}{suffix}")

    def rows(self, suffix=""):
        return self.iceberg(suffix).scan().to_arrow().to_pylist()

    def ids(self):
        return sorted(row["id"] for row in self.rows())

    def rejected_ids(self):
        return sorted(json.loads(row["record"])["id"] for row in self.rows("_rejects"))

    def ledger(self, *columns):
        """The named columns of every file's row, in order; `file` is the path's last part."""
        rows = [row for row in self.rows("_files") if row["path"]]
        rows.sort(key=lambda row: (row["batch"], row["path"]))
        for row in rows:
            row["file"] = row["path"].rpartition("/")[2]
        return [tuple(row[column] for column in columns) for row in rows]

    def marker(self, suffix=""):
        properties = self.iceberg(suffix).properties
        return json.loads(properties.get(f"icefeed.marker.default.{self.table}", "null"))

    def present_state(self):
        """By the very query that the docs give."""
        page = (ROOT / "docs" / "ledger.md").read_text()
        query = re.search(r"```sql\n(WITH .*?)```", page, re.DOTALL)[1]
        self.session.spark.catalog.refreshTable(self.name)
        rows = self.sql(query.replace("default.orders", "{t}"))
        return {row.path.rpartition("/")[2]: (row.outcome, row.confirmed) for row in rows}


def lines_of(ids):
    return "".join(json.dumps({"id": id_}) + "\n" for id_ in ids)
