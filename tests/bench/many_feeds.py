"""Memory, idle load and time of many feeds in one process. docs/performance.md has the method."""

import json
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil
from pyiceberg.catalog.sql import SqlCatalog

from tests.support.loopback import stay_on_loopback
from tests.support.processes import Processes

RUNS = 3
ROWS = 1000
IDLE_SECONDS = 60


class Scene:
    def __init__(self, folder, processes, engine, feeds):
        self._folder, self._processes, self._feeds = folder, processes, feeds
        self._rounds = 0
        (folder / "job.conf").write_text(f"""
            engine = {engine}
            source.file {{ format = json, min_file_age = 0 }}
            source.schema = [{{ name: id, type: bigint }}, {{ name: note, type: string }}]
            feeds.all {{ for_each_folder = "in/{{table}}", destination.table = "{{table}}" }}
        """)

    def land(self):
        """One file for each feed."""
        ids = range(self._rounds * ROWS, (self._rounds + 1) * ROWS)
        self._rounds += 1
        for feed in range(self._feeds):
            draft = self._folder / "draft"
            draft.write_text("".join(json.dumps({"id": i, "note": f"row {i}"}) + "\n" for i in ids))
            (folder := self._folder / "in" / f"t{feed}").mkdir(parents=True, exist_ok=True)
            draft.rename(folder / f"{self._rounds}.json")

    def once(self):
        self.land()
        began = time.monotonic()
        self._processes.icefeed("run", "job.conf", "--once").succeed(seconds=1800)
        return time.monotonic() - began

    def start(self):
        return self._processes.icefeed("run", "job.conf")

    def wait_until_loaded(self, job, batches):
        job.wait_for(lambda: job.log.count(f" {ROWS:,} rows") >= batches * self._feeds, "the rows")

    def check(self):
        catalog = SqlCatalog("icefeed", uri=f"sqlite:///{self._folder}/warehouse/catalog.db")
        for feed in range(self._feeds):
            ids = catalog.load_table(f"default.t{feed}").scan().to_arrow()["id"].to_pylist()
            assert sorted(ids) == list(range(self._rounds * ROWS))


@contextmanager
def scene(engine, feeds):
    with tempfile.TemporaryDirectory() as top, Processes(Path(top)) as processes:
        yield (made := Scene(Path(top, "processes"), processes, engine, feeds))
        made.check()


def over_family(job, measure):
    total, first = 0, psutil.Process(job.pid)
    for process in (first, *first.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def one_file_each(engine):
    seconds = {}
    for feeds in (1, 40):
        with scene(engine, feeds) as made:
            seconds[feeds] = made.once(), median(made.once() for _ in range(RUNS))
    for index, tables in enumerate(("new tables", "tables that exist")):
        one, forty = seconds[1][index], seconds[40][index]
        print(f"{engine}, {tables}: {one:.1f} s for 1, {forty:.1f} s for 40: {forty / one:.1f}")


def memory(engine):
    with scene(engine, 40) as made:
        made.land()
        job, peak = made.start(), 0
        for batches in range(1, 6):
            made.wait_until_loaded(job, batches)
            peak = max(peak, over_family(job, lambda process: process.memory_full_info().pss))
            if batches < 5:
                made.land()
        job.stop()
    print(f"{engine}, 40 feeds after up to 5 batches each: {peak / 1e6:,.0f} MB")


def idle(engine):
    def cpu_seconds():
        return over_family(job, lambda process: sum(process.cpu_times()[:2]))

    with scene(engine, 200) as made:
        made.land()
        made.wait_until_loaded(job := made.start(), 1)
        time.sleep(IDLE_SECONDS / 2)  # For the JVM's compiler.
        before = cpu_seconds()
        time.sleep(IDLE_SECONDS)
        print(f"{engine}, 200 idle feeds: {(cpu_seconds() - before) / IDLE_SECONDS:.3f} of a core")
        job.stop()


if __name__ == "__main__":
    stay_on_loopback()
    sys.stdout.reconfigure(line_buffering=True)
    engine, *names = sys.argv[1:]
    for measure in (one_file_each, memory, idle):
        if measure.__name__ in names or not names:
            measure(engine)
