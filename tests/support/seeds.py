"""How many inputs a property test tries."""

import os


def seed_count(quick):
    """Returns `quick`, unless ICEFEED_SEEDS asks for another number."""
    return int(os.environ.get("ICEFEED_SEEDS", quick))
