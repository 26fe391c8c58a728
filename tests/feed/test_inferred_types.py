"""A type that icefeed chose loses nothing, on the first night or later, in real tables."""

import pytest

from icefeed.feed.inferred import INFERRED_KEY


def csv_feed(feed, *lines):
    return feed.set("source.file.format = csv", "source.schema = infer", *lines)


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_later_code_is_rejected_until_the_config_declares_the_type(either_way):
    feed = csv_feed(either_way)
    feed.write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.write("2.csv", "id,zip\n2,01067\n3,+49301\n4,20095\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 4: 20095}
    assert feed.rejects("line", "code") == [(2, "inexact"), (3, "inexact")]
    assert all("`icefeed rebuild`" in reason for (reason,) in feed.rejects("reason"))
    feed.set("source.fields = [{ name: zip, type: bigint }]").retry()
    assert feed.by_id("zip") == {1: 10037, 2: 1067, 3: 49301, 4: 20095}


def test_an_added_member_is_exact_even_after_a_rename_and_a_declared_one_is_not(feed):
    feed.set("source.new_fields = add")
    feed.send_records("1", {"id": 1, "to": [{"zip": 10037}]})
    feed.run()
    with feed.iceberg().update_schema() as change:
        change.rename_column("to", "places")
    feed.send_records("2", {"id": 2, "places": [{"zip": "01067"}]}, {"id": "03"})
    feed.run()
    assert feed.ids() == [1, 3]
    assert feed.rejects("field") == [("places.zip",)]


def test_a_column_that_the_owner_adds_is_declared(feed):
    csv_feed(feed).write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    table = feed.iceberg()
    with table.update_schema() as change:
        change.add_column("floor", table.schema().find_type("zip"))
    feed.write("2.csv", "id,zip,floor\n2,20095,07\n")
    feed.run()
    assert feed.by_id("floor") == {1: None, 2: 7}


def test_without_a_record_what_the_config_does_not_type_counts_as_inferred(feed):
    csv_feed(feed, "source.fields = [{ name: id, type: bigint }]")
    feed.write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.iceberg().transaction().remove_properties(INFERRED_KEY).commit_transaction()
    feed.write("2.csv", "id,zip\n02,20095\n3,01067\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 2: 20095}


def test_the_records_of_a_transform_stay_exact(feed):
    csv_feed(feed, 'transform.python = "copy:copy"').write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.write("2.csv", "id,zip\n2,01067\n3,20095\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 3: 20095}


def test_exact_in_a_field_list_holds_for_all_that_the_field_contains(feed):
    feed.set(
        "source.schema = [{ name: id, type: int }, "
        "{ name: zips, type: array, items: int, exact: true }]"
    )
    feed.send_records("1", {"id": "01", "zips": ["10037"]}, {"id": 2, "zips": ["01067"]})
    feed.run()
    assert feed.by_id("zips") == {1: [10037]}
