"""Serves /metrics and /healthz. A reply never waits for the JVM or for AWS."""

import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from icefeed.config.settings import Settings
from icefeed.discovery.queue import Queue
from icefeed.errors import IcefeedError
from icefeed.events import Events
from icefeed.feed.engine import Engine
from icefeed.job.job import Job
from icefeed.logs import log

_QUEUE_SECONDS = 15.0
_TASKS_SECONDS = 2.0
_CLIENT_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"

_Reply = tuple[HTTPStatus, str, bytes]


class Monitor:
    """To be closed. It answers from before the engine starts, so that a probe finds it."""

    def __init__(self, settings: Settings, events: Events) -> None:
        self._settings = settings
        self._events = events
        self._engine: Engine | None = None
        self._job: Job | None = None
        self._progress = (0, 0)
        self._closed = threading.Event()
        self._stuck = events.gauge("stuck", "1 while /healthz fails.")
        self._backlog = (
            events.gauge("backlog_files", "Files found and not loaded."),
            events.gauge("backlog_bytes", "Their size, where known."),
        )
        self._messages = events.gauge("queue_messages", "As the queue counts them.", "state")
        host, port = settings.metrics.host, settings.metrics.port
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

    def watch_tasks(self, engine: Engine | None) -> None:
        """A long batch, or a long read of the ledger, is not stuck while its tasks keep ending."""
        self._engine = engine

    def watch(self, job: Job) -> None:
        if self._settings.source.queue and not self._job:
            self._every(_QUEUE_SECONDS, partial(self._look_at_queue, job.feed.source.open_queue()))
        self._job = job

    def collect(self) -> Iterator[Metric]:
        """For prometheus_client. The times at which its counters began are of no use."""
        name = self._events.feed
        self._stuck.labels(name).set(bool(self._stuck_on()))
        for gauge, value in zip(
            self._backlog, self._job.backlog() if self._job else (), strict=False
        ):
            gauge.labels(name).set(value)
        for metric in self._events.registry.collect():
            metric.samples = [s for s in metric.samples if not s.name.endswith("_created")]
            yield metric

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _reply(self, path: str) -> _Reply:
        if path == "/metrics":
            text = generate_latest(self)
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, text
        if path != "/healthz":
            return HTTPStatus.NOT_FOUND, _TEXT, b"There are /metrics and /healthz.\n"
        if cause := self._stuck_on():
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{cause}\n".encode()
        return HTTPStatus.OK, _TEXT, b"ok\n"

    def _stuck_on(self) -> str | None:
        return self._events.health.stuck_on(self._settings.metrics.stuck_after_seconds)

    def _look_at_tasks(self) -> None:
        if (engine := self._engine) and (progress := engine.progress()) != self._progress:
            self._progress = progress
            self._events.health.beat()

    def _look_at_queue(self, queue: Queue) -> None:
        try:
            for state, messages in asdict(queue.depth()).items():
                self._messages.labels(self._events.feed, state).set(messages)
        except IcefeedError as error:
            self._messages.clear()
            log.warning("The queue's depth is left out of the metrics. %s", error)

    def _every(self, seconds: float, look: Callable[[], None]) -> None:
        def run() -> None:
            look()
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
