"""One large file is read and written on several cores."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.errors import IcefeedError
from icefeed.worker.parquet import TableWriter

ROWS = 20_000


@pytest.fixture
def large(feed, monkeypatch):
    monkeypatch.setattr("icefeed.worker.tasks.SPLIT_BYTES", 1000)
    monkeypatch.setattr("icefeed.engines.local.engine.usable_cores", lambda: 2)
    return feed.set("source.file.format = csv")


def csv_of(ids):
    return "id,note\n" + "".join(f'{id_},"two\nlines{"x" * 600}"\n' for id_ in ids)


@pytest.mark.parametrize("format_", ["csv", "parquet"])
def test_each_row_lands_once_and_a_reject_has_its_line(large, format_):
    ids = [*map(str, range(ROWS)), "bad"]
    pq.write_table(pa.table({"id": ids}), parquet := io.BytesIO(), row_group_size=1000)
    large.write("a", csv_of(ids) if format_ == "csv" else parquet.getvalue())
    large.run(f"source.file.format = {format_}")
    assert large.ids() == list(range(ROWS))
    assert large.rejects("line") == [(2 * ROWS + 2 if format_ == "csv" else ROWS + 1,)]


def test_a_file_that_fails_at_its_end_leaves_nothing(large):
    large.write("a", csv_of(range(4 * ROWS)) + "note,id\n")
    large.run()
    assert (large.ids(), large.ledger("outcome")) == ([], [("failed",)])
    assert not list(large.place().rglob("*.parquet"))


def test_a_writer_that_fails_is_heard(large, monkeypatch):
    def write(self, rows):
        raise IcefeedError("the disk is full")

    monkeypatch.setattr(TableWriter, "write", write)
    monkeypatch.setattr(
        "icefeed.engines.local.engine.LocalEngine.map",
        lambda _, work, tasks: list(map(work, tasks)),
    )
    large.write("a", csv_of(range(10)))
    with pytest.raises(IcefeedError, match="disk is full"):
        large.run()


def test_only_a_column_that_repeats_gets_a_dictionary_unless_the_table_says(feed):
    def with_dictionary():
        newest = max(feed.place().rglob("*.parquet"), key=lambda path: path.stat().st_mtime_ns)
        group = pq.read_metadata(newest).row_group(0)
        return [group.column(at).has_dictionary_page for at in range(2)]

    records = [{"id": id_, "note": "same"} for id_ in range(100)]
    feed.send_records("a", *records)
    feed.run()
    assert with_dictionary() == [False, True]
    feed.send_records("b", *records)
    feed.run("destination.properties.write.parquet.dict-encoding-enabled.column.id = true")
    assert with_dictionary() == [True, True]
