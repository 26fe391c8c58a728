"""Reads typed files and workbooks in another process, for the commands that have no workers.

Arrow trusts the offsets in a Parquet or ORC file, so one flipped bit can end its process.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from icefeed.errors import BrokenFile, WorkerDied
from icefeed.worker_process import Worker

_T = TypeVar("_T")
_of_thread = threading.local()


def read_apart(format_: str, read: Callable[[], _T]) -> _T:
    """Raises BrokenFile if `read` ends the process."""
    if format_ not in ("parquet", "orc", "xlsx"):
        return read()
    worker: Worker = vars(_of_thread).pop("worker", None) or _started()
    try:
        result = worker.call(read)
    except WorkerDied as death:
        raise BrokenFile(
            "reading it ended the process, so it is damaged or too large; write and upload it again"
        ) from death
    except Exception:
        _of_thread.worker = worker
        raise
    _of_thread.worker = worker
    return result


def end_reader() -> None:
    if worker := vars(_of_thread).pop("worker", None):
        worker.close()


def _started() -> Worker:
    worker = Worker()
    worker.call(int)  # No file is to blame if it cannot even start.
    return worker
