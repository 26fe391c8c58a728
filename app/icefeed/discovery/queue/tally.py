"""Counts the events that give nothing to load."""

import threading
import time
from collections import Counter

from icefeed.discovery.paths.folder import EXCLUDED, LITTER, NOT_DATA, OUTSIDE
from icefeed.events import Events
from icefeed.logs import counted, log

TEST = "test"
OTHER_TYPE = "other_type"
REPEATED = "repeated"

_WORDS = {
    TEST: "sent as a test",
    OTHER_TYPE: "of another type",
    REPEATED: "for a file that is recorded already",
    EXCLUDED: "left out by source.file.exclude",
    NOT_DATA: "for a hidden name, a folder or the job's own files",
    LITTER: "for another program's temporary or lock file",
}
_REPORT_EVERY_SECONDS = 60
_LONGEST_EXAMPLE = 200
_PREFIX_PARTS = 5  # s3://bucket/first/second


class Tally:
    """Counts passed-over events by their reason, and logs them once a minute. For any thread."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._outside: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._next_report = 0.0

    def count(self, reason: str, example: str = "") -> None:
        with self._lock:
            if reason == OUTSIDE:
                self._outside["/".join(example.split("/")[:-1][:_PREFIX_PARTS]) + "/"] += 1
                return
            self._counts[reason] += 1
            self._examples.setdefault(reason, example[:_LONGEST_EXAMPLE])

    def report(self, is_last: bool = False) -> None:
        """Logs the counts since the last report, if it is time or this is the last chance."""
        if not (self._counts or self._outside):
            return
        if time.monotonic() < self._next_report and not is_last:
            return
        self._next_report = time.monotonic() + _REPORT_EVERY_SECONDS
        with self._lock:
            counts, self._counts = self._counts, Counter()
            examples, self._examples = self._examples, {}
            outside, self._outside = self._outside, Counter()
        if outside:
            self._events.deleted_outside_include(outside)
        parts = [
            f"{counts[reason]:,} {words}" + (f" ({examples[reason]})" if examples[reason] else "")
            for reason, words in _WORDS.items()
            if reason in counts
        ]
        if parts:
            log.info("Passed over %s: %s.", counted(counts.total(), "event"), "; ".join(parts))
