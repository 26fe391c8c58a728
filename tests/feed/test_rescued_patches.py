"""A partial record adds to its row's `_rescued_data`."""

import pytest

pytestmark = pytest.mark.both_engines


@pytest.mark.parametrize(
    ("partial", "expected"),
    [("true", '{"v":1.50,"s":{"a":"x","b":"y"}}'), ("false", '{"s":{"b":"y"}}')],
)
def test_rescued_values_add_up_within_a_batch_and_across_batches(feed, partial, expected):
    feed.set(
        "source.schema = [{ name: id, type: int }, { name: v, type: int }, { name: s, type: struct,"
        " properties: [{ name: a, type: int }, { name: b, type: int }] }]",
        "source.bad_rows = rescue",
        f"destination {{ mode = upsert, keys = [id], partial = {partial} }}",
    )
    feed.write("a", '{"id": 1, "v": 1.50}\n{"id": 2, "v": 1}\n')
    feed.run()
    feed.send_records("b", {"id": 1, "s": {"a": "x"}}, {"id": 2}, {"id": 1, "s": {"b": "y"}})
    feed.run()
    assert feed.by_id("_rescued_data") == {1: expected, 2: None}
