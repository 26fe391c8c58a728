"""Reads a Delta table's log: which job made each commit, and whether one was rolled back.

A marker survives RESTORE and REPLACE TABLE, so only the log shows that its rows are gone.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, hadoop_path
from icefeed.tables.commits import Commit, Effect
from icefeed.tables.marker import MARKER_PREFIX
from icefeed.tables.merge_counts import MergeCounts

VOID_PREFIX = "icefeed.void."
ERASED_COMMIT = (
    '{"protocol":{"minReaderVersion":3,"minWriterVersion":7,'
    '"readerFeatures":["erasedVersion"],"writerFeatures":["erasedVersion"]}}'
)
"""What `erase` leaves of a recent commit. No client has that feature, so none takes it for a
commit that changed nothing."""
_BEFORE_THE_FIRST = -1
_DATA_CHANGE = r'^\{\s*"%s"\s*:.*"dataChange"\s*:\s*true'


@dataclass(frozen=True)
class _Commit:
    """What one file of the log says."""

    transactions: dict[str, int]
    """The versions that it sets, by their transaction ids."""
    goes_back_to: int | None
    """For a RESTORE or a REPLACE TABLE, the version whose rows it brought back."""
    effect: Effect
    millis: int
    metrics: dict[str, str]
    """What its operation has counted."""

    @property
    def job(self) -> str | None:
        markers = (id_ for id_ in self.transactions if id_.startswith(MARKER_PREFIX))
        return next((id_.removeprefix(MARKER_PREFIX) for id_ in markers), None)

    def landed_batch(self, job: str) -> int | None:
        """Returns the job's batch that landed in this commit, if one did."""
        is_void = VOID_PREFIX + job in self.transactions
        return None if is_void else self.transactions.get(MARKER_PREFIX + job)


@dataclass(frozen=True)
class Rollback:
    """The undoing of a job's last batch, and the last version before that happened."""

    batch: int
    version_before: int


class DeltaHistory:
    """The commits in one table's log."""

    def __init__(self, delta_log: Any, version_at: Callable[[str], int]) -> None:
        """`version_at` returns the version that the table had at a timestamp."""
        self._log = delta_log
        self._version_at = version_at
        self._checked_versions: dict[str, int] = {}
        """For each job, the last version that was found to have no rollback."""

    def find_rollback(self, job: str, version: int) -> Rollback | None:
        """Returns the rollback that has undone the job's last batch as of this version, if any.

        History that has expired counts as none.
        """
        checked_version = self._checked_versions.get(job)
        surviving_version = version  # The rows of later versions have been rolled back.
        earliest_jump = None
        for number in range(version, -1, -1):
            if number == checked_version and earliest_jump is None:
                break
            commit = self._read(number)
            if commit is None:
                break
            batch = commit.landed_batch(job)
            if batch is not None:
                if surviving_version < number and earliest_jump is not None:
                    return Rollback(batch, version_before=earliest_jump - 1)
                break
            if commit.goes_back_to is not None:
                earliest_jump = number
                if number <= surviving_version:
                    surviving_version = commit.goes_back_to
        self._checked_versions[job] = version
        return None

    def last_surviving_batch(self, job: str, version: int) -> int | None:
        """Returns the job's last batch whose rows this version has, or 0. None if it expired."""
        while version >= 0:
            if (commit := self._read(version)) is None:
                return None
            if (batch := commit.landed_batch(job)) is not None:
                return batch
            version = version - 1 if commit.goes_back_to is None else commit.goes_back_to
        return 0

    def commits(self, version: int) -> Iterator[Commit]:
        """Yields this version and those that it stems from. A RESTORE stands for its target."""
        while version >= 0 and (commit := self._read(version)):
            before = version - 1 if commit.goes_back_to is None else commit.goes_back_to
            is_first = before == _BEFORE_THE_FIRST
            if commit.goes_back_to is None or is_first:
                job = commit.job
                batch = commit.transactions[MARKER_PREFIX + job] if job else None
                yield Commit(version, commit.millis, commit.effect, job, batch, is_first)
            version = before

    def merge_counts(self, job: str, batch: int, version: int) -> MergeCounts:
        """Returns what the MERGE of a batch has done, which was decided by this version."""
        while version >= 0 and (commit := self._read(version)):
            if commit.transactions.get(MARKER_PREFIX + job) == batch:
                names = (f"numTargetRows{what}" for what in ("Inserted", "Updated", "Deleted"))
                return MergeCounts(*(int(commit.metrics.get(name, 0)) for name in names))
            version -= 1
        return MergeCounts()

    def oldest_commit_millis(self) -> int:
        """Returns the time of the oldest commit in the log."""
        pattern = hadoop_path(self._log.logPath(), "?" * 20 + ".json")
        return int(self._file_system.globStatus(pattern)[0].getModificationTime())

    def ends_with(self, snapshot: Any) -> bool:
        """Whether the snapshot is of the log's last commit.

        This needs no listing, which on a disk takes longer with each commit in the log.
        """
        version = snapshot.version()
        system = self._file_system
        # The next version is looked for first, since the log is trimmed from its start.
        if version < 0 or system.exists(self._path(version + 1)):
            return False
        with _ignoring_missing_file():
            modified = system.getFileStatus(self._path(version)).getModificationTime()
            return bool(modified == snapshot.logSegment().lastCommitFileModificationTimestamp())
        return False

    @cached_property
    def _file_system(self) -> Any:
        return self._log.logPath().getFileSystem(self._log.newDeltaHadoopConf())

    def _path(self, version: int) -> Any:
        return hadoop_path(self._log.logPath(), f"{version:020d}.json")

    def _read(self, version: int) -> _Commit | None:
        """Reads one commit. Returns None if the log no longer has it."""
        log = self._log
        text: Any = None
        with _ignoring_missing_file():
            text = log.store().read(self._path(version), log.newDeltaHadoopConf()).mkString("\n")
        if text in (None, ERASED_COMMIT):
            return None
        wanted = (line for line in text.split("\n") if '"txn"' in line or '"commitInfo"' in line)
        actions = list(map(json.loads, wanted))
        transactions = {a["txn"]["appId"]: a["txn"]["version"] for a in actions if "txn" in a}
        commit_info: dict[str, Any] = next(
            (action["commitInfo"] for action in actions if "commitInfo" in action), {}
        )
        effect = _effect(commit_info.get("operation", ""), text)
        goes_back_to = self._restored_version(commit_info, version)
        millis = commit_info.get("timestamp", 0)
        metrics = commit_info.get("operationMetrics") or {}
        return _Commit(transactions, goes_back_to, effect, millis, metrics)

    def _restored_version(self, commit_info: dict[str, Any], version: int) -> int | None:
        """Returns the version that a RESTORE or a REPLACE TABLE goes back to, or else None."""
        operation = commit_info.get("operation", "")
        parameters = commit_info.get("operationParameters", {})
        if "REPLACE TABLE" in operation:
            return _BEFORE_THE_FIRST
        if operation != "RESTORE":
            return None
        if (target := parameters.get("version")) is None:
            target = self._version_at(parameters.get("timestamp") or parameters["datetime"])
        return min(int(target), version - 1)


def _effect(operation: str, text: str) -> Effect:
    """Returns what a commit did to the table's rows, given the text of its file."""
    changes = {kind for kind in ("add", "remove") if re.search(_DATA_CHANGE % kind, text, re.M)}
    if "add" in changes and operation != "DELETE":
        return Effect.WRITES
    return Effect.DELETES if changes else Effect.NONE


@contextmanager
def _ignoring_missing_file() -> Iterator[None]:
    """Suppresses the Java exception for a file that does not exist."""
    try:
        yield
    except JAVA_ERRORS as error:
        if not JavaFailure(error).classes & {"FileNotFoundException", "NoSuchFileException"}:
            raise
