"""dlt's filesystem source into Iceberg, by its fastest reader. Takes SOURCE FORMAT FOLDER."""

import sys

import dlt
from dlt.sources.filesystem import filesystem, read_csv_duckdb, read_jsonl

source, format_, folder = sys.argv[1:]
files = filesystem(source, file_glob="*")
files.apply_hints(incremental=dlt.sources.incremental("modification_date"))
rows = files | (read_csv_duckdb(use_pyarrow=True) if format_ == "csv" else read_jsonl())
rows.max_table_nesting = 0
lake = dlt.destinations.filesystem(f"file://{folder}/lake")
pipeline = dlt.pipeline("bench", destination=lake, dataset_name="raw")
pipeline.run(rows.with_name("events"), table_format="iceberg")
