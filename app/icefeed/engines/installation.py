"""Finds Spark's folders and Hadoop's settings on this machine, without importing PySpark."""

import importlib.util
import os
from pathlib import Path


def spark_home() -> Path:
    """Returns Spark's folder as PySpark finds it, without the time that its import takes."""
    package = importlib.util.find_spec("pyspark")
    installed = Path(package.origin).parent if package and package.origin else Path()
    return Path(os.environ.get("SPARK_HOME") or installed)


def spark_conf_folder() -> Path:
    return Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf")


def hadoop_configured() -> str | None:
    """Names a file of Hadoop's settings, if there is one. Only a JVM reads those files."""
    folders = [spark_conf_folder(), Path(os.environ.get("HADOOP_CONF_DIR") or spark_conf_folder())]
    files = (file for folder in folders for file in folder.glob("*-site.xml"))
    return next((f"{file} has settings" for file in files), None)
