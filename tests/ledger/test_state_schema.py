"""Ledgers and rejects in a schema of their own."""

import re
import shutil

import pytest

from icefeed.errors import IcefeedError


def tables_in(feed, schema):
    reader = feed.reader()
    found = reader.list_tables(schema) if reader.namespace_exists(schema) else []
    return sorted(name.replace(feed.table, "t") for _, name in found)


@pytest.mark.both_engines
def test_the_tables_follow_the_key_there_and_back_and_nothing_loads_again(feed):
    feed.upload("a.json", [1, "bad"])
    feed.run()
    for number, schema in enumerate(["state", "other", "null"], start=2):
        feed.set(f"destination.state_schema = {schema}").upload(f"{schema}.json", [number])
        with pytest.raises(IcefeedError, match="`icefeed run` moves it"):
            feed.status()
        assert feed.run().file_count == 1
        assert feed.explain("a.json").rejects[0].line == 2
        if schema != "null":
            assert tables_in(feed, schema) == ["t_files", "t_rejects"]
            assert tables_in(feed, "default") == ["t"]
    assert (feed.ids(), feed.rejected_ids()) == ([1, 2, 3, 4], ["bad"])
    assert len(feed.maintain()) == 3


def test_a_move_that_was_cut_short_goes_on_in_either_direction(feed):
    feed.upload("a.json", [1, "bad"])
    feed.run("destination.state_schema = state")
    feed.reader().rename_table(f"state.{feed.table}_files", f"default.{feed.table}_files")
    assert feed.run("destination.state_schema = state").file_count == 0
    assert tables_in(feed, "state") == ["t_files", "t_rejects"]


def test_tables_of_one_name_in_two_schemas_keep_their_ledgers_apart(feed):
    feed.set("destination.state_schema = state").upload("a.json", [1])
    assert [feed.run(f"destination.schema = {s}").rows_loaded for s in "aba"] == [1, 1, 0]
    assert tables_in(feed, "state") == ["a__t_files", "a__t_rejects", "b__t_files", "b__t_rejects"]


def test_moved_tables_are_found_again_after_the_catalog_was_lost(feed):
    feed.upload("a.json", [1])
    feed.run()
    feed.set("destination.state_schema = state").run()
    (feed.warehouse / "catalog.db").unlink()
    assert len(feed.api().adopt_tables()) == 3
    assert (feed.run().file_count, feed.ids()) == (0, [1])


def test_a_ledger_is_never_a_destination(feed):
    feed.upload("a.json", [1])
    feed.run()
    with pytest.raises(IcefeedError, match="is the ledger, rejects or deletes of another table"):
        feed.run(f"destination.table = {feed.table}_files", "source.file.include_existing = true")


@pytest.mark.long
@pytest.mark.parametrize("way", ["delta"])
def test_on_delta_the_refusal_names_a_step_that_works(feed):
    feed.upload("a.json", [1])
    feed.run()
    feed.set("destination.state_schema = state").upload("b.json", [2])
    for _ in ("ledger", "rejects"):
        with pytest.raises(IcefeedError, match="Set the key back, or move") as refusal:
            feed.run()
        shutil.move(*re.findall(r"file://(\S+?)\.?(?: |$)", str(refusal.value)))
    assert (feed.run().file_count, feed.ids()) == (1, [1, 2])
    count = feed.api().sql(f"SELECT count(path) AS n FROM state.{feed.table}_files", feed.spark)
    assert count["n"].to_pylist() == [2]
