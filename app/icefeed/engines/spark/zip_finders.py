"""Keeps an executor's Python from reading the indexes of Spark's zip files before every task.

PySpark has each of Python's module finders refresh itself before a task. On a cluster, PySpark is
imported from a zip file, with a finder for each of its packages, and each reads the whole index.
That takes longer than many a task.
"""

import sys
from collections.abc import Callable
from typing import TypeVar
from zipimport import zipimporter

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


def call_without_zip_finders(
    function: Callable[[_Argument], _Result], argument: _Argument
) -> _Result:
    """Drops the finders of zip files, and calls the function. An import makes those it needs."""
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimporter):
            del sys.path_importer_cache[path]
    return function(argument)
