"""A result says how many rows its merges have inserted, updated and deleted."""

import pytest

from tests.support import faults

pytestmark = [pytest.mark.both_engines, pytest.mark.both_formats]

SCHEMA = """source.schema = [
    { name: id, type: int }, { name: note, type: string }, { name: at, type: int }
]"""
UPSERT = "mode = upsert, keys = id, order_by = at, delete_when = \"note = 'gone'\""
HISTORY = UPSERT.replace("upsert", "history")


def send(feed, name, *records):
    feed.send_records(name, *(dict(zip(("id", "note", "at"), r, strict=True)) for r in records))


def counts(result):
    return result.rows_inserted, result.rows_updated, result.rows_deleted


@pytest.mark.parametrize(
    ("destination", "expected"),
    [
        (UPSERT, (3, 2, 1)),
        (f"{UPSERT}, soft_delete = true", (3, 3, 0)),
        (f"{UPSERT}, properties.write.merge.mode = copy-on-write", (3, 2, 1)),
        ("mode = insert_missing, keys = id", (3, 0, 0)),
        (HISTORY, (7, 3, 0)),
    ],
    ids=["upsert", "soft deletes", "copy on write", "insert_missing", "history"],
)
def test_rows_are_counted_and_not_records(feed, destination, expected):
    feed.set(SCHEMA, f"destination {{ {destination} }}")
    send(feed, "a", *((id_, "old", 5) for id_ in range(5)))
    assert counts(feed.run()) == (5, 0, 0)
    updates = [(0, "new", 6), (0, "newer", 7), (1, "new", 6)]
    inserts = [(id_, "new", 6) for id_ in (5, 6, 7)]
    send(feed, "b", *updates, *inserts, (2, "gone", 6), (3, "late", 1))
    inserted, _, deleted = found = counts(feed.run())
    assert found == expected
    assert len(feed.rows()) == 5 + inserted - deleted


@pytest.mark.usefixtures("short_grace")
def test_the_counts_are_those_of_the_merge_that_was_committed(feed, at):
    feed.set(SCHEMA, f"destination {{ {UPSERT} }}")
    send(feed, "a", (1, "old", 1), (2, "old", 1))
    feed.run()
    rival = feed.folder / "rival"
    rival.mkdir()
    (rival / "a").write_text('{"id": 3, "note": "rival", "at": 1}\n')
    overrides = [f"source.file.path = {rival}", "source.file.include_existing = true"]
    at("after_ledger", lambda: feed.run("name = rival", *overrides))
    send(feed, "b", (1, "new", 5), (2, "gone", 5), (3, "new", 5))
    assert counts(feed.run()) == (0, 2, 1)
    assert feed.by_id("note") == {1: "new", 3: "new"}


def test_a_merge_whose_reply_is_lost_is_counted_once(feed, at):
    feed.set(SCHEMA, f"destination {{ {UPSERT} }}")
    send(feed, "a", (1, "new", 1))
    at("after_rows", faults.lose_reply)
    assert counts(feed.run()) == (1, 0, 0)


def test_a_retry_counts_its_merge(feed):
    feed.set(SCHEMA, f"destination {{ {UPSERT} }}", "source.new_fields = reject")
    feed.send_records("a", {"id": 1, "at": 1}, {"id": 1, "at": 2, "odd": 1})
    assert counts(feed.run()) == (1, 0, 0)
    assert counts(feed.set("source.new_fields = ignore").retry()) == (0, 1, 0)
