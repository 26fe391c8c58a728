"""`adopt --tables` registers the job's own tables as they last were, or nothing."""

import subprocess

import pytest

from icefeed.engines.catalogs import choose_catalog
from icefeed.engines.embedded.database import registered_in
from icefeed.engines.embedded.lost import prepare_for_new_table
from icefeed.errors import IcefeedError

pytestmark = pytest.mark.usefixtures("short_grace")

SUFFIXES = ("", "_files", "_rejects")


def load(feed, id_, *overrides):
    feed.upload(str(id_), [id_])
    return feed.run(*overrides)


def lose(feed):
    (feed.warehouse / "catalog.db").unlink()


def refusal(feed, match):
    with pytest.raises(IcefeedError, match=match) as raised:
        feed.api().adopt_tables()
    assert registered_in(feed.warehouse / "catalog.db") == []
    return str(raised.value)


def rename(feed, new):
    for suffix in SUFFIXES:
        feed.reader().rename_table(f"default.{feed.table}{suffix}", f"default.{new}{suffix}")


@pytest.mark.parametrize("place", ["elsewhere", "in the warehouse"])
def test_the_tables_of_a_catalog_that_exists_are_not_taken_over(feed, tmp_path_factory, place):
    feed.warehouse = feed.folder / "first"
    feed.set(f'destination.warehouse = "{feed.warehouse}"')
    location = f"destination.location={tmp_path_factory.mktemp('lake')}/t"
    if place == "elsewhere":
        load(feed, 1, location)
    else:
        load(feed, 1)
        location = f"destination.location={feed.place()}"
    copy = (location, f"destination.warehouse={feed.folder}/second")
    for command in (lambda: feed.run(*copy), feed.api(*copy).adopt_tables):
        with pytest.raises(IcefeedError, match=f"of the catalog {feed.warehouse}/catalog.db"):
            command()
    assert registered_in(feed.folder / "second" / "catalog.db") == []
    assert feed.run(*copy, f"destination.location={feed.folder}/new").rows_loaded == 1
    assert (load(feed, 2, location).rows_loaded, feed.ids()) == (1, [1, 2])


def test_each_of_two_jobs_at_one_location_gets_its_own_tables(feed):
    feed.set(f'destination.location = "{feed.folder}/lake"')
    load(feed, 1)
    load(feed, 2, "destination.table=other")
    lose(feed)
    with pytest.raises(IcefeedError, match=r"has no batch of the job 'default\.third'"):
        feed.api("destination.table=third").adopt_tables()
    feed.api().adopt_tables()
    feed.api("destination.table=other").adopt_tables()
    assert feed.ids() == [1]
    assert (feed.run().rows_loaded, feed.run("destination.table=other").rows_loaded) == (1, 0)


def test_of_two_tables_that_had_the_name_the_operator_chooses(feed):
    load(feed, 1)
    rename(feed, "old")
    load(feed, 2)
    old = feed.reader().load_table("default.old")
    old.append(old.scan().to_arrow())
    lose(feed)
    message = refusal(feed, "holds several tables")
    subprocess.run(message.partition("For the latest: ")[2], shell=True, check=True)
    feed.api().adopt_tables()
    assert (feed.run().rows_loaded, feed.ids()) == (0, [1, 2])


@pytest.mark.parametrize("has_failed", [False, True])
def test_another_writers_last_change_must_be_confirmed(feed, has_failed):
    load(feed, 1)
    load(feed, 2)
    table = feed.iceberg()
    before = table.metadata_location
    table.delete("id = 1")
    lose(feed)
    right = before if has_failed else table.metadata_location
    assert right in refusal(feed, "it may have failed")
    table.io.new_output(f"{right}.adopt").create().close()
    feed.api().adopt_tables()
    assert feed.ids() == ([1, 2] if has_failed else [2])


@pytest.mark.parametrize("is_from_the_start", [False, True])
def test_metadata_in_another_folder_is_found_once_the_config_names_it(feed, is_from_the_start):
    path = f'destination.properties."write.metadata.path"="file://{feed.folder}/meta"'
    if not is_from_the_start:
        load(feed, 1)
    feed.upload("more", [2])
    feed.run(path)
    load(feed, 3, path)
    ids = feed.ids()
    lose(feed)
    with pytest.raises(IcefeedError, match="adopt CONF --tables"):
        feed.run(path)
    refusal(feed, "write.metadata.path was altered")
    feed.api(path).adopt_tables()
    assert (feed.run(path).rows_loaded, feed.ids()) == (0, ids)


def test_renamed_tables_are_found_at_their_old_location(feed):
    load(feed, 1)
    place = feed.place()
    rename(feed, "new")
    feed.set(f'name = "default.{feed.table}"', "destination.table = new")
    feed.table = "new"
    lose(feed)
    refusal(feed, "renamed has kept its folder")
    feed.api(f"destination.location={place}").adopt_tables()
    assert (load(feed, 2).rows_loaded, feed.ids()) == (1, [1, 2])


def test_either_engine_is_refused_a_new_table_in_the_folder_of_a_lost_one(feed):
    load(feed, 1)
    lose(feed)
    choice = choose_catalog(feed.settings(), {})

    prepare_for_new_table(choice, {}, "default", "another_table", location=None)
    with pytest.raises(IcefeedError, match=r"holds a table that catalog\.db does not know"):
        prepare_for_new_table(choice, {}, "default", feed.table, location=None)
