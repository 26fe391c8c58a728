import gzip
import io
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.errors import IcefeedError
from tests.support.feed import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_grace")]

WIDE = "source.schema = [{ name: id, type: bigint }, { name: note, type: string }]"
BIG = 2**40


@pytest.mark.both_formats
def test_rejects_load_once_from_their_text_and_failed_files_from_the_source(either_way):
    feed = either_way
    partly = feed.upload("partly", [1, BIG, "never"])
    feed.upload("all bad", [BIG + 1])
    feed.write("cut", gzip.compress(lines_of(range(5, 99)).encode())[:-9])
    feed.run()
    partly.unlink()

    totals = feed.set(WIDE).retry()
    assert (totals.rows_loaded, totals.rows_rejected, totals.files_set_aside) == (2, 1, 1)
    assert feed.retry().rows_loaded == 0
    assert (feed.ids(), feed.rejected_ids()) == ([1, BIG, BIG + 1], ["never"])
    assert [(row["line"], row["batch"]) for row in feed.rows("_rejects")] == [(3, 3)]
    assert feed.ledger("file", "action", "rows_loaded", "rows_rejected")[-1] == (
        "partly",
        "retry",
        2,
        1,
    )


@pytest.mark.parametrize("point", ["after_ledger", "after_rejects", "after_rows"])
def test_a_crash_neither_doubles_nor_loses_a_retried_row(feed, crash_at, point):
    feed.upload("a", [1, BIG, "never"])
    feed.run()
    crash_at(point, feed.set(WIDE), feed.retry)
    feed.retry()
    assert (feed.ids(), feed.rejected_ids()) == ([1, BIG], ["never"])


def test_two_retries_and_the_job_at_once_load_each_row_once(feed, at):
    feed.upload("a", [1, BIG])
    feed.upload("b", [BIG + 1])
    job = feed.job()
    job.drain()
    feed.set(WIDE).upload("c", [3])
    at("before_ledger", lambda: (feed.retry(), job.drain()))
    feed.retry()
    job.drain()
    assert (feed.ids(), feed.rejected_ids()) == ([1, 3, BIG, BIG + 1], [])


def test_only_the_named_files_are_retried_in_as_many_batches_as_it_takes(feed, monkeypatch):
    monkeypatch.setattr("icefeed.commands.retry.MOST_REJECTS", 2)
    for id_, name in enumerate(["x/a", "x/b", "y/c"]):
        feed.upload(name, [id_, BIG + id_, "never"])
    feed.run()
    assert feed.set(WIDE).retry("x").rows_loaded == 2
    assert feed.ids() == [0, 1, 2, BIG, BIG + 1]
    assert feed.ledger("batch", "file")[3:] == [(2, "a"), (3, "b")]


def test_a_corrected_file_loads_once_whoever_comes_first(feed):
    for name in ("by job", "by retry", "deleted", "excluded"):
        feed.upload(name, [BIG], modified=1)
    feed.run()
    feed.upload("by job", [1])
    feed.run()
    feed.upload("by retry", [2])
    (feed.source / "deleted").unlink()
    totals = feed.set(WIDE, "source.file.exclude = [excluded]").retry()
    assert (totals.rows_loaded, totals.files_set_aside, feed.run().file_count) == (1, 1, 0)
    assert feed.ids() == [1, 2]


def test_a_failed_correction_replaces_the_old_rows_once_it_fits(feed):
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    feed.upload("a", [1, BIG], modified=1)
    feed.run()
    feed.upload("a", [BIG + 1], modified=2)
    feed.run()
    feed.set(WIDE).retry()
    assert (feed.ids(), feed.rejected_ids(), feed.verify().differences) == ([BIG + 1], [], [])


def test_a_csv_reject_is_read_with_its_header_dialect_and_path(feed):
    fields = "{ name: id, type: int }, { name: note, type: string }, { name: dt, type: int }"
    feed.set("source.file.format = csv", f"source.schema = [{fields}]")
    text = f'Title\n\nnote;id\nok;1\n"two\nlines; é €";{BIG}\nshort\n' + "plain;2\n"
    feed.write("dt=7/a.csv", text.encode("cp1252"))
    feed.set("source.file.encoding = cp1252").run()
    feed.set(f"source.schema = [{fields.replace('int', 'bigint', 1)}]").retry()
    assert feed.by_id("note", "dt") == {1: ("ok", 7), 2: ("plain", 7), BIG: ("two\nlines; é €", 7)}
    assert [(r["line"], r["record"], r["header"]) for r in feed.rows("_rejects")] == [
        (7, "short", "note;id")
    ]


def test_a_typed_files_reject_keeps_its_values(feed):
    values = {
        "at": datetime(2026, 1, 5, 1, 2, 3, 4, UTC),
        "blob": b"\xff\x00",
        "sum": Decimal("1.10"),
    }
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{"id": id_} | values for id_ in (1, BIG)]), content)
    others = "{ name: at, type: timestamp }, { name: blob, type: binary }"
    others += ', { name: sum, type: "decimal(9,2)" }'
    schema = f"source.schema = [{{ name: id, type: int }}, {others}]"
    feed.set("source.file.format = parquet", schema).write("a", content.getvalue())
    feed.run()
    feed.set(schema.replace("type: int", "type: bigint")).retry()
    assert feed.by_id(*values) == dict.fromkeys((1, BIG), tuple(values.values()))


@pytest.mark.parametrize("key", ["$json", "$string", "$base64", "$branch", "$$json", "$other"])
def test_a_typed_files_reject_keeps_a_member_that_is_named_like_a_tag(feed, key):
    content = io.BytesIO()
    rows = [{"id": id_, "note": {key: "1234"}} for id_ in (1, BIG)]
    pq.write_table(pa.Table.from_pylist(rows), content)
    schema = "source.schema = [{ name: id, type: int }, { name: note, type: json }]"
    feed.set("source.file.format = parquet", schema).write("a", content.getvalue())
    feed.run()
    feed.set(schema.replace("type: int", "type: bigint")).retry()
    assert feed.by_id("note") == dict.fromkeys((1, BIG), f'{{"{key}":"1234"}}')


@pytest.mark.spark
@pytest.mark.long
def test_a_retried_record_does_not_undo_a_later_upsert(feed):
    fields = "{ name: id, type: int }, { name: v, type: int }, { name: n, type: int }"
    feed.set(
        f"source.schema = [{fields}]", "destination { mode = upsert, keys = [id], order_by = v }"
    )
    feed.send_records(
        "a", {"id": 1, "v": 1, "n": BIG}, {"id": 2, "v": 1, "n": BIG}, {"id": 1, "v": 2, "n": 0}
    )
    feed.run()
    feed.set(f"source.schema = [{fields.replace('n, type: int', 'n, type: bigint')}]").retry()
    assert feed.by_id("n") == {1: 0, 2: BIG}


def test_a_retry_does_not_make_older_rows_look_traceable(feed):
    feed.upload("a", [1, BIG])
    feed.run()
    before = feed.version()
    feed.set(WIDE, "destination.lineage = true").retry()
    with pytest.raises(IcefeedError, match=r"without destination\.lineage"):
        feed.reload("a")
    assert feed.verify().differences == []
    feed.roll_back(before)
    with pytest.raises(IcefeedError, match="would load twice"):
        feed.reload()
    assert feed.ids() == [1]


def test_an_announced_file_is_retried_without_its_message(queue_feed):
    feed = queue_feed
    feed.upload("a b+c", [BIG])
    feed.run()
    feed.set(WIDE).retry("a b+c")
    assert (feed.ids(), feed.is_done()) == ([BIG], True)
