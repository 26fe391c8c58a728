"""Neither can a condition that Spark's SQL runs judge Debezium's placeholder."""

import pytest

from tests.support.changes import PLACEHOLDER, event, lines

pytestmark = pytest.mark.spark

FIELDS = """source.schema = [
    { name: id, type: int }, { name: note, type: string }, { name: v, type: int }
    { name: tags, type: array, items: string }, { name: blob, type: binary, format: base64 }
]"""
WHOLE = {"note": "keep", "tags": ["a"], "blob": "YQ==", "v": 1}


def updates_without_values(feed, *settings):
    """Loads three rows, and an update of each that leaves out one value."""
    feed.set(FIELDS, "source.changes = debezium", "destination.keys = [id]", *settings)
    left_out = [{"note": PLACEHOLDER}, {"tags": [PLACEHOLDER]}, {"blob": PLACEHOLDER}]
    inserts = [event("c", 1, 1, id=id_, **WHOLE) for id_ in range(3)]
    updates = [event("u", 2, 2, id=n, **WHOLE | {"v": 2} | one) for n, one in enumerate(left_out)]
    feed.write("a", lines(*inserts, *updates))
    feed.run()


def test_a_record_is_rejected_until_the_conditions_provide_for_it(feed):
    where = "upper(note) = 'KEEP' AND blob IS NOT NULL"
    delete_when = "NOT array_contains(tags, 'a')"
    updates_without_values(
        feed,
        f'transform.where = "{where}"',
        f'destination.delete_when = "{delete_when}"',
        'transform.checks.short = "length(blob) = 1"',
    )
    assert feed.by_id("v") == {0: 1, 1: 1, 2: 2}
    assert feed.rejects("field", "code") == [("note", "where"), ("tags", "delete_when")]
    feed.set(
        f"transform.where = \"{where} OR note = '{PLACEHOLDER}'\"",
        f"destination.delete_when = \"{delete_when} AND tags[0] <> '{PLACEHOLDER}'\"",
    ).retry()
    assert feed.by_id("v", "note", "tags") == dict.fromkeys(range(3), (2, "keep", ["a"]))


@pytest.mark.long
def test_a_value_is_followed_through_a_query_that_renames_it(feed):
    updates_without_values(
        feed,
        'transform.sql = "SELECT id, v, note AS text FROM batch"',
        "destination.delete_when = \"batch.TEXT <> 'keep'\"",
    )
    assert feed.by_id("v") == {0: 1, 1: 2, 2: 2}
    assert feed.rejects("field", "code") == [("text", "delete_when")]
