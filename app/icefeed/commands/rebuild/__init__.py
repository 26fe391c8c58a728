"""`rebuild`: `command.py` runs it, on the `files.py` and with the `shape.py` that it finds."""
