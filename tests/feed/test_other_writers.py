"""Another writer acts on the destination while a batch stands at a named step."""

import pytest

pytestmark = [pytest.mark.both_formats, pytest.mark.usefixtures("short_grace")]


def compact(feed):
    if feed.format == "delta":
        feed.sql("OPTIMIZE {t}")
    else:
        options = "options => map('rewrite-all', 'true')"
        feed.sql(f"CALL icefeed.system.rewrite_data_files(table => '{{t}}', {options})")


def voids(feed):
    return [row["batch"] - 1 for row in feed.rows("_files") if row["previous_void"]]


@pytest.fixture
def stocked(feed):
    feed.sql("CREATE TABLE {t} (id INT, note STRING) USING {format}")
    for id_ in (1, 2):
        feed.sql(f"INSERT INTO {{t}} VALUES ({id_}, 'b')")
    return feed.set("source.file.include_existing = true")


@pytest.mark.with_sql
@pytest.mark.both_engines
def test_an_append_only_retries_its_commit(stocked, at):
    feed = stocked
    feed.upload("a", [3])
    at("before_rows", lambda: (compact(feed), feed.sql("DELETE FROM {t} WHERE id = 1")))
    feed.run()
    assert (feed.ids(), voids(feed)) == ([2, 3], [])


@pytest.mark.with_sql
@pytest.mark.both_engines
@pytest.mark.long
@pytest.mark.parametrize("change", ["insert", "update", "compact", "alter"])
def test_a_merge_is_redone_on_what_the_other_writer_left(stocked, at, change):
    feed = stocked.set("destination { mode = upsert, keys = id, order_by = note }")
    feed.send_records("a", *({"id": id_, "note": "c"} for id_ in (1, 2, 3)))
    statement, differences = {
        "insert": ("INSERT INTO {t} VALUES (3, 'a'), (4, 'z')", {4: "z"}),
        "update": ("UPDATE {t} SET note = 'z' WHERE id = 1", {1: "z"}),
        "compact": (None, {}),
        "alter": ("ALTER TABLE {t} ADD COLUMN more INT", {}),
    }[change]
    at("before_rows", lambda: feed.sql(statement) if statement else compact(feed))
    feed.run()
    assert feed.by_id("note") == {1: "c", 2: "c", 3: "c"} | differences
    # On Iceberg the merge has written its files by then, for the old schema.
    assert voids(feed) == ([1] if (change, feed.format) == ("alter", "iceberg") else [])


@pytest.mark.with_sql
@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
def test_a_write_between_a_merges_read_and_its_commit_is_not_overrun(stocked, at):
    feed = stocked.set("destination { mode = upsert, keys = id, order_by = note }")
    feed.send_records("a", {"id": 3, "note": "c"})
    at("after_ledger", lambda: feed.sql("INSERT INTO {t} VALUES (3, 'z')"))
    feed.run()
    assert (feed.by_id("note"), voids(feed)) == ({1: "b", 2: "b", 3: "z"}, [])


@pytest.mark.with_sql
@pytest.mark.both_engines
def test_a_replacement_takes_old_rows_that_a_compaction_has_just_moved(feed, at):
    feed.set("destination.lineage = true", "source.file.on_overwrite = replace")
    job = feed.job()
    for id_, name in enumerate("ab"):
        feed.upload(name, [id_], modified=1)
        job.drain()
    feed.upload("a", [2])
    at("before_rows", lambda: compact(feed))
    job.drain()
    assert (feed.ids(), voids(feed)) == ([1, 2], [])
