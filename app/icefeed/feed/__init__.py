"""One source, one table and one ledger. `feed.py` is the place to start reading."""
