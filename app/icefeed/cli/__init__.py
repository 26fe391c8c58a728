"""The command line, one file a command. Each calls `icefeed.api` and prints the answer.

The docstring of a command's function is its text in `--help`. A new command is listed in `main.py`.
"""
