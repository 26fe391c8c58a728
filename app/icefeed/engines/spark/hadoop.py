"""Hadoop's settings for S3, and a folder as Spark itself sees it."""

from typing import Any

from pyspark.sql import SparkSession

from icefeed.engines.spark.jvm import hadoop_path, translating_errors
from icefeed.engines.spark.platforms import S3A
from icefeed.engines.spark.versions import SDK_CREDENTIALS
from icefeed.logs import hide_secrets

_CREDENTIALS = "fs.s3a.aws.credentials.provider"
_PROVIDERS = ",".join(
    [
        "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider",
        "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        SDK_CREDENTIALS,
    ]
)
_S3A_KEYS = r"^fs\.s3a\..*(endpoint|ssl\.enabled|\.key$|token$|encryption|role|pays|provider|acl)"


def s3a_settings(hadoop: Any) -> dict[str, str]:
    """Returns the settings of S3A that say who writes where and how, under Spark's names.

    They may come from any of Hadoop's files.
    """
    matching = dict(hadoop.getValByRegex(_S3A_KEYS))
    settings = {f"spark.hadoop.{key}": value for key, value in matching.items() if value}
    hide_secrets(settings)
    return settings


def add_s3_defaults(hadoop: Any, lists_faster: bool) -> None:
    """Sets Hadoop up for S3, wherever the user and the platform have set nothing."""
    if list(hadoop.getPropertySources(_CREDENTIALS) or ()) in ([], ["core-default.xml"]):
        hadoop.set(_CREDENTIALS, _PROVIDERS)  # Hadoop's own list knows no pod's role or profile.
    hadoop.setIfUnset("fs.s3.impl", S3A)
    if lists_faster and hadoop.get("fs.s3.impl") == S3A:
        # Without this, each refresh of a Delta table lists its whole log.
        hadoop.setIfUnset("delta.enableFastS3AListFrom", "true")


class HadoopFolder:
    """A folder as Spark sees it: through Hadoop's file system, with Hadoop's credentials."""

    def __init__(self, spark: SparkSession, location: str) -> None:
        self._attempt = f"use the folder {location}"
        with translating_errors(self._attempt):
            self._path = hadoop_path(location)
            self._system = self._path.getFileSystem(spark.sparkContext._jsc.hadoopConfiguration())

    def names(self) -> set[str]:
        with translating_errors(self._attempt):
            if not self._system.exists(self._path):
                return set()
            return {status.getPath().getName() for status in self._system.listStatus(self._path)}

    def delete(self, name: str) -> None:
        with translating_errors(self._attempt):
            self._system.delete(hadoop_path(self._path, name), False)

    def delete_tree(self, name: str) -> None:
        with translating_errors(self._attempt):
            self._system.delete(hadoop_path(self._path, name), True)

    def touch(self, name: str) -> None:
        with translating_errors(self._attempt):
            self._system.create(hadoop_path(self._path, name), True).close()
