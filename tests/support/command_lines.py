"""Runs each argument as a command line of icefeed, and prints their statuses and output as JSON.

One process for all of them saves a start for each.
"""

import io
import json
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout

from icefeed.cli.main import main


def _run(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main(shlex.split(line))
        except SystemExit as exit_:
            return exit_.code, out.getvalue(), err.getvalue()


if __name__ == "__main__":
    print(json.dumps([_run(line) for line in sys.argv[1:]]))
