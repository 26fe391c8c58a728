"""Links in a local source, and a source that lies behind one."""

import os

import pytest

from tests.support.deliveries import deliver, in_folders, put
from tests.support.feed import lines_of


def test_a_link_to_a_folder_or_file_of_the_source_loads_nothing_twice(feed):
    for year in (2026, 2027):
        feed.upload(f"{year}/a", [year])
        for name, target in {"latest": f"{year}", "0.json": f"{year}/a"}.items():
            (feed.source / name).unlink(missing_ok=True)
            (feed.source / name).symlink_to(target)
        feed.run()
    assert (feed.ids(), feed.verify().differences) == ([2026, 2027], [])


@pytest.mark.parametrize("hiding", ["path", "exclude", "name"])
def test_a_link_is_followed_where_the_file_is_not_taken_under_its_own_name(feed, hiding):
    folder = "_2026" if hiding == "name" else "2026"
    feed.upload(f"{folder}/a", [1])
    (feed.source / "latest").symlink_to(folder)
    lines = {"path": f'path = "{feed.source}/l*"', "exclude": "exclude = [2026]", "name": ""}
    feed.set(f"source.file {{ {lines[hiding]} }}").run()
    assert feed.ids() == [1]


def test_a_later_link_to_a_folder_outside_loads_nothing_again(feed):
    outside = feed.folder / "outside"
    outside.mkdir()
    (outside / "a").write_text(lines_of([1]))
    (feed.source / "z").symlink_to(outside)
    os.utime(feed.source / "z", (1000, 1000), follow_symlinks=False)
    feed.run()
    (feed.source / "a").symlink_to(outside)
    (feed.source / "b").symlink_to("z")
    feed.run()
    assert feed.ids() == [1]


def test_a_source_behind_a_link_is_recorded_as_the_config_spells_it(feed):
    feed.upload("a", [1])
    link = feed.folder / "link"
    link.symlink_to(feed.source)
    feed.set(f'source.file.path = "{link}"').run()
    assert feed.ledger("path") == [(f"file://{link}/a",)]


@pytest.mark.parametrize("linked", ["source", "warehouse", "inside"])
def test_the_jobs_own_tables_are_no_source_by_any_link(feed, linked):
    feed.upload("a", [1])
    link = feed.folder / "link"
    link.symlink_to(feed.source)
    if linked == "inside":
        (feed.source / "tables").symlink_to(feed.warehouse)
    else:
        feed.warehouse = feed.source / "warehouse"
        source, home = (link, feed.source) if linked == "source" else (feed.source, link)
        feed.set(f'source.file.path = "{source}", destination.warehouse = "{home}/warehouse"')
    feed.set("source.after_load { action = delete, after = 0 }").run()
    assert (feed.run().file_count, feed.ledger("file"), feed.ids()) == (0, [("a",)], [1])


def test_a_link_to_a_delivery_is_no_second_one(feed):
    deliver(in_folders(feed, "append"), 1, a=[1])
    (feed.source / "dt=latest").symlink_to("dt=1")
    feed.run()
    assert (feed.ids(), feed.status().waiting) == ([1], [])


def test_a_snapshot_keeps_a_part_that_is_a_link_into_an_earlier_one(feed):
    deliver(in_folders(feed, "replace"), 1, a=[1], b=[2])
    feed.run()
    deliver(feed, 2, marker=None, b=[3])
    (feed.source / "dt=2/a").symlink_to("../dt=1/a")
    feed.set("source.after_load { action = delete, after = 0 }").run()
    put(feed, "dt=2/_SUCCESS", "")
    feed.run()
    assert feed.ids() == [1, 3]


def test_the_one_delivery_that_the_config_names_may_be_a_link(feed):
    deliver(feed, 1, a=[1])
    (feed.source / "latest").symlink_to("dt=1")
    feed.set("source.delivery.folder = latest").run()
    assert feed.ids() == [1]
