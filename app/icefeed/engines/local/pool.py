"""Worker processes, started as tasks need them. A death costs only its own task."""

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from icefeed.worker_process import Worker

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def usable_cores() -> int:
    """Returns how many cores this process may use.

    In a container that is its share: a worker for each of the host's would not fit its memory.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    if not limit.exists():
        return cores
    quota, period = limit.read_text().split()
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


class Pool:
    """Up to `size` worker processes, which all feeds of a process share. It must be closed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads = ThreadPoolExecutor(size, "icefeed-worker")
        self._started: list[Worker] = []
        self._idle: deque[Worker] = deque()
        self._warming: Future[None] | None = None

    def warm(self, function: Callable[[], None]) -> None:
        """Starts a worker ahead of its first task, and has it run the function.

        Only one is ever started in this way, since there may be nothing to load.
        """
        if self._warming is None:
            self._warming = self._threads.submit(self._call, function)

    def map(
        self,
        function: Callable[[_Task], _Result],
        tasks: Sequence[_Task],
        running: list[Future[Any]],
    ) -> list[_Result]:
        """Runs the function on each task in a worker, and returns the results in their order.

        Each caller queues only a few tasks at a time, so another's need not wait for them all.
        Meanwhile the list `running` holds the tasks' futures, for a report of progress.
        """
        if len(tasks) == 1 and self._warming:
            wait([self._warming])  # That worker is ready sooner than a new one would be.

        def run(task: _Task) -> _Result:
            return self._threads.submit(self._call, partial(function, task)).result()

        submitters = ThreadPoolExecutor(self._size)
        try:
            futures = [submitters.submit(run, task) for task in tasks]
            running.extend(futures)
            wait(futures)
        finally:
            submitters.shutdown(wait=False, cancel_futures=True)
            running.clear()
        return [future.result() for future in futures]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.close()

    def _call(self, function: Callable[[], _Result]) -> _Result:
        """Runs the function in an idle worker, or in a new one."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker()
            self._started.append(worker)
        try:
            return worker.call(function)
        finally:
            if worker.close.alive:  # `close` is a finalizer, which has run if the worker has died.
                self._idle.append(worker)
            else:
                self._started.remove(worker)
