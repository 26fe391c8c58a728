"""Reaches the JVM's classes, and turns Java exceptions into ours."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from typing import Any

from py4j.java_gateway import JavaClass
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import SparkContext
from pyspark.errors.exceptions.captured import CapturedException
from pyspark.sql import SparkSession

from icefeed.errors import AccessDenied, IcefeedError, TransientError

JAVA_ERRORS = (Py4JJavaError, CapturedException)

_TRANSIENT = {
    *("CommitFailedException", "CommitStateUnknownException", "ServiceFailureException"),
    *("ServiceUnavailableException", "ConcurrentModificationException", "ThrottlingException"),
    *("SocketException", "SocketTimeoutException", "UnknownHostException", "TTransportException"),
    *("NoHttpResponseException", "ConnectionClosedException", "ApiCallTimeoutException"),
    *("SQLTransientException", "SQLRecoverableException", "InternalServiceException"),
    *("OperationTimeoutException", "RetryableException", "InterruptedIOException"),
    *("AWSServiceThrottledException", "AWSStatus500Exception", "AWSNoResponseException"),
    *("FetchFailedException", "SparkFileNotFoundException"),
}
_TRANSIENT_CONDITIONS = (
    *("CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND", "_LEGACY_ERROR_TEMP_3007"),  # The same on Spark 3.5.
    "FAILED_READ_FILE.FILE_NOT_EXIST",
)
_DENIED = {"ForbiddenException", "NotAuthorizedException", "AccessDeniedException"}
# A REST catalog's other statuses have no class of their own, and before 1.10 no number either.
_TRANSIENT_REPLY = re.compile(r"Unable to process(: | \(code: (408|429|502|504))")
_TRANSIENT_AWS_CODES = ("SlowDown", "ExpiredToken", "ExpiredTokenException", "ThrottlingException")
_SQLITE_BUSY_OR_LOCKED = (5, 6)
_DEEPEST_CAUSE = 16


def java(name: str) -> Any:
    """A class by its full name, without py4j's round trip for each package on the way."""
    gateway: Any = SparkContext._gateway
    return JavaClass(name, gateway._gateway_client)


def iceberg(name: str) -> Any:
    return java(f"org.apache.iceberg.{name}")


def catalyst(name: str) -> Any:
    return java(f"org.apache.spark.sql.catalyst.{name}")


def class_loader() -> Any:
    return java("java.lang.Thread").currentThread().getContextClassLoader()


def is_jvm_running() -> bool:
    try:
        return not java("org.apache.spark.util.ShutdownHookManager").inShutdown()
    except (Py4JError, ConnectionError):
        return False


def from_seq(items: Any) -> list[Any]:
    """Of Scala's Seq."""
    return [items.apply(index) for index in range(items.size())]


def java_list(iterable: Any) -> Any:
    """As a list, because py4j cannot call the iterator of a class that is not public."""
    return iceberg("relocated.com.google.common.collect.Lists").newArrayList(iterable)


def clone_session(spark: SparkSession) -> SparkSession:
    """With its catalogs, functions and views. No later change reaches the other."""
    return SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())


def java_array(kind: str, values: list[Any]) -> Any:
    gateway: Any = SparkContext._gateway
    made = gateway.new_array(java(kind), len(values))
    for index, value in enumerate(values):
        made[index] = value
    return made


def string_array(values: list[str]) -> Any:
    return java_array("java.lang.String", values)


def as_dict(java_map: Any) -> dict[str, str]:
    """In two calls, however many entries it has."""
    copy = java("java.util.HashMap")(java_map)
    return dict(json.loads(iceberg("util.JsonUtil").mapper().writeValueAsString(copy)))


def to_seq(items: list[Any]) -> Any:
    """Scala's Seq."""
    return java("org.apache.spark.api.python.PythonUtils").toSeq(items)


def scala_none() -> Any:
    """Scala's None."""
    return java("scala.Option").empty()


class JavaFailure:
    """A Java exception and its causes."""

    def __init__(self, error: Exception) -> None:
        self.classes: set[str] = set()
        self.messages: list[str] = []
        self.kind = type(error).__name__
        """The innermost class."""
        self.spark_error: Any = None
        """The innermost that has one of Spark's error conditions."""
        self.is_locked = self.is_denied = self._is_of_service = self._aborted_a_stage = False
        own: set[str] = set()
        cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
        while cause is not None and len(self.messages) < _DEEPEST_CAUSE:
            kind, own = cause.getClass(), set()
            self.kind = str(kind.getSimpleName())
            self.messages.append(cause.getMessage() or self.kind)
            while kind is not None:
                own.add(kind.getSimpleName())
                kind = kind.getSuperclass()
            self.classes |= own
            self._note_codes(cause, own)
            cause = cause.getCause()
        self.messages = self.messages or [str(error)]

    @property
    def is_transient(self) -> bool:
        """By types and codes alone: a message may quote a row, which must decide nothing."""
        condition = self.spark_error.getErrorClass() if self.spark_error else None
        return (
            bool(self.classes & _TRANSIENT)
            or self._is_of_service
            or self.is_locked
            or condition in _TRANSIENT_CONDITIONS
            or self.lost_an_executor
            # Another writer has replaced or expired a file of the version that was being read.
            or "NotFoundException" in self.classes
        )

    @property
    def lost_an_executor(self) -> bool:
        """Any other end of a stage has the task's own exception as its cause."""
        return self.kind == "SparkException" and self._aborted_a_stage and not self.spark_error

    def _note_codes(self, cause: Any, classes: set[str]) -> None:
        if java("org.apache.spark.SparkThrowable")._java_lang_class.isInstance(cause):
            self.spark_error = cause if cause.getErrorClass() else self.spark_error
            frames = cause.getStackTrace()
            self._aborted_a_stage = len(frames) > 0 and "DAGScheduler" in frames[0].getClassName()
        if "SQLiteException" in classes:
            self.is_locked |= cause.getErrorCode() & 0xFF in _SQLITE_BUSY_OR_LOCKED
        if "AwsServiceException" in classes:
            status, details = cause.statusCode(), cause.awsErrorDetails()
            code = details.errorCode() if details else None
            self._is_of_service |= status >= 500 or status == 429 or code in _TRANSIENT_AWS_CODES
            self.is_denied |= status == 403
        if self.kind == "RESTException":
            self._is_of_service |= bool(_TRANSIENT_REPLY.match(self.messages[-1]))
        self.is_denied |= bool(classes & _DENIED)

    def __str__(self) -> str:
        ends = (self.messages[0], self.messages[-1])
        outer, inner = (_gist(message) for message in ends)
        return outer if inner in outer else f"{outer} ({inner})"


@contextmanager
def translated(attempt: str, may_conflict: bool = False) -> Iterator[None]:
    """`attempt` completes "Cannot ...". Iceberg reports a conflict like any invalid request."""
    try:
        yield
    except JAVA_ERRORS as error:
        failure = JavaFailure(error)
        if failure.is_locked:
            raise TransientError(
                f"Cannot {attempt}: another process, perhaps a frozen one, has locked catalog.db."
            ) from error
        if failure.is_transient or (may_conflict and "ValidationException" in failure.classes):
            raise TransientError(f"Cannot {attempt}: {failure}.") from error
        raise (AccessDenied if failure.is_denied else IcefeedError)(
            f"Cannot {attempt}: {failure}. LOG_LEVEL=DEBUG shows the full trace."
        ) from error


def _gist(message: str) -> str:
    """The first line, or for a Python worker's traceback the last."""
    lines = message.partition("\n\tat ")[0].strip().splitlines() or [""]
    if "Traceback (most recent call last)" in message:
        frames = (i for i, line in enumerate(lines) if line.startswith('  File "'))
        said = dropwhile(lambda line: line.startswith(" "), lines[max(frames, default=0) :])
        return " ".join(said).rstrip(".")
    return lines[0].rstrip(".")
