"""The programs that merge. Each gets a fresh copy of the stored table, and has its rows checked."""

import time
from contextlib import contextmanager

import deltalake
import pyarrow.dataset as ds

from tests.bench.merges.data import Merge
from tests.bench.speed import peers
from tests.bench.speed.data import Digest, connect
from tests.support.processes import ROOT

_MERGE_ON_READ = {"write.merge.mode": "merge-on-read"}


class Merging(peers.SparkPeer):
    """A peer that merges into the Iceberg table which the local engine has loaded."""

    def __init__(self, merge, folder):
        super().__init__(merge.batch, folder=folder)
        self.merge = merge

    @classmethod
    @contextmanager
    def on(cls, data, merge):
        """Gives the peer with its table in place, and checks the table's rows afterwards."""
        with cls(merge, cls._restored(data, merge)) as peer:
            yield peer
            peer.check_result()

    def start_on_batch(self):
        for path in self.files.paths:
            self.land_one(path)
        self.start(once=True)

    def seconds(self):
        """Merges the batch, and returns the time of the whole process."""
        self.start_on_batch()
        self._when(lambda: not self.process.is_running())
        seconds = time.time() - self.started_at
        self.process.succeed()
        return seconds

    def check_result(self):
        found = _digest(self._rows(), self.merge.columns)
        assert found == self.merge.digest, f"{self.name} gave {found}, not {self.merge.digest}"
        if first := self.merge.first_checked_id:
            assert self.table().scan().count() == first + found.rows

    def _rows(self):
        scan = self.table().scan()
        if first := self.merge.first_checked_id:
            scan = scan.filter(f"id >= {first}")
        return scan.to_arrow_batch_reader()

    @staticmethod
    def _restored(data, merge):
        def load(folder, save):
            if merge.stored is None:
                return
            destination = {} if merge.is_appended else merge.destination
            first_load = Merge(merge.name, None, merge.stored, merge.stored.query, destination)
            with LocalIcefeed(first_load, folder) as peer:
                peer.seconds()
                save()

        return data.restored(merge.name, load)


class Icefeed(Merging, peers.Icefeed):
    def _settings(self):
        settings = super()._settings()
        settings["destination"] |= self.merge.destination | {"properties": _MERGE_ON_READ}
        source = settings["source"]
        if self.merge.changes:
            del source["schema"]
            source["changes"] = self.merge.changes
        if self.merge.is_one_file_a_batch:
            source["file"]["max_files_per_trigger"] = 1
        return settings


class LocalIcefeed(Icefeed, peers.LocalIcefeed):
    def logged_at(self, batches):
        """Returns the moment at which the job has logged so many batches of one file."""
        self._when(lambda: self.process.log.count(": 1 file") >= batches)
        return time.time()


class PlainJob(Merging, peers.PlainJob):
    module = "tests.bench.merges.plain_job"


class PyIceberg(Merging):
    name = "pyiceberg"

    def start(self, once):
        self.started_at = time.time()
        command = ("-m", "tests.bench.merges.pyiceberg_job", self._database, self.landing)
        self.process = self._processes.python(*command, cwd=ROOT)


class DeltaRs(Merging):
    """Merges into a Delta table of the same rows, which it has written itself."""

    name = "delta-rs"

    def start(self, once):
        self.started_at = time.time()
        command = ("-m", "tests.bench.merges.delta_job", self.warehouse, self.landing)
        self.process = self._processes.python(*command, cwd=ROOT)

    def _rows(self):
        return ds.dataset(deltalake.DeltaTable(self.warehouse).file_uris())

    @staticmethod
    def _restored(data, merge):
        def load(folder, save):
            rows = ds.dataset(merge.stored.folder).scanner().to_reader()
            deltalake.write_deltalake(folder / "warehouse", rows)
            save()

        return data.restored(f"{merge.name}-delta", load)


def _digest(rows, columns):
    connection = connect().register("found", rows)
    return Digest.of(f"SELECT {', '.join(columns)} FROM found", connection)
