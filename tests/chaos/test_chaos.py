"""`make chaos` runs all the campaigns at length; otherwise five run briefly."""

import json

import pytest

from tests.chaos.campaign import KILLS, SEED, Campaign, differences
from tests.chaos.driver import WHOLE
from tests.support import catalogs
from tests.support.gateway import Gateway

pytestmark = [pytest.mark.long, pytest.mark.with_sql]
WAYS = [
    ("queue", "local", "glue"),
    ("queue", "spark", "embedded"),
    ("listing", "delta", "embedded"),
    ("feeds", "local", "glue"),
    ("deliveries", "local", "embedded"),
    ("feeds", "spark", "embedded"),
    ("deliveries", "spark", "glue"),
    ("listing", "local", "embedded"),
    ("listing", "spark", "glue"),
]


def with_feeds(feed):
    """A feed for each folder, and one for them all. No backfill would hide a lost message."""
    (conf := feed.folder / "many.conf").write_text(f"""
        include "job.conf"
        feeds.whole.name = {WHOLE}
        feeds.each {{
          for_each_folder = "s3://{feed.bucket}/in/{{folder}}"
          destination.table = "{feed.table}_{{folder}}"
          source.after_load {{ action = move, after = 0 }}
          source.after_load.to = "s3://{feed.bucket}/done/{{folder}}"
        }}""")
    return conf


def confirm_rewrites(processes, feed, tally):
    """A delivery that came in other parts after its first were moved waits for the user's word."""
    report = processes.icefeed("verify", feed.conf, "--json")
    report.wait()
    for finding in json.loads(report.out)["set_aside"]:
        assert "which source.after_load may have cleared away" in finding["detail"]
        folder = finding["path"].rstrip("/").rpartition("/")[2]
        retry = processes.icefeed("retry", feed.conf, folder, "--whole")
        assert retry.wait() in (0, 3), retry.log
        tally["rewrites confirmed"] += 1


@pytest.mark.parametrize(("mode", "way", "catalog"), WAYS if KILLS else WAYS[:5])
def test_every_row_lands_once(processes, queue_feed, gateway, moto, mode, catalog):
    feed, has_queue = queue_feed, mode != "listing"
    feed.set(
        f'aws.endpoint = "{gateway.endpoint}"',
        f'source.file {{ path = "s3://{feed.bucket}/in", max_files_per_trigger = 50 }}',
        "destination.lineage = true",
    )
    feed.set(
        f'source.queue {{ endpoint = "{gateway.endpoint}", long_polling_wait_time_seconds = 1 }}'
        if has_queue
        else "source.queue = null"
    )
    if mode == "queue":
        feed.with_backfill("source.queue.backfill.interval = 3s")
    if mode == "deliveries":
        feed.set(
            'source.delivery { folder = "dt=*", min_rows_ratio = 0 }',
            f'source.after_load {{ action = move, to = "s3://{feed.bucket}/done", after = 0 }}',
            "destination.mode = replace_delivery",
        )
    many = with_feeds(feed) if mode == "feeds" else None
    campaign = Campaign(feed, processes, gateway, has_queue, f"{SEED} {mode} {feed.way}", many)
    with Gateway(moto) as before_catalog:
        if catalog == "glue":
            server = catalogs.glue(moto)
            feed.reader = server.reader
            feed.set(f"catalog = {json.dumps(server.options)}")
            assert feed.outside  # Another writer, which meets none of the faults.
            feed.set(f'catalog.glue.endpoint = "{before_catalog.endpoint}"')
            campaign.unsettle_catalog(before_catalog)
        campaign.run(KILLS or 3, mishaps_a_driver=1 if KILLS else 2)
    if catalog == "glue":
        feed.set(f'catalog.glue.endpoint = "{moto}"')

    drain = ("--set", "source.file.max_files_per_trigger=10000", "--once")
    if mode == "queue":
        drain += ("--set", "source.queue.backfill.interval=0")
    last = processes.icefeed("run", many or feed.conf, *drain)
    assert last.wait() in (0, 3), last.log
    if mode == "deliveries":
        confirm_rewrites(processes, feed, campaign.tally)
    campaign.count_batches()
    print(f"\n{mode}, {feed.way}, {catalog}: {dict(sorted(campaign.tally.items()))}")

    assert differences(feed.ids(), campaign.uploader.ids()) == ([], [])
    assert differences(feed.rejected_ids(), campaign.uploader.ids(bad=True)) == ([], [])
    assert feed.is_done() or not has_queue
    for line in processes.icefeed("verify", many or feed.conf, "--json").succeed().out.splitlines():
        assert (json.loads(line)["set_aside"], json.loads(line)["not_checked"]) == ([], [])
    if mode in ("feeds", "deliveries"):
        # Of several feeds, one may have had to wait for another.
        processes.icefeed("run", many or feed.conf, *drain).succeed()
        listed = feed.s3.get_paginator("list_objects_v2").paginate(Bucket=feed.bucket)
        keys = set(listed.search("Contents[].Key"))
        for name in campaign.uploader.files:
            # A reject keeps its file in the source, and with it the file's whole delivery.
            together = name.partition("/")[0] + "/" if mode == "deliveries" else name
            stays = bool(campaign.uploader.ids(together, bad=True))
            assert (f"in/{name}" in keys, f"done/{name}" in keys) == (stays, not stays), name
    if many:
        assert campaign.tally["feeds failed"]
        stem = feed.table
        for folder in {name.partition("/")[0] for name in campaign.uploader.files}:
            feed.table = f"{stem}_{folder}"
            assert differences(feed.ids(), campaign.uploader.ids(f"{folder}/")) == ([], [])
