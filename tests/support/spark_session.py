"""A Spark that can hold the tables of any feed."""

from icefeed.config.load import load_settings

ICEBERG_EXTENSION = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


def open_for_both_formats(folder, more_config=""):
    from icefeed.job.session import open_session

    conf = folder / "session.conf"
    conf.write_text(f"""
        source {{ file {{ format = csv, path = "{folder}" }}, schema = infer }}
        destination {{ table = unused, catalog = icefeed, warehouse = "{folder}/warehouse" }}
        spark {{
          master = "local[2]"
          # Or each job's own session would compile every query anew.
          sql.artifact.isolation.enabled = false
          sql.extensions = "{ICEBERG_EXTENSION},io.delta.sql.DeltaSparkSessionExtension"
          sql.catalog.spark_catalog = org.apache.spark.sql.delta.catalog.DeltaCatalog
        }}
        {more_config}""")
    return open_session(load_settings(conf), creates=True)
