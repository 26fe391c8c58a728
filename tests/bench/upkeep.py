"""Whether a job that commits one small file after another slows down. Takes WAY and BATCHES."""

import os
import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from tests.support.feed import Feed
from tests.support.processes import Processes

WAY = sys.argv[1] if len(sys.argv) > 1 else "local"
BATCHES = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
ROWS = 20
LEG = BATCHES // 10
SUFFIXES = {"": "destination", "_files": "ledger", "_rejects": "rejects"}


def seconds_of_legs(log):
    """By the clock, so that whatever the job does between two batches counts too."""
    moments = re.findall(r"^(\S+) INFO (?:Job .* loads |batch \d+: 1 file)", log, re.MULTILINE)
    assert len(moments) == BATCHES + 1, log[-2000:]
    times = [datetime.fromisoformat(moment).timestamp() for moment in moments]
    return [times[start + LEG] - times[start] for start in range(0, BATCHES, LEG)]


def main():
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true")
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        feed = Feed(Path(folder)).in_way(WAY)
        feed.set("source.file.max_files_per_trigger = 1")
        bad_ids = [f"bad {number:04}" for number in range(0, BATCHES, 10)]
        for number in range(BATCHES):
            ids = [*range(number * ROWS, (number + 1) * ROWS)]
            if number % 10 == 0:
                ids.append(bad_ids[number // 10])
            feed.upload(f"{number:04}", ids)
        log = processes.icefeed("run", feed.conf, "--once").succeed(3, seconds=None).log

        assert (feed.ids(), feed.rejected_ids()) == ([*range(BATCHES * ROWS)], bad_ids)
        legs = seconds_of_legs(log)
        print(f"{WAY}: seconds for each {LEG} batches:", *(f"{leg:.0f}" for leg in legs))
        print(f"last to first: {legs[-1] / legs[0]:.2f}; to fastest: {legs[-1] / min(legs):.2f}")
        for suffix, name in SUFFIXES.items():
            stored = sum(path.is_file() for path in feed.place(suffix).rglob("*"))
            print(f"{name}: {len(feed.data_files(suffix))} data files, {stored:,} on storage")
        print(f"rounds put off: {log.count('Upkeep is put off')}")


if __name__ == "__main__":
    main()
