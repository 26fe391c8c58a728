"""Serves /metrics and /healthz. A reply never waits for the JVM or for AWS."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from icefeed.config.settings import MetricsSettings
from icefeed.discovery.queue.inbox import Inbox
from icefeed.errors import IcefeedError
from icefeed.events import Events, Metrics
from icefeed.job.runner import FeedRunner
from icefeed.logs import log, printable

_DEPTH_REFRESH_SECONDS = 15.0
_LOOK_AT_TASKS_SECONDS = 2.0
_LOOK_AT_QUEUES_SECONDS = 0.5
_CLIENT_TIMEOUT_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"
_GAUGES = {
    "stuck": "1 while the feed makes /healthz fail.",
    "feed_failing": "1 while one of several feeds fails and is started again.",
    "unresolved_files": "Files and deliveries that have not loaded, and wait for someone.",
    "backlog_files": "Files found and not loaded.",
    "backlog_bytes": "Their size, where known.",
    "oldest_waiting_timestamp_seconds": "The time of the oldest of them.",
    "queue_messages": "As the queue counts them.",
    "expectation_unmet": "1 while what `expect` says does not hold.",
}
_SECOND_LABELS = {"queue_messages": "state", "expectation_unmet": "expectation"}

_Reply = tuple[HTTPStatus, str, bytes]


class MetricsServer:
    """Answers HTTP requests until it is closed, from before the engine starts, for the probes."""

    def __init__(
        self,
        settings: MetricsSettings,
        metrics: Metrics,
        feeds: dict[str, FeedRunner],
        inboxes: dict[str, Inbox],
    ) -> None:
        """The supervisor goes on adding to `feeds` and `inboxes`."""
        self._metrics = metrics
        self._limit_seconds = settings.stuck_after_seconds
        self._feeds = feeds
        self._inboxes = inboxes
        self._progress: dict[str, tuple[int, int]] = {}
        self._depths: dict[str, dict[str, int]] = {}
        self._refresh_depth_at: dict[str, float] = {}
        self._closed = threading.Event()
        host, port = settings.host, settings.port
        assert port
        try:
            self._server = _http_server(host, port, self._reply)
        except OSError as error:
            raise IcefeedError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. Change metrics.port or "
                "metrics.host, or stop what uses the port."
            ) from error
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        self._every(_LOOK_AT_TASKS_SECONDS, self._look_at_tasks)
        self._every(_LOOK_AT_QUEUES_SECONDS, self._refresh_due_depths)

    def collect(self) -> Iterable[Metric]:
        """Returns the counters and the present gauges. prometheus_client calls this."""
        counters = list(self._metrics.registry.collect())
        for metric in counters:  # The times at which they began are of no use.
            metric.samples = [s for s in metric.samples if not s.name.endswith("_created")]
        gauges = {
            name: GaugeMetricFamily(
                f"icefeed_{name}", about, labels=["name", _SECOND_LABELS.get(name, "")]
            )
            for name, about in _GAUGES.items()
        }
        for name, feed in self._feeds.copy().items():
            gauges["stuck"].add_metric([name], bool(self._why_stuck(feed)))
            gauges["feed_failing"].add_metric([name], feed.failing_since is not None)
            if feed.is_open:
                _measure_open_feed(gauges, name, feed)
        for name, depth in self._depths.copy().items():
            for state, messages in depth.items():
                gauges["queue_messages"].add_metric([name, state], messages)
        return [*counters, *gauges.values()]

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _reply(self, path: str) -> _Reply:
        if path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self)
        if path == "/healthz":
            is_well, lines = self._health()
        elif feed := self._feeds.get(unquote(path).removeprefix("/healthz/")):
            cause = self._why_failing(feed) or self._why_stuck(feed)
            is_well = not cause
            lines = [cause or "ok"]
        else:
            return HTTPStatus.NOT_FOUND, _TEXT, b"There are /metrics, /healthz and /healthz/FEED.\n"
        status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
        return status, _TEXT, "".join(f"{printable(line)}\n" for line in lines).encode()

    def _health(self) -> tuple[bool, list[str]]:
        """Returns whether the process is well, and the reply's lines.

        A probe would restart every feed, so one that fails is only named while others work.
        """
        feeds = self._feeds.copy()
        stuck = {name: cause for name, feed in feeds.items() if (cause := self._why_stuck(feed))}
        for events in self._events_of_shared_queues():
            events.health.beat()  # Only its failing calls count.
            if cause := events.health.stuck_on(self._limit_seconds):
                stuck[events.feed] = cause
        failing = {
            name: cause for name, feed in feeds.items() if (cause := self._why_failing(feed))
        }
        limit = time.monotonic() - self._limit_seconds
        is_dead = bool(feeds) and all((f.failing_since or math.inf) < limit for f in feeds.values())
        is_well = not (stuck or is_dead)
        if len(feeds) == 1 and not failing:
            return is_well, list(stuck.values()) or ["ok"]
        causes = [f"{name}: {cause}" for name, cause in (stuck | failing).items()]
        return is_well, ["ok", *causes] if is_well else causes

    def _why_stuck(self, feed: FeedRunner) -> str | None:
        if feed.failing_since is not None and feed.engine is None:
            return None  # It waits for its next start.
        return feed.retry.events.health.stuck_on(self._limit_seconds)

    def _why_failing(self, feed: FeedRunner) -> str | None:
        if (since := feed.failing_since) is None:
            return None
        return f"Failing for {time.monotonic() - since:.0f} s. The log has the cause."

    def _events_of_shared_queues(self) -> list[Events]:
        return [inbox.retry.events for inbox in self._inboxes.copy().values() if inbox.is_shared]

    def _look_at_tasks(self) -> None:
        """Counts ended tasks as progress, so that a long batch does not pass for a stuck one."""
        for name, feed in self._feeds.copy().items():
            health = feed.retry.events.health
            engine = feed.engine
            if engine is None or health.is_resting:
                continue
            progress = engine.progress()
            if progress != self._progress.get(name, (0, 0)):
                self._progress[name] = progress
                health.beat()

    def _refresh_due_depths(self) -> None:
        """Asks for the depth of each open queue whose last answer is old, or that has none."""
        for inbox in self._inboxes.copy().values():
            name = inbox.retry.events.feed
            queue = inbox.queue
            if queue is None or time.monotonic() < self._refresh_depth_at.get(name, 0):
                continue
            self._refresh_depth_at[name] = time.monotonic() + _DEPTH_REFRESH_SECONDS
            try:
                depth = queue.depth()
            except IcefeedError as error:
                depth = None
                log.warning("The queue's depth is left out of the metrics. %s", error)
            self._depths[name] = asdict(depth) if depth else {}

    def _every(self, seconds: float, look: Callable[[], None]) -> None:
        def run() -> None:
            while not self._closed.wait(seconds):
                look()

        threading.Thread(target=run, daemon=True).start()


def _measure_open_feed(gauges: dict[str, GaugeMetricFamily], name: str, runner: FeedRunner) -> None:
    unresolved = runner.feed.trouble.count
    if unresolved is not None:
        gauges["unresolved_files"].add_metric([name], unresolved)
    backlog = runner.backlog()
    gauges["backlog_files"].add_metric([name], backlog.files or 0)
    gauges["backlog_bytes"].add_metric([name], backlog.bytes or 0)
    if backlog.oldest:
        gauges["oldest_waiting_timestamp_seconds"].add_metric([name], backlog.oldest.timestamp())
    for expectation, is_unmet in runner.expectations.unmet().items():
        gauges["expectation_unmet"].add_metric([name, expectation], is_unmet)


def _http_server(host: str, port: int, reply: Callable[[str], _Reply]) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            status, content_type, body = reply(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            log.debug(format, *args)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            log.warning("A request for metrics or health failed.", exc_info=True)

    return Server((host, port), Handler)
