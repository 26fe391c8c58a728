"""Runs a module, and prints the moment at which its Spark session is ready."""

import runpy
import sys
import time

from pyspark.sql import SparkSession

_get_or_create = SparkSession.Builder.getOrCreate


def _stamping(builder):
    session = _get_or_create(builder)
    print(f"ready at {time.time()}", flush=True)
    return session


if __name__ == "__main__":
    SparkSession.Builder.getOrCreate = _stamping
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
