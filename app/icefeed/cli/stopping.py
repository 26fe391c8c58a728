"""The ways in which a running job is asked to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from icefeed.api import is_submitted
from icefeed.errors import IcefeedError
from icefeed.logs import log

_PARENT_CHECK_SECONDS = 0.5


@contextmanager
def stop_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` on SIGINT or SIGTERM, which lets the batch in hand finish.

    A second signal ends the process at once, which is safe.
    """

    def on_signal(*_: object) -> None:
        stop()
        for number in old_handlers:
            signal.signal(number, signal.SIG_DFL)

    old_handlers = {
        number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def stop_with_spark_submit(stop: Callable[[], None]) -> None:
    """Calls `stop` when the spark-submit that started this process has ended.

    spark-submit passes no signal on, and would leave an idle job behind until its next trigger.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        log.warning("spark-submit has ended, so the job stops.")
        stop()

    if is_submitted():
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def pid_file() -> Iterator[None]:
    """Keeps the process id in $ICEFEED_PID_FILE, if set, so that a hook knows whom to signal."""
    if not (name := os.environ.get("ICEFEED_PID_FILE")):
        yield
        return
    try:
        Path(name).write_text(f"{os.getpid()}\n")
    except OSError as error:
        raise IcefeedError(
            f"Cannot write {name}: {error.strerror}. Change or unset ICEFEED_PID_FILE."
        ) from error
    try:
        yield
    finally:
        Path(name).unlink(missing_ok=True)
