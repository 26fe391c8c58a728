"""Spark's settings, as far as they are known without starting it. This imports no PySpark.

Both engines go by them, so that a job has the same catalog and time zone on either.
"""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from icefeed.engines.spark.platforms import spark_home, supported
from icefeed.engines.spark.process import process_spark
from icefeed.errors import ConfigError
from icefeed.logs import hide_secrets

_PROPERTY = re.compile(r"^[ \t]*(spark\.[^\s=:]+)[ \t]*[=:]?[ \t]*(.*?)[ \t]*$", re.MULTILINE)


def is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def submitted_conf() -> dict[str, str]:
    """The settings of the JVM that is already there."""
    from pyspark import SparkConf, SparkContext

    SparkContext._ensure_initialized()
    return dict(SparkConf().getAll())


def callers_session() -> Any:
    """Returns the session that runs in this process, unless there is none or it is icefeed's."""
    # Another feed's thread may be in the middle of importing the module.
    session_class = getattr(sys.modules.get("pyspark.sql"), "SparkSession", None)
    if process_spark.has_own_session or session_class is None:
        return None
    return session_class._instantiatedSession


def settings_of(session: Any) -> dict[str, str]:
    jvm, found = session._jvm, session._jsparkSession.conf().getAll()
    return dict(jvm.java.util.HashMap(jvm.scala.collection.JavaConverters.mapAsJavaMap(found)))


def checked_spark() -> str:
    """PySpark's version, before anything imports what another may lack."""
    from pyspark.version import __version__

    supported("Spark", __version__)
    return __version__


def known_conf(section: Mapping[str, str], session: Any) -> dict[str, str]:
    """A running Spark wins over the config's `spark` section, which wins over any file."""
    if session is not None:
        if not hasattr(session, "_jsparkSession"):
            raise ConfigError("A Spark Connect session cannot run icefeed. Pass a classic one.")
        current = {"spark.sql.defaultCatalog": session.catalog.currentCatalog()}
        conf = {"spark.sql.extensions": "", **section, **settings_of(session), **current}
    elif is_submitted():
        conf = {**section, **submitted_conf()}
    else:
        conf = {**_of_a_launch(), **section}
    hide_secrets(conf)
    return conf


def where_configured(section: Mapping[str, str]) -> str | None:
    if section:
        return "the config has a `spark` section"
    if _arguments():
        return "PYSPARK_SUBMIT_ARGS is set"
    if _of_a_launch():
        return "spark-defaults.conf has settings"
    return hadoop_configured()


def hadoop_configured() -> str | None:
    """Only a JVM reads those files."""
    folders = [_conf_folder(), Path(os.environ.get("HADOOP_CONF_DIR") or _conf_folder())]
    files = (file for folder in folders for file in folder.glob("*-site.xml"))
    return next((f"{file} has settings" for file in files), None)


def _conf_folder() -> Path:
    return Path(os.environ.get("SPARK_CONF_DIR") or spark_home() / "conf")


def _arguments() -> list[str]:
    words = shlex.split(os.environ.get("PYSPARK_SUBMIT_ARGS", ""))
    words = [word for word in words if word != "pyspark-shell"]
    return [part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]


def _of_a_launch() -> dict[str, str]:
    flags = list(pairwise(_arguments()))
    file = Path(dict(flags).get("--properties-file") or _conf_folder() / "spark-defaults.conf")
    text = file.read_text(errors="replace") if file.exists() else ""
    lines = re.sub(r"\\\r?\n[ \t]*", "", text)
    conf = {key: re.sub(r"\\(.)", r"\1", value) for key, value in _PROPERTY.findall(lines)}
    conf |= dict(value.partition("=")[::2] for flag, value in flags if flag in ("--conf", "-c"))
    return conf | ({"spark.master": master} if (master := dict(flags).get("--master")) else {})
