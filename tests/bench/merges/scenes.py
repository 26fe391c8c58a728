"""Which merges are measured, and against which target."""

import subprocess
import time
from functools import cache
from itertools import pairwise
from statistics import median

from tests.bench.memory import peak_of_workers_mb
from tests.bench.merges.peers import DeltaRs, Icefeed, LocalIcefeed, PlainJob, PyIceberg
from tests.bench.speed import peers as appending
from tests.bench.speed import runs
from tests.bench.targets import at_least, at_most

_PYICEBERG_PATIENCE_SECONDS = 90
_WORKER_LIMIT_MB = 1000
_BYTES_PER_PLAIN_EVENT = 445
# Together they are fewer than the batches after which a round of upkeep starts.
_WARMING_BATCHES = 3
_TIMED_BATCHES = 11


class Scenes:
    def __init__(self, data, repeats):
        self._data = data
        self._repeats = repeats
        self._local_upsert = cache(lambda: self._medians("upsert", data.upsert(), LocalIcefeed)[0])

    def upsert(self):
        """200,000 scattered rows into 5 million on the local engine, beside delta-rs."""
        local = self._local_upsert()
        (delta,) = self._medians("upsert", self._data.upsert(), DeltaRs)
        at_most("local, to delta-rs", local / delta, 1)

    def spark(self):
        """The same on Spark, and both engines beside the plain job."""
        ours, plain = self._medians("upsert", self._data.upsert(), Icefeed, PlainJob)
        at_most("on Spark, to the plain job", ours / plain, 1)
        at_least("local, speed-up over the plain job", plain / self._local_upsert(), 5)

    def pyiceberg(self):
        """The same with pyiceberg. It runs once, and is stopped if it takes too long."""
        local = self._local_upsert()
        try:
            with PyIceberg.on(self._data, self._data.upsert()) as peer:
                peer.start_on_batch()
                peer.process.succeed(seconds=_PYICEBERG_PATIENCE_SECONDS)
                seconds = time.time() - peer.started_at
        except subprocess.TimeoutExpired as stop:
            speed_up = stop.timeout / local
            print(f"  pyiceberg: stopped after {stop.timeout:.0f} s; speed-up over {speed_up:.0f}")
        else:
            print(f"  pyiceberg: {seconds:.1f} s; speed-up {seconds / local:.1f}")

    def text(self):
        self._against_upsert("text keys", self._data.text_keys())

    def two_keys(self):
        self._against_upsert("two-column keys", self._data.two_keys())

    def partial(self):
        self._against_upsert("partial", self._data.partial())

    def history(self):
        self._against_upsert("a history", self._data.history())

    def growth(self):
        """100 rows into 5 and into 50 million, in a running job."""
        small, large = map(self._running, (5_000_000, 50_000_000))
        at_most("a batch, with ten times the rows", large / small, 1.5)

    def memory(self):
        """A batch of 20 million rows, and one of a million rows with one key. One run each."""
        merges = {"a large batch": self._data.large_batch(), "one key": self._data.one_key()}
        for what, merge in merges.items():
            with LocalIcefeed.on(self._data, merge) as peer:
                peer.start_on_batch()
                peak = peak_of_workers_mb(peer.process)
                seconds = time.time() - peer.started_at
                peer.process.succeed()
            assert peak > 0, "no worker was seen"
            at_most(f"{what} ({seconds:.1f} s), a worker's peak in MB", peak, _WORKER_LIMIT_MB)

    def debezium(self):
        """Debezium's JSON, beside an append of as many bytes of plain JSON."""
        merge = self._data.debezium()
        count = len(merge.batch.paths)
        size = sum(path.stat().st_size for path in merge.batch.paths)
        files = self._data.some_events(count, size // count // _BYTES_PER_PLAIN_EVENT)
        print(f"  Debezium: {merge.batch}\n  plain JSON: {files}")
        (ours,) = self._medians("Debezium", merge, LocalIcefeed)
        plain = median(
            runs.cold(appending.LocalIcefeed(files, files.folder)).whole_seconds
            for _ in range(self._repeats)
        )
        at_most(f"to plain JSON ({plain:.1f} s)", ours / plain, 2)

    def small(self):
        """1,000 small merges in one run."""
        merge = self._data.small_merges()
        leg = len(merge.batch.paths) // 10
        with LocalIcefeed.on(self._data, merge) as peer:
            peer.start_on_batch()
            peer.process.wait_for_log(" loads ")
            moments = [peer.logged_at(leg * number) for number in range(11)]
            peer.process.succeed()
        legs = [end - start for start, end in pairwise(moments)]
        print(f"  seconds for each {leg} merges:", *(f"{seconds:.1f}" for seconds in legs))
        at_most("the last to the fastest", legs[-1] / min(legs), 1.25)

    def _against_upsert(self, what, merge):
        plain = self._local_upsert()
        (ours,) = self._medians(what, merge, LocalIcefeed)
        at_most("to the plain upsert", ours / plain, 2)

    def _running(self, stored_rows):
        merge = self._data.recent_keys(stored_rows, _WARMING_BATCHES + _TIMED_BATCHES)
        seconds = []
        with LocalIcefeed.on(self._data, merge) as peer:
            peer.start(once=False)
            for number, path in enumerate(merge.batch.paths, 1):
                landed = peer.land_one(path)
                seconds.append(peer.logged_at(number) - landed)
                time.sleep(0.25)  # Each file is to land on an idle job.
            peer.process.stop()
        settled = median(seconds[_WARMING_BATCHES:])
        print(f"  {stored_rows:,} rows, times the scale: a batch {settled:.2f} s")
        return settled

    def _medians(self, what, merge, *peers):
        """Times whole processes. The peers take turns, so that a slow minute falls on all."""
        seconds = {peer: [] for peer in peers}
        for _ in range(self._repeats):
            for peer in peers:
                with peer.on(self._data, merge) as ready:
                    seconds[peer].append(ready.seconds())
        for peer, each in seconds.items():
            listed = ", ".join(f"{one:.1f}" for one in each)
            print(f"  {what}, {peer.name}: {median(each):.1f} s ({listed})")
        return list(map(median, seconds.values()))
