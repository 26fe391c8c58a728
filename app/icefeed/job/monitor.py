"""Serves /metrics and /healthz. A reply never waits for the JVM or for AWS."""

import socket
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from py4j.protocol import Py4JError

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.job.exposition import Exposition, Reading
from icefeed.job.job import Job
from icefeed.logs import log
from icefeed.metrics import Metrics

if TYPE_CHECKING:
    from icefeed.discovery.sqs import Sqs

_QUEUE_SECONDS = 15.0
_TASKS_SECONDS = 2.0
_CLIENT_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"

_Reply = tuple[HTTPStatus, str, bytes]


class Monitor:
    """To be closed. It answers from before Spark starts, so that a probe finds it."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._job: Job | None = None
        self._queue_messages: dict[str, int] = {}
        self._finished_tasks: dict[int, int] = {}
        self._closed = threading.Event()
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

    def watch_tasks(self, tracker: Any) -> None:
        """A long batch, or a long read of the ledger, is not stuck while its tasks keep ending."""
        self._every(_TASKS_SECONDS, partial(self._look_at_tasks, tracker))

    def watch(self, job: Job) -> None:
        self._job = job
        if self._settings.source.queue:
            self._every(_QUEUE_SECONDS, partial(self._look_at_queue, job.source.sqs()))

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _reply(self, path: str) -> _Reply:
        if path == "/metrics":
            text = generate_latest(Exposition(self._settings.job, self._reading))
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, text
        if path != "/healthz":
            return HTTPStatus.NOT_FOUND, _TEXT, b"There are /metrics and /healthz.\n"
        if cause := self._stuck_on():
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{cause}\n".encode()
        return HTTPStatus.OK, _TEXT, b"ok\n"

    def _stuck_on(self) -> str | None:
        return self._metrics.stuck_on(self._settings.metrics.stuck_after_seconds)

    def _reading(self) -> Reading:
        backlog = self._job.unloaded() if self._job else None
        return Reading(
            self._metrics.counts(), bool(self._stuck_on()), backlog, self._queue_messages
        )

    def _look_at_tasks(self, tracker: Any) -> None:
        try:
            stages = filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))
            finished = {stage.stageId: stage.numCompletedTasks for stage in stages}
        except (Py4JError, OSError):
            log.debug("Spark's tasks cannot be seen; the job will say why.", exc_info=True)
            return
        if finished != self._finished_tasks:
            self._finished_tasks = finished
            self._metrics.beat()

    def _look_at_queue(self, sqs: "Sqs") -> None:
        try:
            self._queue_messages = asdict(sqs.depth())
        except IcefeedError as error:
            self._queue_messages = {}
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
