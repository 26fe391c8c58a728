"""The job's metrics in Prometheus's terms. docs/monitoring.md describes each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from icefeed.metrics import BATCH_BOUNDS_SECONDS, Counts

# Each is shown from the start, since `increase()` cannot see a series begin.
_FILE_OUTCOMES = ("loaded", "empty", "failed", "skipped", "gone")
_ROW_OUTCOMES = ("loaded", "rejected", "filtered")
_RETRY_KINDS = ("s3", "sqs", "sts", "table", "disk")
_ERROR_KINDS = (
    *("unreadable", "all_rows_bad", "bad_rows", "killed_worker", "denied", "out_of_order"),
    *("bad_message", "void_batch", "query_restart", "upkeep", "outside_include"),
)


@dataclass(frozen=True)
class Reading:
    counts: Counts
    is_stuck: bool
    backlog: tuple[int, int] | None
    """Files and bytes; None until the job has opened its tables."""
    queue_messages: Mapping[str, int]


class Exposition(Collector):
    def __init__(self, job: str, read: Callable[[], Reading]) -> None:
        self._job = job
        self._read = read

    def collect(self) -> Iterator[Metric]:
        reading = self._read()
        counts = reading.counts
        yield self._by("files", "Files recorded.", "outcome", _FILE_OUTCOMES, counts.files)
        yield self._by("rows", "Rows read.", "outcome", _ROW_OUTCOMES, counts.rows)
        yield self._by("retries", "Passing faults.", "kind", _RETRY_KINDS, counts.retries)
        yield self._by(
            "errors", "Errors that the job outlived.", "kind", _ERROR_KINDS, counts.errors
        )
        loaded = CounterMetricFamily("icefeed_loaded_bytes", "Of loaded files.", labels=["name"])
        loaded.add_metric([self._job], counts.loaded_bytes)
        yield loaded
        yield self._batches(counts)
        yield self._gauge("stuck", "1 while /healthz fails.", reading.is_stuck)
        if reading.backlog:
            yield self._gauge("backlog_files", "Files found and not loaded.", reading.backlog[0])
            yield self._gauge("backlog_bytes", "Their size, where known.", reading.backlog[1])
        if success := counts.last_success:
            yield self._gauge("last_success_timestamp_seconds", "End of a good trigger.", success)
        if newest := counts.newest_event:
            yield self._gauge("newest_event_timestamp_seconds", "Newest loaded file.", newest)
        if reading.queue_messages:
            queue = GaugeMetricFamily(
                "icefeed_queue_messages", "As SQS counts them.", labels=["name", "state"]
            )
            for state, messages in reading.queue_messages.items():
                queue.add_metric([self._job, state], messages)
            yield queue

    def _by(
        self, name: str, about: str, label: str, known: Iterable[str], counts: Mapping[str, int]
    ) -> Metric:
        family = CounterMetricFamily(f"icefeed_{name}", about, labels=["name", label])
        for value, count in {**dict.fromkeys(known, 0), **counts}.items():
            family.add_metric([self._job, value], count)
        return family

    def _gauge(self, name: str, about: str, value: float) -> Metric:
        family = GaugeMetricFamily(f"icefeed_{name}", about, labels=["name"])
        family.add_metric([self._job], value)
        return family

    def _batches(self, counts: Counts) -> Metric:
        family = HistogramMetricFamily("icefeed_batch_seconds", "A batch's time.", labels=["name"])
        totals = accumulate(counts.batches[place] for place in range(len(BATCH_BOUNDS_SECONDS)))
        buckets = list(zip(map(floatToGoString, BATCH_BOUNDS_SECONDS), totals, strict=True))
        family.add_metric([self._job], buckets, counts.batch_seconds)
        return family
