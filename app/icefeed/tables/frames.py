"""What PySpark's DataFrame lacks."""

from contextlib import ExitStack

from pyspark.sql import DataFrame

from icefeed.tables.jvm import java, nothing


def held(frame: DataFrame, until: ExitStack) -> DataFrame:
    """Computed once. Not cache(): lost blocks must fail the batch, not come back different."""
    checkpointed = frame.localCheckpoint()
    # Freed at once, not when the JVM next collects garbage.
    until.callback(checkpointed._jdf.queryExecution().analyzed().rdd().unpersist, False)
    return checkpointed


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
