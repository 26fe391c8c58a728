"""What PySpark's DataFrame lacks."""

from pyspark.sql import DataFrame


def release(checkpointed: DataFrame) -> None:
    """Free the blocks of a localCheckpoint now, not when the JVM next collects garbage."""
    checkpointed._jdf.queryExecution().analyzed().rdd().unpersist(False)
