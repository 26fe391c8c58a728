"""Spark's Python workers: how they start, and what their failures mean."""

import os
import site
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkContext

import icefeed
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, translating_errors
from icefeed.engines.spark.zip_finders import call_without_zip_finders
from icefeed.errors import IcefeedError, TransientError, WorkerDied
from icefeed.logs import log
from icefeed.worker.warming import warm
from icefeed.worker_process import ALLOCATORS

DAEMON_KEY = "spark.python.daemon.module"
OWN_DAEMON = "icefeed.engines.spark.worker_daemon"

_WATCH_SECONDS = 0.1


def worker_defaults(conf: Mapping[str, str], is_own_local_spark: bool) -> dict[str, str]:
    """Returns the default settings for Spark's Python workers.

    A local Spark of icefeed's own forks them from `worker_daemon`, which starts faster.
    """
    environment = {key: value for key, value in ALLOCATORS.items() if key not in os.environ}
    root = Path(icefeed.__file__).parents[1]
    is_same_python = os.environ.get("PYSPARK_PYTHON") == sys.executable
    is_users_choice = DAEMON_KEY in conf or "spark.executorEnv.PYTHONPATH" in conf
    daemon = {}
    if is_own_local_spark and is_same_python and root.is_dir() and not is_users_choice:
        daemon = {DAEMON_KEY: OWN_DAEMON}
        if str(root) not in site.getsitepackages():
            environment["PYTHONPATH"] = str(root)
    return daemon | {f"spark.executorEnv.{key}": value for key, value in environment.items()}


@contextmanager
def warming_workers(context: SparkContext, modules: Sequence[str]) -> Iterator[None]:
    """Starts the workers in the background, while the driver opens tables and looks for files."""
    tag = f"icefeed-warming-{uuid.uuid4().hex}"

    def run() -> None:
        try:
            context.addJobTag(tag)
            cores = context.defaultParallelism
            context.parallelize(range(cores), cores).foreach(lambda _task: warm(*modules))
        except (Py4JError, OSError):
            # It was called off, or the first real task will meet the same fault and explain it.
            log.debug("The workers were not started ahead.", exc_info=True)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        while thread.is_alive():
            context.cancelJobsWithTag(tag)
            thread.join(_WATCH_SECONDS)


def run_tasks(
    context: SparkContext, function: Callable[[Any], Any], tasks: Sequence[Any]
) -> list[Any]:
    """Calls the function on the executors, in one Spark task for each of `tasks`."""
    run = partial(call_without_zip_finders, function)
    with translating_task_failures():
        return context.parallelize(tasks, len(tasks)).map(run).collect()


@contextmanager
def translating_task_failures() -> Iterator[None]:
    """Turns a task's failure into an IcefeedError, or WorkerDied if its process was lost."""
    with translating_errors("read files on the executors"):
        try:
            yield
        except JAVA_ERRORS as error:
            failure = JavaFailure(error)
            if _is_death(failure):
                raise WorkerDied(str(failure)) from error
            if "PythonException" in failure.classes and str(failure).startswith("ModuleNotFound"):
                raise IcefeedError(
                    f"The executors' Python lacks a package: {failure}. Install it there, or point "
                    "PYSPARK_PYTHON at a Python that has icefeed."
                ) from error
            raise


@contextmanager
def retrying_dead_workers() -> Iterator[None]:
    """Turns a lost worker into a TransientError, for tasks in which no one file is to blame."""
    try:
        yield
    except JAVA_ERRORS as error:
        failure = JavaFailure(error)
        if _is_death(failure) and not failure.is_transient:
            raise TransientError(f"A Python worker died in a merge: {failure}.") from error
        raise


def _is_death(failure: JavaFailure) -> bool:
    """Whether a task has lost its process. A worker's socket closes when the worker dies."""
    lost_socket = failure.innermost_class in ("EOFException", "SocketException")
    return failure.lost_an_executor or lost_socket
