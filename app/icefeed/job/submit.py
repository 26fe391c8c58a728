"""Whether spark-submit started this process, and with which settings."""

import os


def is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def submitted_conf() -> dict[str, str]:
    """The settings of the JVM that is already there."""
    from pyspark import SparkConf, SparkContext  # Commands without Spark need not wait for it.

    SparkContext._ensure_initialized()
    return dict(SparkConf().getAll())
