"""A row that is rescued as it is read, and rejected afterwards, is one bad row."""

import pytest

pytestmark = pytest.mark.both_engines


@pytest.fixture
def feed(feed):
    feed.set("source { schema = infer, bad_rows = rescue }", 'transform.checks.p = "v > 0"')
    feed.set("destination { mode = upsert, keys = [id] }").send_records("a", {"id": 1, "v": 1})
    feed.run()
    return feed


def test_a_rescued_key_is_rejected_and_its_file_loads(feed):
    feed.send_records("b", {"id": 1, "v": "x"}, {"id": "x", "v": 1})
    feed.run()
    assert feed.ledger("outcome", "rows_loaded", "rows_rejected")[1:] == [("loaded", 1, 1)]


def test_a_line_that_cannot_be_parsed_counts_once(feed):
    feed.write("b", '{"id": 2, "v": 1}\n{"id": oops}\n')
    feed.write("c", '{"id": oops}\n')
    feed.run()
    assert feed.ledger("file", "outcome")[1:] == [("b", "loaded"), ("c", "failed")]
