"""The step of a merge on Spark that writes delete files, when the table's files are in its way."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from icefeed.engines.spark.merging.tasks import MergeTask
from icefeed.engines.spark.merging.writing import PARCEL_SCHEMA, ChangeWriter
from icefeed.errors import IcefeedError
from icefeed.merge.rules import MergeRules
from icefeed.schema.types import BIGINT, Field, Struct
from icefeed.storage.local import LocalStore
from icefeed.tables.iceberg.reading import TableFile, deleted_positions
from icefeed.worker.layout import TableLayout

DATA = "file:///table/data.parquet"


@pytest.fixture
def writer(tmp_path):
    schema = Struct((Field("id", BIGINT, id=1),))
    task = MergeTask(MergeRules("upsert", schema, ["id"], ["id"]), schema, None, None)
    layout = TableLayout(schema, 0, (), {}, {1: "full"}, f"file://{tmp_path}/data/", LocalStore())
    return ChangeWriter(task, layout, {})


def remove(writer, *positions):
    parcel = {"address": DATA, "removed_positions": np.array(positions, np.int64).tobytes()}
    (receipts,) = writer.write(iter([pa.RecordBatch.from_pylist([parcel], PARCEL_SCHEMA)]))
    return pickle.loads(receipts[0][0].as_py())


def test_an_earlier_delete_file_that_python_cannot_read_stays_in_the_table(writer):
    orc = TableFile(f"{writer.layout.data_prefix}deletes.orc", 100)
    written = remove(replace(writer, own_deletes={DATA: frozenset([orc])}), 7, 2).written
    deletes = frozenset(TableFile(file.url, file.size) for _, file in written.deletes)
    positions = deleted_positions(TableFile(DATA, 0, deletes), lambda _url: LocalStore())
    assert (positions.tolist(), written.folded) == ([2, 7], set())


def test_a_file_that_cannot_be_written_comes_back_as_an_error_for_the_user(writer, tmp_path):
    (tmp_path / "data").write_text("A file is in the folder's place.")
    fault = remove(writer, 1).fault
    assert isinstance(fault, IcefeedError)
    assert str(tmp_path / "data") in str(fault)
