"""Remembers whether a table takes the Debezium events of several partitions or shards.

A truncation is of one of them, and rows do not say which they are from. So in such a table it is
rejected. The ledger's property is set before the batch commits, and so may only say too much.
"""

import json
from collections.abc import Collection

from icefeed.ledger.tables import Tables
from icefeed.schema.own_columns import CHANGE_ORDER
from icefeed.tables.marker import generation_suffix
from icefeed.tables.table import Table

_KEY = "icefeed.source-tables"
_UNRECORDED_KEY = "icefeed.source-tables-unrecorded"


def has_shards(ledger: Table) -> bool:
    """Whether the table's jobs have seen the events of several tables, as of the last refresh."""
    return len(_known_tables(ledger)) > 1


def has_unrecorded_rows(tables: Tables) -> bool:
    """Whether the table had rows of events before their tables were recorded, as after release 0.2.

    The first batch to ask looks at the rows, and stores the answer. It holds until a rebuild.
    """
    table = tables.destination
    key = _UNRECORDED_KEY + generation_suffix(table.properties())
    if key in tables.ledger.properties():
        return tables.ledger.properties()[key] != "false"
    order = table.info().schema.by_name.get(CHANGE_ORDER.name)
    pages = table.scan([order], {}) if order and table.has_rows() else ()
    has_events = any(page[0].null_count < len(page) for page in pages)
    tables.ledger.set_properties({key: json.dumps(has_events)})
    return has_events


def note_source_tables(ledger: Table, names: Collection[str]) -> None:
    """Adds the tables that a batch's events are of. Two are enough to tell."""
    known = _known_tables(ledger)
    if len(known) < 2 and not known.issuperset(names):
        ledger.set_properties({_KEY: json.dumps(sorted(known.union(names))[:2])})


def _known_tables(ledger: Table) -> set[str]:
    return set(json.loads(ledger.properties().get(_KEY, "[]")))
