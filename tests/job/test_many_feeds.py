"""Several feeds in one process, found by listing."""

import json
import threading

import pytest

import icefeed
from icefeed import hooks
from icefeed.errors import ConfigError
from tests.support.many import Many
from tests.support.processes import free_port, wait_for
from tests.support.scraping import get, scrape


def until(condition):
    return wait_for(condition, "the feeds", seconds=120)


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_job_that_moves_into_feeds_and_out_again_reloads_nothing(feed):
    feed.set(f'source.file.path = "{feed.source}/a"', "destination.table = a")
    alone = feed.conf.read_text()
    feed.upload("a/1", [1])
    feed.run()
    many = Many(feed).fixed("a", "b")
    many.upload("a/2", [2])
    many.upload("b/1", [3, 4])
    assert many.run() == {"a": 1, "b": 2}
    feed.conf.write_text(alone)
    assert feed.run().file_count == 0
    assert (many.ids("a"), many.ids("b")) == ([1, 2], [3, 4])


def test_one_run_finishes_the_healthy_feeds_and_says_which_failed(many, icefeed):
    many.fixed("good", "strict", "lost").set("feeds.strict.source.bad_rows = fail")
    many.upload("good/1", [1])
    many.upload("strict/1", [2, "bad"])
    status, out, log = icefeed("run", many.conf, "--once", "--json")
    results = {one["job"]: one for one in map(json.loads, out.splitlines())}
    assert (status, many.ids("good"), results["default.good"]["error"]) == (1, [1], None)
    assert "does not exist" in results["default.lost"]["error"]
    assert "INFO default.good: batch 1: 1 file" in log
    assert "2 of 3 feeds failed:\n  default.strict: " in log

    lines = {line.split()[0]: line for line in icefeed("status", many.conf)[1].splitlines()[2:]}
    assert [line.split()[1] for line in lines.values()] == ["ok", "failing", "failing"]
    assert "strict/1 stops the job" in lines["default.strict"]
    assert "failing     since 20" in icefeed("status", many.conf, "--feed", "strict")[1]

    many.upload("strict/1", [2])
    assert many.run("strict") == {"strict": 1}
    assert many.status()["default.strict"].failure is None


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
def test_a_failing_feed_is_restarted_and_shown_while_the_others_go_on(many, caplog):
    port = free_port()
    many.folders("source.bad_rows = fail", f'metrics {{ port = {port}, host = "127.0.0.1" }}')
    many.upload("a/1", [1])
    many.upload("b/1", [2, "bad"])
    with many.start():
        until(lambda: caplog.text.count("default.b: The feed has failed") > 1)
        many.upload("a/2", [3])
        many.upload("new/1", [4])
        until(lambda: (many.ids("a"), many.ids("new")) == ([1, 3], [4]))
        a, b = (scrape(port, f"default.{name}") for name in "ab")
        assert (a["feed_failing"], b["feed_failing"], b["rows_total loaded"]) == (0, 1, 0)
        assert a["rows_total loaded"] >= 1
        assert b["errors_total feed_failed"] > 1
        status, body = get(port, "/healthz")
        assert (status, body.partition(" for ")[0]) == (200, "ok\ndefault.b: Failing")
        assert [get(port, f"/healthz/default.{name}")[0] for name in "ab"] == [200, 503]
        many.upload("b/1", [2])
        until(lambda: get(port, "/healthz") == (200, "ok\n"))
    assert many.ids("b") == [2]
    assert "default.new: batch" in caplog.text
    assert many.status()["default.b"].failure is None


def test_a_batch_in_hand_holds_up_no_other_feed(many, monkeypatch):
    is_held, may_go_on = threading.Event(), threading.Event()

    def hold(point, *_):
        if point == "before_staging" and threading.current_thread().name.endswith("default.big"):
            is_held.set()
            may_go_on.wait()

    monkeypatch.setattr(hooks, "observers", [hold])
    many.folders().upload("big/1", [1])
    many.upload("small/1", [2])
    with many.start():
        try:
            until(lambda: is_held.is_set() and many.ids("small") == [2])
            assert many.ids("big") == []
        finally:
            may_go_on.set()
        until(lambda: many.ids("big") == [1])


def test_folders_become_tables_whatever_they_are_called(many):
    many.set("""feeds.db {
        for_each_folder = "$in/{db}/{table}/"
        destination { schema = "raw_{db}", table = "{table}", state_schema = state }
        source.file.exclude = ["awsdms_*"]
        overrides.orders.destination.lineage = true
    }""")
    odd = "a'b\"; ${x} [1]{c,d}*\n"
    names = ["Shop/orders", "hr/orders", f"hr/{odd}", "hr/_tmp", "hr/awsdms_status"]
    for id_, folder in enumerate(names):
        many.upload(f"{folder}/2026/1.json", [id_])
    many.upload("hr/beside_the_folders.json", [9])
    plain = "raw_hr.a_b_____x___1__c_d___"
    assert many.run() == {"raw_shop.orders": 1, "raw_hr.orders": 1, plain: 1}
    assert [many.ids(name) for name in ("raw_shop.orders", "raw_hr.orders", plain)] == [
        [0],
        [1],
        [2],
    ]
    assert "_source_file" not in many.table(plain).arrow().column_names
    assert "_source_file" in many.table("raw_hr.orders").arrow().column_names
    assert len(many.feed.reader().list_tables("raw_hr")) == 2
    assert set(many.run().values()) == {0}
    assert many.api()["raw_shop.orders"].verify().differences == []


def failed_in(many):
    with pytest.raises(icefeed.FeedsFailed) as failed:
        many.run()
    return sorted(one.error for one in failed.value.results.values() if one.error)


def test_folders_whose_names_collide_never_share_a_table(many):
    many.folders().upload("orders/1", [1])
    many.run()
    for id_, folder in enumerate(["Orders", "orders_files", "a b", "a-b", "注文"], start=2):
        many.upload(f"{folder}/1", [id_])
    many.upload("orders/2", [10])
    folders = [error.partition("landing/")[2].split(" would")[0] for error in failed_in(many)]
    assert [folder.split(" has no")[0] for folder in folders] == [
        *("Orders", "a b", "a-b", "orders_files", "注文")
    ]
    assert (many.ids("orders"), many.ids("a_b")) == ([1, 10], None)
    assert sum(bool(one.failure) for one in many.status().values()) == 5


def test_a_table_named_like_a_ledger_keeps_its_name_when_the_other_folder_comes(many):
    many.folders().upload("orders_files/1", [1])
    many.run()
    many.upload("orders/1", [2])
    many.upload("orders_files/2", [3])
    (error,) = failed_in(many)
    assert "landing/orders would be" in error
    assert many.ids("orders_files") == [1, 3]
    assert many.set("destination.state_schema = state").run() == {"orders": 1, "orders_files": 0}


def test_folders_beyond_the_limit_displace_no_table(many, monkeypatch):
    monkeypatch.setattr("icefeed.job.registry.MOST_TABLES", 2)
    many.folders().upload("y/1", [1])
    many.upload("z/1", [2])
    many.run()
    many.upload("a/1", [3])
    many.upload("z/2", [4])
    assert "stops at 2 tables" in failed_in(many)[0]
    assert (many.ids("a"), many.ids("z")) == (None, [2, 4])


def test_status_tells_why_a_feed_cannot_make_its_table(many):
    many.folders("source.schema = infer", "feeds.all.overrides.b.destination.partitions = [nope]")
    many.upload("a/1", [1])
    many.upload("b/1", [2])
    assert len(failed_in(many)) == 1
    assert [bool(one.failure) for one in many.status().values()] == [False, True]


def test_no_feed_loads_or_sweeps_what_belongs_to_another(many, caplog):
    many.set("""feeds {
        outer { source.file.path = "$in", destination.table = outer }
        inner {
          source.file.path = "$in/../inner"
          destination { table = inner, location = "$in/tables/inner" }
        }
        within { source.file.path = "$in/tables/inner/data/in", destination.table = within }
    }""")
    many.upload("../inner/1", [1])
    many.upload("1", [2])
    assert many.run("inner") == {"inner": 1}
    many.upload("tables/inner/data/in/1", [3])
    many.write("tables/inner/data/in/1", '{"id": 3}', modified=1)
    assert many.run("outer") == {"outer": 1}
    assert many.api()["outer"].verify().differences == []
    many.api()["inner"].maintain()
    assert "Unused files of icefeed.default.inner are not deleted" in caplog.text
    assert many.run("within") == {"within": 1}


def test_commands_read_all_feeds_and_change_only_those_named(many, icefeed):
    many.folders().upload("a/1", [1, "2x"])
    many.upload("b/1", [3, "4x"])
    assert icefeed("run", many.conf, "--once")[0] == 3
    verified = icefeed("verify", many.conf, "--json")[1].splitlines()
    assert [json.loads(line)["job"] for line in verified] == ["default.a", "default.b"]
    assert icefeed("explain", many.conf, many.root / "b/1")[1].count("== default.") == 1
    assert icefeed("preview", many.conf, many.root / "b/1", "--json")[1].count("\n") == 1
    assert "default.b/catalog: " in icefeed("check", many.conf, "--connect")[1]
    status, _, error = icefeed("retry", many.conf)
    assert (status, "Name one with --feed" in error) == (2, True)
    assert icefeed("retry", many.conf, "--feed", "a")[1].count("Retried 1 file") == 1
    assert icefeed("retry", many.conf, "--feed", "*")[1].count("Retried 1 file") == 2
    with pytest.raises(ConfigError, match=r"no feed 'c'\. There are: all, default\.a, default\.b"):
        many.run("c")


def test_the_log_as_json_names_each_feed(many, icefeed, monkeypatch):
    monkeypatch.setenv("LOG_FORMAT", "json")
    many.folders().upload("a/1", [1])
    many.upload("b/1", [2])
    lines = map(json.loads, icefeed("run", many.conf, "--once")[2].splitlines())
    assert sorted(one["job"] for one in lines if "batch" in one["message"]) == [
        "default.a",
        "default.b",
    ]


def test_a_feed_knows_how_soon_any_feed_may_clear_its_files(many):
    many.upload("x/a", [1])
    many.upload("y/b", [2])
    many.upload("z/c", [3])
    (link := many.feed.folder / "link").symlink_to(many.root / "x")
    many.folders(
        "feeds.all.overrides.y.source.after_load { action = delete, after = 3s }",
        f'feeds.tidy {{ source.file.path = "{link}", destination.table = tidy }}',
        "feeds.tidy.source.after_load { action = delete, after = 5s }",
    )
    feeds = many.api()
    times = {name: feeds.select(name)[name].settings.cleared_after_seconds for name in "xyz"}
    assert times == {"x": 5, "y": 3, "z": None}
