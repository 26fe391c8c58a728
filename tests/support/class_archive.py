"""An archive of the Java classes that a driver loads, which makes each test's JVM start faster.

They are parsed and verified once for all the drivers of a test run.
A JVM with another class path ignores the archive, and starts as usual.
"""

import os
import subprocess
import sys
from pathlib import Path

from icefeed.engines.spark.java import find_java
from tests.support.feed import Feed
from tests.support.processes import ROOT, Processes
from tests.support.spark_session import shared_spark

RECORDING_SECONDS = 600
_QUIET = "-Xlog:cds*=off"  # Its warnings would go to the drivers' standard output.


def share_classes(folder):
    """Records the archive in this folder, and has every later JVM of this test run use it."""
    base = subprocess.run([find_java(), "-Xshare:on", "-version"], capture_output=True, check=False)
    if base.returncode:
        return  # This Java has no archive of its own to add to.
    archive = folder / "classes.jsa"
    env = {"SPARK_SUBMIT_OPTS": f"{_QUIET} -XX:ArchiveClassesAtExit={archive}"}
    with Processes(folder) as processes:
        processes.python("-m", __name__, folder, env=env, cwd=ROOT).succeed(0, RECORDING_SECONDS)
    assert archive.exists()
    os.environ["SPARK_SUBMIT_OPTS"] = f"{_QUIET} -XX:SharedArchiveFile={archive}"


def _rehearse(folder):
    """Loads a file into each format, so that the JVM loads the classes that a driver needs."""
    from icefeed.engines.spark import launch

    launch._JVM_EXIT_SECONDS = RECORDING_SECONDS  # The archive is written as the JVM ends.
    with shared_spark(folder) as spark:
        for way in ("writer", "delta"):
            (folder / way).mkdir()
            feed = Feed(folder / way).in_way(way, spark)
            feed.upload("a", [1, "bad"])
            feed.run()


if __name__ == "__main__":
    _rehearse(Path(sys.argv[1]))
