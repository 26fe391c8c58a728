"""A file or delivery that has not loaded keeps `status --check` red until someone deals with it."""

import shlex
from datetime import UTC, datetime

import pytest

from icefeed import ConfigError
from tests.support.deliveries import deliver, fates, in_folders
from tests.support.processes import free_port, wait_for
from tests.support.scraping import scrape

BROKEN = "not json\n"


def unresolved(feed, **scope):
    status = feed.status(**scope)
    assert status.is_well == (not status.unresolved)
    return [found.path.rstrip("/").rpartition("/")[2] for found in status.unresolved]


def test_a_failed_snapshot_fails_all_that_polls_until_a_newer_one_lands(feed, icefeed):
    in_folders(feed, "replace")
    for day, content in enumerate([[1], [2], BROKEN], 1):
        deliver(feed, day, a=content)
    feed.run()
    feed.run()
    assert (feed.ids(), unresolved(feed, since=datetime.now(UTC))) == ([2], ["dt=3"])
    assert len(feed.status().set_aside) == 1  # The superseded one is not among them.
    page = feed.folder / "page.html"
    code, out, _ = icefeed("status", feed.conf, "--check", "--since", "1d", "--html", page)
    assert (code, "dt=3/ has not loaded" in out, "badge unresolved" in page.read_text()) == (
        1,
        True,
        True,
    )
    deliver(feed, 4, a=[4])
    feed.run()
    assert icefeed("status", feed.conf, "--check")[0] == 0


def test_the_overview_of_feeds_names_the_cause_and_counts_no_superseded_snapshot(many, icefeed):
    many.fixed("good", "bad").set("destination.mode = replace")
    for day in (1, 2):
        many.feed.upload(f"good/{day}", [day], modified=day)
    many.write("bad/1", BROKEN)
    many.run()
    code, out, _ = icefeed("status", many.conf, "--check")
    good, bad = (next(s for s in out.splitlines() if f".{n} " in s) for n in ("good", "bad"))
    assert (code, "unresolved" in bad, "bad/1 has not loaded" in out) == (1, True, True)
    assert good.partition(" ago ")[2].split()[:4] == ["2", "1", "0", "0"]


@pytest.mark.parametrize("remedy", ["mend", "retry", "exclude", "undo"])
def test_each_remedy_ends_it(feed, remedy):
    feed.upload("good", [1])
    feed.upload("bad", [2**40], modified=100)
    feed.run()
    feed.upload("later", [3])
    feed.run()
    assert unresolved(feed) == ["bad"]
    if remedy == "mend":
        feed.upload("bad", [2])
    elif remedy == "retry":
        feed.set("source.schema = [{ name: id, type: bigint }]").retry()
    elif remedy == "exclude":
        feed.set("source.file.exclude = [bad]")
    else:
        assert fates(feed.undo("bad")) == [("bad", "skipped", "put_aside")]
    feed.run()
    mended = {"mend": [2], "retry": [2**40]}.get(remedy, [])
    assert (unresolved(feed), feed.ids()) == ([], sorted([1, 3, *mended]))


def test_what_is_put_aside_loads_when_it_is_named_or_corrected(feed):
    for name in ("named", "corrected"):
        feed.upload(name, [2**40], modified=100)
    feed.run()
    feed.undo("*")
    assert feed.set("source.schema = [{ name: id, type: bigint }]").retry().file_count == 0
    feed.retry("named")
    feed.upload("corrected", [2])
    feed.run()
    assert feed.ids() == [2, 2**40]


@pytest.mark.parametrize("lineage", ["true", "false"])
def test_the_command_that_status_names_puts_new_content_aside_and_keeps_the_old_rows(
    feed, icefeed, lineage
):
    feed.set(f"destination.lineage = {lineage}")
    for id_ in (1, 2, 3):
        feed.upload("a", [id_], modified=id_)
        feed.run()
    assert unresolved(feed) == ["a"]
    advice = next(s for s in icefeed("status", feed.conf)[1].splitlines() if "undo" in s)
    words = shlex.split(advice.split("`")[1])[1:]
    for files in ("1 file", "0 files"):  # To run it twice does no harm.
        code, out, _ = icefeed(*words)
        assert (code, out.startswith(f"Put aside {files}.")) == (0, True)
    assert (unresolved(feed), feed.ids(), feed.run().batch) == ([], [1], None)


def test_undo_of_a_failed_correction_first_keeps_the_rows_that_it_was_to_replace(feed, caplog):
    in_folders(feed, "replace_delivery")
    for content in ([1], BROKEN, "not json either\n"):
        deliver(feed, 1, a=content)
        feed.run()
    feed.undo("dt=1")
    assert (feed.run().batch, unresolved(feed), feed.ids()) == (None, [], [1])
    assert "to remove them too, run this command again" in caplog.text
    feed.undo("dt=1")
    assert feed.ids() == []


def test_undo_of_a_folder_removes_its_rows_and_puts_its_failures_aside(feed):
    feed.upload("day/good", [1])
    feed.write("day/bad", BROKEN)
    feed.run("destination.lineage = true")
    with pytest.raises(ConfigError, match=r"Set destination\.lineage to true"):
        feed.undo("day")
    feed.undo("day", overrides=["destination.lineage = true"])
    assert (feed.ids(), unresolved(feed)) == ([], [])


@pytest.mark.spark
def test_in_an_upsert_undo_puts_aside_and_takes_no_row_back(feed):
    feed.set("destination { mode = upsert, keys = [id] }").upload("good", [1])
    feed.write("bad", BROKEN)
    feed.run()
    with pytest.raises(ConfigError, match="cannot take rows back in the mode upsert"):
        feed.undo("good")
    feed.undo("bad")
    assert (feed.ids(), unresolved(feed)) == ([1], [])


def test_a_loaded_object_that_is_put_back_ends_it(queue_feed):
    for content, names in (('{"id": 1}', []), (BROKEN, ["a"]), ('{"id": 1}', [])):
        queue_feed.write("a", content)
        queue_feed.run()
        assert unresolved(queue_feed) == names


def test_a_hidden_name_is_unresolved_until_it_is_renamed(feed):
    path = feed.upload("_a", [1])
    feed.run()
    assert unresolved(feed) == ["_a"]
    path.rename(path.with_name("a"))
    feed.run()
    assert (unresolved(feed), feed.ids()) == ([], [1])


def test_skipped_content_stays_unresolved_when_the_source_moves(feed):
    for id_ in (1, 2):
        feed.upload("a", [id_], modified=id_)
        feed.run()
    feed.source = feed.source.rename(feed.folder / "moved")
    feed.set(f'source.file.path = "{feed.source}"').run()
    assert (unresolved(feed), feed.ids()) == (["a"], [1])


def test_a_late_snapshot_is_unresolved_until_the_next_lands(feed):
    in_folders(feed, "replace")
    for day, names in ((2, []), (1, ["dt=1"]), (3, [])):
        deliver(feed, day, a=[day])
        feed.run()
        assert unresolved(feed) == names


def test_the_metric_counts_earlier_failures_and_falls_when_they_are_mended(feed):
    feed.write("old", BROKEN, modified=100)
    feed.run()
    feed.set(f"metrics {{ port = {(port := free_port())}, host = 127.0.0.1 }}")

    def counts(files):
        wait_for(lambda: scrape(port).get("unresolved_files") == files, f"{files} unresolved")

    with feed.api().start() as running:
        feed.upload("good", [1])
        wait_for(lambda: running.result.rows_loaded, "the job")
        counts(1)
        feed.write("new", BROKEN, modified=100)
        counts(2)
        feed.upload("old", [2])
        feed.upload("new", [3])
        counts(0)
