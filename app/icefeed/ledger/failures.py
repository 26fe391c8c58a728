"""Why one of several feeds is failing, kept on its ledger so that `status` can tell."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError
from icefeed.ledger.tables import find_tables
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.tables.table import Catalog, Table

_KEY = "icefeed.failure."
_LONGEST = 2000


@dataclass(frozen=True)
class Failure:
    """What keeps a feed from loading."""

    error: str
    since: datetime | None = None


def failure_of(ledger: Table, job: str) -> Failure | None:
    if not (text := ledger.properties().get(_KEY + job)):
        return None
    stored = json.loads(text)
    return Failure(stored["error"], datetime.fromisoformat(stored["since"]))


def note(catalog: Callable[[], Catalog], settings: Settings, error: str) -> None:
    """Where there is no ledger to write to, `status` meets the failure itself."""
    try:
        ledger, job = (
            find_tables(catalog(), settings.destination, settings.job).ledger,
            settings.job,
        )
        known = ledger and failure_of(ledger, job)
        if ledger and not (known and known.error == error[:_LONGEST]):
            since = (known and known.since) or datetime.now(UTC)
            stored = {"since": since.isoformat(), "error": error[:_LONGEST]}
            ledger.set_properties({_KEY + job: json.dumps(stored)})
    except IcefeedError as fault:
        log.info("The failure is not noted in the ledger: %s", fault)


def clear(ledger: Table, job: str, retry: Retry) -> None:
    if ledger.properties().get(_KEY + job):
        retry.call(lambda: ledger.set_properties({_KEY + job: ""}))
