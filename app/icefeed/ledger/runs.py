"""How a job's runs began and ended, kept on its ledger so that `status` can tell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import TypeAdapter

from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.logs import log
from icefeed.tables.table import Table

_KEY = "icefeed.runs."
_LONGEST = 2000


@dataclass(frozen=True)
class Failure:
    """What keeps a feed from loading."""

    error: str
    since: datetime | None = None


@dataclass(frozen=True)
class Stop:
    """Why a run ended. A kill is only noticed by the next start, and has that time."""

    cause: Literal["asked", "failed", "killed"]
    at: datetime
    error: str | None = None


@dataclass(frozen=True)
class Runs:
    """A `start` names a job that keeps running by its time. One run has none."""

    started: datetime | None = None
    last_stop: Stop | None = None
    failure: Failure | None = None

    def starting(self, start: datetime | None) -> Self:
        if start in (None, self.started):
            return self
        last_stop = Stop("killed", datetime.now(UTC)) if self.started else self.last_stop
        return replace(self, started=start, last_stop=last_stop)

    def working(self) -> Self:
        return replace(self, failure=None)

    def stopping(self, start: datetime | None, error: str | None = None) -> Self:
        """Another driver may have started meanwhile, and goes on."""
        now = datetime.now(UTC)
        ended = replace(self, started=None) if start == self.started else self
        if error is None:
            return replace(ended, last_stop=Stop("asked", now)) if start else self
        failure = Failure(error[:_LONGEST], self.failure.since if self.failure else now)
        if failure == self.failure:
            return ended  # A feed that keeps failing must not keep committing.
        return replace(ended, last_stop=Stop("failed", now, failure.error), failure=failure)


_JSON = TypeAdapter(Runs)


def runs_of(ledger: Table, job: str) -> Runs:
    return _JSON.validate_json(ledger.properties().get(_KEY + job, "{}"))


def note(find_ledger: Callable[[], Table | None], job: str, change: Callable[[Runs], Runs]) -> None:
    """No row depends on it, so its own failure must neither stop a job nor hide why one stops."""
    try:
        if (ledger := find_ledger()) and (new := change(old := runs_of(ledger, job))) != old:
            ledger.set_properties({_KEY + job: _JSON.dump_json(new, exclude_none=True).decode()})
    except (IcefeedError, NeedsSpark) as fault:
        log.info("The job's state is not noted in its ledger: %s", fault)
