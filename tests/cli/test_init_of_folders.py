"""`icefeed init` on a folder of tables."""

import pytest

import icefeed
from tests.support.changes import event, lines, with_schema
from tests.support.processes import ROOT


def feeds_of(path):
    return icefeed.Feeds.from_string(icefeed.draft_config(str(path)))


def test_folders_with_different_files_load_as_tables(lone_feed, monkeypatch):
    monkeypatch.chdir(lone_feed.folder)
    lone_feed.write("Orders/2026/01/a.csv", "id;total\n1;2,50\n")
    lone_feed.write("users/a.csv", "name,city\nAda,Paris\n")
    lone_feed.write("items/a.csv", "sku,size\nx,1\n")
    lone_feed.write("clicks [old]/dt=1/a.json", '{"page": "/"}\n')
    results = feeds_of(lone_feed.source).run_once()
    assert {name: one.rows_loaded for name, one in results.items()} == {
        f"default.{table}": 1 for table in ("orders", "users", "items", "clicks__old_")
    }
    lone_feed.table = "orders"
    origin = f"file://{lone_feed.source}/Orders/2026/01/a.csv"
    assert lone_feed.by_id("total", "_source_file") == {1: (2.5, origin)}


def test_a_replicated_database_is_recognised_and_no_key_is_guessed(caplog):
    text = icefeed.draft_config(str(ROOT / "conf/data/database"))
    assert "of: order_id, line_no, item, quantity" in text
    assert "shop/order_lines will fail until" in caplog.text
    text = text.replace("# overrides", "overrides").replace(
        "keys = []", "keys = [order_id, line_no]"
    )
    feeds = icefeed.Feeds.from_string(text)
    assert {
        name: (f.settings.source.changes, f.settings.destination.keys) for name, f in feeds.items()
    } == {
        "shop.customers": ("dms", ("id",)),
        "shop.order_lines": ("dms", ("order_id", "line_no")),
    }
    assert feeds["customers"].preview().rows.num_rows == 6


@pytest.mark.parametrize("below", ["", "orders/partition=0/"])
def test_debezium_is_recognised_in_one_table_or_in_folders(lone_feed, below):
    lone_feed.write(f"{below}a.json", lines(with_schema(event("c", 1, id=1, note="a"))))
    (feed,) = feeds_of(lone_feed.source).values()
    assert feed.preview().rows.select(["_change_op", "note"]).to_pylist() == [
        {"_change_op": "I", "note": "a"}
    ]
