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
from icefeed.events import Events
from icefeed.job.supervised import Supervised
from icefeed.logs import log, printable

_QUEUE_SECONDS = 15.0
_TASKS_SECONDS = 2.0
_CLIENT_SECONDS = 10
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
_OF_A_QUEUE = ("icefeed_retries", "icefeed_errors")

_Reply = tuple[HTTPStatus, str, bytes]


class MetricsServer:
    """To be closed. It answers from before the engine starts, so that a probe finds it."""

    def __init__(
        self, settings: MetricsSettings, feeds: dict[str, Supervised], inboxes: dict[str, Inbox]
    ) -> None:
        """Both may grow meanwhile."""
        self._limit_seconds = settings.stuck_after_seconds
        self._feeds = feeds
        self._inboxes = inboxes
        self._progress: dict[str, tuple[int, int]] = {}
        self._depths: dict[str, tuple[float, dict[str, int]]] = {}
        self._closed = threading.Event()
        host, port = settings.host, settings.port
        assert port
        try:
            self._server = _server(host, port, self._reply)
        except OSError as error:
            raise IcefeedError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. Change metrics.port or "
                "metrics.host, or stop what uses the port."
            ) from error
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        self._every(_TASKS_SECONDS, self._look_at_tasks)
        self._every(_TASKS_SECONDS / 4, self._look_at_queues)

    def collect(self) -> Iterable[Metric]:
        """For prometheus_client. The times at which its counters began are of no use."""
        gauges = {
            name: GaugeMetricFamily(
                f"icefeed_{name}", about, labels=["name", _SECOND_LABELS.get(name, "")]
            )
            for name, about in _GAUGES.items()
        }
        counted: list[Metric] = []
        for name, feed in self._feeds.copy().items():
            gauges["stuck"].add_metric([name], bool(self._stuck_on(feed)))
            gauges["feed_failing"].add_metric([name], feed.failing_since is not None)
            if job := feed.job:
                if (unresolved := job.feed.trouble.count) is not None:
                    gauges["unresolved_files"].add_metric([name], unresolved)
                backlog = job.backlog()
                gauges["backlog_files"].add_metric([name], backlog.files or 0)
                gauges["backlog_bytes"].add_metric([name], backlog.bytes or 0)
                if oldest := backlog.oldest:
                    gauges["oldest_waiting_timestamp_seconds"].add_metric(
                        [name], oldest.timestamp()
                    )
                for expectation, is_unmet in job.expectations.unmet().items():
                    gauges["expectation_unmet"].add_metric([name, expectation], is_unmet)
            counted += feed.retry.events.registry.collect()
        for name, (_, depth) in self._depths.copy().items():
            for state, messages in depth.items():
                gauges["queue_messages"].add_metric([name, state], messages)
        for events in self._of_shared_queues():
            if events.feed not in self._feeds:
                counted += (m for m in events.registry.collect() if m.name in _OF_A_QUEUE)
        merged: dict[str, Metric] = {}
        for metric in counted:
            samples = [s for s in metric.samples if not s.name.endswith("_created")]
            metric.samples = []
            merged.setdefault(metric.name, metric).samples += samples
        return [*merged.values(), *gauges.values()]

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
            cause = self._failing_for(feed) or self._stuck_on(feed)
            is_well, lines = not cause, [cause or "ok"]
        else:
            return HTTPStatus.NOT_FOUND, _TEXT, b"There are /metrics, /healthz and /healthz/FEED.\n"
        status = HTTPStatus.OK if is_well else HTTPStatus.SERVICE_UNAVAILABLE
        return status, _TEXT, "".join(f"{printable(line)}\n" for line in lines).encode()

    def _health(self) -> tuple[bool, list[str]]:
        """A probe would restart every feed, so one that fails is only named while others work."""
        feeds = self._feeds.copy()
        stuck = {name: cause for name, feed in feeds.items() if (cause := self._stuck_on(feed))}
        for events in self._of_shared_queues():
            events.health.beat()  # Only its failing calls count.
            if cause := events.health.stuck_on(self._limit_seconds):
                stuck[events.feed] = cause
        failing = {
            name: cause for name, feed in feeds.items() if (cause := self._failing_for(feed))
        }
        limit = time.monotonic() - self._limit_seconds
        is_dead = bool(feeds) and all((f.failing_since or math.inf) < limit for f in feeds.values())
        is_well = not (stuck or is_dead)
        if len(feeds) == 1 and not failing:
            return is_well, list(stuck.values()) or ["ok"]
        return is_well, ["ok"] * is_well + [f"{n}: {why}" for n, why in (stuck | failing).items()]

    def _stuck_on(self, feed: Supervised) -> str | None:
        if feed.failing_since is not None and feed.engine is None:
            return None  # It waits for its next start.
        return feed.retry.events.health.stuck_on(self._limit_seconds)

    def _failing_for(self, feed: Supervised) -> str | None:
        if (since := feed.failing_since) is None:
            return None
        return f"Failing for {time.monotonic() - since:.0f} s. The log has the cause."

    def _of_shared_queues(self) -> list[Events]:
        return [inbox.retry.events for inbox in self._inboxes.copy().values() if inbox.is_shared]

    def _look_at_tasks(self) -> None:
        """A long batch, or a long read of the ledger, is not stuck while its tasks keep ending."""
        for name, feed in self._feeds.copy().items():
            health, engine = feed.retry.events.health, feed.engine
            if (
                engine
                and not health.is_resting
                and (now := engine.progress()) != self._progress.get(name, (0, 0))
            ):
                self._progress[name] = now
                health.beat()

    def _look_at_queues(self) -> None:
        for inbox in self._inboxes.copy().values():
            name, now = inbox.retry.events.feed, time.monotonic()
            if (queue := inbox.queue) and now >= self._depths.get(name, (0, {}))[0]:
                try:
                    depth = queue.depth()
                    self._depths[name] = now + _QUEUE_SECONDS, asdict(depth) if depth else {}
                except IcefeedError as error:
                    self._depths[name] = now + _QUEUE_SECONDS, {}
                    log.warning("The queue's depth is left out of the metrics. %s", error)

    def _every(self, seconds: float, look: Callable[[], None]) -> None:
        def run() -> None:
            while not self._closed.wait(seconds):
                look()

        threading.Thread(target=run, daemon=True).start()


def _server(host: str, port: int, reply: Callable[[str], _Reply]) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_SECONDS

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
