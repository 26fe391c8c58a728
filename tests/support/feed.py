"""A source folder, a config and its tables. Results are read with pyiceberg or deltalake."""

import json
import os
import re
import shutil
import uuid
from contextlib import ExitStack
from functools import cached_property

import deltalake
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

import icefeed
from icefeed.engines.resources import Resources
from icefeed.job.registry import FeedRegistry
from icefeed.job.runner import FeedRunner
from icefeed.job.wiring import Wiring
from icefeed.retry import Retry
from tests.support.intake import share_of
from tests.support.processes import ROOT


class Feed:
    slow_batch_seconds = 0
    way = "local"
    format = "iceberg"
    schema = "default"
    spark = None

    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "landing"
        self.source.mkdir(exist_ok=True)
        self.warehouse = folder / "warehouse"
        self.table = f"t{uuid.uuid4().hex[:10]}"
        self.name = f"icefeed.default.{self.table}"
        self.conf = folder / "job.conf"
        self.conf.write_text(f"""
            source.file {{ format = json, path = "{self.source}", min_file_age = 0 }}
            source.schema = [{{ name: id, type: int }}, {{ name: note, type: string }}]
            destination {{ table = {self.table}, warehouse = "{self.warehouse}" }}
            processing_time.interval = 0
        """)
        self.reader = lambda: SqlCatalog("icefeed", uri=f"sqlite:///{self.warehouse}/catalog.db")
        self._until = ExitStack()

    def in_way(self, way, spark=None):
        """`local`; `spark`; `writer`, which is Spark's own; or `delta`."""
        self.way, self.spark = way, spark or self.spark
        self.set(f"engine = {'local' if way == 'local' else 'spark'}")
        self.set("destination.writer = spark" * (way == "writer"))
        if way == "delta":
            self.format, self.name = "delta", f"default.{self.table}"
            self.set("destination { format = delta, catalog = icefeed }")
        return self

    def close(self):
        self._until.close()

    def api(self, *overrides, transform=None):
        return icefeed.Feed.from_file(self.conf, overrides, transform)

    def settings(self, *overrides):
        return self.api(*overrides).settings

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

    def run(self, *overrides):
        return self.api(*overrides).run_once(self._given)

    def retry(self, *globs):
        return self.api().retry(*globs, spark=self._given)

    def reload(self, *globs, overrides=()):
        return self.api(*overrides).reload(*globs, rolled_back=not globs, spark=self._given)

    def undo(self, *globs, overrides=()):
        return self.api(*overrides).undo(*globs, rolled_back=not globs, spark=self._given)

    def rebuild(self, *overrides, **options):
        return self.api(*overrides).rebuild(**options, spark=self._given)

    def adopt(self, what, *overrides):
        return self.api(*overrides).adopt(what, self._given)

    def maintain(self, *overrides):
        return self.api(*overrides).maintain(self._given)

    def verify(self, *globs, **times):
        return self.api().verify(*globs, **times, spark=self._given)

    def explain(self, name):
        (found,) = self.api().explain(str(name), self._given)
        return found

    def status(self, *globs, since=None):
        return self.api().status(*globs, since=since, spark=self._given)

    def check(self, *overrides):
        """What `check --connect` says of the catalog."""
        said = {}
        problems = self.api(*overrides).check(True, self._given, said.__setitem__)
        return (said | {problem.key: problem.message for problem in problems})["catalog"]

    def engine(self, *overrides):
        wiring = Wiring(self.settings(*overrides), self._given, retry())
        return self._until.enter_context(
            (wiring.open_spark if self._given else wiring.open_local)("load")
        )

    def job(self, *overrides):
        """One that stays open, for a test that takes its steps one by one."""
        wiring, engine = (
            Wiring(self.settings(*overrides), self._given, retry()),
            self.engine(*overrides),
        )
        source, share = wiring.source(engine), None
        if queue := wiring.settings.source.queue:
            share = share_of(source.selection, wiring.settings.source.file, queue, wiring.retry)
            self._until.callback(share.inbox.close)
        registry = FeedRegistry(self.api(*overrides)._config, self._given, Resources())
        job = FeedRunner(wiring.settings, registry, wiring.retry, once=True, subscription=share)
        self._until.enter_context(job.open(engine, source))
        return job

    @property
    def _given(self):
        return None if self.way == "local" else self.spark

    @cached_property
    def outside(self):
        """A Spark that has the feed's catalog, for what another writer does."""
        assert self.spark, "mark the test `spark` or `with_sql`"
        return self._until.enter_context(
            Wiring(self.settings(), self.spark, retry()).open_spark("load")
        )

    @property
    def session(self):
        return self.outside.session.spark

    def rejects(self, *columns):
        return sorted(tuple(row[column] for column in columns) for row in self.rows("_rejects"))

    def sql(self, text):
        """`{t}` stands for the destination, and so `{t}_files` for its ledger."""
        if self.format == "delta" and "{t}" not in text:
            self.outside.catalog.use()
        text = re.sub(r"\{t\}(\w*)", lambda found: self.sql_name(found[1]), text)
        return self.session.sql(text.replace("USING {format}", f"USING {self.format}")).collect()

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
            self.reader().drop_table(f"{self.schema}.{self.table}{suffix}")

    def iceberg(self, suffix=""):
        return self.reader().load_table(f"{self.schema}.{self.table}{suffix}")

    def delta(self, suffix=""):
        return deltalake.DeltaTable(self.place(suffix))

    def arrow(self, suffix=""):
        if self.format == "iceberg":
            return self.iceberg(suffix).scan().to_arrow()
        table = self.delta(suffix)
        if "typeWidening" in (table.protocol().reader_features or ()):  # deltalake lacks it.
            return self.through_spark(suffix)
        query = deltalake.QueryBuilder().register("t", table)
        return pa.table(query.execute("SELECT * FROM t").read_all())

    def through_spark(self, suffix=""):
        from icefeed.engines.spark.versions import to_arrow

        return to_arrow(self.session.table(self.sql_name(suffix)))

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
            self.iceberg(suffix).manage_snapshots().set_current_snapshot(version).commit()

    def insert(self, id_):
        """As another writer."""
        if self.format == "delta":
            return self.sql(f"INSERT INTO {{t}} (id, note) VALUES ({id_}, 'by hand')")
        table = self.iceberg()
        row = {"id": id_, "note": "by hand"}
        return table.append(pa.Table.from_pylist([row], table.schema().as_arrow()))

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
        """By the very query that the docs give, where there is a Spark to run it."""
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


def retry():
    return Retry(give_up_after_seconds=60, first_pause_seconds=0.01)


def lines_of(ids):
    return "".join(json.dumps({"id": id_}) + "\n" for id_ in ids)
