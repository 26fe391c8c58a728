"""spark-submit, with a catalog of the user's own."""

from pyiceberg.catalog.sql import SqlCatalog

from tests.support.processes import ROOT

DRIVER = ROOT / "app" / "driver.py"
LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}


def submit(processes, master, conf, *arguments, driver=DRIVER, **options):
    flags = [part for pair in (LOOPBACK | conf).items() for part in ("--conf", "=".join(pair))]
    return processes.start(
        "spark-submit", "--master", master, *flags, driver, *arguments, **options
    )


def own_catalog(feed):
    uri = f"sqlite:///{feed.folder}/mine.db"
    feed.reader = lambda: SqlCatalog("mine", uri=uri)
    return {
        "spark.sql.catalog.mine": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.mine.type": "jdbc",
        "spark.sql.catalog.mine.uri": f"jdbc:sqlite:{feed.folder}/mine.db?busy_timeout=30000",
        "spark.sql.catalog.mine.jdbc.schema-version": "V1",
        "spark.sql.catalog.mine.warehouse": f"file://{feed.folder}/mine",
        "spark.sql.defaultCatalog": "mine",
    }
