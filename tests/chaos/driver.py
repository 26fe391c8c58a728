"""The job, on a catalog that is slow, fails and loses replies: SEED, then icefeed's arguments."""

import os
import random
import sys
import time
from pathlib import Path

from icefeed import hooks, logs
from icefeed.cli.main import main
from icefeed.errors import IcefeedError
from icefeed.ledger.protocol import Committer
from icefeed.logs import log
from icefeed.tables.marker import Marker
from tests.support import faults

COMMITTED = "chaos: committed"
REFUSED = "chaos: the catalog fails"
LOST = "chaos: the reply is lost"

SHARE_OF_FAULTS = 0.06
WHOLE = "whole"
"""Of several feeds, the one that fails while there is a file `broken` beside the config."""


def unsettle(dice, conf):
    """With a catalog on the network, the faults are left to the gateway before it."""
    is_on_the_wire, broken = "catalog.glue" in conf.read_text(), conf.with_name("broken")
    outage = {"until": 0.0}

    def observe(point, *_):
        has_fault = dice.random() < SHARE_OF_FAULTS and not is_on_the_wire
        if point == "before_staging" and logs._feed.get() == WHOLE and broken.exists():
            raise IcefeedError("chaos: this feed is broken.")
        if point == "before_commit":
            if has_fault:
                outage["until"] = time.monotonic() + dice.uniform(0.1, 3)
            if time.monotonic() < outage["until"]:
                log.info(REFUSED)
                faults.lose_reply()
        elif point in ("after_copy", "before_removal"):
            time.sleep(dice.uniform(0, 0.3))
        elif point == "after_commit":
            log.info(COMMITTED)
            time.sleep(dice.uniform(0, 0.4))  # So that more kills fall between two commits.
            if has_fault:
                log.info(LOST)
                faults.lose_reply()

    hooks.observers.append(observe)


def trust_the_ledger(committer, number, _why):
    """In place of the recovery check: a batch in doubt is taken to have landed."""
    committer._commit(committer._tables.destination, Marker(number, False, "f" * 32), None)


if __name__ == "__main__":
    unsettle(random.Random(sys.argv[1]), Path(sys.argv[3]))
    if os.environ.get("ICEFEED_CHAOS_NO_RECOVERY"):
        Committer._void = trust_the_ledger
    main(sys.argv[2:])
