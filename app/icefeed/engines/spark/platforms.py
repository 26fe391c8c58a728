"""The versions of Spark, Iceberg and Delta that icefeed runs on, and the jars that fit each."""

import re
from dataclasses import dataclass

from icefeed.engines.installation import spark_jar
from icefeed.errors import IcefeedError

ICEBERG_CATALOG = "org.apache.iceberg.spark.SparkCatalog"
DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
S3A = "org.apache.hadoop.fs.s3a.S3AFileSystem"

# The oldest and the newest release of each.
_RANGES = {"Spark": ((3, 5), (4, 1)), "Iceberg": ((1, 9), (1, 12)), "Delta": ((3, 3), (4, 4))}


@dataclass(frozen=True)
class Jar:
    """A JVM library, by its Maven coordinates and its pinned checksum."""

    coordinates: str
    sha256: str
    probe_class: str
    """If Spark can load this class, the jar is not needed."""

    @property
    def file_name(self) -> str:
        return "-".join(self.coordinates.split(":")[1:]) + ".jar"


@dataclass(frozen=True)
class Jars:
    """The jars that fit one version of Spark."""

    iceberg: Jar
    iceberg_aws: Jar
    delta: tuple[Jar, ...]
    hadoop_aws: tuple[Jar, ...]

    @property
    def groups(self) -> dict[str, tuple[Jar, ...]]:
        """The jars under the names that `python -m icefeed.job.jars` takes."""
        return {
            "iceberg": (self.iceberg,),
            "iceberg-aws": (self.iceberg_aws,),
            "iceberg-gcp": (ICEBERG_GCP,),
            "sqlite": (SQLITE,),
            "delta": self.delta,
            "hadoop-aws": self.hadoop_aws,
        }


def iceberg_runtime(build: str, sha256: str) -> Jar:
    return Jar(f"org.apache.iceberg:iceberg-spark-runtime-{build}", sha256, ICEBERG_CATALOG)


def _aws_bundle(version: str, sha256: str, client: str) -> Jar:
    """Returns Iceberg's AWS bundle, known by its HTTP client: Hadoop's SDK has all the rest."""
    coordinates = f"org.apache.iceberg:iceberg-aws-bundle:{version}"
    return Jar(coordinates, sha256, f"software.amazon.awssdk.http.{client}")


def _delta(build: str, sha256: str, storage_sha256: str) -> tuple[Jar, Jar]:
    storage = f"io.delta:delta-storage:{build.partition(':')[2]}"
    return (
        Jar(f"io.delta:delta-spark_{build}", sha256, DELTA_EXTENSION),
        Jar(storage, storage_sha256, "io.delta.storage.LogStore"),
    )


def _hadoop_aws(version: str, sha256: str) -> Jar:
    return Jar(f"org.apache.hadoop:hadoop-aws:{version}", sha256, S3A)


def _sdk(version: str, sha256: str) -> Jar:
    probe_class = "software.amazon.awssdk.transfer.s3.S3TransferManager"
    return Jar(f"software.amazon.awssdk:bundle:{version}", sha256, probe_class)


SQLITE = Jar(
    "org.xerial:sqlite-jdbc:3.53.0.0",
    "303e8150100982f2ed7d1b82d897278ef7744bd494c28ad4e7042b7914591697",
    "org.sqlite.JDBC",
)
# It holds only Google's libraries, so it serves other versions of Iceberg too.
ICEBERG_GCP = Jar(
    "org.apache.iceberg:iceberg-gcp-bundle:1.11.0",
    "d9248fc76d94d232e153bf760631229cd3b7c6bc3b20f47d4b2caffe011a8a2f",
    "com.google.cloud.storage.Storage",
)
_APACHE_4 = "apache.ApacheHttpClient"
_APACHE_5 = "apache5.Apache5HttpClient"
# By release of Iceberg: the bundle's version and its checksum.
_AWS_BUNDLES = {
    (1, 9): ("1.9.2", "ea5b6fec1b547e2fe936f804c737943f5ee322d038560f63a8261deb766def1b"),
    (1, 10): ("1.10.1", "86bf20892ea5b4c17688f19b075399885f6aa5303f6b2dc9f491e76ceef9633b"),
    (1, 11): ("1.11.0", "38f01da7e96850cdd05e6616d758b77b43314b712a8808e3f9a824d56976162f"),
    (1, 12): ("1.12.0", "dd7e49ffa4ac9b215bed846581991259e3aec9bb2fa08d6cec029c46cd66d957"),
}
# By release of Spark: the runtime's build and its checksum. Spark 3.5 gets the last Iceberg that
# runs on Java 11.
_ICEBERG = {
    (3, 5): ("3.5_2.12:1.10.1", "39ea09e6c03550a300b9d9ab498949836d2d434e441da4c12a943a086e396940"),
    (4, 0): ("4.0_2.13:1.12.0", "3f50e93e8ed322ae0da0e380f1b6c27116404329c62e55f0586697b1b8378306"),
    (4, 1): ("4.1_2.13:1.12.0", "3123c3798af642dd537230923548e013ef41cc28b6626e5225808cf5670a0f82"),
}
_DELTA = {
    (3, 5): _delta(
        "2.12:3.3.3",
        "4912bf902a1c453aba3bd838ff212dedd357155212f9bb37a6b47d97f2827ebc",
        "45ad193053fd30cebe6d9ab1889873cde39b223a0f210e00ebee8b6642476901",
    ),
    (4, 0): _delta(
        "2.13:4.0.1",
        "a1e76860b19fe1e6b205a4ea7a9099a2f9575d39bb71d49b3e679b299d0efb91",
        "ecc42c5aaa51c423312d9e4e48aa4a12b34740bf2c37de0e8f279277ec3d12e4",
    ),
    (4, 1): _delta(
        "4.1_2.13:4.4.1",
        "ef0e152d6f43a22a4fed7b65a1b7508cee1e20a70f7d301fb53c6a9225e1b979",
        "f585818d646cb3625b305270ec24f3e6f0b6ea63ed9bac1ae8f340f8faaeae8f",
    ),
}
_HADOOP_AWS = {
    (3, 5): (
        _hadoop_aws("3.3.4", "53f9ae03c681a30a50aa17524bd9790ab596b28481858e54efd989a826ed3a4a"),
        Jar(
            "com.amazonaws:aws-java-sdk-bundle:1.12.262",
            "873fe7cf495126619997bec21c44de5d992544aea7e632fdc77adb1a0915bae5",
            "com.amazonaws.services.s3.AmazonS3",
        ),
    ),
    (4, 0): (
        _hadoop_aws("3.4.1", "01334a07e179cae2b7e251f24857f11e3759108c9d6a79dcbe362a4295227da2"),
        _sdk("2.24.6", "890bf9f2a80488f7a8aa8277d64d13a9ea3a3cdff8607ef3b63a878d8b467b41"),
    ),
    (4, 1): (
        _hadoop_aws("3.4.2", "d2d24e6b715b5656b9d238bf13b6682a07e2004dd36aad74a73aeb854319f4d9"),
        _sdk("2.29.52", "62638f33045690c6bc5e496b54b0b2e89a9ad38cbedacdf6e017fea6bc85f55c"),
        Jar(
            "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.2.1",
            "11029552e37408e41e689b20150f4b372e0b4f232de321ccafd0fcf443cdfb5a",
            "software.amazon.s3.analyticsaccelerator.S3SeekableInputStreamFactory",
        ),
    ),
}


def jars_for(spark: str, own_iceberg: str | None = None) -> Jars:
    """Returns the jars for this version of Spark. Raises for a version that is not supported.

    `own_iceberg` is the version of Iceberg that the platform has, if any.
    """
    release = supported_release("Spark", spark)
    runtime = iceberg_runtime(*_ICEBERG[release])
    iceberg = supported_release("Iceberg", own_iceberg or runtime.coordinates.rpartition(":")[2])
    bundle = _aws_bundle(*_AWS_BUNDLES[iceberg], _APACHE_5 if iceberg >= (1, 12) else _APACHE_4)
    return Jars(runtime, bundle, _DELTA[release], _HADOOP_AWS[release])


def supported_release(name: str, version: str) -> tuple[int, int]:
    """Returns the first two numbers of a version of Spark, Iceberg or Delta, if it is supported.

    Raises otherwise. A vendor's build that hides the numbers is taken for the oldest release.
    """
    oldest, newest = _RANGES[name]
    numbers = re.match(r"(\d+)\.(\d+)", version)
    release = (int(numbers[1]), int(numbers[2])) if numbers else oldest
    if not oldest <= release <= newest:
        ranges = [f"{n} {a}.{b} to {c}.{d}" for n, ((a, b), (c, d)) in _RANGES.items()]
        raise IcefeedError(
            f"This is {name} {version}, but icefeed runs on {', '.join(ranges)}. Use one of those."
        )
    return release


def installed_spark_version() -> str:
    """Returns the version of the Spark that would be started."""
    return spark_jar("spark-core_*.jar").stem.split("-", 2)[2]
