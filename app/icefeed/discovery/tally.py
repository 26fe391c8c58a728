"""Counts the events that give nothing to load."""

import threading
import time
from collections import Counter

from icefeed.discovery.selection import EXCLUDED, NOT_DATA, OUTSIDE
from icefeed.logs import counted, log
from icefeed.metrics import Metrics

TEST = "test"
OTHER_TYPE = "other_type"
REPEATED = "repeated"

_WORDS = {
    TEST: "sent as a test",
    OTHER_TYPE: "of another type",
    REPEATED: "for a file that is recorded already",
    EXCLUDED: "left out by source.file.exclude",
    NOT_DATA: "for a hidden name, a folder or the job's own files",
}
_REPORT_EVERY_SECONDS = 60
_LONGEST_EXAMPLE = 200
_PREFIX_PARTS = 5  # s3://bucket/first/second


class Tally:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._outside: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._next_report = 0.0

    def count(self, reason: str, example: str = "") -> None:
        with self._lock:
            if reason == OUTSIDE:
                self._metrics.count_error("outside_include")
                self._outside["/".join(example.split("/")[:-1][:_PREFIX_PARTS]) + "/"] += 1
                return
            self._counts[reason] += 1
            self._examples.setdefault(reason, example[:_LONGEST_EXAMPLE])

    def report(self, is_last: bool = False) -> None:
        if not (self._counts or self._outside) or (
            time.monotonic() < self._next_report and not is_last
        ):
            return
        self._next_report = time.monotonic() + _REPORT_EVERY_SECONDS
        with self._lock:
            counts, examples = self._counts, self._examples
            outside, self._outside = self._outside, Counter()
            self._counts, self._examples = Counter(), {}
        if outside:
            log.warning(
                "Deleted the messages of data files outside source.queue.include: %s. A queue "
                "feeds one job, so give any job that needs them a queue of its own.",
                ", ".join(f"{count:,} in {prefix}" for prefix, count in outside.most_common(10)),
            )
        parts = [
            f"{counts[reason]:,} {words}" + (f" ({examples[reason]})" if examples[reason] else "")
            for reason, words in _WORDS.items()
            if reason in counts
        ]
        if parts:
            log.info("Passed over %s: %s.", counted(counts.total(), "event"), "; ".join(parts))
