"""What the result of a run tells an orchestrator."""

import json

import pytest

from icefeed.events import Events
from icefeed.feed.report import Reporter
from icefeed.tables.merge_counts import MergeCounts


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_result_names_the_table_and_the_snapshot_of_each_batch(feed):
    feed.upload("a", [1])
    feed.upload("b", [2])
    batches = []

    def note(batch):
        batches.append((batch, feed.version()))

    result = feed.api("source.file.max_files_per_trigger=1").run_once(feed.spark, note)
    (first, first_version), (second, second_version) = batches
    assert (first.snapshot_id, second.snapshot_id) == (first_version, second_version)
    assert result.snapshot_id == second_version
    assert result.table == first.table
    assert result.table.endswith(f"default.{feed.table}")
    assert result.seconds >= first.seconds > 0
    assert result.rows_inserted is None


def test_a_run_that_finds_nothing_has_a_table_and_no_snapshot(feed):
    feed.upload("a", [1])
    feed.run()
    result = feed.run()
    assert (result.table, result.snapshot_id, result.seconds > 0) == (feed.name, None, True)


def test_a_correction_names_its_snapshot(feed):
    feed.set("destination.lineage = true").upload("a", [1])
    feed.run()
    result = feed.reload("a")
    assert (result.table, result.snapshot_id) == (feed.name, feed.version())


@pytest.mark.parametrize("new_fields", ["ignore", "rescue", "add"])
def test_a_result_says_which_fields_came_and_went(feed, new_fields):
    feed.set(f"source.new_fields = {new_fields}")
    feed.send_records("a", {"id": 1, "note": "x"})
    clean = feed.run()
    assert (clean.new_fields, clean.missing_fields) == ([], [])
    feed.send_records("b", {"id": 2})
    feed.send_records("c", {"id": 3, "note": "x", "channel": "web"})
    changed = feed.run()
    assert (changed.new_fields, changed.missing_fields) == (["channel"], ["note"])


def test_json_has_all_this_for_each_of_many_feeds(many, icefeed):
    many.fixed("left", "right")
    many.write("left/a", '{"id": 1, "note": "x", "channel": "web"}')
    many.upload("right/a", [2])
    _, out, _ = icefeed("run", many.conf, "--once", "--json")
    keys = ("table", "snapshot_id", "new_fields", "missing_fields")
    assert [[json.loads(line)[key] for key in keys] for line in out.splitlines()] == [
        ["icefeed.default.left", many.table("left").version(), ["channel"], []],
        ["icefeed.default.right", many.table("right").version(), [], ["note"]],
    ]


def test_the_counts_of_merges_add_up():
    reporter = Reporter("ignore", Events())
    reporter.batch(1, [], 0, 0, 11, MergeCounts(inserted=3, updated=0, deleted=0))
    reporter.batch(2, [], 0, 0, 12, MergeCounts(inserted=1, updated=2, deleted=1))
    result = reporter.result
    assert (result.rows_inserted, result.rows_updated, result.rows_deleted) == (4, 2, 1)
