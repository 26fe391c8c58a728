"""The failures that icefeed expects. An error's type, never its text, decides what happens next."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One mistake in a config, or one thing that a job could not reach."""

    key: str
    """The config key or the check that it is about. It is empty if there is no single one."""
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class IcefeedError(Exception):
    """An expected failure, which stops the command. Its message names the cause and next step."""

    exit_status = 1


class ConfigError(IcefeedError):
    """The config or the command line is wrong."""

    exit_status = 2

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        """Makes the message the one problem, with no key, unless `problems` are given."""
        super().__init__(message)
        self.problems = list(problems) or [Problem("", message)]

    @classmethod
    def at(cls, key: str, message: str) -> "ConfigError":
        """Returns the error for one mistake in a key of the config, or in a flag."""
        problem = Problem(key, message)
        return cls(str(problem), [problem])


class NoCatalogYet(IcefeedError):
    """The embedded catalog is missing, and only `run` creates it."""


class TransientError(IcefeedError):
    """A failure that a retry may cure, such as throttling or a conflict. No file is blamed."""

    def __init__(self, message: str, kind: str = "table") -> None:
        """`kind` is what failed, for the metrics: the tables, the disk, or a cloud's service."""
        super().__init__(message)
        self.kind = kind


class BrokenFile(IcefeedError):
    """This file cannot be loaded. It is recorded as failed and the job goes on."""


class FileGone(IcefeedError):
    """The version of a file that was listed or announced is no longer there."""

    reason: str
    """The word for it in the ledger."""


class FileDeleted(FileGone):
    reason = "deleted"

    def __str__(self) -> str:
        return "it was deleted after it was found"


class FileOverwritten(FileGone):
    reason = "overwritten"

    def __str__(self) -> str:
        return "it changed after it was found"


class AccessDenied(IcefeedError):
    """A permission is missing. The message names it."""


class FileDenied(AccessDenied):
    """This file may not be read. Only other files can show whether the fault is its own."""


class NoBucket(IcefeedError):
    """The bucket or container does not exist."""


class JvmEnded(IcefeedError):
    """Spark's JVM is gone, or on its way out."""


class NeedsSpark(Exception):
    """Hands the work over to Spark. The message completes "Spark is needed, because ...".

    It is no IcefeedError, so that no handler of failures can swallow it.
    """


class Stopped(Exception):
    """The job was asked to stop while it waited."""


class WorkerDied(Exception):
    """A worker process, or its executor, ended in the middle of a task."""
