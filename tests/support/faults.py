"""Faults at a named step of a batch.

As a program: POINT ACTION SECONDS, then icefeed's arguments. Each batch takes SECONDS longer.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from icefeed import hooks
from icefeed.cli.main import main
from icefeed.errors import TransientError
from icefeed.logs import log

BATCH_POINTS = ["before_ledger", "after_ledger", "after_rejects", "after_rows"]
RECOVERY_POINTS = ["after_void", "after_rejects_void", "after_delete"]


class Crash(BaseException):
    """Not an Exception, so that no handler of the job's sees it."""


def at(point, action):
    """Run `action` the first time that `point` is reached.

    A `before_` point lies after the marker was checked, right before the catalog is asked.
    """
    reached = []

    def observe(name, *about):
        if name.replace("commit", _step(*about) if about else "") == point and not reached:
            reached.append(name)
            action()

    hooks.observers.append(observe)
    return reached


@contextmanager
def on_log(text, action):
    """Ends a fault once the job has logged it, which it must."""
    seen = []

    def watch(record):
        if text in record.getMessage():
            seen.append(action())
        return True

    log.addFilter(watch)
    try:
        yield
    finally:
        log.removeFilter(watch)
    assert seen, f"never logged: {text}"


def slow_down(seconds):
    hooks.observers.append(lambda point, *_: point == "before_staging" and time.sleep(seconds))


def crash():
    raise Crash


def freeze():
    """Stops this process and its children right here.

    A signal to the whole process may go to another thread, and this one would run on for a while.
    """
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getpgid(child.pid) == os.getpgrp():
                child.suspend()
    signal.raise_signal(signal.SIGSTOP)


def lose_reply():
    raise TransientError("The reply was lost.")


def compact_and_expire(feed):
    """Upkeep from outside, on all three tables, until only the newest snapshot is left."""
    for table in ("{t}", "{t}_files", "{t}_rejects"):
        if feed.format == "delta":
            feed.sql(f"OPTIMIZE {table}")
            trim_log(feed, table.removeprefix("{t}"))
            continue
        options = "options => map('rewrite-all', 'true')"
        feed.sql(f"CALL icefeed.system.rewrite_data_files(table => '{table}', {options})")
        feed.sql(f"CALL icefeed.system.expire_snapshots('{table}', TIMESTAMP '2999-01-01')")


def trim_log(feed, suffix):
    """As Delta does once the commits before a checkpoint have passed their retention."""
    table = feed.delta(suffix)
    table.create_checkpoint()
    for file in (feed.place(suffix) / "_delta_log").glob("0*"):
        if int(file.name[:20]) < table.version():
            file.unlink()


def _step(table, marker):
    is_void = marker.void
    if table.startswith("the draft of "):
        return "draft"
    if table.endswith("_files"):
        return "ledger"
    if table.endswith("_deletes"):
        return "deletes_void" if is_void else "deletes"
    if table.endswith("_rejects"):
        return "rejects_void" if is_void else "rejects"
    return "void" if is_void else "rows"


if __name__ == "__main__":
    actions = {
        "kill": lambda: os.killpg(0, signal.SIGKILL),
        "freeze": freeze,
        "lose_reply": lose_reply,
    }
    at(sys.argv[1], actions[sys.argv[2]])
    slow_down(float(sys.argv[3]))
    main(sys.argv[4:])
