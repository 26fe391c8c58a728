"""A source folder, a config and its tables. Results are read with pyiceberg or deltalake."""

import json
import os
import re
import shutil
import uuid
from contextlib import closing
from dataclasses import replace

import deltalake
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

from icefeed.config.load import load_settings
from icefeed.retry import Patience
from tests.support.processes import ROOT


class Feed:
    slow_batch_seconds = 0
    format = "iceberg"
    schema = "default"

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
        self.reader = lambda: SqlCatalog("icefeed", uri=f"sqlite:///{self.warehouse}/catalog.db")

    def in_format(self, table_format):
        self.format = table_format
        if table_format == "delta":
            from icefeed.job.catalog_choice import choose_catalog

            self.warehouse, self.name = self.folder / "warehouse", f"default.{self.table}"
            self.set(f'destination {{ format = delta, warehouse = "{self.warehouse}" }}')
            if self.session:
                choice = choose_catalog(self.settings(), self.session.conf)
                self.session = replace(self.session, choice=choice)
        return self

    def settings(self, *overrides):
        return load_settings(self.conf, overrides)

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

    def send_records(self, name, *records, modified=None):
        return self.write(name, "".join(json.dumps(record) + "\n" for record in records), modified)

    def by_id(self, *columns):
        """Fails if an id is there twice."""
        rows = self.rows()
        assert len({row["id"] for row in rows}) == len(rows), rows
        picked = {row["id"]: tuple(row[column] for column in columns) for row in rows}
        return {id_: values[0] if len(columns) == 1 else values for id_, values in picked.items()}

    def is_done(self):
        """A folder has nothing to acknowledge, unlike a queue."""
        return True

    def job(self, *overrides, once=True):
        from icefeed.job.job import Job

        return Job(self.settings(*overrides), self.session, patience(), once)

    def amender(self, *overrides):
        from icefeed.job.amending import Amender

        return Amender(self.settings(*overrides), self.session, patience())

    def retry(self, *globs):
        from icefeed.job.retrying import Retrier

        return Retrier(self.settings(), self.session, patience()).retry(globs)

    def adopter(self, *overrides):
        from icefeed.job.adopting import Adopter

        return Adopter(self.settings(*overrides), self.session, patience())

    def survey(self):
        from icefeed.inquiry.survey import Survey
        from icefeed.job.source import Source

        settings = self.settings()
        return Survey(settings, Source(settings, self.session.conf), self.session, patience())

    def verify(self, *scope):
        from icefeed.inquiry.survey import Scope
        from icefeed.inquiry.verify import Verifier

        return Verifier(self.survey(), Scope(*scope)).verify()

    def explain(self, name):
        from icefeed.inquiry.explain import explanations

        (found,) = explanations(self.survey(), name)
        return found

    def status(self):
        from icefeed.inquiry.status import status_of
        from icefeed.inquiry.survey import Scope

        return status_of(self.survey(), Scope())

    def rejects(self, *columns):
        return sorted(tuple(row[column] for column in columns) for row in self.rows("_rejects"))

    def maintain(self, *overrides):
        from icefeed.job.upkeep import maintain_now

        return list(maintain_now(self.settings(*overrides), self.session, patience()))

    def run(self, *overrides):
        with closing(self.job(*overrides)) as job:
            job.drain()
        return job.totals

    def sql(self, text):
        """`{t}` stands for the destination, and so `{t}_files` for its ledger."""
        if self.format == "delta" and "{t}" not in text:
            self.session.catalog(self.settings()).use()
        text = re.sub(r"\{t\}(\w*)", lambda found: self.sql_name(found[1]), text)
        text = text.replace("USING {format}", f"USING {self.format}")
        return self.session.spark.sql(text).collect()

    def sql_name(self, suffix=""):
        return (
            f"delta.`file://{self.place(suffix)}`" if self.format == "delta" else self.name + suffix
        )

    def place(self, suffix=""):
        return self.warehouse / "default" / f"{self.table}{suffix}"

    def exists(self):
        return self.place().exists()

    def drop(self, suffix=""):
        if self.format == "delta":
            shutil.rmtree(self.place(suffix))
        else:
            self.sql(f"DROP TABLE {{t}}{suffix}")

    def iceberg(self, suffix=""):
        return self.reader().load_table(f"{self.schema}.{self.table}{suffix}")

    def delta(self, suffix=""):
        return deltalake.DeltaTable(self.place(suffix))

    def arrow(self, suffix=""):
        if self.format == "iceberg":
            return self.iceberg(suffix).scan().to_arrow()
        table = self.delta(suffix)
        if "typeWidening" in (table.protocol().reader_features or ()):  # deltalake lacks it.
            return self.session.spark.table(self.sql_name(suffix)).toArrow()
        query = deltalake.QueryBuilder().register("t", table)
        return pa.table(query.execute("SELECT * FROM t").read_all())

    def rows(self, suffix=""):
        return self.arrow(suffix).to_pylist()

    def properties(self, suffix=""):
        if self.format == "delta":
            return self.delta(suffix).metadata().configuration
        return self.iceberg(suffix).properties

    def data_files(self, suffix=""):
        if self.format == "delta":
            return self.delta(suffix).file_uris()
        return self.iceberg(suffix).inspect.data_files()["file_path"].to_pylist()

    def version(self, suffix=""):
        """What `roll_back` takes."""
        if self.format == "delta":
            return self.delta(suffix).version()
        return self.iceberg(suffix).current_snapshot().snapshot_id

    def roll_back(self, version, suffix=""):
        if self.format == "delta":
            self.sql(f"RESTORE TABLE {{t}}{suffix} TO VERSION AS OF {version}")
        else:
            self.sql(f"CALL icefeed.system.set_current_snapshot('{{t}}{suffix}', {version})")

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
        key = f"icefeed.marker.default.{self.table}"
        if self.format == "delta":
            batch = self.delta(suffix).transaction_version(key)
            return batch and {"batch": batch}
        return json.loads(self.properties(suffix).get(key, "null"))

    def present_state(self):
        """By the very query that the docs give."""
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
            self.session.spark.catalog.refreshTable(self.name)
        rows = self.sql(query.replace("default.orders", "{t}"))
        return {row.path.rpartition("/")[2]: (row.outcome, row.confirmed) for row in rows}


def patience():
    return Patience(give_up_after_seconds=60, first_pause_seconds=0.01)


def lines_of(ids):
    return "".join(json.dumps({"id": id_}) + "\n" for id_ in ids)
