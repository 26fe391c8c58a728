"""Starts Spark, or joins the one that spark-submit started. The user's settings always win."""

import atexit
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

import icefeed
from icefeed.config.settings import Settings
from icefeed.engines.catalogs import (
    CatalogChoice,
    check_exists,
    choose_catalog,
    is_local_master,
    needed_jars,
)
from icefeed.engines.spark import jars
from icefeed.engines.spark.conf import (
    callers_session,
    is_submitted,
    known_conf,
    own_sessions,
    settings_of,
    submitted_conf,
)
from icefeed.engines.spark.hadoop import add_s3_defaults, s3a_settings
from icefeed.engines.spark.java import find_java
from icefeed.engines.spark.jvm import clone_session, iceberg, java, translated
from icefeed.engines.spark.platforms import (
    DELTA_EXTENSION,
    ICEBERG_CATALOG,
    S3A,
    SQLITE,
    Jar,
    Jars,
    installed_spark,
    jars_for,
    supported,
)
from icefeed.engines.spark.versions import activate, prepare_embedded_catalog, query_error_loggers
from icefeed.engines.spark.workers import DAEMON_KEY, OWN_DAEMON, worker_defaults
from icefeed.errors import IcefeedError, JvmEnded
from icefeed.logs import SECRET_KEYS, hide_secrets, log, logs_as_json
from icefeed.worker.warming import warm

# Only these must be known when the JVM starts. The rest stay off its command line, and out of `ps`.
_LAUNCH_KEYS = ("spark.driver.", "spark.jars", "spark.master")
_JVM_EXIT_SECONDS = 30
_LAST_WORDS_SECONDS = 1
_LOCAL_DEFAULTS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
    "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    # A batch with a merge needs more compiled queries than the 100 that Spark keeps.
    "spark.sql.codegen.cache.maxEntries": "2000",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": str(os.cpu_count() or 1),
    "spark.sql.session.timeZone": "UTC",
}
# Spark 3.5 would turn a value that does not cast into null.
_ANSI = {"spark.sql.ansi.enabled": "true"}
# Or the tasks of one feed's large batch would all go before another's small one.
_FOR_MANY = {"spark.scheduler.mode": "FAIR"}
_starting = threading.RLock()
_added: set[str] = set()
"""A class of each jar that icefeed has added to this JVM."""


@dataclass(frozen=True)
class Session:
    """A copy of Spark's session that has one feed's catalog."""

    spark: SparkSession
    choice: CatalogChoice
    conf: dict[str, str]
    """What the user set, in Spark's and Hadoop's configuration or the `spark` section."""


@contextmanager
def open_session(
    settings: Settings,
    given: SparkSession | None = None,
    creates: bool = False,
    keeps_running: bool = False,
    is_for_many: bool = False,
) -> Iterator[Session]:
    """A session of the caller's is left running, and as it was."""
    with ExitStack() as stack:
        with _starting:
            given = given or callers_session()
            conf = known_conf(settings.spark, given)
            if given is None and not is_submitted():
                check_exists(choose_catalog(settings, conf), creates)  # It need not wait for Java.
                _launch_jvm(settings, loads_once=creates and not (keeps_running or is_for_many))
                conf = submitted_conf() | settings.spark
                hide_secrets(conf)
            hadoop = given and given.sparkContext._jsc.hadoopConfiguration()
            site = s3a_settings(hadoop or java("org.apache.hadoop.conf.Configuration")())
            check_exists(choice := choose_catalog(settings, site | conf), creates)
            needed = needed_jars(
                settings, choice, conf, _fitting(settings), lambda jar: _spark_has(jar.probe_class)
            )
            added = _load_jars(needed, conf)
            base = given or stack.enter_context(
                _own(settings, choice, (_FOR_MANY if is_for_many else {}) | conf, ui=keeps_running)
            )
            with translated("hand icefeed's code to Spark"):
                _ship(base.sparkContext, added)
        options = _ANSI | choice.options | prepare_embedded_catalog(choice)
        spark = stack.enter_context(_copy_of(base, options | conf))
        try:
            yield Session(spark, choice, site | conf)
        except (Py4JError, ConnectionError, IcefeedError) as error:
            if _jvm_is_running():
                raise
            raise JvmEnded(
                "Spark's JVM has ended; it may have been killed or run out of memory. Nothing is "
                "lost: start again."
            ) from error


@contextmanager
def _own(
    settings: Settings, choice: CatalogChoice, conf: dict[str, str], ui: bool
) -> Iterator[SparkSession]:
    """The feeds of one process share it, and the last one stops it."""
    own_sessions.append(spark := own_sessions[0] if own_sessions else None)
    try:
        own_sessions[-1] = spark = spark or _started(settings, choice, conf, ui)
        yield spark
    finally:
        with _starting:
            if len(own_sessions) == 1 and spark and _jvm_is_running():
                spark.stop()
            own_sessions.pop()


def _started(
    settings: Settings, choice: CatalogChoice, conf: dict[str, str], ui: bool
) -> SparkSession:
    is_local = is_local_master(conf.get("spark.master", "local"))
    defaults = _quiet_log() | worker_defaults(conf, is_local and not is_submitted())
    defaults["spark.redaction.regex"] = f"(?i){SECRET_KEYS}"
    if not is_submitted():
        defaults |= {"spark.ui.enabled": str(ui).lower()} | (_LOCAL_DEFAULTS if is_local else {})
    builder = SparkSession.builder.config(map=dict(defaults | choice.options | conf))
    if conf.get("spark.app.name", "pyspark-shell") == "pyspark-shell":
        builder = builder.appName(f"icefeed {settings.job}")
    on_interrupt = signal.getsignal(signal.SIGINT)
    with translated("start Spark"):
        spark = builder.getOrCreate()
    if signal.getsignal(signal.SIGINT) is not on_interrupt:  # PySpark has put in its own.
        signal.signal(signal.SIGINT, on_interrupt)
    # Delta's faster listing calls Hadoop's client, which a jar of Spark's own cannot see in ours.
    sees_s3a = _spark_has(S3A) or not _spark_has(DELTA_EXTENSION)
    add_s3_defaults(spark.sparkContext._jsc.hadoopConfiguration(), lists_faster=sees_s3a)
    # When the JVM ends first, this thread would print a stack trace beside our own message.
    accumulators: Any = spark.sparkContext._accumulatorServer
    accumulators.handle_error = lambda *_: log.debug("Lost the JVM.", exc_info=True)
    return spark


@contextmanager
def _copy_of(base: SparkSession, conf: Mapping[str, str]) -> Iterator[SparkSession]:
    active, spark = SparkSession._activeSession, clone_session(base)
    own = spark._jsparkSession.sessionState().conf()
    for key, value in conf.items() - settings_of(base).items():
        own.setConfString(key, value)
    activate(spark)
    for logger in (heard := [logger for logger in query_error_loggers() if not logger.disabled]):
        logger.disabled = True
    try:
        yield spark
    finally:
        for logger in heard:
            logger.disabled = False
        SparkSession._activeSession = active
        if _jvm_is_running():
            activate(base)


def _jvm_is_running() -> bool:
    try:
        return not java("org.apache.spark.util.ShutdownHookManager").inShutdown()
    except (Py4JError, ConnectionError):
        return False


def _launch_jvm(settings: Settings, loads_once: bool) -> None:
    if SparkContext._gateway is not None:
        return
    supported("Spark", spark := installed_spark())
    find_java(spark)
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if is_local_master(settings.spark.get("spark.master", "local")):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    # Unlike settings on its command line, these yield to spark-defaults.conf.
    options = [*_java_options(settings, loads_once), os.environ.get("SPARK_SUBMIT_OPTS", "")]
    defaults = {
        "SPARK_DRIVER_MEMORY": os.environ.get("SPARK_DRIVER_MEMORY", "2g"),
        "SPARK_SUBMIT_OPTS": " ".join(options),
    }
    launch = {"spark.ui.showConsoleProgress": "false"}
    launch |= {key: value for key, value in settings.spark.items() if key.startswith(_LAUNCH_KEYS)}
    try:
        with ThreadPoolExecutor(1) as meanwhile:
            imported = meanwhile.submit(warm)
            with _in_environment(defaults):
                conf = SparkConf().setAll(list(launch.items()))
                SparkContext._ensure_initialized(gateway=_quiet_gateway(conf))
            imported.result()
        atexit.register(_end_own_jvm)
    except PySparkRuntimeError as error:
        raise IcefeedError(
            "Spark's JVM did not start; its own message is above. Check the `spark` section."
        ) from error


@contextmanager
def _in_environment(values: dict[str, str]) -> Iterator[None]:
    before = {key: os.environ[key] for key in values if key in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values:
            del os.environ[key]
        os.environ.update(before)


def _quiet_gateway(conf: SparkConf) -> Any:
    """Spark starts Java with a flag that makes it warn, which would have cron mail every run."""
    reading, writing = os.pipe()

    def relay() -> None:
        with open(reading, "rb") as lines:
            for line in lines:
                if not line.startswith(b"WARNING: Using incubator modules"):
                    with suppress(OSError):  # The log's reader has gone; the JVM must go on.
                        os.write(2, line)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    atexit.register(relaying.join, _LAST_WORDS_SECONDS)
    with open(writing, "wb") as stderr:
        return launch_gateway(conf, {"stderr": stderr})  # type: ignore[no-untyped-call]


def _end_own_jvm() -> None:
    """It ends by itself when its input closes, but would outlive this process by a moment."""
    gateway: Any = SparkContext._gateway
    gateway.proc.stdin.close()
    try:
        gateway.proc.wait(_JVM_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        log.warning("Spark's JVM did not end within %d s, and is killed.", _JVM_EXIT_SECONDS)
        gateway.proc.kill()


def _java_options(settings: Settings, loads_once: bool) -> list[str]:
    options, destination = [], settings.destination
    folder = os.environ.get("SPARK_CONF_DIR") or os.path.join(
        os.environ.get("SPARK_HOME", "/"), "conf"
    )
    if not (log.isEnabledFor(logging.DEBUG) or Path(folder, "log4j2.properties").exists()):
        log_settings = Path(__file__).with_name("log4j2.properties").as_uri()
        options.append(f"-Dicefeed.log={'json' if logs_as_json() else 'text'}")
        options.append(f"-Dlog4j2.configurationFile={log_settings}")
    is_append = (destination.format, destination.mode) == ("iceberg", "append")
    if loads_once and is_append and destination.writer != "spark" and not settings.has_sql:
        # The JVM will hardly see a row, and its optimising compiler would take the workers' cores.
        options += ["-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=240m"]
    return options


def _class_loader() -> Any:
    return java("java.lang.Thread").currentThread().getContextClassLoader()


def _spark_has(probe_class: str) -> bool:
    """Of its own, and not from an earlier feed of this process."""
    name = probe_class.replace(".", "/") + ".class"
    return probe_class not in _added and _class_loader().getResource(name) is not None


def _fitting(settings: Settings) -> Jars:
    """Raises if Spark's own jars for the destination are of a version that will not do."""
    is_delta = settings.destination.format == "delta"
    if is_delta and _spark_has(DELTA_EXTENSION):
        supported("Delta", java("io.delta.package").VERSION())
    has_iceberg = not is_delta and _spark_has(ICEBERG_CATALOG)
    spark = java("org.apache.spark.package").SPARK_VERSION()
    return jars_for(spark, iceberg("IcebergBuild").version() if has_iceberg else None)


def _load_jars(needed: list[Jar], conf: dict[str, str]) -> list[Path]:
    """Add what Spark lacks to its running JVM, the only way that also works in spark-submit."""
    loader = _class_loader()
    paths = [jars.fetch(jar, conf.get("spark.jars.ivySettings")) for jar in needed]
    for path in paths:
        loader.addURL(java("java.net.URI")(path.as_uri()).toURL())
    _added.update(jar.probe_class for jar in needed)
    if SQLITE in needed:
        # Spark wraps the driver, so that an Iceberg on its own class path can see it too.
        registry = java("org.apache.spark.sql.execution.datasources.jdbc.DriverRegistry")
        registry.register(SQLITE.probe_class)
    return paths


def _quiet_log() -> dict[str, str]:
    """Spark logs every task at INFO unless someone has said otherwise."""
    system = java("java.lang.System")
    configured = (
        system.getProperty("log4j2.configurationFile")
        or system.getProperty("log4j.configurationFile")
        or _class_loader().getResource("log4j2.properties")
    )
    return {} if configured or log.isEnabledFor(logging.DEBUG) else {"spark.log.level": "ERROR"}


def _ship(context: SparkContext, added_jars: list[Path]) -> None:
    """Executors get this very code; only its dependencies must be installed there."""
    package, archive = Path(icefeed.__file__).parent, Path(context._temp_dir, "icefeed.zip")
    # Otherwise it came by --py-files, which ships it; or our own daemon has it already.
    if (
        package.is_dir()
        and context.getConf().get(DAEMON_KEY) != OWN_DAEMON
        and not archive.exists()
    ):
        shutil.make_archive(str(archive.with_suffix("")), "zip", package.parent, package.name)
        context.addPyFile(str(archive))
    scheme = "local:" if os.environ.get("ICEFEED_JARS_ON_EXECUTORS") == "true" else "file:"
    for jar in () if is_local_master(str(context.master)) else added_jars:
        context._jsc.addJar(scheme + jar.as_uri().removeprefix("file:"))
