"""Upserts by `id` through the local table's own calls, as the local engine's merger makes them."""

import pickle
from uuid import uuid4

import numpy as np
import pyarrow as pa

from icefeed.engines.local.changes import LocalChange
from icefeed.schema.types import Struct, arrow_schema
from icefeed.tables.iceberg import reading
from icefeed.tables.marker import Marker

MERGE_ON_READ = "destination.properties.write.merge.mode = merge-on-read"
COPY_ON_WRITE = "destination.properties.write.merge.mode = copy-on-write"


def opened(feed):
    return feed.engine().catalog.find(feed.table)


def loaded(feed, *settings, ids=range(6)):
    """Loads one file of rows with the note "old", and returns the table."""
    feed.set(*settings).send_records("a", *notes("old", *ids))
    feed.run()
    return opened(feed)


def stage(table, rows=(), without=()):
    """Stages these rows in place of those with their ids, and the removal of some more ids."""
    info = table.info()
    ids = [*(row["id"] for row in rows), *without]
    key = Struct((info.schema.by_name["id"],))

    def merge():
        remover = pickle.loads(pickle.dumps(table.row_remover(info)))
        removals = []
        for file in table.files():
            pages = reading.read_with_positions(file, remover.stores, key)
            found = [p for page, positions in pages for p in positions[np.isin(page["id"], ids)]]
            if found:
                removals.append(remover.remove(file, np.array(found[::-1])))
        new_rows = pa.RecordBatch.from_pylist(list(rows), arrow_schema(info.schema))
        return LocalChange(table.head_id(), table.stage(new_rows, info).files, removals)

    return table.stage_change(info, merge(), merge)


def commit(table, staged, job="merger"):
    return table.commit(job, Marker(table.marker(job).batch + 1, attempt=uuid4().hex), staged)


def upsert(table, rows=(), without=(), job="merger"):
    table.refresh()
    assert commit(table, stage(table, rows, without), job)


def notes(note, *ids):
    return [{"id": id_, "note": note} for id_ in ids]


def delete_files(feed):
    """Returns how many positions each of the table's delete files has."""
    return sorted(feed.iceberg().inspect.delete_files()["record_count"].to_pylist())


def check_totals(feed):
    """Fails unless the head's summary agrees with its manifests."""
    table = feed.iceberg()
    head = table.current_snapshot()
    manifests = head.manifests(table.io)
    files = [entry.data_file for m in manifests for entry in m.fetch_manifest_entry(table.io)]
    data = [file.record_count for file in files if file.content == 0]
    deletes = [file.record_count for file in files if file.content == 1]
    totals = {
        "total-data-files": len(data),
        "total-records": sum(data),
        "total-delete-files": len(deletes),
        "total-position-deletes": sum(deletes),
        "total-files-size": sum(file.file_size_in_bytes for file in files),
    }
    assert {key: int(head.summary[key]) for key in totals} == totals


def written_files(feed):
    return {f"file://{path}" for path in feed.place().rglob("*.parquet")}
