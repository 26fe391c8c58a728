"""Worker processes, started as tasks need them. A death costs only its own task."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from icefeed.engines.resources import Resources
from icefeed.errors import WorkerDied
from icefeed.worker.warming import warm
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


def shared_pool(resources: Resources) -> "Pool":
    """Returns the pool of all feeds that share these resources."""
    return resources.get(Pool, lambda: closing(Pool(usable_cores())))


class Pool:
    """Up to `size` worker processes, which all feeds of a process share. It must be closed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads = ThreadPoolExecutor(size, "icefeed-worker")
        self._started: list[Worker] = []
        self._idle: deque[Worker] = deque()
        self._starters = ThreadPoolExecutor(size, "icefeed-starter")
        self._warming: Callable[[], None] = warm
        self._starting_workers = 0
        self._waiting_calls = 0
        self._changed = threading.Condition()
        """Guards the workers and the counts, and tells when a worker has become idle."""

    def warm(self, function: Callable[[], None]) -> None:
        """Starts a worker ahead of its first task. Each new worker first runs the function.

        Only one is ever started in this way, since there may be nothing to load.
        """
        with self._changed:
            self._warming = function
            if not self._started:
                self._start_worker()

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
        self._starters.shutdown(wait=False)
        for worker in list(self._started):
            worker.close()

    def _call(self, function: Callable[[], _Result]) -> _Result:
        worker = self._take_worker()
        try:
            if not worker.close.alive:  # `close` is a finalizer, which has run if it has died.
                raise WorkerDied("it ended as it started")
            return worker.call(function)
        finally:
            with self._changed:
                if worker.close.alive:
                    self._idle.append(worker)
                    self._changed.notify()
                else:
                    self._started.remove(worker)

    def _take_worker(self) -> Worker:
        """Returns an idle worker. If there is none, it starts one, and takes the first to be ready.

        A start takes longer than many a task, so a busy worker is often free again before that.
        """
        with self._changed:
            self._waiting_calls += 1
            try:
                while not self._idle:
                    if self._starting_workers < self._waiting_calls:
                        self._start_worker()
                    self._changed.wait()
                return self._idle.pop()
            finally:
                self._waiting_calls -= 1

    def _start_worker(self) -> None:
        """Starts a worker, which becomes idle once it is warm. The caller holds the lock."""
        worker = Worker()
        self._started.append(worker)
        self._starters.submit(self._warm_up, worker)
        self._starting_workers += 1

    def _warm_up(self, worker: Worker) -> None:
        """Whatever fails here fails again in the worker's first task, which reports it."""
        try:
            worker.call(self._warming)
        finally:
            with self._changed:
                self._starting_workers -= 1
                self._idle.append(worker)
                self._changed.notify()
