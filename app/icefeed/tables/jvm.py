"""Reaches the JVM's classes, and turns Java exceptions into ours."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from py4j.java_gateway import JavaClass
from py4j.protocol import Py4JJavaError
from pyspark import SparkContext
from pyspark.errors.exceptions.captured import CapturedException
from pyspark.sql import SparkSession

from icefeed.errors import IcefeedError, PassingFault

JAVA_ERRORS = (Py4JJavaError, CapturedException)

_PASSING = {
    *("CommitFailedException", "CommitStateUnknownException", "ServiceFailureException"),
    *("ServiceUnavailableException", "ConcurrentModificationException", "ThrottlingException"),
    *("SocketException", "SocketTimeoutException", "UnknownHostException", "TTransportException"),
    *("NoHttpResponseException", "ConnectionClosedException", "ApiCallTimeoutException"),
    *("SQLTransientException", "SQLRecoverableException", "InternalServiceException"),
    *("OperationTimeoutException", "RetryableException", "InterruptedIOException"),
    *("AWSServiceThrottledException", "AWSStatus500Exception", "AWSNoResponseException"),
}
_PASSING_TEXT = (
    *("Status Code: 5", "Status Code: 429", "SlowDown", "ExpiredToken", "token has expired"),
    *("Found conflicting files", "Missing required files to delete", "Found new conflicting"),
    *("CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND", "FetchFailed", "ExecutorLostFailure"),
)
# Any other error may quote a row, whose text must not decide what happens next.
_OF_THE_PLATFORM = {
    *("SdkException", "RESTException", "ValidationException", "NotFoundException"),
    *("SQLException", "IOException", "SparkException", "FetchFailedException"),
}
_SQL_STATES_OF_DATA = ("22", "23", "38", "39", "P0")
_DEEPEST_CAUSE = 16


def java(name: str) -> Any:
    """A class by its full name, without py4j's round trip for each package on the way."""
    gateway: Any = SparkContext._gateway
    return JavaClass(name, gateway._gateway_client)


def iceberg(name: str) -> Any:
    return java(f"org.apache.iceberg.{name}")


def catalyst(name: str) -> Any:
    return java(f"org.apache.spark.sql.catalyst.{name}")


def listed(items: Any) -> list[Any]:
    """Of Scala's Seq."""
    return [items.apply(index) for index in range(items.size())]


def copied(iterable: Any) -> Any:
    """As a list, because py4j cannot call the iterator of a class that is not public."""
    return iceberg("relocated.com.google.common.collect.Lists").newArrayList(iterable)


def activate(spark: SparkSession) -> None:
    """For this thread. Without an active session, Spark falls back on its default settings."""
    java("org.apache.spark.sql.classic.SparkSession").setActiveSession(spark._jsparkSession)


def strings(values: list[str]) -> Any:
    gateway: Any = SparkContext._gateway
    array = gateway.new_array(java("java.lang.String"), len(values))
    for index, value in enumerate(values):
        array[index] = value
    return array


def as_dict(java_map: Any) -> dict[str, str]:
    """In two calls, however many entries it has."""
    copy = java("java.util.HashMap")(java_map)
    return dict(json.loads(iceberg("util.JsonUtil").mapper().writeValueAsString(copy)))


def sequence(items: list[Any]) -> Any:
    """Scala's Seq."""
    return java("org.apache.spark.api.python.PythonUtils").toSeq(items)


def nothing() -> Any:
    """Scala's None."""
    return java("scala.Option").empty()


class JavaFailure:
    """A Java exception and its causes."""

    def __init__(self, error: Exception) -> None:
        self.classes: set[str] = set()
        self.messages: list[str] = []
        self.kind = type(error).__name__
        """The innermost class."""
        self.of_spark: Any = None
        """The innermost that has one of Spark's error conditions."""
        last: set[str] = set()
        cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
        while cause is not None and len(self.messages) < _DEEPEST_CAUSE:
            kind, last = cause.getClass(), set()
            self.kind = str(kind.getSimpleName())
            self.messages.append(cause.getMessage() or self.kind)
            while kind is not None:
                last.add(kind.getSimpleName())
                kind = kind.getSuperclass()
            self.classes |= last
            has_condition = java("org.apache.spark.SparkThrowable")._java_lang_class.isInstance
            self.of_spark = (
                cause if has_condition(cause) and cause.getCondition() else self.of_spark
            )
            cause = cause.getCause()
        self.messages = self.messages or [str(error)]
        state = (self.of_spark and self.of_spark.getSqlState()) or ""
        self._is_trusted = bool(last & _OF_THE_PLATFORM) and not state.startswith(
            _SQL_STATES_OF_DATA
        )

    def says(self, *phrases: str) -> bool:
        """For the faults that have no class of their own."""
        return self._is_trusted and any(p in message for p in phrases for message in self.messages)

    @property
    def is_passing(self) -> bool:
        return bool(self.classes & _PASSING) or self.says(*_PASSING_TEXT) or self._lost_a_file()

    def _lost_a_file(self) -> bool:
        """Another writer has replaced or expired a file of the version that was being read."""
        on_iceberg = "NotFoundException" in self.classes and not self.says(".metadata.json")
        return on_iceberg or self.says("FAILED_READ_FILE.FILE_NOT_EXIST")

    def __str__(self) -> str:
        ends = (self.messages[0], self.messages[-1])
        outer, inner = (_gist(message) for message in ends)
        return outer if inner in outer else f"{outer} ({inner})"


@contextmanager
def translated(attempt: str) -> Iterator[None]:
    """`attempt` completes "Cannot ..."."""
    try:
        yield
    except JAVA_ERRORS as error:
        failure = JavaFailure(error)
        if failure.says("SQLITE_BUSY", "SQLITE_LOCKED"):
            raise PassingFault(
                f"Cannot {attempt}: another process, perhaps a frozen one, has locked catalog.db."
            ) from error
        if failure.is_passing:
            raise PassingFault(f"Cannot {attempt}: {failure}.") from error
        raise IcefeedError(
            f"Cannot {attempt}: {failure}. LOG_LEVEL=DEBUG shows the full trace."
        ) from error


def _gist(message: str) -> str:
    """The first line, or for a Python worker's traceback the last."""
    lines = message.partition("\n\tat ")[0].strip().splitlines() or [""]
    if "Traceback (most recent call last)" in message:
        lines = lines[
            max(i for i, line in enumerate(lines) if i == 0 or line.startswith(" ")) + 1 :
        ]
        return " ".join(lines).rstrip(".")
    return lines[0].rstrip(".")
