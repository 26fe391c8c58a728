"""`make chaos` runs all four campaigns at length; otherwise two run briefly."""

import json
import os
from collections import Counter

import pytest

from tests.chaos.campaign import Campaign

pytestmark = pytest.mark.long
KILLS = int(os.environ.get("ICEFEED_CHAOS_KILLS", 0))
SEED = os.environ.get("ICEFEED_CHAOS_SEED", "1")
WAYS = [("queue", "iceberg"), ("listing", "delta"), ("listing", "iceberg"), ("queue", "delta")]


def differences(found, expected):
    """What is missing, and what is there too often."""
    found, expected = Counter(found), Counter(expected)
    return sorted(expected - found), sorted(found - expected)


@pytest.mark.parametrize(("mode", "table_format"), WAYS if KILLS else WAYS[:2])
def test_every_row_lands_once(processes, queue_feed, gateway, mode):
    feed, has_queue = queue_feed, mode == "queue"
    feed.set(
        f'aws.endpoint = "{gateway.endpoint}"',
        f'source.file {{ path = "s3://{feed.bucket}/in", max_files_per_trigger = 50 }}',
        "destination.lineage = true",
    )
    if has_queue:
        feed.with_backfill(
            f'source.queue.endpoint = "{gateway.endpoint}"',
            "source.queue { backfill.interval = 3s, long_polling_wait_time_seconds = 1 }",
        )
    else:
        feed.set("source.queue = null")
    campaign = Campaign(feed, processes, gateway, has_queue, f"{SEED} {mode} {feed.format}")
    campaign.run(KILLS or 3, mishaps_a_driver=1 if KILLS else 3)

    drain = ("--set", "source.file.max_files_per_trigger=10000", "--once")
    drain += ("--set", "source.queue.backfill.interval=0") * has_queue
    last = processes.icefeed("run", feed.conf, *drain)
    assert last.wait() in (0, 3), last.log
    batches = {(row["batch"], row["previous_void"]) for row in feed.rows("_files")}
    campaign.tally.update(batches=len(batches), voided=sum(is_void for _, is_void in batches))
    print(f"\n{mode}, {feed.format}: {dict(sorted(campaign.tally.items()))}")

    assert differences(feed.ids(), campaign.uploader.good) == ([], [])
    assert differences(feed.rejected_ids(), campaign.uploader.bad) == ([], [])
    assert feed.is_done() or not has_queue
    verified = json.loads(processes.icefeed("verify", feed.conf, "--json").succeed().out)
    assert (verified["set_aside"], verified["not_checked"]) == ([], [])
