"""Finds a Java that Spark can run on. The Makefile runs this before anything is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from icefeed.errors import IcefeedError

# The oldest and the newest long-term release for each Spark. The release after the newest works
# too, but from 23 on, Java lacks a call that Spark's Hadoop libraries make.
_FOR_SPARK_3 = (11, 17)
_FOR_SPARK_4 = (17, 21)
_ADVICE = (
    "Install Java {} or {} (Debian, Ubuntu: `apt install openjdk-17-jre-headless`; macOS: "
    "`brew install openjdk@17`), and put it on PATH or set JAVA_HOME."
)


def find_java(spark: str = "4") -> str:
    """Returns the path of `java`, or raises if there is none that this Spark can run on."""
    oldest, newest = _FOR_SPARK_3 if spark.startswith("3") else _FOR_SPARK_4
    advice = _ADVICE.format(oldest, newest)
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(str(Path(home, "bin", "java")) if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on PATH"
        raise IcefeedError(f"Spark needs Java, and there is none {where}. {advice}")
    answer = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
    version = re.search(r'version "(?:1\.)?(\d+)', answer.stderr)
    if version is None or not oldest <= int(version[1]) <= newest + 1:
        problem = f"is Java {version[1]}" if version else "does not run"
        raise IcefeedError(
            f"Spark {spark} needs Java {oldest} or {newest}, but {java} {problem}. {advice}"
        )
    return java


if __name__ == "__main__":
    try:
        find_java()
    except IcefeedError as error:
        sys.exit(str(error))
