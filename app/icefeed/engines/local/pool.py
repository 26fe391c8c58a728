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
    """In a container, its share: a worker for each of the host's would not fit its memory."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


class Pool:
    """To be closed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads = ThreadPoolExecutor(size, "icefeed-worker")
        self._started: list[Worker] = []
        self._idle: deque[Worker] = deque()
        self._warming: Future[None] | None = None

    def warm(self, function: Callable[[], None]) -> None:
        """Only one, since there may be nothing to load."""
        self._warming = self._warming or self._threads.submit(self._call, function)

    def map(
        self,
        function: Callable[[_Task], _Result],
        tasks: Sequence[_Task],
        in_hand: list[Future[Any]],
    ) -> list[_Result]:
        """Each caller queues only a few tasks at a time, so another's need not wait for them all.

        Meanwhile they are `in_hand`.
        """
        if len(tasks) == 1 and self._warming:
            wait([self._warming])  # Sooner than a new one would be ready.

        def run(task: _Task) -> _Result:
            return self._threads.submit(self._call, partial(function, task)).result()

        few = ThreadPoolExecutor(self._size)
        try:
            in_hand += (futures := [few.submit(run, task) for task in tasks])
            wait(futures)
        finally:
            few.shutdown(wait=False, cancel_futures=True)
            in_hand.clear()
        return [future.result() for future in futures]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._started:
            worker.close()

    def _call(self, function: Callable[[], _Result]) -> _Result:
        try:
            worker = self._idle.pop()
        except IndexError:
            self._started.append(worker := Worker())
        try:
            return worker.call(function)
        finally:
            (self._idle.append if worker.close.alive else self._started.remove)(worker)
