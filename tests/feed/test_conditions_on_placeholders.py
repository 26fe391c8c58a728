"""A condition cannot judge a value for which Debezium has sent its placeholder."""

import pytest

from icefeed.formats.changes.placeholders import PLACEHOLDER
from tests.support.changes import event, lines

pytestmark = pytest.mark.both_engines


def update_without_note(feed, setting):
    feed.set(
        "source.schema = [{ name: id, type: int }, { name: note, type: string },"
        " { name: v, type: int }]",
        "source.changes = debezium",
        "destination { mode = upsert, keys = [id] }",
        setting,
    )
    feed.write("a", lines(event("c", 1, 1, id=1, note="keep", v=1)))
    feed.run()
    feed.write("b", lines(event("u", 2, 2, id=1, note=PLACEHOLDER, v=2)))
    feed.run()


@pytest.mark.parametrize(
    ("key", "condition", "remedy"),
    [
        ("transform.where", "note LIKE 'k%'", f"OR note = '{PLACEHOLDER}'"),
        ("destination.delete_when", "note NOT LIKE 'k%'", f"AND note <> '{PLACEHOLDER}'"),
    ],
)
def test_the_record_is_rejected_until_the_condition_provides_for_it(feed, key, condition, remedy):
    update_without_note(feed, f'{key} = "{condition}"')
    assert feed.by_id("v") == {1: 1}
    ((field, reason),) = feed.rejects("field", "reason")
    assert field == "note"
    assert key in reason
    feed.set(f'{key} = "{condition} {remedy}"').retry()
    assert (feed.by_id("v"), feed.by_id("note")) == ({1: 2}, {1: "keep"})


@pytest.mark.parametrize(
    ("setting", "v"),
    [
        ("transform.where = \"note = 'keep' OR v > 1\"", 2),
        ("transform.where = \"note = 'keep' AND v < 2\"", 1),
        ('transform.where = "note IS NOT NULL"', 2),
        ("destination.delete_when = \"NOT (note = 'keep' OR v > 1)\"", 2),
        ("transform.checks.kept = \"note = 'keep'\"", 2),
    ],
)
def test_a_check_passes_and_the_rest_of_a_condition_may_settle_it(feed, setting, v):
    update_without_note(feed, setting)
    assert (feed.by_id("v"), feed.rejects("reason")) == ({1: v}, [])


@pytest.mark.parametrize(("condition", "v"), [("new.note = 'keep'", 2), ("new.note IS NULL", 1)])
def test_update_when_sees_the_kept_value(feed, condition, v):
    update_without_note(feed, f'destination.update_when = "{condition}"')
    assert (feed.by_id("v"), feed.rejects("reason")) == ({1: v}, [])


def test_update_when_sees_the_kept_value_in_a_retry(feed):
    update_without_note(feed, 'transform.checks.first = "v = 1"')
    feed.set('transform.checks.first = "v > 0"', 'destination.update_when = "new.note = old.note"')
    feed.retry()
    assert feed.by_id("v") == {1: 2}
