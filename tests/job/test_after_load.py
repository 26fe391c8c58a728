"""Files that are moved, deleted or tagged once their rows have landed."""

import os
import shutil
from pathlib import Path

import pytest

from icefeed import ConfigError, IcefeedError
from icefeed.feed.after_load import schedule as after_load
from icefeed.storage.local import LocalStore
from tests.support.deliveries import deliver, fates, in_folders, put, waits
from tests.support.faults import BATCH_POINTS
from tests.support.feed import lines_of
from tests.support.processes import ROOT, wait_for
from tests.support.queue_feed import QueueFeed

ACTIONS = ["move", "delete"]


def clearing(feed, action, after=0):
    """Turns on `after_load`. A move goes to the folder `done`."""
    root = f"s3://{feed.bucket}" if isinstance(feed, QueueFeed) else feed.folder
    to = f'to = "{root}/done", ' if action == "move" else ""
    return feed.set(f"source.after_load {{ {to}action = {action}, after = {after} }}")


def held(feed, folder):
    """Returns the content of each file in the folder, even a hidden one, by its path there."""
    if isinstance(feed, QueueFeed):
        prefix = {"landing": "in/"}.get(folder, f"{folder}/")
        found = feed.s3.list_objects_v2(Bucket=feed.bucket, Prefix=prefix).get("Contents", ())
        read = {e["Key"]: feed.s3.get_object(Bucket=feed.bucket, Key=e["Key"]) for e in found}
        return {key[len(prefix) :]: reply["Body"].read().decode() for key, reply in read.items()}
    files = (path for path in (feed.folder / folder).rglob("*") if path.is_file())
    return {str(path.relative_to(feed.folder / folder)): path.read_text() for path in files}


@pytest.fixture(params=["folder", "s3", "queue"])
def anywhere(request, new_feed):
    if request.param == "folder":
        return new_feed()
    feed = new_feed(QueueFeed, request.getfixturevalue("moto"), request.getfixturevalue("bucket"))
    request.getfixturevalue("brief_polls")
    if request.param == "queue":
        return feed.set(f'source.queue.include = "s3://{feed.bucket}/in"')
    return feed.set("source.queue = null", f'source.file.path = "s3://{feed.bucket}/in"')


@pytest.mark.parametrize("action", ACTIONS)
def test_only_what_has_landed_whole_is_cleared(anywhere, action):
    feed = clearing(anywhere, action).set("source.file.exclude = [left]")
    files = {"a/b c+%.json": [1], "empty": [], "rejects": [2, 2**40], "failed": ["x"], "left": [3]}
    for name, ids in files.items():
        feed.upload(name, ids)
    feed.run()
    assert set(held(feed, "landing")) == {"rejects", "failed", "left"}
    moved = {"a/b c+%.json": lines_of([1]), "empty": ""}
    assert held(feed, "done") == (moved if action == "move" else {})
    feed.set("source.schema = [{ name: id, type: bigint }, { name: note, type: string }]").retry()
    assert (feed.run().file_count, feed.ids()) == (0, [1, 2, 2**40])
    assert set(held(feed, "landing")) == {"failed", "left"}


@pytest.mark.parametrize(
    "setting", ["source.after_load.action = delete", "source.after_load.after = 0"]
)
def test_by_default_a_file_stays_and_else_for_a_week(feed, setting):
    feed.set(setting).upload("a", [1], modified=1000)
    feed.run()
    assert set(held(feed, "landing")) == {"a"}


def test_a_running_job_clears_a_file_when_its_time_has_come(feed):
    clearing(feed, "delete", after="1s").upload("a", [1])
    with feed.api().start():
        wait_for(lambda: not any(feed.source.iterdir()), "the deletion")
    assert feed.ids() == [1]


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("when", ["since the load", "before_removal"])
def test_other_content_at_the_path_is_never_touched(anywhere, action, when, at):
    feed = anywhere
    feed.upload("a", [1])
    feed.run()
    if when == "before_removal":
        at(when, lambda: feed.upload("a", [22]))
    else:
        feed.upload("a", [22])
    clearing(feed, action).run()
    assert held(feed, "landing") == {"a": lines_of([22])}
    assert set(held(feed, "done").values()) <= {lines_of([1])}


def test_nor_is_a_local_file_that_has_changed_but_kept_its_time_and_size(feed):
    feed.upload("a", [1], modified=1000)
    feed.run()
    feed.upload("a", [2], modified=1000)
    clearing(feed, "delete").run()
    assert held(feed, "landing") == {"a": lines_of([2])}


def test_a_file_whose_rows_were_undone_or_rolled_back_stays(feed):
    feed.set("destination.lineage = true").upload("undone", [1])
    feed.run()
    feed.undo("undone")
    before = feed.version()
    feed.upload("rolled_back", [2])
    feed.run()
    feed.roll_back(before)
    with pytest.raises(IcefeedError, match="rolled back"):
        clearing(feed, "delete").run()
    feed.undo()
    feed.run()
    assert set(held(feed, "landing")) == {"undone", "rolled_back"}


@pytest.mark.parametrize("point", [*BATCH_POINTS, "after_copy", "before_removal"])
def test_a_crash_leaves_the_file_or_its_rows(feed, point, crash_at, short_grace):
    clearing(feed, "move").upload("a", [1])
    feed.upload("b", [2, "x"])
    crash_at(point, feed)
    assert held(feed, "landing")["a"] == lines_of([1])
    feed.run()
    assert (feed.ids(), set(held(feed, "landing"))) == ([1, 2], {"b"})
    assert held(feed, "done") == {"a": lines_of([1])}


def test_the_original_stays_if_its_copy_is_not_true(feed, monkeypatch):
    def spoil(_store, _file, url):
        path = Path(url.removeprefix("file://"))
        path.parent.mkdir(exist_ok=True)
        path.write_text(lines_of([7]))

    monkeypatch.setattr(LocalStore, "copy", spoil)
    clearing(feed, "move").upload("a", [1])
    with pytest.raises(IcefeedError, match=r"All files have loaded.* not a true copy"):
        feed.run()
    assert (feed.ids(), set(held(feed, "landing"))) == ([1], {"a"})


def test_no_copy_is_overwritten_and_reload_finds_its_own(anywhere):
    feed = clearing(anywhere, "move").set("destination.lineage = true")
    feed.set("source.file.on_overwrite = replace")
    for id_ in (1, 2):
        feed.upload("a.json", [id_])
        feed.run()
    assert sorted(held(feed, "done").values()) == [lines_of([1]), lines_of([2])]
    feed.set("source.after_load = null")
    assert (fates(feed.reload("a.json")), feed.ids()) == ([("a.json", "loaded", None)], [2])
    assert "It was moved to" in feed.explain("a.json").summary
    found = feed.verify()
    assert (found.differences, found.not_checked) == ([], [])
    assert any("has the 1 moved file" in text for text in found.checked)


@pytest.mark.parametrize("action", ACTIONS)
def test_after_a_rollback_moved_files_load_again_and_deleted_ones_are_said_to_be_gone(feed, action):
    clearing(feed, action).upload("a", [1])
    feed.run()
    before = feed.version()
    feed.upload("b", [2])
    feed.run()
    assert ("gone" in " ".join(feed.verify().not_checked)) == (action == "delete")
    feed.roll_back(before)
    (file,) = feed.reload().files
    if action == "move":
        assert (file.outcome, feed.ids()) == ("loaded", [1, 2])
    else:
        assert (file.outcome, "after_load deletes files" in file.error) == ("gone", True)
    assert feed.verify().differences == []


def test_a_large_object_is_copied_in_parts_and_keeps_its_key(queue_feed, monkeypatch):
    monkeypatch.setattr("icefeed.clouds.aws.copying._PART_BYTES", 5 * 1024**2)
    feed, content = clearing(queue_feed, "move"), lines_of([1]) + " " * 6 * 1024**2
    encrypted = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "own-key"}
    feed.s3.put_object(Bucket=feed.bucket, Key="in/a", Body=content, **encrypted)
    feed.run()
    copy = feed.s3.head_object(Bucket=feed.bucket, Key=f"done/{feed.bucket}/in/a")
    assert (copy["ETag"].endswith('-2"'), copy["SSEKMSKeyId"]) == (True, "own-key")
    assert (held(feed, "landing"), list(held(feed, "done").values())) == ({}, [content])


def test_one_denied_file_stops_no_job_whose_other_files_are_gone(queue_feed, gateway):
    feed = clearing(queue_feed, "delete").set(f'aws.endpoint = "{gateway.endpoint}"')
    feed.upload("a", [1])
    feed.run()
    gateway.refuse = lambda request: request.path.endswith("/in/b") and "AccessDenied"
    feed.upload("b", [2])
    assert fates(feed.run()) == [("b", "failed", "denied")]


def test_a_queue_that_announces_the_copy_does_not_load_it(queue_feed):
    feed = clearing(queue_feed, "move")
    feed.upload("a", [1])
    feed.run()
    assert (feed.run().file_count, feed.ids(), feed.is_done()) == (0, [1], True)
    assert set(held(feed, "done")) == {f"{feed.bucket}/in/a"}


@pytest.mark.parametrize("is_versioned", [False, True])
def test_a_tag_joins_the_others_and_is_never_left_on_other_content(queue_feed, is_versioned, at):
    feed = clearing(queue_feed, "tag")

    def tags(name):
        found = feed.s3.get_object_tagging(Bucket=feed.bucket, Key=f"in/{name}")["TagSet"]
        return {tag["Key"]: tag["Value"] for tag in found}

    if is_versioned:
        feed.s3.put_bucket_versioning(
            Bucket=feed.bucket, VersioningConfiguration={"Status": "Enabled"}
        )
    feed.upload("a", [1])
    at("before_removal", lambda: feed.upload("a", [2]))
    feed.run()
    feed.s3.put_object(Bucket=feed.bucket, Key="in/b", Body=lines_of([3]), Tagging="team=x")
    feed.run()
    assert tags("a").get("icefeed") != "loaded"
    assert tags("b") == {"team": "x", "icefeed": "loaded"}


def test_a_refused_deletion_holds_up_no_load_and_is_tried_again(queue_feed, gateway, caplog):
    feed = clearing(queue_feed, "delete").set(f'aws.endpoint = "{gateway.endpoint}"')
    feed.set("source.queue = null", f'source.file.path = "s3://{feed.bucket}/in"')
    gateway.refuse = lambda request: request.method == "DELETE" and "AccessDenied"
    feed.upload("a", [1])
    with feed.api().start() as running:
        wait_for(lambda: "s3:DeleteObject" in caplog.text, "the warning")
        feed.upload("b", [2])
        wait_for(lambda: running.result.rows_loaded == 2, "the second file")
        gateway.refuse = lambda _request: None
        wait_for(
            lambda: not feed.s3.list_objects_v2(Bucket=feed.bucket)["KeyCount"], "the deletions"
        )


def test_a_later_run_goes_on_where_the_last_stopped(feed, monkeypatch):
    monkeypatch.setattr(after_load, "NOTED_AFTER_FILES", 1)
    clearing(feed, "delete").upload("a", [1])
    feed.run()
    feed.upload("b", [2])
    looked = []
    describe = LocalStore.describe

    def noting(store, url):
        looked.append(url)
        return describe(store, url)

    monkeypatch.setattr(LocalStore, "describe", noting)
    feed.run()
    assert ({os.path.basename(url) for url in looked}, held(feed, "landing")) == ({"b"}, {})
    assert feed.run().batch is None


def test_a_delivery_that_is_cleared_stays_loaded_and_a_waiting_one_keeps_its_parts(feed):
    in_folders(feed, "replace_delivery")
    deliver(feed, 1, a=[1], b=[2])
    deliver(feed, 2, a=[3], b=[4])
    feed.run()
    put(feed, "dt=2/b", [5])
    clearing(feed, "move").run()
    assert (set(held(feed, "done")), len(waits(feed))) == ({"dt=1/a", "dt=1/b"}, 1)
    deliver(feed, 2)
    feed.run()
    assert (feed.run().file_count, feed.ids(), waits(feed)) == (0, [1, 2, 3, 5], [])
    assert set(held(feed, "landing")) == {"dt=1/_SUCCESS", "dt=2/_SUCCESS"}


def test_a_file_stays_until_every_feed_that_takes_it_has_loaded_it(many, monkeypatch):
    monkeypatch.setattr(after_load, "NOTED_AFTER_FILES", 1)
    clearing(many.feed, "keep")
    many.folders(
        'feeds.whole { source.file.path = "$in", destination.table = whole }',
        "feeds.whole.source.after_load.action = delete",
        "feeds.whole.source.schema = [{ name: id, type: bigint }]",
    )
    for name, ids in {
        "x/a": [1],
        "x/rejects": [2, 2**40],
        "y/b": [3],
        "äö/c": [4],
        "own": [5],
    }.items():
        many.upload(name, ids)
    many.run("whole")
    assert set(held(many.feed, "landing")) == {"x/a", "x/rejects", "y/b", "äö/c"}
    many.run("x")
    many.run("whole")
    assert set(held(many.feed, "landing")) == {"x/rejects", "y/b", "äö/c"}


def test_a_feed_that_moves_a_file_comes_before_one_that_deletes_it(many):
    clearing(many.feed, "move")
    for name in ("moves", "deletes"):
        many.set(f'feeds.{name} {{ source.file.path = "$in", destination.table = {name} }}')
    many.set("feeds.deletes.source.after_load { action = delete, to = null }").upload("a", [1])
    for name in ("moves", "deletes", "moves"):
        many.run(name)
    assert (held(many.feed, "landing"), set(held(many.feed, "done"))) == ({}, {"a"})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('action = move, to = "$in/done"', "overlaps"),
        ('action = move, to = "$in"', "overlaps"),
        ('action = move, to = "$in/.."', "overlaps"),
        ('action = move, to = "s3://bucket/done"', "must be on the source's cloud"),
        ("action = move", "needs `to`"),
        ('action = delete, to = "/done"', "does not go with"),
        ("action = tag", "only S3 has tags"),
    ],
)
def test_a_setting_that_could_do_harm_is_refused(feed, lines, message):
    feed.set(f"source.after_load {{ {lines.replace('$in', str(feed.source))} }}").upload("a", [1])
    with pytest.raises(ConfigError, match=message):
        feed.run()
    assert not feed.exists()


def test_the_example(feed, monkeypatch):
    monkeypatch.chdir(feed.folder)
    feed.source = shutil.copytree(ROOT / "conf/data/payments", feed.folder / "conf/data/payments")
    feed.set("source.schema = null", (ROOT / "conf" / "tidy.conf").read_text())
    feed.write("refunds.csv", "id,amount\n4,-5.00\n")
    feed.run("source.after_load.after=0")
    feed.table = "payments"
    assert (feed.run().file_count, feed.ids(), feed.rejects("code")) == (0, [1, 2, 3], [("min",)])
    assert set(held(feed, "conf/data/payments")) == {"_loaded/2026-01-05.csv", "refunds.csv"}
