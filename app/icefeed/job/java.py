"""Finds a Java that Spark can run on. The Makefile runs this before anything is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from icefeed.errors import IcefeedError

# From 23 on, Java lacks a call that Spark 4.1's Hadoop libraries make.
_VERSIONS = range(17, 23)
_ADVICE = (
    "Install Java 17 or 21 (Debian, Ubuntu: `apt install openjdk-17-jre-headless`; macOS: "
    "`brew install openjdk@17`), and put it on PATH or set JAVA_HOME."
)


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(str(Path(home, "bin", "java")) if home else "java")
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on PATH"
        raise IcefeedError(f"Spark needs Java, and there is none {where}. {_ADVICE}")
    answer = subprocess.run([java, "-version"], capture_output=True, text=True, check=False)
    version = re.search(r'version "(?:1\.)?(\d+)', answer.stderr)
    if version is None or int(version[1]) not in _VERSIONS:
        found = f"is Java {version[1]}" if version else "does not run"
        raise IcefeedError(f"Spark 4.1 needs Java 17 or 21, but {java} {found}. {_ADVICE}")
    return java


if __name__ == "__main__":
    try:
        find_java()
    except IcefeedError as error:
        sys.exit(str(error))
