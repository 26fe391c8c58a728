"""The job that users write by hand. Takes its settings as one JSON argument."""

import json
import sys

from pyspark.sql import SparkSession

job = json.loads(sys.argv[1])
spark = SparkSession.builder.config(map=job["spark"]).getOrCreate()
spark.sql(
    f"CREATE TABLE IF NOT EXISTS {job['table']} ({job['schema']}) USING iceberg {job['partitions']}"
    " TBLPROPERTIES ('write.distribution-mode' = 'none')"
)
(
    spark.readStream.format(job["format"])
    .schema(job["schema"])
    .option("header", True)
    .load(job["path"])
    .writeStream.format("iceberg")
    .option("checkpointLocation", job["checkpoint"])
    .option("fanout-enabled", True)
    .trigger(**job["trigger"])
    .toTable(job["table"])
    .awaitTermination()
)
spark.stop()
