"""How Spark starts its Python workers, and starting them before they are needed."""

import os
import site
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark import SparkContext

import icefeed
from icefeed.logs import log
from icefeed.staging.warming import warm

DAEMON_KEY, OWN_DAEMON = "spark.python.daemon.module", "icefeed.job.worker_daemon"

# Both allocators would hand each block's memory back to the kernel, and fault it in again.
_ALLOCATORS = {
    "MIMALLOC_PURGE_DELAY": "10000",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 1024**2),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 1024**2),
}
_WATCH_SECONDS = 0.1


def worker_defaults(conf: Mapping[str, str], is_own_local_spark: bool) -> dict[str, str]:
    environment = {key: value for key, value in _ALLOCATORS.items() if key not in os.environ}
    root = Path(icefeed.__file__).parents[1]
    is_same_python = os.environ.get("PYSPARK_PYTHON") == sys.executable
    is_users_choice = DAEMON_KEY in conf or "spark.executorEnv.PYTHONPATH" in conf
    daemon = {}
    if is_own_local_spark and is_same_python and root.is_dir() and not is_users_choice:
        daemon = {DAEMON_KEY: OWN_DAEMON}
        environment |= {} if str(root) in site.getsitepackages() else {"PYTHONPATH": str(root)}
    return daemon | {f"spark.executorEnv.{key}": value for key, value in environment.items()}


@contextmanager
def warming_workers(context: SparkContext, needs_s3: bool) -> Iterator[None]:
    """They start while the driver opens the tables and looks for files."""
    tag = f"icefeed-warming-{uuid.uuid4().hex}"

    def run() -> None:
        try:
            context.addJobTag(tag)
            cores = context.defaultParallelism
            context.parallelize(range(cores), cores).foreach(partial(warm, needs_s3=needs_s3))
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
