"""The process from which a local Spark forks its Python workers: PySpark's own, started faster.

Spark puts PySpark's zip file and a jar first on the path. A worker then compiles PySpark anew,
and reads the index of both again before every task.
"""

import gc
import sys
from importlib.machinery import PathFinder


def main() -> None:
    folders = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    if all(PathFinder.find_spec(name, folders) for name in ("pyspark", "py4j")):
        sys.path[:] = folders
        sys.path_importer_cache.clear()
    from pyspark import daemon

    if daemon.worker_main.__module__ == "pyspark.worker":  # Not one that only plans a query.
        from icefeed.worker.warming import warm

        warm()
    gc.freeze()  # A worker collects its garbage after every task.
    daemon.manager()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
