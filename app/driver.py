"""The spark-submit entry: `spark-submit app/driver.py [COMMAND] [CONF] ...`."""

import sys

try:
    from icefeed.cli.main import submitted
except ModuleNotFoundError as error:
    sys.exit(
        f"{sys.executable} lacks the package {error.name}. Install icefeed with this Python, "
        "or set PYSPARK_PYTHON to one that has it."
    )

if __name__ == "__main__":
    submitted(sys.argv[1:])
