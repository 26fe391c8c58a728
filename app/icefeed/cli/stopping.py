"""The ways in which a running job is asked to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icefeed.errors import IcefeedError
from icefeed.job.submit import is_submitted
from icefeed.logs import log

_PARENT_SECONDS = 0.5


def stop_on_signals(stop: threading.Event) -> None:
    """The first signal lets the batch in hand finish. A second ends the process, which is safe."""

    def on_signal(*_: object) -> None:
        stop.set()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)


def stop_with_spark_submit(stop: threading.Event) -> None:
    """It passes no signal on, and would leave an idle job behind until its next trigger."""
    parent = os.getppid()

    def watch() -> None:
        while not stop.wait(_PARENT_SECONDS):
            if os.getppid() != parent:
                log.warning("spark-submit has ended, so the job stops.")
                stop.set()

    if is_submitted():
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def pid_file() -> Iterator[None]:
    """Tells a hook which process to signal."""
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
