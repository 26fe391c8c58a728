"""What happens to one feed: each log line with its counter. docs/monitoring.md has the metrics."""

import time
from collections import Counter as Counts
from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from icefeed.errors import TransientError
from icefeed.health import Health
from icefeed.logs import counted, log

_BATCH_BOUNDS_SECONDS = (0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900)
_FILE_OUTCOMES = ("loaded", "empty", "failed", "skipped", "gone")
_ROW_OUTCOMES = ("loaded", "rejected", "filtered")
_RETRY_KINDS = ("s3", "sqs", "sts", "gcs", "pubsub", "azure", "table", "disk")
_ERROR_KINDS = (
    *("unreadable", "all_rows_bad", "bad_rows", "killed_worker", "denied", "out_of_order"),
    *("bad_message", "void_batch", "query_restart", "upkeep", "outside_include", "feed_failed"),
    *("check", "after_load", "too_few_rows", "incomplete", "cleared", "min_rows"),
)
_MOST_NAMED = 10


class Events:
    """One feed's counters and health. For any thread."""

    def __init__(self, feed: str = "", health: Health | None = None) -> None:
        self.feed = feed
        self.health = health or Health()
        self.registry = CollectorRegistry()
        self._files = self._counter("files", "Files recorded.", "outcome", _FILE_OUTCOMES)
        self._rows = self._counter("rows", "Rows read.", "outcome", _ROW_OUTCOMES)
        self._retries = self._counter("retries", "Transient errors.", "kind", _RETRY_KINDS)
        self._errors = self._counter("errors", "Errors outlived.", "kind", _ERROR_KINDS)
        self._bytes = Counter(
            "icefeed_loaded_bytes", "Of loaded files.", ["name"], registry=self.registry
        ).labels(feed)
        self._seconds = Histogram(
            "icefeed_batch_seconds",
            "A batch's time.",
            ["name"],
            registry=self.registry,
            buckets=_BATCH_BOUNDS_SECONDS,
        ).labels(feed)
        self._success = self._gauge("last_success_timestamp_seconds", "End of a good trigger.")
        self._newest = self._gauge("newest_event_timestamp_seconds", "Newest loaded file.")
        self._newest_seconds = 0.0
        self._fields = Gauge(
            "icefeed_changed_fields",
            "Of the last batch that loaded rows.",
            ["name", "kind"],
            registry=self.registry,
        )

    def _gauge(self, name: str, about: str) -> Gauge:
        """It is shown once it has a value."""
        return Gauge(f"icefeed_{name}", about, ["name"], registry=self.registry)

    def batch_landed(
        self, line: str, files: Mapping[str, int], rows: Mapping[str, int], seconds: float
    ) -> None:
        log.info("%s", line)
        for counter, counts in ((self._files, files), (self._rows, rows)):
            for outcome, count in counts.items():
                counter.labels(self.feed, outcome).inc(count)
        self._seconds.observe(seconds)
        self.health.beat()

    def file_loaded(self, size: int, modified_seconds: float) -> None:
        self._bytes.inc(size)
        if modified_seconds > self._newest_seconds:
            # One file dated in the future must not hide that no others come.
            self._newest_seconds = min(modified_seconds, time.time())
            self._newest.labels(self.feed).set(self._newest_seconds)

    def fields_seen(self, counts: Mapping[str, int]) -> None:
        for kind, count in counts.items():
            self._fields.labels(self.feed, kind).set(count)

    def too_few_rows(self, cause: str) -> None:
        log.warning("expect.min_rows is not met: %s.", cause)
        self._errors.labels(self.feed, "min_rows").inc()

    def file_failed(self, reason: str) -> None:
        self._errors.labels(self.feed, reason).inc()

    def trigger_ended(self) -> None:
        """With or without a batch. The queue's threads may be failing meanwhile."""
        if not self.health.is_failing:
            self._success.labels(self.feed).set_to_current_time()

    def retrying(self, error: TransientError, pause_seconds: float) -> None:
        log.warning("%s Trying again in %.1f s.", error, pause_seconds)
        self._retries.labels(self.feed, error.kind).inc()

    def batch_voided(self, batch: int, why: str) -> None:
        log.warning("Batch %d %s.", batch, why)
        self._errors.labels(self.feed, "void_batch").inc()

    def messages_rejected(self, batch: int, reasons: Mapping[str, str]) -> None:
        for message_id, reason in list(reasons.items())[:_MOST_NAMED]:
            log.warning("Message %s is not understood: %s.", message_id, reason)
        log.info("batch %d: %s kept in the rejects", batch, counted(len(reasons), "message"))
        self._errors.labels(self.feed, "bad_message").inc(len(reasons))

    def deleted_outside_include(self, prefixes: Counts[str]) -> None:
        log.warning(
            "Deleted the messages of data files outside source.queue.include: %s. Tables can "
            "share a queue only as `feeds` of one config, where each takes its own path.",
            ", ".join(f"{n:,} in {prefix}" for prefix, n in prefixes.most_common(_MOST_NAMED)),
        )
        self._errors.labels(self.feed, "outside_include").inc(prefixes.total())

    def query_restarted(self, cause: str) -> None:
        log.warning("Starting the streaming query again: %s", cause)
        self._errors.labels(self.feed, "query_restart").inc()

    def feed_failed(self, cause: str, again_in_seconds: float | None) -> None:
        again = "" if again_in_seconds is None else f" It starts again in {again_in_seconds:.0f} s."
        log.error("The feed has failed: %s%s", cause, again)
        self._errors.labels(self.feed, "feed_failed").inc()

    def check_broken(self, url: str, note: str) -> None:
        log.warning("%s has loaded, but: %s.", url, note)
        self._errors.labels(self.feed, "check").inc()

    def after_load_failed(self, error: Exception) -> None:
        log.warning("source.after_load is put off, and the files stay. %s", error)
        self._errors.labels(self.feed, "after_load").inc()

    def upkeep_failed(self, error: Exception) -> None:
        log.warning("Upkeep is put off: %s", error)
        self._errors.labels(self.feed, "upkeep").inc()

    def _counter(self, name: str, about: str, label: str, values: Sequence[str]) -> Counter:
        counter = Counter(f"icefeed_{name}", about, ["name", label], registry=self.registry)
        for value in values:  # `increase()` cannot see a series begin.
            counter.labels(self.feed, value)
        return counter
