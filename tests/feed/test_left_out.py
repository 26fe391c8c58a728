"""Whatever is left out is in the ledger and in the answers, and has a way back."""

import json
import os
import shutil
import time

import pytest

from icefeed.errors import IcefeedError
from tests.support.feed import lines_of

pytestmark = pytest.mark.slow


def set_aside(found):
    return {one.path.rpartition("/")[2]: one.detail for one in found.set_aside}


def test_each_files_notes_are_in_the_ledger_and_explained(feed):
    feed.set("source.file.format = csv")
    feed.write("a", "Monday\nid;note\n1;x\nx;y\n")
    feed.write("b", "7\n8\nid,note\n2,x\nid,note\n".encode("utf-16"))
    feed.run()
    assert dict(feed.ledger("file", "notes")) == {
        "a": ['delimiter: ";"', "title, not loaded: 1 row, 'Monday'"],
        "b": [
            "encoding: utf-16-le",
            "title, not loaded: 2 rows, '7\\n8'",
            "rows that repeat the header, not loaded: 1, from line 5",
        ],
    }
    found = feed.explain("a")
    assert (found.history[0].notes[0], found.rejects[0].code) == ('delimiter: ";"', "bad_value")


def test_skipped_files_are_listed_and_load_by_the_step_that_each_names(feed):
    feed.set("source.file { include_existing = false, filename_only = true, max_file_age = 1h }")
    feed.upload("existing", [1])
    feed.run()
    feed.upload("rewritten", [2], modified=time.time() - 9)
    feed.upload("name", [3])
    feed.run()
    for id_, name in enumerate(["rewritten", "again/name", "_2026"], start=4):
        feed.upload(name, [id_])
    feed.upload("old", [7], modified=1)
    for marker in ("_SUCCESS", "_temporary/0", ".hidden", "_committed_1"):
        feed.upload(marker, [99])
    assert feed.run().files_set_aside == 3
    steps = {
        "existing": ("include_existing", "true"),
        "old": ("max_file_age", "null"),
        "name": ("filename_only", "false"),
        "rewritten": ("on_overwrite", "append"),
    }
    listed = set_aside(feed.verify())
    assert (set(listed), set_aside(feed.status())) == ({*steps, "_2026"}, listed)
    assert "rename it" in feed.explain("_2026").summary
    assert (feed.retry().rows_loaded, feed.ids()) == (0, [2, 3])
    for name, (key, value) in steps.items():
        assert f"source.file.{key}" in listed[name]
        assert feed.set(f"source.file.{key} = {value}").retry().rows_loaded == 1
    (feed.source / "_2026").rename(feed.source / "2026")
    feed.run()
    found = feed.verify()
    assert (feed.ids(), found.differences, set(set_aside(found))) == ([*range(1, 8)], [], {"_2026"})


def test_a_file_that_grew_after_it_loaded_replaces_its_rows_on_retry(feed):
    feed.set("source.file.format = csv", "destination.lineage = true")
    feed.write("a", "id,note\n1,100\n2,12", modified=1)
    feed.run()
    feed.write("a", "id,note\n1,100\n2,12345\n3,7\n", modified=2)
    feed.run()
    feed.set("source.file.on_overwrite = replace").retry()
    assert (feed.by_id("note"), feed.verify().set_aside) == ({1: "100", 2: "12345", 3: "7"}, [])


@pytest.mark.usefixtures("short_grace")
@pytest.mark.parametrize("point", ["after_ledger", "after_rows"])
def test_files_that_were_there_at_the_start_are_recorded_in_batches_through_a_crash(
    feed, crash_at, point
):
    feed.set("source.file { include_existing = false, max_files_per_trigger = 2 }")
    for id_ in range(5):
        feed.upload(f"old {id_}", [id_], modified=id_ + 1)
    crash_at(point, feed)
    feed.upload("new", [9])
    feed.run()
    batches = [batch for batch, in_ in feed.ledger("batch", "reason") if in_ == "existing"]
    assert (feed.ids(), max(map(batches.count, batches))) == ([9], 2)


def test_a_file_that_is_only_touched_does_not_load_again(feed):
    path = feed.set("source.file.on_overwrite = append").upload("a", [1], modified=1)
    feed.run()
    os.utime(path, (2, 2))
    assert not feed.run().set_aside
    feed.upload("a", [2], modified=3)
    feed.run()
    assert (feed.ids(), feed.ledger("reason")) == ([1, 2], [(None,), ("unchanged",), (None,)])


@pytest.mark.parametrize("how", ["link", "move", "copy"])
def test_a_source_under_another_path_loads_only_what_is_new(feed, how):
    feed.set("destination.lineage = true").upload("deep/a", [1])
    feed.upload("undone", [2])
    feed.upload("failed", [2**40])
    feed.run()
    feed.undo("undone")
    old, feed.source = feed.source, feed.folder / "elsewhere"
    if how == "copy":
        shutil.copytree(old, feed.source, copy_function=shutil.copyfile)
    else:
        feed.source.symlink_to(old) if how == "link" else old.rename(feed.source)
    feed.set(f'source.file.path = "{feed.source}"').upload("new", [3])
    feed.run()
    assert (feed.ids(), feed.run().file_count) == ([1, 3], 0)
    feed.set("source.schema = [{ name: id, type: bigint }]").retry()
    assert (feed.ids(), feed.verify().differences) == ([1, 3, 2**40], [])


def test_undo_takes_a_name_for_a_glob_only_if_no_file_has_it(feed):
    feed.set("destination.lineage = true")
    for id_, name in enumerate(["a[1]", "a1", "deep/{x,y}", "x"]):
        feed.upload(name, [id_])
    feed.run()
    feed.undo("a[1]", "{x,y}")
    assert feed.ids() == [1, 3]
    feed.undo("a[0-9]")
    assert feed.ids() == [3]


def test_an_undo_that_is_refused_changes_nothing(feed):
    feed.upload("a", [1])
    feed.run()
    with pytest.raises(IcefeedError, match="Nothing was changed"):
        feed.undo("a", overrides=["destination.lineage=true"])
    assert feed.arrow().column_names == ["id", "note"]


@pytest.mark.with_sql
def test_verify_accepts_a_users_delete_and_still_sees_the_next(feed):
    feed.set("destination.lineage = true").upload("a", [1, 2, 3])
    feed.run()
    feed.sql("DELETE FROM {t} WHERE id = 1")
    assert len(feed.verify().differences) == 1
    assert (feed.api().accept_rows(), feed.verify().differences) == (-1, [])
    feed.sql("DELETE FROM {t} WHERE id = 2")
    assert [one.kind for one in feed.verify().differences] == ["missing_rows"]


@pytest.mark.usefixtures("brief_polls")
@pytest.mark.parametrize("mode", ["listing", "queue"])
def test_a_part_loads_once_its_writer_commits_it(request, way, mode):
    feed = request.getfixturevalue("feed" if mode == "listing" else "queue_feed")

    def commit(batch, name):
        feed.write(f"_spark_metadata/{batch}", f'v1\n{{"path":"s3a://b/in/{name}","action":"add"}}')

    for id_ in range(4):
        feed.upload(f"part-{id_}", [id_])
    commit(0, "part-0")
    assert not feed.run().set_aside
    assert (feed.ids(), feed.is_done()) == ([0], True)
    assert "not committed" in feed.explain("part-1").summary
    commit(1, "part-1")
    feed.run()
    assert (feed.ids(), set(set_aside(feed.verify()))) == ([0, 1], {"part-2", "part-3"})


def test_a_running_job_sees_the_commit_of_a_part_that_it_passed_over(feed):
    feed.write("_started_7", "")
    feed.upload("part-0-tid-7-a", [1])
    job = feed.job()
    job.drain()
    feed.write("_committed_7", json.dumps({"added": ["part-0-tid-7-a"]}))
    job.drain()
    assert feed.ledger("reason", "rows_loaded") == [("uncommitted", 0), (None, 1)]


def test_an_announced_object_outside_the_path_is_skipped_until_include_names_it(queue_feed):
    feed = queue_feed
    feed.upload("hr/salaries", [1])
    feed.run(f"source.file.path=s3://{feed.bucket}/placeholder/")
    feed.set(f'source.file.path = "s3://{feed.bucket}/in/orders/"').upload("orders/a", [2])
    feed.upload("hr/more", [3])
    assert (feed.run().files_set_aside, feed.ids()) == (1, [1, 2])
    assert "source.queue.include" in set_aside(feed.verify())["more"]
    feed.set(f'source.queue.include = "s3://{feed.bucket}/in/"').retry()
    assert (feed.ids(), feed.is_done()) == ([1, 2, 3], True)


def test_an_object_that_is_gone_is_set_aside(queue_feed, caplog):
    feed = queue_feed
    feed.upload("a", [1])
    feed.s3.delete_object(Bucket=feed.bucket, Key="in/a")
    assert feed.run().files_set_aside == 1
    assert "in/a is gone: it was deleted" in caplog.text
    assert [(one.kind, one.path[-4:]) for one in feed.status().set_aside] == [("gone", "in/a")]


@pytest.mark.parametrize("key", ["a.b", "l.element", "_icefeed_position", "id_bucket"])
def test_a_key_that_cannot_be_a_column_does_not_stop_a_growing_table(feed, key):
    feed.set("source.new_fields = add", 'destination.partitions = ["bucket(2, id)"]')
    feed.write(
        "a",
        json.dumps({"id": 1, "a": {"b": 1}, "l": [{"k": 1}]})
        + "\n"
        + json.dumps({"id": 2, key: 2}),
    )
    feed.run()
    assert (feed.ids(), feed.ledger("unknown_fields")) == ([1, 2], [([key],)])


def test_a_partition_column_that_looks_like_an_id_is_pointed_out(feed, caplog):
    feed.set("destination.partitions = [id]").write("a", lines_of(range(120)))
    feed.run()
    assert "id looks like an id" in caplog.text
