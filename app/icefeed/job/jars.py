"""The JVM libraries that icefeed may need, pinned here and fetched on first use."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from icefeed.errors import IcefeedError
from icefeed.job.java import find_java
from icefeed.logs import log


@dataclass(frozen=True)
class Jar:
    coordinates: str
    sha256: str
    a_class: str
    """If Spark can load this class, the jar is not needed."""

    @property
    def file_name(self) -> str:
        return "-".join(self.coordinates.split(":")[1:]) + ".jar"


ICEBERG = Jar(
    "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0",
    "3123c3798af642dd537230923548e013ef41cc28b6626e5225808cf5670a0f82",
    "org.apache.iceberg.spark.SparkCatalog",
)
SQLITE = Jar(
    "org.xerial:sqlite-jdbc:3.53.0.0",
    "303e8150100982f2ed7d1b82d897278ef7744bd494c28ad4e7042b7914591697",
    "org.sqlite.JDBC",
)
ICEBERG_AWS = Jar(
    "org.apache.iceberg:iceberg-aws-bundle:1.12.0",
    "dd7e49ffa4ac9b215bed846581991259e3aec9bb2fa08d6cec029c46cd66d957",
    "software.amazon.awssdk.services.s3.S3Client",
)
DELTA = (
    Jar(
        "io.delta:delta-spark_4.1_2.13:4.4.1",
        "ef0e152d6f43a22a4fed7b65a1b7508cee1e20a70f7d301fb53c6a9225e1b979",
        "io.delta.sql.DeltaSparkSessionExtension",
    ),
    Jar(
        "io.delta:delta-storage:4.4.1",
        "f585818d646cb3625b305270ec24f3e6f0b6ea63ed9bac1ae8f340f8faaeae8f",
        "io.delta.storage.LogStore",
    ),
)
HADOOP_AWS = (
    Jar(
        "org.apache.hadoop:hadoop-aws:3.4.2",
        "d2d24e6b715b5656b9d238bf13b6682a07e2004dd36aad74a73aeb854319f4d9",
        "org.apache.hadoop.fs.s3a.S3AFileSystem",
    ),
    Jar(
        "software.amazon.awssdk:bundle:2.29.52",
        "62638f33045690c6bc5e496b54b0b2e89a9ad38cbedacdf6e017fea6bc85f55c",
        "software.amazon.awssdk.transfer.s3.S3TransferManager",
    ),
    Jar(
        "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.2.1",
        "11029552e37408e41e689b20150f4b372e0b4f232de321ccafd0fcf443cdfb5a",
        "software.amazon.s3.analyticsaccelerator.S3SeekableInputStreamFactory",
    ),
)

GROUPS = {
    "iceberg": (ICEBERG,),
    "iceberg-aws": (ICEBERG_AWS,),
    "sqlite": (SQLITE,),
    "delta": DELTA,
    "hadoop-aws": HADOOP_AWS,
}

# Spark's own settings would also ask a second repository.
_MAVEN_CENTRAL = """<ivysettings>
  <settings defaultResolver="central"/>
  <resolvers><ibiblio name="central" m2compatible="true"/></resolvers>
</ivysettings>"""


def spark_home() -> Path:
    """As PySpark finds it, without the time that its import takes."""
    package = importlib.util.find_spec("pyspark")
    installed = Path(package.origin).parent if package and package.origin else Path()
    return Path(os.environ.get("SPARK_HOME") or installed)


def jar_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("ICEFEED_JARS") or cache / "icefeed" / "jars").absolute()


def fetch(jar: Jar, ivy_settings: str | None = None) -> Path:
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
    (scratch / "settings.xml").write_text(_MAVEN_CENTRAL)
    settings = (
        os.path.abspath(ivy_settings.removeprefix("file://")) if ivy_settings else "settings.xml"
    )
    ivy = next(Path(spark_home(), "jars").glob("ivy-*.jar"))
    command = [find_java(), "-jar", str(ivy), "-error", "-settings", settings, "-cache", "cache"]
    command += ["-dependency", *jar.coordinates.split(":"), "-notransitive", "-confs", "default"]
    command += ["-types", "jar", "bundle", "-retrieve", "[artifact]-[revision](-[classifier]).jar"]
    answer = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    download = scratch / jar.file_name
    if not download.exists():
        said = " ".join((answer.stdout + answer.stderr).split())[-400:]
        raise IcefeedError(
            f"Cannot fetch {jar.coordinates} from Maven Central. Check the network, name a mirror "
            f"in spark.jars.ivySettings, or put {jar.file_name} in {jar_folder()}. Ivy said: {said}"
        )
    with download.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != jar.sha256:
            raise IcefeedError(
                f"The download of {jar.coordinates} does not have its pinned checksum. Try again, "
                "and check any mirror or proxy on the way."
            )
    return download


def _fetch_groups(names: list[str]) -> None:
    """For an image or a bundle, which must download nothing later."""
    if unknown := set(names) - GROUPS.keys():
        raise IcefeedError(f"There are no jars {min(unknown)!r}. Choose from: {' '.join(GROUPS)}.")
    for name in names or GROUPS:
        for jar in GROUPS[name]:
            print(fetch(jar))


if __name__ == "__main__":
    try:
        _fetch_groups(sys.argv[1:])
    except IcefeedError as error:
        sys.exit(str(error))
