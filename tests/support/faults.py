"""Faults at a named step of a batch.

As a program: POINT ACTION SECONDS, then icefeed's arguments. Each batch takes SECONDS longer.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError

from icefeed.cli.main import main
from icefeed.job.stager import Stager
from icefeed.ledger import rejects
from icefeed.logs import log
from icefeed.tables import jvm
from icefeed.tables.delta.table import DeltaTable
from icefeed.tables.iceberg.table import IcebergTable

BATCH_POINTS = ["before_ledger", "after_ledger", "after_rejects", "after_rows"]
RECOVERY_POINTS = ["after_void", "after_rejects_void", "after_delete"]


class Crash(BaseException):
    """Not an Exception, so that no handler of the job's sees it."""


def at(point, action, patch=setattr):
    """Run `action` the first time that `point` is reached.

    A `before_` point lies after the marker was checked, right before the catalog is asked.
    """
    reached = []

    def reach(name):
        if name == point and not reached:
            reached.append(name)
            action()

    def watch(kind):
        swap = kind._swap

        def watched_swap(table, marker, change):
            step = _step(table, marker)
            reach(f"before_{step}")
            swap(table, marker, change)
            reach(f"after_{step}")

        patch(kind, "_swap", watched_swap)

    def watched_delete(*arguments, delete=rejects.delete_void):
        delete(*arguments)
        reach("after_delete")

    watch(IcebergTable)
    watch(DeltaTable)
    patch(rejects, "delete_void", watched_delete)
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
    stage = Stager.stage_files

    def slow_stage(*arguments):
        time.sleep(seconds)
        return stage(*arguments)

    Stager.stage_files = slow_stage


def crash():
    raise Crash


def lose_reply():
    raise Py4JJavaError(
        "the reply was lost", jvm.java("java.net.SocketTimeoutException")("timeout")
    )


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
    if table.name.endswith("_files"):
        return "ledger"
    if table.name.endswith("_deletes"):
        return "deletes_void" if is_void else "deletes"
    if table.name.endswith("_rejects"):
        return "rejects_void" if is_void else "rejects"
    return "void" if is_void else "rows"


if __name__ == "__main__":
    actions = {
        "kill": lambda: os.killpg(0, signal.SIGKILL),
        "freeze": lambda: os.killpg(0, signal.SIGSTOP),
        "lose_reply": lose_reply,
    }
    at(sys.argv[1], actions[sys.argv[2]])
    slow_down(float(sys.argv[3]))
    main(sys.argv[4:])
