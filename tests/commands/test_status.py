from datetime import UTC, datetime

import pytest

from icefeed.api import Backlog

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
    waiting = feed.upload("waiting", [4, "bad"])
    crash_at("after_rejects", feed)

    status = feed.status()
    assert counts(status) == {"loaded": (2, 3, 1), "empty": (1, 0, 0), "failed": (1, 0, 0)}
    assert (status.last_batch.number, status.last_batch.files, status.batch_in_doubt) == (2, 2, 3)
    assert status.last_error.path.endswith("/failed")
    assert status.backlog == Backlog(1, waiting.stat().st_size)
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
