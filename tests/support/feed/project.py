"""A source folder and a config, on one engine and table format."""

import uuid
from contextlib import ExitStack

from pyiceberg.catalog.sql import SqlCatalog

import icefeed
from icefeed.retry import Retry


class Project:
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
        """Chooses how rows are written: `local`, `spark`, `writer` (Spark's own) or `delta`."""
        self.way, self.spark = way, spark or self.spark
        self.set(f"engine = {'local' if way == 'local' else 'spark'}")
        if way == "writer":
            self.set("destination.writer = spark")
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
        """Adds lines to the config."""
        self.conf.write_text("\n".join([self.conf.read_text(), *lines]))
        return self

    @property
    def _given(self):
        """The session to pass to the API."""
        return None if self.way == "local" else self.spark

    def place(self, suffix=""):
        """Returns a table's folder. A suffix, such as `_files`, names one of the side tables."""
        return self.warehouse / self.schema / f"{self.table}{suffix}"


def retry():
    return Retry(give_up_after_seconds=60, first_pause_seconds=0.01)
