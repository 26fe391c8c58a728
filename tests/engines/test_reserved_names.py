"""Fields that are named like Iceberg's metadata columns."""

import pytest

from icefeed.errors import ConfigError, IcefeedError

pytestmark = pytest.mark.spark

UPSERT = "destination { mode = upsert, keys = [id] }"
DECLARED = "source.schema = [{ name: id, type: int }, { name: %s, type: string }]"
WAYS_IN = {
    "declared": DECLARED,
    "inferred": "source.schema = infer # %s",
    "selected": 'transform.sql = "SELECT id, note AS %s FROM batch"',
    "added": "source.new_fields = add # %s",
}


def read_by_spark(feed, column):
    feed.session.catalog.refreshTable(feed.sql_name())
    return sorted(map(tuple, feed.sql(f"SELECT id, {column} FROM {{t}}")))


def send(feed, name, column, values):
    feed.send_records(name, *({"id": i, "note": v, column: v} for i, v in values.items()))


@pytest.mark.long
@pytest.mark.parametrize("origin", WAYS_IN)
def test_a_field_called_deleted_loads_and_spark_can_read_it(feed, origin):
    feed.set(WAYS_IN[origin] % "_deleted")
    send(feed, "a", "_deleted", {1: "x", 2: "y"})
    feed.run()
    send(feed, "b", "_deleted", {1: "z"})
    feed.set(UPSERT).run()
    assert read_by_spark(feed, "_deleted") == [(1, "z"), (2, "y")]


@pytest.mark.parametrize("origin", ["declared", "inferred", "selected"])
@pytest.mark.parametrize("name", ["_file", "_POS"])
def test_a_name_that_merges_need_is_refused_before_a_table_is_made(feed, origin, name):
    send(feed, "a", name, {1: "x"})
    with pytest.raises(ConfigError, match=f"Iceberg keeps the name '{name}'"):
        feed.set(WAYS_IN[origin] % name).run()
    assert not feed.exists()


def test_renamed_as_advised_it_loads(feed):
    feed.set("source { schema = infer, fields = [{ name: origin, from: _file }] }", UPSERT)
    for name, values in (("a", {1: "x", 2: "y"}), ("b", {1: "z"})):
        send(feed, name, "_file", values)
        feed.run()
    assert feed.by_id("origin") == {1: "z", 2: "y"}


@pytest.mark.both_formats
def test_a_file_cannot_add_such_a_column_to_iceberg_or_stop_the_job(feed):
    feed.set("source.new_fields = add", UPSERT)
    for name, values in (("a", {1: "x", 2: "y"}), ("b", {1: "z"})):
        send(feed, name, "_File", values)
        feed.run()
    if feed.format == "delta":
        assert feed.by_id("_File") == {1: "z", 2: "y"}
    else:
        assert feed.by_id("note") == {1: "z", 2: "y"}
        assert feed.ledger("unknown_fields") == [(["_File"],)] * 2


def test_a_table_that_has_such_a_column_is_appended_to_and_never_merged_into(feed):
    feed.sql("CREATE TABLE {t} (id INT, _File STRING) USING iceberg")
    feed.set("source.schema = table", "destination.lineage = true")
    send(feed, "a", "_File", {1: "x", 2: "y"})
    feed.run()
    send(feed, "b", "_File", {1: "z"})
    for change in (lambda: feed.undo("a"), lambda: feed.set(UPSERT).run()):
        with pytest.raises(IcefeedError, match=r"'_File'.*Rename it with ALTER TABLE"):
            change()
    feed.sql("ALTER TABLE {t} RENAME COLUMN _File TO note")
    feed.run()
    assert feed.by_id("note") == {1: "z", 2: "y"}
