"""Reads typed files and workbooks in another process, for the commands that have no workers.

Arrow trusts the offsets in a Parquet or ORC file, so one flipped bit can end its process.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from icefeed.errors import BrokenFile, WorkerDied
from icefeed.worker_process import Worker

_T = TypeVar("_T")
_ISOLATED_FORMATS = ("parquet", "orc", "xlsx")
_this_thread = threading.local()
"""Each thread keeps its worker process here between calls, as `worker`."""


def read_isolated(format_: str, read: Callable[[], _T]) -> _T:
    """Calls `read`, in another process if a damaged file of this format could end this one.

    Raises BrokenFile if that process ends.
    """
    if format_ not in _ISOLATED_FORMATS:
        return read()
    worker = _take_idle_worker() or _start_worker()
    try:
        result = worker.call(read)
    except WorkerDied as death:
        raise BrokenFile(
            "reading it ended the process, so it is damaged or too large; write and upload it again"
        ) from death
    except Exception:
        _this_thread.worker = worker
        raise
    _this_thread.worker = worker
    return result


def close_isolated_reader() -> None:
    """Ends the process that has read for this thread, if there is one."""
    if worker := _take_idle_worker():
        worker.close()


def _take_idle_worker() -> Worker | None:
    worker: Worker | None = vars(_this_thread).pop("worker", None)
    return worker


def _start_worker() -> Worker:
    worker = Worker()
    worker.call(int)  # No file is to blame if it cannot even start.
    return worker
