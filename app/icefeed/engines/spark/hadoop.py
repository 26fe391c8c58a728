"""A folder as Spark itself sees it, on any file system that Hadoop has."""

from pyspark.sql import SparkSession

from icefeed.engines.spark.jvm import java, translated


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

    def touch(self, name: str) -> None:
        with translated(self._attempt):
            self._system.create(java("org.apache.hadoop.fs.Path")(self._path, name), True).close()
