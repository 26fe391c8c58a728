"""Whether Delta can keep two writers of a table apart."""

from collections.abc import Mapping

from icefeed.storage.files import is_s3


def allows_one_writer(folder: str, spark_conf: Mapping[str, str]) -> bool:
    """On S3, the default log store locks only within one JVM."""
    scheme = folder.partition("://")[0].lower()
    keys = (f"spark.delta.logStore.{scheme}.impl", "spark.delta.logStore.class")
    store = next((spark_conf[key] for key in keys if key in spark_conf), "")
    return is_s3(folder) and (not store or store.endswith("S3SingleDriverLogStore"))
