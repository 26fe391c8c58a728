"""Operations on a DataFrame that PySpark lacks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import call_function, col, expr
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.engines.spark.jvm import analyzed_plan
from icefeed.engines.spark.sql.session import default_sql, quoted
from icefeed.engines.spark.types import holds_variant, to_spark
from icefeed.engines.spark.versions import frame_from_plan, with_statistics
from icefeed.engines.spark.zip_finders import call_without_zip_finders
from icefeed.schema.types import Struct, fold_name, variant_names


def map_arrow(
    frame: DataFrame,
    function: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]],
    schema: pa.Schema,
) -> DataFrame:
    """Passes each partition's batches through a function, whose results have this schema."""
    result_type = from_arrow_schema(schema, prefer_timestamp_ntz=True)
    run = partial(call_without_zip_finders, function)
    return frame.mapInArrow(run, result_type)


def materialize(frame: DataFrame, until: ExitStack, at_once: bool = True) -> DataFrame:
    """Computes a frame once, and keeps its rows on the executors until `until` closes.

    This does not use cache(): lost blocks must fail the batch, not come back different. Without
    `at_once`, the frame's first action computes it, which saves a job.
    """
    checkpointed = frame.localCheckpoint(eager=at_once)
    # The rows are freed at once, not when the JVM next collects garbage.
    until.callback(analyzed_plan(checkpointed).rdd().unpersist, False)
    return checkpointed


def with_missing_columns(schema: Struct, frame: DataFrame) -> DataFrame:
    """Adds the schema's columns that the frame lacks, each with its default or else null."""
    present = set(map(fold_name, frame.columns))
    lacking = (
        expr(default_sql(field)).cast(spark_field.dataType).alias(field.name)
        for field, spark_field in zip(schema.fields, to_spark(schema), strict=True)
        if fold_name(field.name) not in present
    )
    return frame.select("*", *lacking)


def with_parsed_variants(frame: DataFrame, schema: Struct) -> DataFrame:
    """Turns the JSON text that Python holds for the schema's variants into Spark's own type."""
    return _applied(frame, "parse_json", variant_names(schema))


def with_variants_as_json(frame: DataFrame) -> DataFrame:
    """Turns each column that is a variant, or has one inside it, into JSON text for Python."""
    return _applied(frame, "to_json", [f.name for f in frame.schema if holds_variant(f.dataType)])


def _applied(frame: DataFrame, function: str, names: Collection[str]) -> DataFrame:
    """Applies one of Spark's functions to those of the frame's columns that have these names."""
    if not names:
        return frame
    columns = {name: col(quoted(name)) for name in frame.columns}
    return frame.select(
        *(call_function(function, c).alias(n) if n in names else c for n, c in columns.items())
    )


def with_size_estimate(checkpointed: DataFrame, size_bytes: int) -> DataFrame:
    """Tells Spark's planner how large a materialized frame is.

    Spark judges rows from Python by the few that went in, and would broadcast any batch.
    """
    session = checkpointed.sparkSession._jsparkSession
    plan = analyzed_plan(checkpointed)
    # py4j cannot pass the BigInt for new statistics, so they are those of a range of that size.
    statistics = session.range(size_bytes // 8 + 1).queryExecution().analyzed().stats()
    return frame_from_plan(checkpointed.sparkSession, with_statistics(plan, session, statistics))
