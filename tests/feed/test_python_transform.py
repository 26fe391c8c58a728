"""`transform.python`."""

import sys

import cloudpickle
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from icefeed import ConfigError

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def measured(batch):
    """As people write it: the type of the new column shows only in its values."""
    lengths = [None if note is None else 6 // len(note) for note in batch["note"].to_pylist()]
    return batch.drop_columns("note").append_column("n", pa.array(lengths))


def run(feed, function, *overrides):
    return feed.api(*overrides, transform=function).run_once(
        feed.spark if feed.way != "local" else None
    )


def notes(*values, first=0):
    return ({"id": id_, "note": note} for id_, note in enumerate(values, first))


@pytest.fixture(autouse=True)
def _sent_to_executors(request):
    if request.node.get_closest_marker("jvm"):
        from pyspark import cloudpickle

        cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.repeats_in_ci
def test_its_columns_are_the_tables_and_a_row_that_raises_is_rejected_alone(feed, caplog):
    feed.set("destination { lineage = true, partitions = [n] }")
    feed.send_records("a", *notes("ab", "", "abc"), {"id": "x"})
    for id_ in range(3, 6):
        feed.send_records(f"small {id_}", *notes("a", first=id_))
    run(feed, measured)
    assert feed.by_id("n") == {0: 3, 2: 2, 3: 6, 4: 6, 5: 6}
    assert feed.by_id("_source_file")[4].endswith("small 4")
    assert feed.arrow().column_names == ["id", "n", "_source_file", "_loaded_at"]
    assert feed.rejects("line", "code", "record") == [
        (2, "python_error", None),
        (4, "bad_value", None),
    ]
    assert "ZeroDivisionError" in str(feed.rejects("reason"))
    assert "through Spark" not in caplog.text


def test_no_value_that_it_would_hide_is_kept_and_retry_loads_once_it_is_mended(feed, caplog):
    def numbers(batch):
        return batch.set_column(1, "note", pc.cast(batch["note"], pa.int64()))

    def lengths(batch):
        return batch.set_column(1, "note", pc.utf8_length(batch["note"]))

    feed.send_records("a", *notes("7", "card 4111"))
    run(feed, numbers)
    assert "4111" not in str([feed.rows("_rejects"), feed.rows("_files"), caplog.text])
    feed.api(transform=lengths).retry()
    assert (feed.by_id("note"), feed.rows("_rejects")) == ({0: 7, 1: 9}, [])


def test_a_column_is_added_once_it_has_a_value(feed):
    feed.send_records("a", *notes(None))
    feed.send_records("b", *notes("a", first=1))
    run(feed, measured, "source.file.max_files_per_trigger=1")
    assert feed.by_id("n") == {0: None, 1: 6}


def test_a_result_is_held_against_the_table_like_a_file(feed):
    feed.run()
    feed.set("source.schema = table").upload("a", [1, 2])

    def halved(batch):
        return batch.set_column(0, "id", pc.divide(batch["id"], 2.0))

    with pytest.raises(ConfigError, match="has no column 'n'"):
        run(feed, lambda batch: batch.append_column("n", batch["id"]))
    run(feed, halved)
    assert (feed.ids(), feed.rejects("line", "field")) == ([1], [(1, "id")])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch[:1], "gave 1 rows for 2"),
        (lambda batch: batch.to_pylist(), "gave a list"),
        (lambda batch: batch.append_column("ID", batch["id"]), "two columns named 'id'"),
    ],
)
def test_a_function_that_breaks_its_terms_stops_the_job(feed, function, message):
    feed.upload("a", [1, 2])
    with pytest.raises(ConfigError, match=message):
        run(feed, function)
    assert not feed.exists()


def test_a_named_function_serves_a_preview_as_it_does_the_load(feed, icefeed):
    feed.set('transform.python = "pyarrow.compute:drop_null"').send_records("a", *notes("a"))
    assert icefeed("preview", feed.conf, "--json")[:2] == (0, '{"id": 0, "note": "a"}\n')
    feed.send_records("b", *notes("ab", "", first=1))
    preview = feed.api(transform=measured).preview()
    assert (preview.rows["n"].to_pylist(), preview.rejects["line"].to_pylist()) == ([6, 3], [2])


@pytest.mark.spark
def test_it_runs_before_the_sql_and_an_upsert_leaves_other_columns_alone(feed):
    feed.set("destination { mode = upsert, keys = id }").send_records("a", *notes("a", "ab"))
    run(feed, measured, "transform.sql=SELECT id, n, n * 10 AS tens FROM batch")
    feed.send_records("b", *notes("abc"))
    run(feed, measured)
    assert feed.by_id("n", "tens") == {0: (2, 60), 1: (3, 30)}
