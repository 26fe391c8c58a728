"""`notify.webhook`. Each `feed.run()` starts from nothing, as a process of cron's does."""

import base64
import json
import logging
import re
import shutil
import time

import pytest
import time_machine

import icefeed
from icefeed.errors import TransientError
from icefeed.job.notify.notifier import QUIET_SECONDS
from icefeed.logs import SECRET_KEYS, redacted
from icefeed.storage.local import LocalStore
from tests.support import faults
from tests.support.processes import wait_for
from tests.support.receiver import Receiver, closed_endpoint

TOKEN = "T000/B000/dummy-token"
VALUE = "ada@example.com"


class Hook(Receiver):
    def __init__(self):
        super().__init__()
        self.url = f"{self.endpoint}/{TOKEN}"

    def news(self):
        """Returns the posts since the last call, by their kinds."""
        posts, self.taken = self.taken, []
        assert VALUE not in json.dumps(posts)
        by_kind = {post["kind"]: post for post in posts}
        assert len(by_kind) == len(posts)
        return by_kind

    def kinds(self):
        return list(self.news())


@pytest.fixture
def hook(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with Hook() as started:
        yield started


@pytest.fixture
def feed(feed, hook):
    return feed.set(f'notify.webhook = "{hook.url}"')


@pytest.fixture
def later():
    """Moves the clock on, by default to the end of the quiet time."""
    with time_machine.travel(time.time()) as clock:
        yield lambda seconds=QUIET_SECONDS: clock.shift(seconds)


def send(feed, name, *ids):
    feed.send_records(name, *({"id": id_, "note": "x"} for id_ in ids))


def names(post):
    return [file["path"].rpartition("/")[2] for file in post["files"]]


def fail(feed, *overrides):
    with pytest.raises(icefeed.IcefeedError):
        feed.run(*overrides)


def fail_before_any_table(feed):
    fail(feed, "source.file.path=/absent", "transform.python=absent:function")


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_each_trouble_with_files_is_told_once_and_without_values(feed, hook, later):
    feed.set("expect.min_rows = 2")
    send(feed, "good", 1, 2)
    feed.run()
    assert hook.kinds() == []
    send(feed, "rejects", 3, VALUE)
    send(feed, "broken", VALUE)
    feed.send_records("drifted", {"id": 4, "channel": VALUE, VALUE: 1})
    feed.run()
    news = hook.news()
    assert list(news) == ["files_failed", "rows_rejected", "fields_changed", "too_few_rows"]
    assert (names(news["files_failed"]), names(news["rows_rejected"])) == (["broken"], ["rejects"])
    assert news["files_failed"]["files"][0]["reason"] == "all_rows_bad"
    assert news["rows_rejected"]["rows_rejected"] == 1
    fields = news["fields_changed"]
    assert (fields["missing_fields"], fields["unknown_fields"]) == (["note"], ["channel"])
    assert "drifted has 1 row" in news["too_few_rows"]["text"]
    assert {post["job"] for post in news.values()} == {f"default.{feed.table}"}
    later()
    feed.run()
    assert (hook.kinds(), feed.ids()) == ([], [1, 2, 3, 4])


def test_a_delivery_that_fails_is_told(feed, hook):
    feed.set('source.delivery.folder = "*"')
    send(feed, "monday/part", VALUE)
    feed.write("monday/_SUCCESS", "")
    feed.run()
    (file,) = hook.news()["files_failed"]["files"]
    assert ("/monday" in file["path"], file["reason"]) == (True, "incomplete")


def test_trouble_from_before_the_key_was_set_is_no_news(feed, hook):
    send(feed, "old", 1, VALUE)
    icefeed.Feed.from_file(feed.conf, {"notify.webhook": None}).run_once()
    feed.run()
    assert (hook.requests, feed.ids()) == ([], [1])


def test_trouble_in_the_quiet_time_is_told_together_when_that_ends(feed, hook, later):
    send(feed, "a", 1, VALUE)
    feed.run()
    assert hook.kinds() == ["rows_rejected"]
    send(feed, "b", 2, VALUE)
    feed.run()
    later(QUIET_SECONDS - 60)
    send(feed, "c", 3, VALUE)
    send(feed, "broken", VALUE)
    feed.run()
    assert hook.kinds() == ["files_failed"]
    later(60)
    feed.run()
    post = hook.news()["rows_rejected"]
    assert (names(post), post["rows_rejected"]) == (["b", "c"], 2)


def test_a_field_is_news_when_it_goes_and_not_for_as_long_as_it_is_gone(feed, hook, later):
    told = []
    for id_, fields in enumerate([{}, {}, {"note": "x"}, {}]):
        feed.send_records(str(id_), {"id": id_} | fields, modified=1)
        feed.run()
        told.append(hook.kinds())
        later(24 * 3600)
    assert told == [["fields_changed"], [], [], ["fields_changed"]]


def test_an_added_field_is_told(feed, hook):
    feed.send_records("a", {"id": 1, "note": "x", "channel": "web"})
    feed.run("source.new_fields=add")
    assert hook.news()["fields_changed"]["added_fields"] == ["channel"]


def test_an_overdue_file_is_told_once_each_time(feed, hook, later):
    feed.set("expect.file_every = 1h")
    told = []
    for id_, sends in enumerate([True, False, False, True, False]):
        if sends:
            feed.send_records(str(id_), {"id": id_, "note": "x"}, modified=time.time() - 1)
        feed.run()
        told.append(hook.kinds())
        later(2 * 3600)
    assert told == [[], ["file_overdue"], [], [], ["file_overdue"]]


def test_a_failure_before_any_table_is_told_once_and_then_the_recovery(feed, hook, later):
    fail_before_any_table(feed)
    assert (hook.kinds(), feed.warehouse.exists()) == (["feed_failed"], False)
    later()
    fail_before_any_table(feed)
    assert hook.kinds() == []
    feed.run()
    assert hook.kinds() == ["feed_recovered"]
    later()
    feed.run()
    assert hook.kinds() == []


def test_the_ledger_remembers_where_no_file_outlives_a_run(feed, hook, later, tmp_path):
    send(feed, "a", 1, VALUE)
    told = []
    for run in (fail, fail, lambda feed, _: feed.run()):
        run(feed, "source.bad_rows=fail")
        told.append(hook.kinds())
        shutil.rmtree(tmp_path / "cache")
        later()
    assert told == [["feed_failed"], [], ["rows_rejected", "feed_recovered"]]


def test_a_cache_that_cannot_be_written_stops_nothing(feed, hook, tmp_path, caplog):
    (tmp_path / "cache").touch()
    send(feed, "a", 1, VALUE)
    feed.run()
    assert (hook.kinds(), feed.ids()) == (["rows_rejected"], [1])
    assert caplog.text.count("Set XDG_CACHE_HOME") == 1


def test_a_failure_that_comes_and_goes_in_the_quiet_time_is_told_after_it(feed, hook, later):
    told = []
    for _ in range(3):
        fail_before_any_table(feed)
        feed.run()
        told.append(hook.kinds())
    later()
    feed.run()
    both = ["feed_failed", "feed_recovered"]
    assert (told, hook.kinds()) == ([both, [], []], both)


def test_files_from_which_no_table_can_be_made_are_a_failure(feed, hook):
    feed.set("source.schema = infer").write("a", VALUE)
    feed.run()
    assert "none of its files can be read" in hook.news()["feed_failed"]["text"]


def test_trouble_is_told_though_the_process_died_after_its_batch(feed, hook):
    send(feed, "a", 1, VALUE)
    with pytest.raises(faults.Crash):
        feed.api().run_once(on_batch=lambda _: faults.crash())
    assert hook.kinds() == []
    assert feed.run().file_count == 0
    assert hook.kinds() == ["rows_rejected"]


@pytest.mark.parametrize(
    "fault", ["down", 403, 302, *(pytest.param(n, marks=pytest.mark.long) for n in (500, 307))]
)
def test_a_post_that_fails_is_made_by_the_next_run(feed, hook, fault, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"{closed_endpoint()}/{TOKEN}" if fault == "down" else hook.url
    hook.status = fault
    send(feed, "a", 1, VALUE)
    fail(feed, f"notify.webhook={url}", "source.bad_rows=fail")
    feed.run(f"notify.webhook={url}")
    assert feed.ids() == [1]
    assert "notify.webhook will be told of" in caplog.text
    assert TOKEN not in caplog.text
    assert [request.path for request in hook.requests] == [f"/{TOKEN}"] * (fault != "down") * 2
    hook.status = 200
    feed.run()
    assert sorted(hook.kinds()) == ["feed_failed", "feed_recovered", "rows_rejected"]


def test_a_run_does_not_wait_for_a_slow_server_nor_repeat_itself_soon(
    feed, hook, later, monkeypatch
):
    hook.status = None
    send(feed, "a", 1, VALUE)
    with monkeypatch.context() as patch:
        patch.setattr("icefeed.job.notify.webhook.TIMEOUT_SECONDS", 0.2)
        feed.run()
    wait_for(lambda: hook.requests, "the post")
    hook.status = 200
    feed.run()
    assert (hook.kinds(), feed.ids()) == ([], [1])
    later()
    feed.run()
    assert hook.kinds() == ["rows_rejected"]


def test_file_names_stay_text_in_slacks_markup(feed, hook):
    name = "<!channel> `*a*` &amp; <http:x|y>\n\udcff"
    send(feed, name, VALUE)
    feed.run()
    post = hook.news()["files_failed"]
    literal = r"&lt;!channel&gt; \x60*a*\x60 &amp;amp; &lt;http:x|y&gt;\n\udcff"
    assert post["text"].splitlines()[1:] == [
        f"• `file://{feed.source}/{literal}`: failed, `all_rows_bad`"
    ]
    assert names(post) == [name.replace("\udcff", r"\udcff")]


def test_a_user_and_password_in_the_url_sign_the_post(feed, hook):
    send(feed, "a", VALUE)
    feed.run(f"notify.webhook={hook.url.replace('://', '://ann:p%40ss@')}")
    (request,) = hook.requests
    assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"


def test_the_url_is_shown_and_stored_nowhere(feed, hook, icefeed, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG_LEVEL", "DEBUG")
    hook.status = 404
    send(feed, "a", 1, VALUE)
    commands = [
        ("run", "--once", "--set", "source.bad_rows=fail"),
        ("check", "--connect"),
        ("status", "--json"),
        ("status", "--html", tmp_path / "page.html"),
        ("check", "--set", f"notify.webhook=ftp://host/{TOKEN}"),
        ("check", "--set", f"notify.webhok={hook.url}"),
        ("check", "--set", f"notify={hook.url}"),
    ]
    said = [icefeed(command, feed.conf, *words) for command, *words in commands]
    assert [status for status, _, _ in said] == [1, 0, 0, 0, 2, 2, 2]
    assert TOKEN not in repr((said, feed.settings()))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path != feed.conf]
    assert [path for path in files if TOKEN.encode() in path.read_bytes()] == []
    assert redacted(f"at {hook.url}.") == "at ***."
    # Spark's UI hides a setting, or the command line, whose name or value matches this.
    assert re.search(SECRET_KEYS, f"driver.py --set notify.webhook={hook.url}")


def test_a_variable_may_still_be_called_notify(feed):
    settings = icefeed.Feed.from_string(
        feed.conf.read_text() + "\nnotify = ops\nname = ${notify}"
    ).settings
    assert (settings.job, settings.notify.webhook) == ("ops", None)


def test_a_job_that_keeps_running_tells_of_rejects_and_of_a_call_that_keeps_failing(
    feed, hook, monkeypatch
):
    def kinds():
        return [post["kind"] for post in hook.taken]

    def throttled(*_args, **_options):
        raise TransientError(f"Slow down, {VALUE}.", "disk")

    monkeypatch.setattr("icefeed.retry.GIVES_UP_SECONDS", 0)
    send(feed, "a", 1, VALUE)
    with feed.api().start():
        wait_for(lambda: kinds() == ["rows_rejected"], "the rejects")
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "list", throttled)
            wait_for(lambda: "feed_failed" in kinds(), "the failure")
        wait_for(lambda: "feed_recovered" in kinds(), "the recovery")
    assert hook.news()["feed_failed"]["cause"] == "calls keep failing (disk)"


def test_of_many_feeds_each_is_told_of_by_its_name_and_so_is_a_refused_folder(many, hook, later):
    def told():
        posts, hook.taken = hook.taken, []
        return sorted((post["job"], post["kind"]) for post in posts)

    many.folders("source.schema = [{ name: id, type: int }]")
    many.upload("left/a", [1, VALUE])
    many.upload("a-b/a", [2])
    many.upload("a_b/a", [3])
    for expected in ([("all", "feed_failed"), ("default.left", "rows_rejected")], []):
        with pytest.raises(icefeed.FeedsFailed):
            many.run()
        assert told() == expected
        later()
    shutil.rmtree(many.root / "a-b")
    many.run()
    assert told() == [("all", "feed_recovered")]


def test_a_queues_bad_messages_are_told(queue_feed, hook):
    queue_feed.send(VALUE)
    queue_feed.run(f"notify.webhook={hook.url}")
    assert hook.kinds() == ["messages_rejected"]
