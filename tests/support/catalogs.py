"""Iceberg catalogs on loopback: SeaweedFS's REST catalog, Glue in moto, and Hive."""

import json
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import boto3
from botocore.exceptions import BotoCoreError, ClientError
from pyiceberg.catalog import load_catalog
from pyiceberg.table import StaticTable

from tests.support.processes import Processes, free_port, wait_for_port
from tests.support.tools import find_weed

CATALOG = "org.apache.iceberg.spark.SparkCatalog"
SESSION_CATALOG = "org.apache.iceberg.spark.SparkSessionCatalog"


REGION = {"s3.region": "us-east-1"}  # Or pyiceberg asks AWS where the bucket is.


@dataclass(frozen=True)
class CatalogServer:
    options: dict
    reader_options: dict

    def spark_conf(self, name):
        key = f"spark.sql.catalog.{name}"
        kind = SESSION_CATALOG if name == "spark_catalog" else CATALOG
        return {key: kind} | {f"{key}.{option}": value for option, value in self.options.items()}

    def reader(self):
        return load_catalog("reader", **self.reader_options, **REGION)


def glue(moto):
    boto3.client("s3", endpoint_url=moto).create_bucket(Bucket="glue")
    shared = {"type": "glue", "glue.endpoint": moto, "s3.endpoint": moto}
    return CatalogServer(
        shared | {"warehouse": "s3://glue/w", "s3.path-style-access": "true"}, shared
    )


def hive(feed):
    """Its database is in the memory of the tests' own JVM."""
    jvm = feed.spark._jvm
    if not jvm.System.getProperty(key := "javax.jdo.option.ConnectionURL"):
        settings = {
            key: "jdbc:derby:memory:metastore;create=true",
            "derby.stream.error.file": str(feed.folder / "derby.log"),
            "datanucleus.schema.autoCreateAll": "true",
            "datanucleus.connectionPoolingType": "dbcp",  # Spark 4 lacks Hive's default.
            "hive.metastore.schema.verification": "false",
            "hive.metastore.warehouse.dir": f"file://{feed.folder}/hive",
        }
        for name, value in settings.items():
            jvm.System.setProperty(name, value)
        jvm.org.apache.hadoop.hive.metastore.txn.TxnDbUtil.prepDb(
            jvm.org.apache.hadoop.hive.conf.HiveConf()
        )
    server = CatalogServer({"type": "hive", "warehouse": f"file://{feed.folder}/hive"}, {})
    feed.set(f"spark = {json.dumps(server.spark_conf('hive'))}")

    def load_table(name):
        handle = feed.outside.catalog.find(name.rpartition(".")[2]).handle
        return StaticTable.from_metadata(handle.operations().current().metadataFileLocation())

    return SimpleNamespace(reader=lambda: SimpleNamespace(load_table=load_table))


@contextmanager
def seaweedfs(folder):
    """The URLs of its S3 server and of its REST catalog."""
    weed = find_weed()
    names = ("master.port", "volume.port", "filer.port", "s3.port")
    ports = {name + kind: free_port() for name in names for kind in ("", ".grpc")}
    ports["s3.port.iceberg"] = free_port()
    s3, catalog = (f"http://127.0.0.1:{ports[name]}" for name in ("s3.port", "s3.port.iceberg"))
    with Processes(folder) as processes:
        server = processes.start(
            *(weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"),
            *("-volume.max=100", "-master.volumeSizeLimitMB=64", "-master.telemetry=false"),
            *(f"-{name}={port}" for name, port in ports.items()),
        )

        def make_bucket():
            with suppress(BotoCoreError, ClientError):  # It listens before it is ready.
                return boto3.client("s3tables", endpoint_url=s3).create_table_bucket(
                    name="warehouse"
                )

        server.wait_for(make_bucket, "a table bucket")
        wait_for_port(ports["s3.port.iceberg"])
        yield s3, catalog


@contextmanager
def rest(folder):
    with seaweedfs(folder) as (s3, catalog):
        shared = {"type": "rest", "uri": catalog, "warehouse": "s3://warehouse/", "s3.endpoint": s3}
        signing = {
            "rest.sigv4-enabled": "true",
            "rest.signing-name": "s3",
            "rest.signing-region": "us-east-1",
        }
        java = {"io-impl": "org.apache.iceberg.aws.s3.S3FileIO", "s3.path-style-access": "true"}
        yield CatalogServer(shared | signing | java, shared | signing)
