"""What each command does, one module or folder a command. `cli/` prints the answers.

The commands that only ask read a `Survey` (`survey.py`). Those that write hand a `Plan` to the
feed, which commits it like any batch.
"""
