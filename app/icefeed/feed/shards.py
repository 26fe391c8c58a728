"""Remembers whether a table takes the Debezium events of several partitions or shards.

A truncation is of one of them, and rows do not say which they are from. So in such a table it is
rejected. The ledger's property is set before the batch commits, and so may only say too much.
"""

import json
from collections.abc import Collection

from icefeed.tables.table import Table

_KEY = "icefeed.source-tables"


def has_shards(ledger: Table) -> bool:
    """Whether the table's jobs have seen the events of several tables, as of the last refresh."""
    return len(_known_tables(ledger)) > 1


def note_source_tables(ledger: Table, names: Collection[str]) -> None:
    """Adds the tables that a batch's events are of. Two are enough to tell."""
    known = _known_tables(ledger)
    if len(known) < 2 and not known.issuperset(names):
        ledger.set_properties({_KEY: json.dumps(sorted(known.union(names))[:2])})


def _known_tables(ledger: Table) -> set[str]:
    return set(json.loads(ledger.properties().get(_KEY, "[]")))
