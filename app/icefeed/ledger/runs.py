"""How a job's runs began and ended, kept on its ledger so that `status` can tell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import TypeAdapter

from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.logs import log
from icefeed.tables.table import Table

_KEY_PREFIX = "icefeed.runs."
_LONGEST_ERROR = 2000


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
    """What is known of a job's present run and its last one. The names of the fields are stored.

    Each method returns the record after an event. Its `start` is the time at which a driver that
    keeps running began, and identifies that driver. A driver that runs only once has None.
    """

    started: datetime | None = None
    """The `start` of the driver that is running, or was killed."""
    last_stop: Stop | None = None
    failure: Failure | None = None

    def starting(self, start: datetime | None) -> Self:
        """Notes a driver's start. An earlier one that never noted its stop counts as killed."""
        if start in (None, self.started):
            return self
        last_stop = Stop("killed", datetime.now(UTC)) if self.started else self.last_stop
        return replace(self, started=start, last_stop=last_stop)

    def with_errors(self, rewrite: Callable[[str], str]) -> Self:
        """Returns the record with the text of each error rewritten."""
        stop = self.last_stop
        if stop and stop.error:
            stop = replace(stop, error=rewrite(stop.error))
        failure = self.failure and replace(self.failure, error=rewrite(self.failure.error))
        return replace(self, last_stop=stop, failure=failure)

    def working(self) -> Self:
        """Notes that the feed loads without a failure."""
        return replace(self, failure=None)

    def stopping(self, start: datetime | None, error: str | None = None) -> Self:
        """Notes that a driver was asked to stop or, with an `error`, has failed.

        If another driver has started meanwhile, that one still counts as running.
        """
        now = datetime.now(UTC)
        ended = replace(self, started=None) if start == self.started else self
        if error is None:
            return replace(ended, last_stop=Stop("asked", now)) if start else self
        failure = Failure(error[:_LONGEST_ERROR], self.failure.since if self.failure else now)
        if failure == self.failure:
            return ended  # A feed that keeps failing must not keep committing.
        return replace(ended, last_stop=Stop("failed", now, failure.error), failure=failure)


_JSON = TypeAdapter(Runs)


def read_runs(ledger: Table, job: str) -> Runs:
    """Returns the record of the job's runs, as of the ledger's last refresh."""
    return _JSON.validate_json(ledger.properties().get(_KEY_PREFIX + job, "{}"))


def rewrite_errors(ledger: Table, rewrite: Callable[[str], str]) -> dict[str, str]:
    """Returns the properties to set, so that the errors of every job's runs are rewritten."""
    properties = {}
    for key, text in ledger.properties().items():
        if key.startswith(_KEY_PREFIX):
            old = _JSON.validate_json(text)
            if (new := old.with_errors(rewrite)) != old:
                properties[key] = _JSON.dump_json(new, exclude_none=True).decode()
    return properties


def update_runs(
    find_ledger: Callable[[], Table | None], job: str, change: Callable[[Runs], Runs]
) -> None:
    """Applies `change` to the record of the job's runs, and stores it if it differs.

    No row depends on the record. So a failure here is only logged: it must neither stop a job, nor
    hide why one stops.
    """
    try:
        ledger = find_ledger()
        if not ledger:
            return
        old = read_runs(ledger, job)
        new = change(old)
        if new != old:
            text = _JSON.dump_json(new, exclude_none=True).decode()
            ledger.set_properties({_KEY_PREFIX + job: text})
    except (IcefeedError, NeedsSpark) as fault:
        log.info("The job's state is not noted in its ledger: %s", fault)
