"""Finds Spark's folders and Hadoop's settings on this machine, without importing PySpark."""

import os
from importlib.util import find_spec
from pathlib import Path

from icefeed.errors import ConfigError, IcefeedError

# What a slim install leaves out, as pyproject.toml requires it.
_SPARK_LIBRARIES = {"pyspark": "pyspark>=3.5,<4.2", "pandas": "pandas>=2.2,<3"}


def require_spark_libraries(why: str) -> None:
    """Raises if Python lacks a library that Spark needs. `why` is the reason for using Spark."""
    if missing := [name for name in _SPARK_LIBRARIES if find_spec(name) is None]:
        requirements = " ".join(f'"{_SPARK_LIBRARIES[name]}"' for name in missing)
        raise ConfigError(
            f"Spark is needed, because {why}. This Python lacks {' and '.join(missing)}: "
            f"run `pip install {requirements}`."
        )


def spark_jar(pattern: str) -> Path:
    """Returns the one of Spark's own jars whose name matches, or raises if there is no Spark."""
    home = _spark_home()
    if home and (jar := next(home.glob(f"jars/{pattern}"), None)):
        return jar
    where = f"in {home}" if home else "in this Python"
    raise IcefeedError(f"There is no Spark {where}. Install pyspark, or set SPARK_HOME.")


def spark_conf_folder() -> Path | None:
    if folder := os.environ.get("SPARK_CONF_DIR"):
        return Path(folder)
    home = _spark_home()
    return home / "conf" if home else None


def hadoop_configured() -> str | None:
    """Names a file of Hadoop's settings, if there is one. Only a JVM reads those files."""
    folders = (spark_conf_folder(), os.environ.get("HADOOP_CONF_DIR"))
    files = (file for folder in folders if folder for file in Path(folder).glob("*-site.xml"))
    return next((f"{file} has settings" for file in files), None)


def _spark_home() -> Path | None:
    """Returns Spark's folder as PySpark finds it, without the time that its import takes."""
    if home := os.environ.get("SPARK_HOME"):
        return Path(home)
    package = find_spec("pyspark")
    return Path(package.origin).parent if package and package.origin else None
