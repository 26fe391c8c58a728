"""The events of a feed, each with its log line and its counter. docs/monitoring.md lists them."""

import time
from collections import Counter as Counts
from collections.abc import Callable, Mapping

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


class Metrics:
    """The counters of one process. The label `name` says which feed a value belongs to."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._all: list[Counter | Gauge | Histogram] = []
        self.files = self._counter("files", "Files recorded.", "outcome")
        self.rows = self._counter("rows", "Rows read.", "outcome")
        self.retries = self._counter("retries", "Transient errors.", "kind")
        self.errors = self._counter("errors", "Errors outlived.", "kind")
        self.loaded_bytes = self._counter("loaded_bytes", "Of loaded files.")
        self.batch_seconds = Histogram(
            "icefeed_batch_seconds",
            "A batch's time.",
            ["name"],
            registry=self.registry,
            buckets=_BATCH_BOUNDS_SECONDS,
        )
        self._all.append(self.batch_seconds)
        self.last_success = self._gauge("last_success_timestamp_seconds", "End of a good trigger.")
        self.newest_event = self._gauge("newest_event_timestamp_seconds", "Newest loaded file.")
        self.changed_fields = self._gauge(
            "changed_fields", "Of the last batch that loaded rows.", "kind"
        )

    def show_zeros(self, name: str, loads_files: bool) -> None:
        """Starts a feed's counters at 0, since Prometheus' `increase()` cannot see one begin."""
        for kind in _RETRY_KINDS:
            self.retries.labels(name, kind)
        for kind in _ERROR_KINDS:
            self.errors.labels(name, kind)
        if loads_files:
            for outcome in _FILE_OUTCOMES:
                self.files.labels(name, outcome)
            for outcome in _ROW_OUTCOMES:
                self.rows.labels(name, outcome)
            self.loaded_bytes.labels(name)
            self.batch_seconds.labels(name)

    def forget(self, name: str) -> None:
        """Removes all values of a feed that is gone."""
        for metric in self._all:
            metric.remove_by_labels({"name": name})

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        counter = Counter(f"icefeed_{name}", about, ["name", *labels], registry=self.registry)
        self._all.append(counter)
        return counter

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        gauge = Gauge(f"icefeed_{name}", about, ["name", *labels], registry=self.registry)
        self._all.append(gauge)
        return gauge


class Events:
    """Logs and counts what happens to one feed, or to a queue that feeds share. For any thread."""

    def __init__(
        self,
        feed: str = "",
        health: Health | None = None,
        metrics: Metrics | None = None,
        loads_files: bool = True,
    ) -> None:
        self.feed = feed
        self.health = health or Health()
        self.metrics = metrics or Metrics()
        self.metrics.show_zeros(feed, loads_files)
        self.on_lasting_fault: list[Callable[[TransientError], None]] = []
        """Called, in the thread that retries, for each fault of a call that keeps failing."""
        self._newest_seconds = 0.0

    def batch_landed(
        self, line: str, files: Mapping[str, int], rows: Mapping[str, int], seconds: float
    ) -> None:
        """Logs a batch's line, and counts its files and rows by their outcomes."""
        log.info("%s", line)
        for outcome, count in files.items():
            self.metrics.files.labels(self.feed, outcome).inc(count)
        for outcome, count in rows.items():
            self.metrics.rows.labels(self.feed, outcome).inc(count)
        self.metrics.batch_seconds.labels(self.feed).observe(seconds)
        self.health.beat()

    def files_loaded(self, size: int, newest_seconds: float) -> None:
        """Counts the bytes of a batch's loaded files, and notes the time of the newest."""
        self.metrics.loaded_bytes.labels(self.feed).inc(size)
        if newest_seconds > self._newest_seconds:
            # One file dated in the future must not hide that no others come.
            self._newest_seconds = min(newest_seconds, time.time())
            self.metrics.newest_event.labels(self.feed).set(self._newest_seconds)

    def fields_seen(self, counts: Mapping[str, int]) -> None:
        for kind, count in counts.items():
            self.metrics.changed_fields.labels(self.feed, kind).set(count)

    def too_few_rows(self, cause: str) -> None:
        log.warning("expect.min_rows is not met: %s.", cause)
        self._count_error("min_rows")

    def file_failed(self, reason: str) -> None:
        self._count_error(reason)

    def trigger_ended(self) -> None:
        """Notes a success, with or without a batch, unless a call is failing in another thread."""
        if not self.health.is_failing:
            self.metrics.last_success.labels(self.feed).set_to_current_time()

    def retrying(self, error: TransientError, pause_seconds: float) -> None:
        log.warning("%s Trying again in %.1f s.", error, pause_seconds)
        self.metrics.retries.labels(self.feed, error.kind).inc()

    def keeps_failing(self, error: TransientError) -> None:
        for tell in self.on_lasting_fault:
            tell(error)

    def batch_voided(self, batch: int, why: str) -> None:
        log.warning("Batch %d %s.", batch, why)
        self._count_error("void_batch")

    def messages_rejected(self, batch: int, reasons: Mapping[str, str]) -> None:
        for message_id, reason in list(reasons.items())[:_MOST_NAMED]:
            log.warning("Message %s is not understood: %s.", message_id, reason)
        log.info("batch %d: %s kept in the rejects", batch, counted(len(reasons), "message"))
        self._count_error("bad_message", len(reasons))

    def deleted_outside_include(self, prefixes: Counts[str]) -> None:
        log.warning(
            "Deleted the messages of data files outside source.queue.include: %s. Tables can "
            "share a queue only as `feeds` of one config, where each takes its own path.",
            ", ".join(f"{n:,} in {prefix}" for prefix, n in prefixes.most_common(_MOST_NAMED)),
        )
        self._count_error("outside_include", prefixes.total())

    def query_restarted(self, cause: str) -> None:
        log.warning("Starting the streaming query again: %s", cause)
        self._count_error("query_restart")

    def feed_failed(self, cause: str, again_in_seconds: float | None) -> None:
        again = "" if again_in_seconds is None else f" It starts again in {again_in_seconds:.0f} s."
        log.error("The feed has failed: %s%s", cause, again)
        self._count_error("feed_failed")

    def check_broken(self, url: str, note: str) -> None:
        log.warning("%s has loaded, but: %s.", url, note)
        self._count_error("check")

    def after_load_failed(self, error: Exception) -> None:
        log.warning("source.after_load is put off, and the files stay. %s", error)
        self._count_error("after_load")

    def upkeep_failed(self, error: Exception) -> None:
        log.warning("Upkeep is put off: %s", error)
        self._count_error("upkeep")

    def _count_error(self, kind: str, count: int = 1) -> None:
        self.metrics.errors.labels(self.feed, kind).inc(count)
