import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from icefeed.api import Backlog, IcefeedError
from tests.support.processes import free_port, wait_for, wait_for_port
from tests.support.scraping import scrape

pytestmark = pytest.mark.usefixtures("short_grace")


def counts(status):
    return {g.outcome: (g.files, g.rows_loaded, g.rows_rejected) for g in status.outcomes}


@pytest.mark.both_formats
def test_it_counts_what_stands_and_leaves_a_batch_in_doubt_alone(feed, crash_at):
    feed.upload("a", [1, 2, "bad"])
    feed.upload("corrected", ["bad"], modified=1)
    feed.write("empty", "")
    feed.run()
    between = datetime.now(UTC)
    feed.upload("corrected", [3])
    feed.upload("failed", ["bad"])
    feed.run()
    waiting = feed.upload("waiting", [4, "bad"], modified=60)
    crash_at("after_rejects", feed)

    status = feed.status()
    assert counts(status) == {"loaded": (2, 3, 1), "empty": (1, 0, 0), "failed": (1, 0, 0)}
    assert (status.last_batch.number, status.last_batch.files, status.batch_in_doubt) == (2, 2, 3)
    assert status.last_error.path.endswith("/failed")
    assert status.backlog == Backlog(
        1, waiting.stat().st_size, oldest=datetime.fromtimestamp(60, UTC)
    )
    assert feed.marker()["batch"] == 2

    recent = feed.status("[ac]*", since=between)
    assert (counts(recent), recent.last_error, recent.backlog.files) == (
        {"loaded": (1, 1, 0)},
        None,
        0,
    )


def test_it_answers_after_a_rollback_and_without_the_source(feed):
    feed.run()
    before = feed.version()
    feed.upload("a", [1])
    feed.run()
    feed.roll_back(before)
    feed.source.rename(feed.folder / "moved")
    status = feed.status()
    assert (counts(status), status.backlog) == ({"loaded": (1, 1, 0)}, None)
    assert "--rolled-back" in status.warnings[0]
    assert "does not exist" in status.warnings[1]


def test_a_queues_backlog_is_counted_and_not_taken(queue_feed):
    queue_feed.run()
    queue_feed.upload("a", [1])
    assert queue_feed.status().backlog == Backlog(messages=1)
    assert queue_feed.counts() == (1, 0)


def test_it_says_why_the_job_is_down_until_a_run_works(feed, icefeed):
    feed.set("source.bad_rows = fail").upload("a", [1, "bad"])
    with pytest.raises(IcefeedError, match="a stops the job"):
        feed.run()
    status, out, _ = icefeed("status", feed.conf, "--check")
    assert (status, "last error" in out) == (1, False)
    assert "/a stops the job" in out.partition("failing")[2]
    assert "the job is failing" in feed.explain("a").summary
    assert icefeed("status", feed.conf)[0] == 0

    feed.upload("a", [1])
    feed.run()
    status, out, _ = icefeed("status", feed.conf, "--check")
    assert (status, "failing" in out) == (0, False)
    assert "/a stops the job" in out.partition("last stop")[2]


def test_it_tells_a_stop_from_a_kill(processes, lone_feed):
    def started(name):
        lone_feed.upload(name, [1])
        (driver := processes.icefeed("run", lone_feed.conf)).wait_for_log("1 row")
        return driver

    started("a").kill()
    first = lone_feed.status()
    assert (bool(first.started), first.last_stop) == (True, None)
    driver = started("b")
    second = lone_feed.status()
    assert (second.started > first.started, second.last_stop.cause) == (True, "killed")
    driver.stop()
    last = lone_feed.status()
    assert (last.started, last.last_stop.cause, last.is_well) == (None, "asked", True)


def test_a_bug_is_noted_without_its_text(feed):
    feed.upload("a", [1])
    with pytest.raises(ValueError, match="secret"):
        feed.api().run_once(on_batch=lambda _: int("secret"))
    error = feed.status().failure.error
    assert ("ValueError" in error, "secret" in error) == (True, False)


@pytest.mark.both_engines
@pytest.mark.both_formats
@pytest.mark.platform
def test_it_knows_the_files_ages_and_the_tables_versions(feed):
    began, day = datetime.now(UTC), timedelta(days=1)
    times = [(began - back * day).replace(microsecond=0) for back in (40, 3, 2)]
    for at, moment in enumerate(times):
        feed.upload(str(at), [at, 10 + at, "bad"][: at + 1], modified=moment.timestamp())
    feed.run()
    between = datetime.now(UTC)
    feed.upload("failed", ["bad"])
    feed.run()
    status = feed.status()
    assert status.newest_file == times[2]
    days = [(one.day, one.rows_loaded, one.rows_rejected) for one in status.days]
    assert days == [(times[1].date(), 2, 0), (times[2].date(), 2, 1)]
    assert began - timedelta(seconds=1) < status.rolls_back_to < between
    if feed.format == "iceberg":
        assert status.metadata == feed.iceberg().metadata_location
    else:
        assert status.metadata.endswith(f"{feed.place()}/_delta_log")


def changes(feed):
    return [(one.field, one.change, one.path.rpartition("/")[2]) for one in feed.status().fields]


def test_it_names_the_file_since_which_a_field_is_missing_or_new(feed):
    records = [{}, {"note": "x"}, {}, {"tax": 1}, {"tax": 2}]
    for at, more in enumerate(records):
        feed.send_records(str(at), {"id": at} | more, modified=at + 1)
    feed.run()
    assert changes(feed) == [("tax", "new", "3"), ("note", "missing", "2")]
    feed.set("source.schema = [{ name: id, type: int }, { name: vat, type: int, from: tax }]")
    assert changes(feed) == []


def test_a_snapshot_that_was_replaced_still_counts_for_its_day_and_its_fields(feed):
    feed.set("destination.mode = replace")
    for back in (2, 1):
        feed.send_records(str(back), {"id": 1, "tax": 1}, modified=time.time() - back * 86400)
        feed.run()
    assert [day.rows_loaded for day in feed.status().days] == [1, 1]
    assert changes(feed) == [("note", "missing", "2"), ("tax", "new", "2")]


def test_it_names_the_file_that_has_added_a_column(feed):
    feed.set("source.new_fields = add")
    for at, more in enumerate([{}, {"tax": 1}, {"tax": 2, "zip": "a"}]):
        feed.send_records(str(at), {"id": at, "note": "x"} | more, modified=at + 1)
    feed.run()
    assert changes(feed) == [("zip", "added", "2"), ("tax", "added", "1")]


def test_check_fails_while_files_are_overdue_or_short(feed, icefeed):
    def unmet(*more):
        status, out, _ = icefeed("status", feed.conf, "--check", "--json", *more)
        found = json.loads(out)["unmet"]
        assert status == bool(found)
        return [line.replace(f"file://{feed.source}/", "") for line in found]

    feed.set("expect { file_every = 1h, min_rows = 2 }")
    assert unmet() == ["expect.file_every: no file has loaded yet"]
    feed.upload("old", [1, "bad"], modified=time.time() - 3.5 * 3600)
    feed.run()
    assert unmet() == ["expect.file_every: the newest loaded file is 3 hours old"]
    feed.write("empty", "")
    feed.run()
    assert unmet() == ["expect.min_rows: empty has 0 rows, not 2 or more"]
    feed.upload("good", [2, 3])
    feed.run()
    assert unmet() == []
    assert unmet("--since", "1h") == ["expect.min_rows: empty has 0 rows, not 2 or more"]


def test_a_deliverys_parts_count_together(feed):
    feed.set('source.delivery.folder = "*"', "expect.min_rows = 2")
    for folder, parts, unmet in (("1", [1, 2], 0), ("2", [3], 1)):
        for id_ in parts:
            feed.upload(f"{folder}/{id_}", [id_])
        feed.write(f"{folder}/_SUCCESS", "")
        feed.run()
        assert len(feed.status().unmet) == unmet


def test_the_metrics_know_the_same_from_before_the_drivers_start(feed):
    port, names = free_port(), ("expectation_unmet file_every", "expectation_unmet min_rows")
    feed.set("expect { file_every = 1h, min_rows = 2 }")
    feed.set(f'metrics {{ port = {port}, host = "127.0.0.1" }}').upload("old", [1], modified=60)
    feed.run()

    def shows(*values):
        wait_for(lambda: tuple(map(scrape(port).get, names)) == values, f"the gauges {values}")

    with feed.api().start():
        wait_for_port(port)
        shows(1, 1)
        feed.upload("good", [2, 3])
        shows(0, 0)
        feed.send_records("short", {"id": 4, "note": "x", "tax": 1})
        shows(0, 1)
        found = scrape(port)
    assert found["errors_total min_rows"] == 1
    assert (found["changed_fields new"], found["changed_fields missing"]) == (1, 0)
