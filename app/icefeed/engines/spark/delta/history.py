"""Reads a Delta log: who wrote it, and any RESTORE or REPLACE, both of which markers survive."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, java
from icefeed.tables.commits import Commit, Effect
from icefeed.tables.marker import MARKER_PREFIX

VOID_PREFIX = "icefeed.void."
_BEFORE_THE_FIRST = -1
_DATA_CHANGE = r'^\{\s*"%s"\s*:.*"dataChange"\s*:\s*true'


@dataclass(frozen=True)
class _Commit:
    transactions: dict[str, int]
    goes_back_to: int | None
    """The version whose rows it brought back."""
    effect: Effect
    millis: int

    @property
    def job(self) -> str | None:
        markers = (id_ for id_ in self.transactions if id_.startswith(MARKER_PREFIX))
        return next((id_.removeprefix(MARKER_PREFIX) for id_ in markers), None)

    def batch_of(self, job: str) -> int | None:
        is_void = VOID_PREFIX + job in self.transactions
        return None if is_void else self.transactions.get(MARKER_PREFIX + job)


@dataclass(frozen=True)
class Rollback:
    batch: int
    version_before: int


class DeltaHistory:
    def __init__(self, delta_log: Any, version_at: Callable[[str], int]) -> None:
        self._log = delta_log
        self._version_at = version_at
        self._sound_at: dict[str, int] = {}

    def rollback(self, job: str, version: int) -> Rollback | None:
        """Expired history is no alarm."""
        sound_at = self._sound_at.get(job)
        standing, earliest_jump = version, None
        for number in range(version, -1, -1):
            if (number == sound_at and earliest_jump is None) or not (commit := self._read(number)):
                break
            if (batch := commit.batch_of(job)) is not None:
                if standing < number and earliest_jump is not None:
                    return Rollback(batch, earliest_jump - 1)
                break
            if commit.goes_back_to is not None:
                earliest_jump = number
                standing = commit.goes_back_to if number <= standing else standing
        self._sound_at[job] = version
        return None

    def last_surviving_batch(self, job: str, version: int) -> int | None:
        while version >= 0:
            if (commit := self._read(version)) is None:
                return None
            if (batch := commit.batch_of(job)) is not None:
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

    def first_millis(self) -> int:
        """Of the oldest commit in the log."""
        pattern = java("org.apache.hadoop.fs.Path")(self._log.logPath(), "?" * 20 + ".json")
        return int(self._system.globStatus(pattern)[0].getModificationTime())

    def ends_with(self, snapshot: Any) -> bool:
        """Without a listing, which on a disk takes longer with each commit in the log."""
        version, system = snapshot.version(), self._system
        # In this order, since the log is trimmed from its start.
        if version < 0 or system.exists(self._path(version + 1)):
            return False
        with _unless_missing():
            modified = system.getFileStatus(self._path(version)).getModificationTime()
            return bool(modified == snapshot.logSegment().lastCommitFileModificationTimestamp())
        return False

    @cached_property
    def _system(self) -> Any:
        return self._log.logPath().getFileSystem(self._log.newDeltaHadoopConf())

    def _path(self, version: int) -> Any:
        return java("org.apache.hadoop.fs.Path")(self._log.logPath(), f"{version:020d}.json")

    def _read(self, version: int) -> _Commit | None:
        log, text = self._log, None
        with _unless_missing():
            text = log.store().read(self._path(version), log.newDeltaHadoopConf()).mkString("\n")
        if text is None:
            return None
        wanted = (line for line in text.split("\n") if '"txn"' in line or '"commitInfo"' in line)
        actions = list(map(json.loads, wanted))
        transactions = {a["txn"]["appId"]: a["txn"]["version"] for a in actions if "txn" in a}
        about: dict[str, Any] = next(
            (action["commitInfo"] for action in actions if "commitInfo" in action), {}
        )
        effect = _effect(about.get("operation", ""), text)
        return _Commit(
            transactions, self._target(about, version), effect, about.get("timestamp", 0)
        )

    def _target(self, about: dict[str, Any], version: int) -> int | None:
        operation, parameters = about.get("operation", ""), about.get("operationParameters", {})
        if "REPLACE TABLE" in operation:
            return _BEFORE_THE_FIRST
        if operation != "RESTORE":
            return None
        if (target := parameters.get("version")) is None:
            target = self._version_at(parameters.get("timestamp") or parameters["datetime"])
        return min(int(target), version - 1)


def _effect(operation: str, text: str) -> Effect:
    changes = {kind for kind in ("add", "remove") if re.search(_DATA_CHANGE % kind, text, re.M)}
    if "add" in changes and operation != "DELETE":
        return Effect.WRITES
    return Effect.DELETES if changes else Effect.NONE


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except JAVA_ERRORS as error:
        if not JavaFailure(error).classes & {"FileNotFoundException", "NoSuchFileException"}:
            raise
