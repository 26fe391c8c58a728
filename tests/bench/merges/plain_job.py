"""The MERGE that users write by hand. Takes its settings as one JSON argument."""

import json
import sys

from pyspark.sql import SparkSession

job = json.loads(sys.argv[1])
settings = job["spark"] | {
    "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    "spark.sql.shuffle.partitions": "4",  # The default of 200 is for a cluster.
}
spark = SparkSession.builder.config(map=settings).getOrCreate()


def merge(batch, _number):
    batch.createOrReplaceTempView("batch")
    batch.sparkSession.sql(
        f"MERGE INTO {job['table']} old USING batch new ON old.id = new.id"
        " WHEN MATCHED AND new.event_time >= old.event_time THEN UPDATE SET *"
        " WHEN NOT MATCHED THEN INSERT *"
    )


(
    spark.readStream.format(job["format"])
    .schema(job["schema"])
    .load(job["path"])
    .writeStream.foreachBatch(merge)
    .option("checkpointLocation", job["checkpoint"] + "-plain")
    .trigger(**job["trigger"])
    .start()
    .awaitTermination()
)
spark.stop()
