"""delta-rs's merge. Takes the table's folder and a folder of Parquet files."""

import sys

import pyarrow.parquet as pq
from deltalake import DeltaTable

table, folder = sys.argv[1:]
(
    DeltaTable(table)
    .merge(pq.read_table(folder), "old.id = new.id", source_alias="new", target_alias="old")
    .when_matched_update_all("new.event_time >= old.event_time")
    .when_not_matched_insert_all()
    .execute()
)
