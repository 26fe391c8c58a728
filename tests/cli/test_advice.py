"""A command that a message advises can be pasted into a shell."""

import re
import shlex

import pytest

from tests.support.deliveries import deliver, in_folders
from tests.support.many import Many

pytestmark = pytest.mark.slow


def advised(text, command):
    """Returns the arguments of each such command in the text."""
    return [shlex.split(found) for found in re.findall(f"`icefeed ({command} [^`]*)`", text)]


def test_advice_names_the_config_and_the_feed_wherever_it_is_shown(feed, icefeed, tmp_path):
    many = Many(in_folders(feed, "replace")).fixed("a", "b")
    conf = feed.conf.rename(feed.folder / "my job.conf")
    for day, ids in enumerate([[1, 2, 3], [4]]):
        many.upload(f"a/dt={day}/part", ids)
        many.write(f"a/dt={day}/_SUCCESS", "")
        log = icefeed("run", conf, "--once")[2]
    status = icefeed("status", conf, "--feed", "a", "--html", page := tmp_path / "page.html")[1]
    explained = icefeed("explain", conf, "dt=1", "--feed", "a")[1]
    retry = ["retry", str(conf), "--set", "source.delivery.min_rows_ratio=0", "--feed", "default.a"]
    for text in (log, status, explained, page.read_text()):
        assert (retry in advised(text, "retry"), "CONF" in text) == (True, False)
    assert icefeed(*retry)[0] == 0
    assert many.ids("a") == [4]


def test_an_error_names_the_config_unless_that_is_the_default_one(feed, icefeed, monkeypatch):
    assert advised(icefeed("retry", feed.conf)[2], "adopt") == [
        ["adopt", str(feed.conf), "--tables"]
    ]
    monkeypatch.setenv("ICEFEED_CONFIG", str(feed.conf))
    assert advised(icefeed("retry")[2], "adopt") == [["adopt", "--tables"]]


def test_the_command_that_status_names_puts_a_failed_delivery_aside(feed, icefeed):
    deliver(in_folders(feed, "append"), "1 a", part="not json\n")
    feed.run()
    (undo,) = advised(icefeed("status", feed.conf)[1], "undo")
    assert (feed.status().is_well, icefeed(*undo)[0], feed.status().is_well) == (False, 0, True)
