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
from pyspark.sql import DataFrame, SparkSession

from icefeed.errors import AccessDenied, IcefeedError, TransientError

JAVA_ERRORS = (Py4JJavaError, CapturedException)

# The simple names of exceptions after which another try may succeed.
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
    "CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND",
    "_LEGACY_ERROR_TEMP_3007",  # The same on Spark 3.5.
    "FAILED_READ_FILE.FILE_NOT_EXIST",
)
_DENIED = {"ForbiddenException", "NotAuthorizedException", "AccessDeniedException"}
# A REST catalog's other statuses have no class of their own, and before 1.10 no number either.
_TRANSIENT_REPLY = re.compile(r"Unable to process(: | \(code: (408|429|502|504))")
_TRANSIENT_AWS_CODES = ("SlowDown", "ExpiredToken", "ExpiredTokenException", "ThrottlingException")
_SQLITE_BUSY_OR_LOCKED = (5, 6)
_DEEPEST_CAUSE = 16


def java(name: str) -> Any:
    """Returns a class by its full name, without py4j's round trip for each package on the way."""
    gateway: Any = SparkContext._gateway
    return JavaClass(name, gateway._gateway_client)


def iceberg(name: str) -> Any:
    """Returns a class of Iceberg's Java library."""
    return java(f"org.apache.iceberg.{name}")


def catalyst(name: str) -> Any:
    """Returns a class of Catalyst, Spark's query planner."""
    return java(f"org.apache.spark.sql.catalyst.{name}")


def class_loader() -> Any:
    return java("java.lang.Thread").currentThread().getContextClassLoader()


def is_jvm_running() -> bool:
    try:
        return not java("org.apache.spark.util.ShutdownHookManager").inShutdown()
    except (Py4JError, ConnectionError):
        return False


def is_instance(java_object: Any, java_class: Any) -> bool:
    return bool(java_class._java_lang_class.isInstance(java_object))


def clone_session(spark: SparkSession) -> SparkSession:
    """Copies a session with its catalogs, functions and views. No later change is shared."""
    return SparkSession(spark.sparkContext, spark._jsparkSession.cloneSession())


def analyzed_plan(frame: DataFrame) -> Any:
    """Returns a frame's logical plan, with its names resolved."""
    return frame._jdf.queryExecution().analyzed()


def hadoop_path(*parts: Any) -> Any:
    """Returns Hadoop's Path for a URL, or for a parent and a name."""
    return java("org.apache.hadoop.fs.Path")(*parts)


def java_list(iterable: Any) -> Any:
    """Copies a Java iterable to an ArrayList. py4j cannot call a non-public class's iterator."""
    return iceberg("relocated.com.google.common.collect.Lists").newArrayList(iterable)


def java_array(class_name: str, values: list[Any]) -> Any:
    gateway: Any = SparkContext._gateway
    array = gateway.new_array(java(class_name), len(values))
    for index, value in enumerate(values):
        array[index] = value
    return array


def string_array(values: list[str]) -> Any:
    return java_array("java.lang.String", values)


def as_dict(java_map: Any) -> dict[str, str]:
    """Copies a Java map of strings to Python in two calls, however many entries it has."""
    copy = java("java.util.HashMap")(java_map)
    return dict(json.loads(iceberg("util.JsonUtil").mapper().writeValueAsString(copy)))


def from_seq(items: Any) -> list[Any]:
    """Returns the items of a Scala Seq."""
    return [items.apply(index) for index in range(items.size())]


def to_seq(items: list[Any]) -> Any:
    """Returns a Scala Seq of these items."""
    return java("org.apache.spark.api.python.PythonUtils").toSeq(items)


def scala_some(value: Any) -> Any:
    return java("scala.Option").apply(value)


def scala_none() -> Any:
    return java("scala.Option").empty()


class JavaFailure:
    """A Java exception and its causes, read once so that Python can decide by them."""

    def __init__(self, error: Exception) -> None:
        self.classes: set[str] = set()
        """The simple names of the classes of all the causes, with their superclasses."""
        self.messages: list[str] = []
        """The message of each cause, the outermost first."""
        self.innermost_class = type(error).__name__
        self.spark_error: Any = None
        """The innermost cause that has one of Spark's error conditions."""
        self.is_locked = False
        """Whether another process has locked the embedded catalog's database."""
        self.is_denied = False
        self._is_service_fault = False
        self._aborted_a_stage = False
        cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
        while cause is not None and len(self.messages) < _DEEPEST_CAUSE:
            java_class = cause.getClass()
            self.innermost_class = str(java_class.getSimpleName())
            self.messages.append(cause.getMessage() or self.innermost_class)
            class_names = _with_superclasses(java_class)
            self.classes |= class_names
            self._note_codes(cause, class_names)
            cause = cause.getCause()
        if not self.messages:
            self.messages = [str(error)]

    @property
    def is_transient(self) -> bool:
        """Whether another try may succeed.

        Types and codes alone decide that: a message may quote a row, which must decide nothing.
        """
        condition = self.spark_error.getErrorClass() if self.spark_error else None
        return (
            bool(self.classes & _TRANSIENT)
            or self._is_service_fault
            or self.is_locked
            or condition in _TRANSIENT_CONDITIONS
            or self.lost_an_executor
            # Another writer has replaced or expired a file of the version that was being read.
            or "NotFoundException" in self.classes
        )

    @property
    def lost_an_executor(self) -> bool:
        """Whether a stage was aborted because an executor was lost.

        A stage that is aborted for any other reason has the task's own exception as its cause.
        """
        is_bare = self.innermost_class == "SparkException" and not self.spark_error
        return is_bare and self._aborted_a_stage

    def _note_codes(self, cause: Any, class_names: set[str]) -> None:
        """Notes what one cause's error code or HTTP status tells."""
        if is_instance(cause, java("org.apache.spark.SparkThrowable")):
            if cause.getErrorClass():
                self.spark_error = cause
            frames = cause.getStackTrace()
            self._aborted_a_stage = len(frames) > 0 and "DAGScheduler" in frames[0].getClassName()
        if "SQLiteException" in class_names:
            primary_code = cause.getErrorCode() & 0xFF
            self.is_locked |= primary_code in _SQLITE_BUSY_OR_LOCKED
        if "AwsServiceException" in class_names:
            status = cause.statusCode()
            details = cause.awsErrorDetails()
            code = details.errorCode() if details else None
            self._is_service_fault |= status >= 500 or status == 429 or code in _TRANSIENT_AWS_CODES
            self.is_denied |= status == 403
        if self.innermost_class == "RESTException":
            self._is_service_fault |= bool(_TRANSIENT_REPLY.match(self.messages[-1]))
        self.is_denied |= bool(class_names & _DENIED)

    def __str__(self) -> str:
        outer = _gist(self.messages[0])
        inner = _gist(self.messages[-1])
        return outer if inner in outer else f"{outer} ({inner})"


@contextmanager
def translating_errors(attempt: str, may_conflict: bool = False) -> Iterator[None]:
    """Turns a Java exception into an IcefeedError whose message is "Cannot <attempt>: ...".

    With `may_conflict`, a ValidationException is transient: Iceberg reports a conflict with another
    writer like any invalid request.
    """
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
        error_class = AccessDenied if failure.is_denied else IcefeedError
        raise error_class(
            f"Cannot {attempt}: {failure}. LOG_LEVEL=DEBUG shows the full trace."
        ) from error


def _with_superclasses(java_class: Any) -> set[str]:
    """Returns the simple names of a class and of all that it extends."""
    names = set()
    while java_class is not None:
        names.add(java_class.getSimpleName())
        java_class = java_class.getSuperclass()
    return names


def _gist(message: str) -> str:
    """Returns a message's first line or, of a Python worker's traceback, the exception's text."""
    lines = message.partition("\n\tat ")[0].strip().splitlines() or [""]
    if "Traceback (most recent call last)" in message:
        frames = (index for index, line in enumerate(lines) if line.startswith('  File "'))
        from_last_frame = lines[max(frames, default=0) :]
        exception = dropwhile(lambda line: line.startswith(" "), from_last_frame)
        return " ".join(exception).rstrip(".")
    return lines[0].rstrip(".")
