"""A child process that runs pickled functions for this one.

`multiprocessing` is not used: it imports the caller's script again, which few notebooks and
schedulers survive, and one worker's death would break its whole pool.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import cloudpickle

from icefeed.arrow_pandas import skip_pandas
from icefeed.errors import IcefeedError, WorkerDied

_T = TypeVar("_T")
_PARENT_CHECK_SECONDS = 0.5

# Environment variables that make mimalloc and glibc keep freed memory. By default both would hand
# each block's memory back to the kernel, and fault it in again for the next.
ALLOCATORS = {
    "MIMALLOC_PURGE_DELAY": "10000",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 1024**2),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 1024**2),
}


class Worker:
    """A process that runs one function at a time. It ends with `close`, or with its parent."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **ALLOCATORS, **os.environ}
            | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C lets the batch in hand finish.
        )
        self.close = weakref.finalize(self, _kill, self._process)

    def call(self, function: Callable[[], _T]) -> _T:
        """Runs the function in the worker, and returns its result or raises its error.

        Raises WorkerDied if the process ends, after which this worker is of no more use.
        """
        process = self._process
        request = cloudpickle.dumps(function)
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as death:
            self.close()
            raise WorkerDied(f"it ended with status {process.returncode}") from death
        if error:
            raise error
        return result  # type: ignore[no-any-return]


def _kill(process: Any) -> None:
    process.kill()
    process.wait()
    with suppress(BrokenPipeError):  # It died before it had read its task.
        process.stdin.close()


def serve() -> None:
    """Answers requests in the worker until stdin closes, as it does when the parent ends."""
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    skip_pandas()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            answers.write(_answer(pickle.load(sys.stdin.buffer)))
            answers.flush()


def _end_with_parent(parent: int) -> None:
    """Ends the worker in the middle of a task, if its parent is killed, as a scheduler may do."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def _answer(request: bytes) -> bytes:
    """Runs a pickled function, and returns the pickled pair of its result and its error."""
    try:
        return pickle.dumps((pickle.loads(request)(), None))
    except Exception as error:  # noqa: BLE001
        if not isinstance(error, IcefeedError):
            error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
        return pickle.dumps((None, error))  # The parent raises it.
