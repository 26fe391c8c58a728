"""Hands events to OpenLineage's client in a thread, so that no load waits for its transport."""

import threading
from contextvars import copy_context
from queue import SimpleQueue

from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import RunEvent

from icefeed.logs import log, redacted

LAST_WAIT_SECONDS = 5.0


class Sender:
    """Sends events in order. One that the transport fails to send is logged, and lost."""

    def __init__(self) -> None:
        self._events: SimpleQueue[RunEvent | None] = SimpleQueue()
        # The context has the feed's name for the log.
        self._thread = threading.Thread(target=copy_context().run, args=(self._run,), daemon=True)
        self._thread.start()

    def send(self, event: RunEvent) -> None:
        if self._thread.is_alive():
            self._events.put(event)

    def close(self) -> None:
        """Waits a short while for the events that are not sent yet."""
        self._events.put(None)
        self._thread.join(LAST_WAIT_SECONDS)
        if self._thread.is_alive():
            log.warning(
                "OpenLineage may miss this run, as its transport is not done after %g s.",
                LAST_WAIT_SECONDS,
            )

    def _run(self) -> None:
        # A transport is anyone's code, and may raise anything.
        try:
            client = OpenLineageClient()
            while event := self._events.get():
                try:
                    client.emit(event)
                except Exception as error:  # noqa: BLE001
                    _warn(error)
            client.close()
        except Exception as error:  # noqa: BLE001
            _warn(error)


def _warn(error: Exception) -> None:
    log.warning("Reporting to OpenLineage has failed: %s", redacted(repr(error)))
