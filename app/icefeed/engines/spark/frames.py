"""What PySpark's DataFrame lacks."""

from contextlib import ExitStack

from pyspark.sql import DataFrame
from pyspark.sql.functions import lit

from icefeed.engines.spark.jvm import java, nothing
from icefeed.engines.spark.types import to_spark
from icefeed.schema.types import Struct, folded


def held(frame: DataFrame, until: ExitStack) -> DataFrame:
    """Computed once. Not cache(): lost blocks must fail the batch, not come back different."""
    checkpointed = frame.localCheckpoint()
    # Freed at once, not when the JVM next collects garbage.
    until.callback(checkpointed._jdf.queryExecution().analyzed().rdd().unpersist, False)
    return checkpointed


def with_columns_of(schema: Struct, frame: DataFrame) -> DataFrame:
    """Those that it lacks are null."""
    present = set(map(folded, frame.columns))
    lacking = [field for field in to_spark(schema) if folded(field.name) not in present]
    return frame.select("*", *(lit(None).cast(f.dataType).alias(f.name) for f in lacking))


def sized(checkpointed: DataFrame, size_bytes: int) -> DataFrame:
    """Spark judges rows from Python by the few that went in, and would broadcast any batch."""
    session = checkpointed.sparkSession._jsparkSession
    plan = checkpointed._jdf.queryExecution().analyzed()
    # py4j cannot pass the BigInt for new statistics, so they are those of a range of that size.
    statistics = session.range(size_bytes // 8 + 1).queryExecution().analyzed().stats()
    same = (plan.output(), plan.rdd(), plan.outputPartitioning(), plan.outputOrdering())
    known = java("scala.Option").apply(statistics)
    plan = plan.copy(*same, False, nothing(), session, known, nothing())
    dataset = java("org.apache.spark.sql.classic.Dataset").ofRows(session, plan)
    return DataFrame(dataset, checkpointed.sparkSession)
