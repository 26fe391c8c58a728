"""`python -m icefeed.job.jars [GROUP...]` fetches Spark's jars for an image or a bundle."""

import sys

from icefeed.engines.spark.jars import fetch
from icefeed.engines.spark.platforms import installed_spark_version, jars_for
from icefeed.errors import IcefeedError


def _fetch_groups(names: list[str]) -> None:
    """Fetches the named groups of jars, or all of them, and prints their paths."""
    groups = jars_for(installed_spark_version()).groups
    if unknown := set(names) - groups.keys():
        raise IcefeedError(f"There are no jars {min(unknown)!r}. Choose from: {' '.join(groups)}.")
    for name in names or groups:
        for jar in groups[name]:
            print(fetch(jar))


if __name__ == "__main__":
    try:
        _fetch_groups(sys.argv[1:])
    except IcefeedError as error:
        sys.exit(str(error))
