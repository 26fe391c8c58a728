"""The job, on a catalog that is slow, fails and loses replies: SEED, then icefeed's arguments."""

import os
import random
import sys
import time

from icefeed.cli.main import main
from icefeed.ledger.protocol import Protocol
from icefeed.logs import log
from icefeed.tables.delta.table import DeltaTable
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.marker import Marker
from tests.support import faults

COMMITTED = "chaos: committed"
REFUSED = "chaos: the catalog fails"
LOST = "chaos: the reply is lost"

_SHARE_OF_FAULTS = 0.06


def unsettle(kind, dice):
    swap, outage = kind._swap, {"until": 0.0}

    def unsettled_swap(table, marker, change):
        if dice.random() < _SHARE_OF_FAULTS:
            outage["until"] = time.monotonic() + dice.uniform(0.1, 3)
        if time.monotonic() < outage["until"]:
            log.info(REFUSED)
            faults.lose_reply()
        swap(table, marker, change)
        log.info(COMMITTED)
        time.sleep(dice.uniform(0, 0.4))  # So that more kills fall between two commits.
        if dice.random() < _SHARE_OF_FAULTS:
            log.info(LOST)
            faults.lose_reply()

    kind._swap = unsettled_swap


def trust_the_ledger(protocol, number):
    """In place of the recovery check: a batch in doubt is taken to have landed."""
    protocol._commit(protocol._tables.destination, Marker(number, False, "f" * 32), None)


if __name__ == "__main__":
    for table_kind in (IcebergTable, DeltaTable):
        unsettle(table_kind, random.Random(sys.argv[1]))
    if os.environ.get("ICEFEED_CHAOS_NO_RECOVERY"):
        Protocol._void = trust_the_ledger
    main(sys.argv[2:])
