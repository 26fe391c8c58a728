"""What rolled-back batches had left in `<table>_deletes` no longer holds records back."""

import pytest

from icefeed.errors import IcefeedError
from tests.support.changes import event, lines
from tests.support.faults import Crash, at, crash

pytestmark = pytest.mark.both_engines

UPSERT = (
    "destination { mode = upsert, keys = [id], order_by = at, delete_when = \"note = 'gone'\" }"
)


def load(feed, name, *records):
    file = feed.write(name, lines(*records))
    feed.run()
    return file


def record(id_, order, note):
    return {"id": id_, "at": order, "note": note}


@pytest.fixture
def versions(feed):
    """Deletes key 1 in a batch that stays, and key 2 in one that is rolled back.

    Returns the table's versions after each.
    """
    feed.set("source.schema = infer", UPSERT)
    load(feed, "a.json", record(1, 9, "gone"), record(3, 1, "kept"))
    first = feed.version()
    load(feed, "b.json", record(2, 9, "gone"))
    second = feed.version()
    feed.roll_back(first)
    return first, second


def ids_after_late_records(feed):
    load(feed, "late.json", record(1, 2, "late"), record(2, 2, "late"))
    return feed.ids()


@pytest.mark.usefixtures("versions")
def test_an_undone_delete_is_forgotten(feed):
    feed.undo()
    assert ids_after_late_records(feed) == [2, 3]


@pytest.mark.usefixtures("versions")
def test_the_next_start_forgets_it_after_a_crash(feed):
    at("after_rows", crash)
    with pytest.raises(Crash):
        feed.undo()
    assert len(feed.rows("_deletes")) == 2
    assert ids_after_late_records(feed) == [2, 3]


@pytest.mark.usefixtures("versions")
def test_a_reloaded_delete_is_remembered_once(feed):
    feed.reload()
    assert len(feed.rows("_deletes")) == 2
    assert ids_after_late_records(feed) == [3]


def test_a_reload_is_not_held_back_by_the_delete_of_a_missing_file(feed):
    feed.set("source.schema = infer", UPSERT)
    load(feed, "a.json", record(3, 1, "kept"))
    first = feed.version()
    load(feed, "b.json", record(2, 1, "kept"))
    load(feed, "c.json", record(2, 9, "gone")).unlink()
    feed.roll_back(first)
    feed.reload()
    assert feed.ids() == [2, 3]


def test_a_rollback_can_be_reversed_after_a_reload_that_failed(feed, versions):
    with pytest.raises(IcefeedError):
        feed.reload(overrides=["destination.order_by = nothing"])
    feed.roll_back(versions[1])
    assert ids_after_late_records(feed) == [3]


def test_an_undone_truncation_is_forgotten(feed):
    feed.set("source.changes = debezium", "destination.keys = [id]")
    load(feed, "a.json", event("c", 1, 1, id=1, note="kept"))
    first = feed.version()
    load(feed, "b.json", event("t", 5, 5))
    feed.roll_back(first)
    feed.undo()
    load(feed, "c.json", event("c", 3, 3, id=2, note="late"))
    assert feed.ids() == [1, 2]


def test_the_time_of_an_undone_version_is_forgotten(feed):
    feed.set("source.schema = infer", "destination { mode = history, keys = [id], order_by = at }")
    load(feed, "a.json", record(1, 1, "first"))
    first = feed.version()
    load(feed, "b.json", record(1, 7, "undone"))
    feed.roll_back(first)
    feed.undo()
    load(feed, "c.json", record(1, 2, "second"))
    assert sorted((row["at"], row["note"]) for row in feed.rows()) == [(1, "first"), (2, "second")]
