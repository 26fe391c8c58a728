"""The state of Spark that all feeds of a process share.

A process has one JVM, one SparkContext, one set of log levels and one environment. Every change
that a feed makes to those goes through `process_spark`.

A job on the local engine imports this module too, so PySpark is imported only inside methods.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from icefeed.engines.spark.platforms import SQLITE, Jar

_LOG4J = "org.apache.logging.log4j"
# These log a failed task's error, which quotes the value that caused it.
_VALUE_QUOTING_LOGGERS = (
    "org.apache.spark.executor.Executor",
    "org.apache.spark.scheduler.TaskSetManager",
    "org.apache.spark.scheduler.DAGScheduler",
    "org.apache.spark.storage.BlockManager",
    "org.apache.spark.util.Utils",
)


class ProcessSpark:
    """Holds the process's Spark: its session, the jars added to it, and its log levels."""

    def __init__(self) -> None:
        self.start_lock = threading.RLock()
        """Held while a feed starts, joins or stops Spark."""
        self.own_session: Any = None
        """The session that icefeed has started, if any."""
        self._session_users = 0
        self._added_classes: set[str] = set()
        self._levels_lock = threading.Lock()
        self._batches_hiding_values = 0
        self._usual_levels: dict[str, Any] = {}
        self._sessions_hiding_errors = 0
        self._silenced_loggers: list[logging.Logger] = []

    @property
    def has_own_session(self) -> bool:
        """Whether icefeed runs a session of its own, or is just starting or stopping one."""
        return self._session_users > 0

    @contextmanager
    def sharing_own_session(self, start: Callable[[], Any]) -> Iterator[Any]:
        """Yields icefeed's own session. The first feed starts it, and the last to leave stops it.

        Enter this while holding `start_lock`.
        """
        self._session_users += 1
        try:
            if self.own_session is None:
                self.own_session = start()
            yield self.own_session
        finally:
            with self.start_lock:
                try:
                    if self._session_users == 1:
                        self._stop_own_session()
                finally:
                    self._session_users -= 1

    def _stop_own_session(self) -> None:
        """Stops the session, and forgets it even if that fails, so that no later feed gets it."""
        from icefeed.engines.spark.jvm import is_jvm_running

        try:
            if self.own_session is not None and is_jvm_running():
                self.own_session.stop()
        finally:
            self.own_session = None

    @contextmanager
    def keeping_interrupt_handler(self) -> Iterator[None]:
        """Puts back the handler of SIGINT, which PySpark replaces with its own as it starts."""
        handler = signal.getsignal(signal.SIGINT)
        yield
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)

    @contextmanager
    def active_copy(self, base: Any, conf: Mapping[str, str]) -> Iterator[Any]:
        """Yields a copy of the session with these settings, which is the active one meanwhile.

        PySpark's loggers that repeat each error in SQL are off for as long.
        """
        from pyspark.sql import SparkSession

        from icefeed.engines.spark.jvm import clone_session, is_jvm_running
        from icefeed.engines.spark.versions import activate

        active_before = SparkSession._activeSession
        copy = clone_session(base)
        java_conf = copy._jsparkSession.sessionState().conf()
        for key, value in conf.items():
            java_conf.setConfString(key, value)
        activate(copy)
        try:
            with self._hiding_query_errors():
                yield copy
        finally:
            SparkSession._activeSession = active_before
            if is_jvm_running():
                activate(base)

    @contextmanager
    def _hiding_query_errors(self) -> Iterator[None]:
        """Keeps PySpark's loggers of errors in SQL off, since those errors may quote values.

        The first session to enter turns them off, and the last to leave turns them back on.
        """
        from icefeed.engines.spark.versions import query_error_loggers

        with self._levels_lock:
            if not self._sessions_hiding_errors:
                loggers = query_error_loggers()
                self._silenced_loggers = [logger for logger in loggers if not logger.disabled]
                for logger in self._silenced_loggers:
                    logger.disabled = True
            self._sessions_hiding_errors += 1
        try:
            yield
        finally:
            with self._levels_lock:
                self._sessions_hiding_errors -= 1
                if not self._sessions_hiding_errors:
                    for logger in self._silenced_loggers:
                        logger.disabled = False

    def came_with(self, class_name: str) -> bool:
        """Whether Spark has this class of its own, and not from a jar that a feed has added."""
        from icefeed.engines.spark.jvm import class_loader

        if class_name in self._added_classes:
            return False
        return class_loader().getResource(class_name.replace(".", "/") + ".class") is not None

    def add_jars(self, paths: Mapping[Jar, Path]) -> None:
        """Adds jars to the running JVM, which is the only way that also works in spark-submit."""
        from icefeed.engines.spark.jvm import class_loader, java

        loader = class_loader()
        for path in paths.values():
            loader.addURL(java("java.net.URI")(path.as_uri()).toURL())
        self._added_classes.update(jar.probe_class for jar in paths)
        if SQLITE in paths:
            # Spark wraps the driver, so that an Iceberg on its own class path can see it too.
            registry = java("org.apache.spark.sql.execution.datasources.jdbc.DriverRegistry")
            registry.register(SQLITE.probe_class)

    @contextmanager
    def launch_environment(
        self, defaults: Mapping[str, str], temporary: Mapping[str, str]
    ) -> Iterator[None]:
        """Sets the environment variables that the JVM is to inherit.

        The `defaults` are set only where they are missing, and stay. The `temporary` ones are
        taken back at the end.
        """
        for key, value in defaults.items():
            os.environ.setdefault(key, value)
        before = {key: os.environ[key] for key in temporary if key in os.environ}
        os.environ.update(temporary)
        try:
            yield
        finally:
            for key in temporary:
                del os.environ[key]
            os.environ.update(before)

    @contextmanager
    def hiding_values_from_log(self) -> Iterator[None]:
        """Keeps the JVM's loggers that quote values off for as long as any batch needs that.

        The first batch to enter turns them off, and the last to leave restores their levels.
        """
        with self._levels_lock:
            if not self._batches_hiding_values:
                self._turn_off_quoting_loggers()
            self._batches_hiding_values += 1
        try:
            yield
        finally:
            with self._levels_lock:
                self._batches_hiding_values -= 1
                if not self._batches_hiding_values:
                    _set_levels(self._usual_levels)

    def _turn_off_quoting_loggers(self) -> None:
        from icefeed.engines.spark.jvm import java

        manager = java(f"{_LOG4J}.LogManager")
        self._usual_levels = {
            name: manager.getLogger(name).getLevel() for name in _VALUE_QUOTING_LOGGERS
        }
        _set_levels(dict.fromkeys(_VALUE_QUOTING_LOGGERS, java(f"{_LOG4J}.Level").OFF))


def _set_levels(levels: Mapping[str, Any]) -> None:
    from icefeed.engines.spark.jvm import java

    configurator = java(f"{_LOG4J}.core.config.Configurator")
    for name, level in levels.items():
        configurator.setLevel(name, level)


process_spark = ProcessSpark()
