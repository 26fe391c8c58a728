"""Hadoop's settings for S3, and a folder as Spark itself sees it."""

from typing import Any

from pyspark.sql import SparkSession

from icefeed.engines.spark.jvm import java, translated
from icefeed.engines.spark.platforms import S3A
from icefeed.engines.spark.versions import SDK_CREDENTIALS
from icefeed.logs import hide_secrets

_CREDENTIALS = "fs.s3a.aws.credentials.provider"
_OWN_KEYS = (
    f"org.apache.hadoop.fs.s3a.{kind}AWSCredentialsProvider" for kind in ("Temporary", "Simple")
)
_PROVIDERS = ",".join([*_OWN_KEYS, SDK_CREDENTIALS])
_TOLD = r"^fs\.s3a\..*(endpoint|ssl\.enabled|\.key$|token$|encryption|role|pays|provider|acl)"


def s3a_settings(hadoop: Any) -> dict[str, str]:
    """Those that say who writes where and how, from any of Hadoop's files, as Spark names them."""
    found = {f"spark.hadoop.{key}": v for key, v in dict(hadoop.getValByRegex(_TOLD)).items() if v}
    hide_secrets(found)
    return found


def add_s3_defaults(hadoop: Any, lists_faster: bool) -> None:
    """Where the user and the platform have set nothing."""
    if list(hadoop.getPropertySources(_CREDENTIALS) or ()) in ([], ["core-default.xml"]):
        hadoop.set(_CREDENTIALS, _PROVIDERS)  # Hadoop's own list knows no pod's role or profile.
    hadoop.setIfUnset("fs.s3.impl", S3A)
    if lists_faster and hadoop.get("fs.s3.impl") == S3A:
        # Or each refresh lists the whole log.
        hadoop.setIfUnset("delta.enableFastS3AListFrom", "true")


class HadoopFolder:
    def __init__(self, spark: SparkSession, location: str) -> None:
        self._attempt = f"use the folder {location}"
        with translated(self._attempt):
            self._path = java("org.apache.hadoop.fs.Path")(location)
            self._system = self._path.getFileSystem(spark.sparkContext._jsc.hadoopConfiguration())

    def names(self) -> set[str]:
        with translated(self._attempt):
            if not self._system.exists(self._path):
                return set()
            return {status.getPath().getName() for status in self._system.listStatus(self._path)}

    def delete(self, name: str) -> None:
        with translated(self._attempt):
            self._system.delete(java("org.apache.hadoop.fs.Path")(self._path, name), False)

    def delete_tree(self, name: str) -> None:
        with translated(self._attempt):
            self._system.delete(java("org.apache.hadoop.fs.Path")(self._path, name), True)

    def touch(self, name: str) -> None:
        with translated(self._attempt):
            self._system.create(java("org.apache.hadoop.fs.Path")(self._path, name), True).close()
