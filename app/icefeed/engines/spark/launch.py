"""Starts Spark's JVM where neither spark-submit nor the caller has, and ends it at exit."""

import atexit
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway

from icefeed.config.settings import Settings
from icefeed.engines.catalogs import is_local_master
from icefeed.engines.spark.java import find_java
from icefeed.engines.spark.platforms import installed_spark_version, supported_release
from icefeed.engines.spark.process import process_spark
from icefeed.errors import IcefeedError
from icefeed.logs import log, logs_as_json
from icefeed.storage.scratch import process_folder
from icefeed.worker.warming import warm

# Only these must be known when the JVM starts. The rest stay off its command line, and out of `ps`.
_LAUNCH_KEYS = ("spark.driver.", "spark.jars", "spark.master")
# A hundred times Java's defaults. With those, optimising code that runs only briefly takes a third
# of a merge's CPU time. The code that handles the rows of a large merge still gets optimised.
OPTIMISING_LATER = (
    "-XX:Tier4InvocationThreshold=500000",
    "-XX:Tier4CompileThreshold=1500000",
    "-XX:Tier4BackEdgeThreshold=4000000",
)
_JVM_EXIT_SECONDS = 30
_STDERR_DRAIN_SECONDS = 1


def launch_jvm(settings: Settings, loads_once: bool, decrypts: bool) -> None:
    """Starts the JVM, unless this process has one already. No session is started.

    `loads_once` says that it serves a single run of one feed, and `decrypts` that a feed has a
    PGP key.
    """
    if SparkContext._gateway is not None:
        return
    spark_version = installed_spark_version()
    supported_release("Spark", spark_version)
    find_java(spark_version)

    defaults = {"PYSPARK_PYTHON": sys.executable}
    if is_local_master(settings.spark.get("spark.master", "local")):
        defaults["SPARK_LOCAL_IP"] = "127.0.0.1"
    # Unlike settings on the JVM's command line, these variables yield to spark-defaults.conf.
    options = _java_options(settings, loads_once)
    if decrypts:
        # Iceberg and Hadoop buffer their uploads there, where a kill would leave decrypted rows.
        options += [f'"-D{key}={process_folder()}"' for key in ("java.io.tmpdir", "hadoop.tmp.dir")]
    options.append(os.environ.get("SPARK_SUBMIT_OPTS", ""))
    temporary = {
        "SPARK_DRIVER_MEMORY": os.environ.get("SPARK_DRIVER_MEMORY", "2g"),
        "SPARK_SUBMIT_OPTS": " ".join(options),
    }
    launch = {"spark.ui.showConsoleProgress": "false"}
    launch |= {key: value for key, value in settings.spark.items() if key.startswith(_LAUNCH_KEYS)}
    try:
        with ThreadPoolExecutor(1) as background:
            importing = background.submit(warm)
            with process_spark.launch_environment(defaults, temporary):
                conf = SparkConf().setAll(list(launch.items()))
                SparkContext._ensure_initialized(gateway=_launch_quiet_gateway(conf))
            importing.result()
        atexit.register(_end_jvm)
    except PySparkRuntimeError as error:
        raise IcefeedError(
            "Spark's JVM did not start; its own message is above. Check the `spark` section."
        ) from error


def _java_options(settings: Settings, loads_once: bool) -> list[str]:
    options = []
    default_folder = os.path.join(os.environ.get("SPARK_HOME", "/"), "conf")
    conf_folder = os.environ.get("SPARK_CONF_DIR") or default_folder
    if not (log.isEnabledFor(logging.DEBUG) or Path(conf_folder, "log4j2.properties").exists()):
        log_settings = Path(__file__).with_name("log4j2.properties").as_uri()
        options.append(f"-Dicefeed.log={'json' if logs_as_json() else 'text'}")
        options.append(f"-Dlog4j2.configurationFile={log_settings}")
    destination = settings.destination
    is_append = destination.format == "iceberg" and destination.mode == "append"
    if loads_once and is_append and destination.writer != "spark" and not settings.has_sql:
        # The JVM will hardly see a row, and its optimising compiler would take the workers' cores.
        options += ["-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=240m"]
    elif loads_once and destination.is_keyed:
        options += OPTIMISING_LATER
    return options


def _launch_quiet_gateway(conf: SparkConf) -> Any:
    """Starts the JVM, and passes on all its standard error but one warning.

    Spark starts Java with a flag that makes it warn, which would have cron mail every run.
    """
    read_end, write_end = os.pipe()

    def relay() -> None:
        with open(read_end, "rb") as lines:
            for line in lines:
                if not line.startswith(b"WARNING: Using incubator modules"):
                    with suppress(OSError):  # The log's reader has gone; the JVM must go on.
                        os.write(2, line)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    atexit.register(relaying.join, _STDERR_DRAIN_SECONDS)
    with open(write_end, "wb") as stderr:
        return launch_gateway(conf, {"stderr": stderr})  # type: ignore[no-untyped-call]


def _end_jvm() -> None:
    """Ends the JVM and waits for it.

    It ends by itself when its input closes, but would outlive this process by a moment.
    """
    gateway: Any = SparkContext._gateway
    # py4j's thread may still be releasing Java objects, and would log the JVM's end as an error.
    gateway._gateway_client.is_connected = False
    gateway.proc.stdin.close()
    try:
        gateway.proc.wait(_JVM_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        log.warning("Spark's JVM did not end within %d s, and is killed.", _JVM_EXIT_SECONDS)
        gateway.proc.kill()
