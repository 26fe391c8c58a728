"""Reads a story's tables with Iceberg's Java library, which is stricter than pyiceberg."""


def check_java_reads(story, spark):
    """At each snapshot, Java gets the rows that pyiceberg gets."""
    for name in set(story.config.tables.values()):
        for suffix, column in (("", "id"), ("_files", "batch"), ("_rejects", "batch")):
            table = story.tables.iceberg(name, suffix)
            opened = _opened(spark, table.metadata_location)
            for snapshot in table.snapshots():
                rows = table.scan(selected_fields=(column,), snapshot_id=snapshot.snapshot_id)
                expected = sorted(rows.to_arrow()[column].to_pylist())
                assert _values(spark, opened, snapshot.snapshot_id, column) == expected


def _opened(spark, metadata_url):
    tables = spark._jvm.org.apache.iceberg.hadoop.HadoopTables(spark._jsc.hadoopConfiguration())
    return tables.load(metadata_url)


def _values(spark, table, snapshot_id, column):
    generics = spark._jvm.org.apache.iceberg.data.IcebergGenerics
    records = generics.read(table).useSnapshot(snapshot_id).build()
    try:
        return sorted(record.getField(column) for record in records.iterator())
    finally:
        records.close()
