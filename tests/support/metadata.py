"""Changes an Iceberg table as other writers may, in ways for which pyiceberg has no call."""

import json
import uuid
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent
from pyiceberg.schema import Schema
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.update.snapshot import _FastAppendFiles
from pyiceberg.typedef import Record
from sqlalchemy import text


@contextmanager
def edited_metadata(feed, suffix=""):
    """Gives the table's metadata as JSON, and makes the result its next version."""
    old = feed.iceberg(suffix).metadata_location
    metadata = json.loads(Path(old.removeprefix("file://")).read_text())
    yield metadata
    new = f"{old.rpartition('/')[0]}/00900-{uuid.uuid4()}.metadata.json"
    Path(new.removeprefix("file://")).write_text(json.dumps(metadata))
    swap = text("UPDATE iceberg_tables SET metadata_location = :new WHERE metadata_location = :old")
    with feed.reader().engine.begin() as connection:
        connection.execute(swap, {"new": new, "old": old})


def move_times(feed, seconds, suffix=""):
    """As if all commits so far had been made by a clock that is so many seconds ahead."""
    with edited_metadata(feed, suffix) as metadata:
        metadata["last-updated-ms"] += seconds * 1000
        for key in ("snapshots", "snapshot-log", "metadata-log"):
            for entry in metadata[key]:
                entry["timestamp-ms"] += seconds * 1000


def steps_back(table):
    """The times in the metadata that come before an earlier one, which Java would refuse."""
    metadata = table.metadata
    steps = []
    for log in (metadata.snapshot_log, metadata.metadata_log):
        times = [*(entry.timestamp_ms for entry in log), metadata.last_updated_ms]
        steps += [earlier - later for earlier, later in pairwise(times) if later < earlier]
    return steps


def add_file(feed, columns, partition=(), content=DataFileContent.DATA, **more):
    """Commits a Parquet file that has only these of the table's columns."""
    table = feed.iceberg()
    fields = [table.schema().as_arrow().field(name) for name in columns]
    _commit_file(feed, pa.table(columns, pa.schema(fields)), partition, content, **more)


def _commit_file(feed, rows, partition, content, **more):
    table = feed.iceberg()
    path = feed.folder / f"{uuid.uuid4()}.parquet"
    pq.write_table(rows, path)
    file = DataFile.from_args(
        content=content,
        file_path=f"file://{path}",
        file_format=FileFormat.PARQUET,
        partition=Record(*partition),
        record_count=len(rows),
        file_size_in_bytes=path.stat().st_size,
        **more,
    )
    is_data = content == DataFileContent.DATA
    with table.transaction() as change:
        producer = _FastAppendFiles if is_data else _AppendDeletes
        operation = Operation.APPEND if is_data else Operation.DELETE
        producer(operation, change, table.io).append_data_file(file).commit()
    return file.file_path


def delete_by_position(feed, positions):
    """Commits one delete file with a position for each data file's URL, and returns its own."""
    urls = sorted(positions)
    rows = pa.table({"file_path": urls, "pos": [positions[url] for url in urls]})
    return _commit_file(feed, rows, (), DataFileContent.POSITION_DELETES)


def delete_by_equality(feed, *ids):
    """As Flink deletes. The table must not be partitioned."""
    field_id = feed.iceberg().schema().find_field("id").field_id
    add_file(feed, {"id": ids}, content=DataFileContent.EQUALITY_DELETES, equality_ids=[field_id])


class _AppendDeletes(_FastAppendFiles):
    def new_manifest_writer(self, spec):
        writer = super().new_manifest_writer(spec)

        class OfDeletes(type(writer)):
            def content(self):
                return ManifestContent.DELETES

            @property
            def _meta(self):
                return super()._meta | {"content": "deletes"}

            def _with_partition(self, format_version):
                """pyiceberg gives `equality_ids` the type long, which Java cannot read."""
                said = super()._with_partition(format_version).model_dump_json()
                wrong = '"element-id":136,"element":"long"'
                return Schema.model_validate_json(said.replace(wrong, wrong.replace("long", "int")))

        writer.__class__ = OfDeletes
        return writer
