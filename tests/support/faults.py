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
from icefeed.logs import log
from icefeed.tables import jvm
from icefeed.tables.iceberg import IcebergTable
from icefeed.tables.marker import MARKER_PREFIX, decode_marker

BATCH_POINTS = ["before_ledger", "after_ledger", "after_rejects", "after_rows"]
RECOVERY_POINTS = ["after_void", "after_rejects_void", "after_delete"]


class Crash(BaseException):
    """Not an Exception, so that no handler of the job's sees it."""


def at(point, action, patch=setattr):
    """Run `action` the first time that `point` is reached.

    A `before_` point lies after the marker was checked, right before the catalog is asked.
    """
    swap, delete = IcebergTable._swap, IcebergTable.delete_batch
    reached = []

    def reach(name):
        if name == point and not reached:
            reached.append(name)
            action()

    def watched_swap(table, transaction):
        step = _step(table, transaction)
        reach(f"before_{step}")
        swap(table, transaction)
        reach(f"after_{step}")

    def watched_delete(table, *arguments):
        delete(table, *arguments)
        reach("after_delete")

    patch(IcebergTable, "_swap", watched_swap)
    patch(IcebergTable, "delete_batch", watched_delete)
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
    exception = jvm.iceberg("exceptions.CommitStateUnknownException")
    cause = jvm.java("java.net.SocketTimeoutException")("Read timed out")
    raise Py4JJavaError("the reply was lost", exception(cause))


def compact_and_expire(feed):
    """Upkeep from outside, on all three tables, until only the newest snapshot is left."""
    for table in ("{t}", "{t}_files", "{t}_rejects"):
        options = "options => map('rewrite-all', 'true')"
        feed.sql(f"CALL icefeed.system.rewrite_data_files(table => '{table}', {options})")
        feed.sql(f"CALL icefeed.system.expire_snapshots('{table}', TIMESTAMP '2999-01-01')")


def _step(table, transaction):
    old, new = transaction.startMetadata(), transaction.currentMetadata()
    (key,) = (
        key
        for key in new.properties()
        if key.startswith(MARKER_PREFIX) and new.property(key, None) != old.property(key, None)
    )
    is_void = decode_marker(new.property(key, None), table.name).void
    if table.name.endswith("_files"):
        return "ledger"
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
