import time
from contextlib import contextmanager

import pytest

from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.s3 import S3Store
from icefeed.config.settings import FileSettings, QueueSettings
from icefeed.discovery.candidates import BatchLimit, Candidates
from icefeed.discovery.paths.selection import Selection
from icefeed.discovery.queue import backfill as module
from icefeed.discovery.queue.backfill import LEAST_FILES, Backfill, BackfillLimit
from icefeed.ledger.state import State
from icefeed.retry import Retry
from tests.support.faults import on_log
from tests.support.intake import names
from tests.support.processes import wait_for


class Lister:
    """Plays the ledger's part: it remembers each offer's files and state."""

    def __init__(self, gateway, s3, bucket):
        self.state, self.recorded = State(), []
        self.put = lambda *keys: [s3.put_object(Bucket=bucket, Key=f"in/{k}") for k in keys]
        self.gateway, self.bucket = gateway, bucket

    @contextmanager
    def running(self, once=True, include=(), **options):
        backfill = {"path": f"s3://{self.bucket}/in", **options}
        queue = QueueSettings.model_validate({"backfill": backfill, "include": include})
        self.backfill = Backfill(
            queue.backfill,
            Selection(FileSettings.model_validate({"format": "csv"}), queue),
            S3Store(AwsAccess(self.gateway.endpoint)),
            lambda files, _: {file: None for file in files if file.name not in self.recorded},
            self.state.backfill,
            0,
            Retry(first_pause_seconds=0.01),
            once,
        )
        yield self
        self.backfill.close()

    def batch(self, files=100):
        candidates = Candidates()
        self.backfill.fill(candidates, BatchLimit(files, 1))
        self.recorded += names(candidates)
        self.state = candidates.state_after(self.state)
        return candidates

    def finish(self, **options):
        with self.running(**options):
            wait_for(lambda: self.batch() is not None and self.backfill.is_done, "the end", 30)


@pytest.fixture
def lister(gateway, s3, bucket):
    return Lister(gateway, s3, bucket)


def test_a_long_listing_streams_and_resumes_where_the_last_batch_ended(lister, monkeypatch):
    monkeypatch.setattr(module, "PAGE_FILES", 3)
    monkeypatch.setattr(module, "_MOST_AHEAD", 3)
    lister.put(*"abcdefghijkl")
    with lister.running():
        assert names(wait_for(lambda: lister.batch(files=2), "a batch")) == ["a", "b"]
        assert lister.backfill.waiting < 6
    lister.recorded = []  # So only the position can keep those two out.
    lister.finish()
    assert lister.recorded == list("cdefghijkl")
    assert "start-after=in%2Fb" in lister.gateway.requests[-1].path


def test_once_follows_a_resumed_listing_with_the_one_that_is_due(lister):
    lister.put(*"bcd")
    with lister.running():
        wait_for(lambda: lister.batch(files=1), "a batch")
    lister.put("a")
    lister.finish(interval="1ms")
    assert sorted(lister.recorded) == list("abcd")


@pytest.mark.parametrize(
    ("options", "again"),
    [
        ({"interval": "once"}, False),
        ({}, False),
        ({"interval": "1ms"}, True),
        ({"interval": "once", "modified_after": "2020-01-01"}, True),
    ],
)
def test_a_finished_backfill_runs_again_when_it_is_due_or_changed(lister, options, again):
    lister.put("a")
    lister.finish()
    lister.put("lost")
    lister.finish(**options)
    assert lister.recorded == ["a"] + ["lost"] * again


def test_a_running_backfill_repeats_and_offers_nothing_in_between(lister):
    with lister.running(once=False, interval="10ms"):
        wait_for(lister.batch, "the end of the first pass")
        listings = len(lister.gateway.requests)
        wait_for(lambda: len(lister.gateway.requests) > listings + 4, "more passes")
        assert not lister.batch()
        lister.put("lost")
        assert names(wait_for(lister.batch, "the lost file")) == ["lost"]


def test_it_takes_only_what_the_queue_would(lister):
    lister.put("a.csv", "b.json", ".c.csv")
    lister.finish(modified_after=time.strftime("%Y-%m-%d", time.gmtime(time.time() + 2 * 86400)))
    assert lister.recorded == []
    lister.finish(include="*.csv")
    assert lister.recorded == ["a.csv"]


def test_an_outage_of_s3_is_ridden_out(lister):
    lister.put("a")
    lister.gateway.refuse = lambda _: "ExpiredToken"
    with on_log("Cannot list", lambda: setattr(lister.gateway, "refuse", lambda _: None)):
        lister.finish()
    assert lister.recorded == ["a"]


def test_its_share_of_a_batch_follows_how_long_batches_take():
    share = BackfillLimit(interval_seconds=10)

    def files_after(seconds):
        share.adjust(seconds)
        limit = share.part_of(BatchLimit(10**6, 2**50))
        return sum(limit.admits(1) for _ in range(10 * LEAST_FILES)) // LEAST_FILES

    assert [files_after(seconds) for seconds in (1, 1, 1, 7, 11, 60, 60)] == [1, 2, 4, 4, 2, 1, 1]
