"""Remembers whether a feed of Debezium's events follows several partitions or shards of a table.

A truncation is of one of them, and rows do not say which they are from. So in such a feed it is
rejected. The ledger's property is set before the batch commits, and so may only say too much.
"""

import json
from collections.abc import Collection

from icefeed.tables.table import Table

_KEY = "icefeed.source-tables."


def has_shards(ledger: Table, job: str) -> bool:
    """Whether the job has seen the events of several tables, as of the ledger's last refresh."""
    return len(_known_tables(ledger, job)) > 1


def note_source_tables(ledger: Table, job: str, names: Collection[str]) -> None:
    """Adds the tables that a batch's events are of. Two are enough to tell."""
    known = _known_tables(ledger, job)
    if len(known) < 2 and not known.issuperset(names):
        ledger.set_properties({_KEY + job: json.dumps(sorted(known.union(names))[:2])})


def _known_tables(ledger: Table, job: str) -> set[str]:
    return set(json.loads(ledger.properties().get(_KEY + job, "[]")))
