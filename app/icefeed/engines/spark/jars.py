"""Fetches the JVM libraries that Spark lacks, on first use."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from icefeed.engines.installation import spark_jar
from icefeed.engines.spark.java import find_java
from icefeed.engines.spark.platforms import Jar, installed_spark_version
from icefeed.errors import IcefeedError
from icefeed.logs import log
from icefeed.storage.files import cache_folder

# Spark's own settings would also ask a second repository.
_MAVEN_CENTRAL = """<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers><ibiblio name="central" m2compatible="true"/></resolvers>
</ivysettings>"""


def jar_folder() -> Path:
    return Path(os.environ.get("ICEFEED_JARS") or cache_folder() / "jars").absolute()


def fetch(jar: Jar, ivy_settings: str | None = None) -> Path:
    """Returns the jar's path in the folder of jars, after downloading it if it is not there."""
    target = jar_folder() / jar.file_name
    if target.exists():
        return target
    log.info("Fetching %s into %s.", jar.coordinates, target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            # Moved into place whole, so that no other process sees half a jar.
            shutil.move(_download(jar, Path(scratch), ivy_settings), target)
    except OSError as error:
        raise IcefeedError(
            f"Cannot keep jars in {target.parent}: {error.strerror}. Set ICEFEED_JARS to a folder "
            "that can be written."
        ) from error
    return target


def _download(jar: Jar, scratch: Path, ivy_settings: str | None) -> Path:
    """Downloads a jar with the Ivy that comes with Spark, and checks it against its checksum."""
    (scratch / "settings.xml").write_text(_MAVEN_CENTRAL)
    settings = "settings.xml"
    if ivy_settings:
        settings = os.path.abspath(ivy_settings.removeprefix("file://"))
    ivy = spark_jar("ivy-*.jar")
    command = [find_java(installed_spark_version()), "-jar", str(ivy)]
    command += ["-error", "-settings", settings, "-cache", "cache"]
    command += ["-dependency", *jar.coordinates.split(":"), "-notransitive", "-confs", "default"]
    command += ["-types", "jar", "bundle", "-retrieve", "[artifact]-[revision](-[classifier]).jar"]
    answer = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    download = scratch / jar.file_name
    if not download.exists():
        tail = " ".join((answer.stdout + answer.stderr).split())[-400:]
        raise IcefeedError(
            f"Cannot fetch {jar.coordinates} from Maven Central. Check the network, name a mirror "
            f"in spark.jars.ivySettings, or put {jar.file_name} in {jar_folder()}. Ivy said: {tail}"
        )
    with download.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != jar.sha256:
            raise IcefeedError(
                f"The download of {jar.coordinates} does not have its pinned checksum. Try again, "
                "and check any mirror or proxy on the way."
            )
    return download
