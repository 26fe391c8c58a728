"""Deliveries that are marked again after `after_load` has cleared their parts away."""

import json
import shlex
import shutil

import pytest

from tests.support.deliveries import deliver, deliver_anew, fates, in_folders, put

DELETING = "source.after_load { action = delete, after = 0s }"
KEEPING = "source.after_load.action = keep"
REMOVING = [
    ("local", "replace"),
    ("local", "replace_delivery"),
    ("spark", "upsert, destination { keys = [id], delete_missing = true }"),
]


def cleared(feed, mode, *lines):
    """Loads the delivery dt=1, whose parts a and b `after_load` then takes away."""
    in_folders(feed, mode, DELETING, *lines)
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    assert [path.name for path in feed.source.glob("*/*")] == ["_SUCCESS"]
    return feed


def is_sound(feed):
    return feed.verify().differences == [] and feed.status().is_well


@pytest.mark.parametrize(("way", "mode"), REMOVING)
def test_a_late_part_fails_until_the_delivery_is_sent_whole(feed, mode):
    cleared(feed, mode)
    deliver(feed, 1, c=[3, 4])
    (failed,) = feed.run().files
    assert (failed.reason, feed.ids(), feed.status().is_well) == ("cleared", [1, 2], False)
    assert "put all its parts there and write _SUCCESS again" in failed.error
    feed.retry("dt=1")
    assert feed.ids() == [1, 2]
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2, 3, 4], True)


@pytest.mark.parametrize("mode", ["replace", "replace_delivery"])
def test_one_that_is_whole_under_other_names_loads_once_the_user_says_so(feed, mode, icefeed):
    cleared(feed, mode)
    deliver_anew(feed, 1, c=[1, 3])
    command = shlex.split(feed.run().files[0].error.split("`")[1])
    assert icefeed(*(feed.conf if word == "CONF" else word for word in command[1:]))[0] == 0
    assert (feed.ids(), is_sound(feed)) == ([1, 3], True)


@pytest.mark.parametrize("mode", ["append", "replace", "replace_delivery"])
def test_a_marker_alone_or_with_a_known_part_changes_nothing(feed, mode):
    cleared(feed, mode)
    for parts in ({}, {"a": [1]}):
        deliver(feed, 1, **parts)
        assert not feed.run().set_aside
        assert (feed.ids(), is_sound(feed)) == ([1, 2], True)


def test_the_ledger_remembers_the_clearing_when_the_config_no_longer_has_it(feed):
    cleared(feed, "replace_delivery").set(KEEPING)
    deliver(feed, 1, b=[20])
    assert (fates(feed.run()), feed.ids()) == ([("dt=1", "failed", "cleared")], [1, 2])


def test_the_ledger_remembers_what_was_cleared_before_the_job_had_deliveries(feed):
    feed.set("destination.lineage = true", DELETING)
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    deliver(feed, 1, c=[3])
    in_folders(feed, "replace_delivery", KEEPING)
    assert (fates(feed.run()), feed.ids()) == ([("dt=1", "failed", "cleared")], [1, 2])


def test_an_append_does_not_double_a_cleared_part_under_another_name(feed):
    cleared(feed, "append")
    deliver(feed, 1, again=[1])
    assert (fates(feed.run()), feed.ids()) == ([("dt=1", "skipped", "overwritten")], [1, 2])


def test_a_feed_knows_that_another_has_cleared_its_parts(many):
    same = 'source.file.path = "$in", source.delivery.folder = "dt=*"'
    many.set(f"feeds.a {{ {same}, destination.table = a }}")
    many.set(f"feeds.b {{ {same}, destination {{ table = b, mode = replace_delivery }} }}")
    deliver(many.feed, 1, a=[1], b=[2])
    many.run()
    many.set(f"feeds.a {{ {DELETING} }}").run("a")
    assert len(list(many.feed.source.glob("*/*"))) == 3  # Until b has heard of it.
    many.run("b")
    many.run("a")
    assert len(list(many.feed.source.glob("*/*"))) == 1
    deliver(many.feed, 1, b=[20])
    many.set(f"feeds.a {{ {KEEPING} }}").run("b")
    assert many.ids("b") == [1, 2]


def test_a_whole_new_writing_is_no_loss_to_verify_even_once_it_is_undone(feed):
    cleared(feed, "replace_delivery")
    deliver(feed, 1, a=[10], b=[20])
    feed.run()
    assert feed.ids() == [10, 20]
    feed.undo("dt=1")
    assert is_sound(feed)


def test_before_its_time_to_be_cleared_a_delivery_is_replaced_as_ever(feed):
    in_folders(feed, "replace_delivery", "source.after_load { action = delete, after = 1h }")
    deliver(feed, 1, a=[1], b=[2])
    feed.run()
    deliver_anew(feed, 1, c=[3])
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([3], True)


def test_an_append_takes_a_late_part(feed):
    cleared(feed, "append")
    deliver(feed, 1, c=[3])
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2, 3], True)


def test_an_append_does_not_double_what_spark_has_written_again(feed):
    in_folders(feed, "append", DELETING)
    for digit in "12":
        name = f"part-00000-{digit * 8}-aaaa-4aaa-8aaa-aaaaaaaaaaaa-c000.json"
        deliver(feed, 1, **{name: [1]})
        result = feed.run()
    assert (fates(result), feed.ids()) == ([("dt=1", "skipped", "overwritten")], [1])


def test_the_advice_for_a_changed_part_loses_no_cleared_one(feed):
    cleared(feed, "append", "destination.lineage = true")
    deliver(feed, 1, b=[20])
    assert "Set destination.mode to replace_delivery" in feed.run().files[0].error
    assert (fates(in_folders(feed, "replace_delivery").retry()), feed.ids()) == (
        [("dt=1", "failed", "cleared")],
        [1, 2],
    )
    deliver(feed, 1, a=[1])
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 20], True)


def test_parts_that_are_copied_back_from_the_archive_complete_it(feed):
    archive = feed.folder / "done"
    cleared(feed, "replace", f'source.after_load {{ action = move, to = "{archive}" }}')
    deliver(feed, 1, c=[3])
    feed.run()
    shutil.copytree(archive, feed.source, dirs_exist_ok=True)
    deliver(feed, 1)
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2, 3], True)


def announce(feed, *names):
    entries = [{"url": f"s3://b/dt=1/{name}"} for name in names]
    put(feed, "dt=1/manifest", json.dumps({"entries": entries}))


@pytest.mark.parametrize(
    ("mode", "ids"), [("append", [1, 2, 3]), ("replace_delivery", [1, 2, 3]), ("replace", [1, 2])]
)
def test_a_manifest_that_adds_a_part_keeps_the_rows_of_those_that_were_cleared(feed, mode, ids):
    feed.set('source.delivery.manifest = "*/manifest"', f"destination.mode = {mode}", DELETING)
    deliver(feed, 1, marker=None, a=[1], b=[2])
    announce(feed, "a", "b")
    feed.run()
    put(feed, "dt=1/c", [3])
    announce(feed, "a", "b", "c")
    assert (feed.run().set_aside, feed.ids()) == (mode == "replace", ids)
    deliver(feed, 1, marker=None, a=[1], b=[2], c=[3])
    announce(feed, "a", "b", "c")
    feed.run()
    assert (feed.ids(), is_sound(feed)) == ([1, 2, 3], True)
