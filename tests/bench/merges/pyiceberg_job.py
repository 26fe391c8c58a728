"""pyiceberg's upsert. Takes the catalog's database and a folder of Parquet files."""

import sys

import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog

database, folder = sys.argv[1:]
table = SqlCatalog("icefeed", uri=f"sqlite:///{database}").load_table("default.events")
table.upsert(pq.read_table(folder).cast(table.schema().as_arrow()), join_cols=["id"])
