"""A replica equals its database: after truncations and changed keys, in any order of the files."""

import json
import os
import random
from pathlib import Path

import pytest

from tests.support.changes import PLACEHOLDER, event, lines, with_schema
from tests.support.replicas import in_order, load_shuffled, table_rows

CORPUS = Path(os.environ.get("ICEFEED_CORPUS", "")) / "debezium-postgres"
KEYS = {"customers": "id", "documents": "id", "lines": "order_id, line", "sessions": "id"}


def following(feed, *settings):
    return feed.set("source.changes = debezium", "destination.keys = [id]", *settings)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("ICEFEED_CORPUS"), reason="ICEFEED_CORPUS is not set")
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2))])
@pytest.mark.parametrize("table", KEYS)
def test_each_table_of_the_corpus_equals_its_database(feed, table, seed):
    following(feed, "source.schema = null", f"destination.keys = [{KEYS[table]}]")
    files = sorted((CORPUS / "events" / table).iterdir())
    events = [line for file in files for line in file.read_bytes().splitlines(keepends=True)]
    load_shuffled(feed, events, random.Random(seed))
    expected = (CORPUS / "expected" / f"{table}.jsonl").read_bytes().splitlines()
    assert table_rows(feed) == in_order(map(json.loads, expected))


@pytest.mark.both_engines
def test_a_truncation_alone_loads_first_holds_back_older_files_and_is_rebuilt(feed):
    following(feed, "source.schema = null")
    feed.write("b.json", lines(with_schema(event("t", 5, 5))))
    assert [file.outcome for file in feed.run().files] == ["loaded"]
    feed.write("a.json", lines(with_schema(event("c", 1, 1, id=1, note="older"))))
    feed.write("c.json", lines(with_schema(event("c", 6, 6, id=2, note="newer"))))
    feed.run()
    assert feed.ids() == [2]
    feed.write("d.json", lines(with_schema(event("t", 7, 7))))
    feed.run()
    assert feed.ids() == []
    feed.write("e.json", lines(with_schema(event("c", 8, 8, id=3, note="newest"))))
    feed.run()
    feed.rebuild()
    assert feed.ids() == [3]
    assert feed.status().is_well


@pytest.mark.both_engines
def test_a_rejected_truncation_applies_in_a_retry(feed):
    following(feed)
    feed.write("a.json", lines(*(event("c", n, n, id=n) for n in (1, 3)), event("t", 2, 2)))
    feed.run("destination.soft_delete = true")
    assert (feed.ids(), len(feed.rejects())) == ([1, 3], 1)
    feed.retry()
    assert (feed.ids(), len(feed.rejects())) == ([3], 0)


@pytest.mark.both_engines
def test_an_update_of_the_key_moves_the_row_with_its_large_value(feed):
    following(feed)
    feed.write("a.json", lines(event("c", 1, 1, id=1, note="long")))
    feed.run()
    move = event("u", 2, 2, id=2, note=PLACEHOLDER) | {"before": {"id": 1, "note": "long"}}
    feed.write("b.json", lines(move))
    feed.run()
    assert feed.by_id("note") == {2: "long"}


def of_shard(shard, one):
    return one | {"source": one["source"] | {"table": f"orders_{shard}"}}


@pytest.mark.both_engines
@pytest.mark.parametrize("together", [False, True])
def test_a_truncation_of_one_shard_leaves_the_rows_of_the_others(feed, together):
    following(feed)
    feed.write("a.json", lines(of_shard(1, event("c", 1, 1, id=1))))
    if not together:
        feed.run()
    feed.write("b.json", lines(of_shard(2, event("c", 2, 2, id=2)), of_shard(2, event("t", 3, 3))))
    feed.run()
    feed.retry()
    assert feed.ids() == [1, 2]
    ((reason,),) = feed.rejects("reason")
    assert "only one of the feed's partitions or shards" in reason


@pytest.mark.both_engines
def test_an_older_event_of_another_shard_is_not_dropped_for_a_truncation(feed):
    following(feed)
    feed.write("b.json", lines(of_shard(2, event("t", 3, 3)), of_shard(2, event("c", 4, 4, id=2))))
    feed.run()
    feed.write("a.json", lines(of_shard(1, event("c", 1, 1, id=1))))
    feed.run()
    assert (feed.ids(), feed.rejects("code")) == ([2], [("overtaken",)])


def test_a_rejected_update_of_the_key_is_one_reject_and_loads_in_a_retry(feed):
    following(feed, "source.schema = [{ name: id, type: int }, { name: note, type: int }]")
    move = event("u", 2, 2, id=2, note="word") | {"before": {"id": 1, "note": 5}}
    feed.write("a.json", lines(event("c", 1, 1, id=1, note=5), move))
    for step in (feed.run, feed.retry):
        step()
        assert (feed.ids(), len(feed.rejects())) == ([], 1)
    feed.set(
        "source.schema = [{ name: id, type: int }, { name: note, type: int, null_values: [word] }]"
    )
    feed.retry()
    assert (feed.ids(), len(feed.rejects())) == ([2], 0)
    assert [group.rows_loaded for group in feed.status().outcomes] == [3]


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("note <> ''", [2]),
        ("note IS NOT NULL AND note <> ''", [2]),
        ("_change_op <> 'D' AND note <> ''", [1, 2]),
    ],
)
def test_where_spares_a_delete_unless_it_names_the_operation(feed, where, ids):
    following(feed, f'transform.where = "{where}"')
    rows = [event("c", n, n, id=n, note=note) for n, note in enumerate(["", "a", "b"])]
    feed.write("a.json", lines(*rows, event("d", 5, 5, id=1, note="")))
    feed.run()
    assert feed.ids() == ids


@pytest.mark.spark
def test_a_where_that_needs_spark_spares_a_delete_too(feed):
    following(feed, 'transform.where = "length(note) > 0"')
    rows = [event("c", n, n, id=n, note=note) for n, note in enumerate(["", "a", "b"])]
    feed.write("a.json", lines(*rows, event("d", 5, 5, id=1, note="")))
    feed.run()
    assert feed.ids() == [2]


def test_a_truncation_leaves_the_rows_of_other_writers_and_jobs(feed):
    following(feed)
    feed.write("one/a.json", lines(of_shard(1, event("c", 1, 1, id=1))))
    first = f"source.file.path={feed.source}/one"
    feed.run(first)
    feed.insert(7)
    feed.write("one/b.json", lines(of_shard(1, event("t", 2, 2))))
    feed.run(first)
    assert feed.ids() == [7]

    feed.write("two/a.json", lines(of_shard(2, event("c", 3, 3, id=2))))
    feed.run(
        f"source.file.path={feed.source}/two", "name=second", "source.file.include_existing=true"
    )
    feed.write("one/c.json", lines(of_shard(1, event("t", 4, 4))))
    (file,) = feed.run(first).files
    assert feed.ids() == [2, 7]
    assert "only one of the feed's partitions or shards" in file.error


def test_an_insert_is_a_whole_row_with_partial_even_if_the_delete_before_it_is_late(feed):
    following(feed, "destination { soft_delete = true, partial = true }")
    feed.write("a.json", lines(event("c", 1, 1, id=1, note="former"), event("c", 3, 3, id=1)))
    feed.run()
    assert feed.by_id("note") == {1: None}


def forget_shards(feed):
    """Leaves the ledger without a record of the events' tables, as release 0.2 did."""
    ledger = feed.iceberg("_files")
    keys = [key for key in ledger.properties if key.startswith("icefeed.source-tables")]
    ledger.transaction().remove_properties(*keys).commit_transaction()


@pytest.mark.both_engines
def test_a_truncation_of_rows_from_unrecorded_shards_waits_for_a_rebuild(feed):
    following(feed)
    feed.write("a.json", lines(*(of_shard(1, event("c", n, n, id=n)) for n in (1, 2))))
    feed.run()
    forget_shards(feed)
    feed.write("b.json", lines(of_shard(1, event("c", 3, 3, id=3))))
    feed.run()
    feed.write("c.json", lines(of_shard(1, event("t", 4, 4)), of_shard(1, event("c", 5, 5, id=5))))
    feed.run()
    ((reason,),) = feed.rejects("reason")
    assert (feed.ids(), "icefeed rebuild" in reason) == ([1, 2, 3, 5], True)
    feed.rebuild()
    assert (feed.ids(), feed.rejects("reason")) == ([5], [])
    feed.write("d.json", lines(of_shard(1, event("t", 6, 6))))
    feed.run()
    assert feed.ids() == []


def test_a_truncation_of_an_unrecorded_shard_leaves_the_others_also_in_a_rebuild(feed):
    following(feed)
    feed.write("a.json", lines(*(of_shard(n, event("c", n, n, id=n)) for n in (1, 2))))
    feed.run()
    forget_shards(feed)
    feed.write("b.json", lines(of_shard(1, event("t", 3, 3)), of_shard(1, event("c", 4, 4, id=4))))
    for step in (feed.run, feed.rebuild):
        step()
        assert (feed.ids(), len(feed.rejects())) == ([1, 2, 4], 1)


def test_a_first_truncation_without_a_schema_waits_for_the_table(feed):
    following(feed, "source.schema = null")
    feed.write("b.json", lines(event("t", 5, 5)))
    assert (feed.run().files_set_aside, feed.exists()) == (0, False)
    feed.write("a.json", lines(event("c", 1, 1, id=1), event("c", 6, 6, id=2)))
    feed.run("source.file.max_files_per_trigger = 1")
    assert (feed.ids(), feed.status().is_well) == ([2], True)
