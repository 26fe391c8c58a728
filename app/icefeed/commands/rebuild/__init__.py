"""`rebuild`: reads a table's files again, and replaces its rows, schema and partitioning at once.

- `command.py` runs it.
- `replay.py` finds in the ledger which files the table was loaded from, and in which order.
- `files.py` finds where their content is now.
- `shape.py` chooses the new schema and partitioning, and `retyping.py` the inferred types.
- `drafts.py` loads the files into drafts of the tables, which then land as one batch.
"""
