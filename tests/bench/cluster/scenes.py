"""What is measured on a cluster, and against which target."""

import tempfile
from pathlib import Path

from tests.bench.cluster.peers import OnCluster
from tests.bench.targets import at_least
from tests.support.processes import ROOT, Processes

FILES = 10_000
TASKS = 150
UPSERT = {"mode": "upsert", "keys": ["id"]}


class Scenes:
    def __init__(self, data, runs):
        self._data = data
        self._runs = runs

    def executors(self):
        """The same batches on one executor and on two."""
        works = {
            "large files": (self._data.events(), None),
            "small files": (self._data.small(FILES), None),
            "an upsert": (self._data.some_events(8, 50_000), UPSERT),
        }
        for name, (files, destination) in works.items():
            seconds = []
            for count in (1, 2):
                with OnCluster(files, count, destination) as peer:
                    peer.start()
                    seconds.append(peer.cost(files.paths, warming=2, runs=self._runs).seconds)
                    if destination:
                        assert peer.table().scan().count() == files.digest.rows
                    else:
                        peer.check(files.digest * (2 + self._runs))
            one, two = seconds
            at_least(f"{name} ({one:.1f} s, {two:.1f} s), speed-up", one / two, 1.7)

    def driver(self):
        """The driver's CPU time for a batch of one file, for many files, and for many tasks."""
        files = self._data.small(FILES)
        with OnCluster(files, 1) as peer:
            peer.start()
            one = peer.cost(files.paths[:1], warming=15, runs=5 * self._runs)
            many = peer.cost(files.paths, warming=2, runs=self._runs)
        with OnCluster(files, 1, spark={"spark.default.parallelism": str(TASKS)}) as peer:
            peer.start()
            split = peer.cost(files.paths, warming=3, runs=self._runs)
        for what, cost in {"one file": one, "many files": many, "in many tasks": split}.items():
            print(
                f"  {what}: Python {cost.python_seconds:.2f} s, JVM {cost.java_seconds:.2f} s; "
                f"Python's peak {cost.python_bytes / 1e6:.0f} MB"
            )
        for what, count, more, less in (("file", FILES, many, one), ("task", TASKS, split, many)):
            millis = (more.driver_seconds - less.driver_seconds) / count * 1e3
            size = (more.python_bytes - less.python_bytes) / count
            print(f"  for each {what}: {millis:.2f} ms, {size / 1e3:.1f} KB")
        for cores in (50, 200):
            print(f"  {cores} tasks that only wait end {_delay_of_waiting(cores):.2f} s late")


def _delay_of_waiting(cores):
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        program = processes.python("-m", "tests.bench.cluster.waiting", cores, cwd=ROOT)
        return float(program.succeed(seconds=600).out.split()[-1])
