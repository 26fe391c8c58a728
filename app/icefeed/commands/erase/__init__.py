"""`erase`: removes the rows of some values from a feed's tables, and every stored copy of them.

`command.py` has the steps in their order. `findings.py` looks for the values in the tables, and
`sources.py` in the source and the archive. `bookkeeping.py` keeps the ledger true. The rules for
records are in `worker/erased.py`, and those for stored files in `tables/purging.py`.
"""
