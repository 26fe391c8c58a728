"""A Spark that can hold the tables of any feed."""

from contextlib import contextmanager

from icefeed.engines.spark.process import process_spark
from tests.support.configs import load_settings

ICEBERG_EXTENSION = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


@contextmanager
def shared_spark(folder):
    """Yields a session with the extensions of Iceberg and Delta, and no Iceberg catalog."""
    from icefeed.engines.spark.launch import OPTIMISING_LATER
    from icefeed.engines.spark.session import open_session

    config = f"""
        source {{ file {{ format = csv, path = "{folder}" }}, schema = infer }}
        destination {{ table = unused, format = delta, warehouse = "{folder}/warehouse" }}
        spark {{
          master = "local[2]"
          # This JVM lives long enough for the optimising compiler, if that keeps to the hot code.
          driver.extraJavaOptions = "-XX:TieredStopAtLevel=4 {" ".join(OPTIMISING_LATER)}"
          # Otherwise each job's own session would compile every query anew.
          sql.artifact.isolation.enabled = false
          sql.extensions = "{ICEBERG_EXTENSION},io.delta.sql.DeltaSparkSessionExtension"
          # Only so that Iceberg's jars are there when its extension loads.
          sql.catalog.unused = org.apache.iceberg.spark.SparkCatalog
        }}"""
    with open_session(load_settings(config), creates=True):
        process_spark.own_session.conf.unset("spark.sql.catalog.unused")
        yield process_spark.own_session
