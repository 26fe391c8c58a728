"""A bucket's folder ends with its last file, and its feed does not."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from icefeed import FeedsFailed
from icefeed.engines.local.catalog import LocalCatalog
from icefeed.errors import AccessDenied, TransientError
from tests.job.test_after_load import held
from tests.support import catalogs

DELETING = "source.after_load { action = delete, after = 0 }"


@pytest.fixture
def many(many_on_a_queue):
    return many_on_a_queue.set("source.queue = null", "destination.lineage = true")


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.platform
def test_a_feed_outlasts_the_last_file_of_its_folder(many):
    many.folders(
        DELETING,
        'feeds.all { for_each_folder = "$in/{db}/{table}/", destination.schema = "raw_{db}" }',
    )
    many.upload("Shop/Order Lines/1", [1, 2])
    many.upload("hr/staff/1", [3])
    many.run()
    assert held(many.feed, "landing") == {}
    assert many.run() == {"raw_hr.staff": 0, "raw_shop.order_lines": 0}
    many.upload("Shop/Order Lines/2", [4])
    assert many.run("order_lines") == {"raw_shop.order_lines": 1}
    assert many.ids("raw_shop.order_lines") == [1, 2, 4]


@pytest.mark.parametrize(
    "keys",
    [
        'destination { table = "{db}_{table}", state_schema = state }',
        'destination { schema = "{db}.raw", table = "{table}_{table}" }',
        'destination.table = "t_{db}", overrides.x.destination.table = "other_{db}"',
        'destination.table = "{table}", name = "{db}-{table}"',
        'destination { table = "{db}", state_schema = "state_{table}" }',
        'destination.table = "{db}", overrides.a.destination.state_schema = state',
    ],
)
def test_an_emptied_folder_is_found_however_its_table_is_named(many, keys):
    many.set(DELETING, f'feeds.all {{ for_each_folder = "$in/{{db}}/{{table}}/", {keys} }}')
    many.upload("a/x/1", [1])
    many.upload("b_c/x/1", [2])
    before = list(many.api())
    many.run()
    assert (len(before), held(many.feed, "landing")) == (2, {})
    assert list(many.api()) == before


@pytest.mark.parametrize("change", ["destination.state_schema = other", 'name = "new_{table}"'])
def test_an_emptied_folder_is_found_after_a_change_that_keeps_its_table(many, change):
    many.folders(DELETING, "destination.state_schema = state").upload("a/1", [1])
    many.run()
    feeds = many.api(f"feeds.all.{change}").values()
    assert [feed.settings.destination.table for feed in feeds] == ["a"]


@pytest.mark.parametrize(("first", "second"), [("Orders", "orders"), ("orders", "Orders")])
def test_no_other_folder_takes_the_table_of_an_emptied_one(many, first, second):
    many.folders(DELETING).upload(f"{first}/1", [1])
    many.run()
    many.upload(f"{second}/1", [2])
    with pytest.raises(FeedsFailed, match=f"in/{second} would be the feed default.orders"):
        many.run()
    assert many.ids("orders") == [1]
    many.set(f"source.file.exclude = [{first}]").run()
    assert many.ids("orders") == [1, 2]


def test_a_broken_table_of_another_program_hides_no_feed(many, caplog):
    many.folders(DELETING).upload("a/1", [1])
    many.run()
    schema, location = pa.schema([("n", pa.int32())]), f"file://{many.feed.folder}/other"
    other = many.feed.reader().create_table("default.other", schema, location)
    Path(other.metadata_location.removeprefix("file://")).unlink()
    assert list(many.api()) == ["default.a"]
    assert "/other/metadata/" in caplog.text


def test_a_command_says_that_it_has_no_feed_to_work_on(many, icefeed):
    assert "There is no feed yet" in icefeed("verify", many.folders().conf)[2]


def test_erase_reaches_the_table_of_an_emptied_folder(many, moto):
    server = catalogs.glue(moto)
    many.feed.reader = server.reader
    table = many.feed.table
    many.set(f"catalog = {json.dumps(server.options)}", DELETING)
    many.folders(f'feeds.all.destination.table = "{table}_{{table}}"')
    many.upload("a/1", [1, 2])
    many.run()
    many.upload("b/1", [3])
    for feed in many.api().each():
        feed.run_once()
        feed.erase("id", 1)
    assert many.table(f"{table}_a").ids() == [2]


def test_a_feed_finds_its_files_in_the_archive_of_an_emptied_folder(many):
    many.folders(
        'feeds.whole { source.file.path = "$in", destination.table = whole }',
        "feeds.all.source.after_load { action = move, after = 0 }",
        f'feeds.all.source.after_load.to = "s3://{many.feed.bucket}/done/{{table}}"',
    )
    many.upload("a/1", [1])
    many.run("whole")
    many.run()
    assert held(many.feed, "landing") == {}
    whole = many.api()["whole"]
    assert whole.verify().not_checked == []
    assert (whole.reload("a/1").rows_loaded, many.ids("whole")) == (1, [1])


def test_only_a_folder_that_the_entry_still_means_keeps_its_feed(many):
    many.folders(DELETING)
    for id_, name in enumerate("ab"):
        many.upload(f"{name}/1", [id_])
    many.run()
    assert list(many.api("source.file.exclude = [b]")) == ["default.a"]
    assert list(many.api(f'feeds.all.for_each_folder = "{many.root}/a/{{table}}/"')) == []
    many.feed.reader().drop_table("default.a")
    assert list(many.api()) == ["default.b"]


def fail_to_list_tables(monkeypatch, error):
    def fail(_catalog):
        raise error

    monkeypatch.setattr(LocalCatalog, "list_tables", fail)


def test_a_catalog_that_refuses_to_list_stops_no_feed(many, monkeypatch, caplog):
    many.folders().upload("a/1", [1])
    many.run()
    fail_to_list_tables(monkeypatch, AccessDenied("Cannot list the tables."))
    many.upload("a/2", [2])
    assert many.run() == {"a": 1}
    assert "may lack the feed of a folder that is empty now. Cannot list" in caplog.text


def test_a_command_fails_rather_than_miss_a_feed_in_an_outage(many, monkeypatch, icefeed):
    many.folders(DELETING).upload("a/1", [1])
    many.run()
    fail_to_list_tables(monkeypatch, TransientError("The catalog is down."))
    status, _, log = icefeed("erase", many.conf, "id", "1", "--yes", "--feed", "*")
    assert (status, "The catalog is down." in log) == (1, True)


def test_preview_needs_no_catalog(many, monkeypatch, icefeed):
    many.folders().upload("a/1", [1])
    many.run()
    fail_to_list_tables(monkeypatch, TransientError("The catalog is down."))
    status, out, _ = icefeed("preview", many.conf, "--json", "--feed", "a")
    assert (status, json.loads(out)["id"]) == (0, 1)
