"""Campaigns on merges: with one driver, and with a rival that runs the same job all the while."""

import json

import pytest

from tests.chaos.campaign import KILLS, SEED, Campaign, differences

pytestmark = pytest.mark.long
CAMPAIGNS = [
    pytest.param("upsert", "merge-on-read", "local", id="upsert-two-drivers"),
    pytest.param("history", "merge-on-read", None, id="history"),
    pytest.param("upsert", "merge-on-read", "spark", id="upsert-both", marks=pytest.mark.with_sql),
    pytest.param("upsert", "copy-on-write", None, id="upsert-copy-on-write"),
    pytest.param("history", "copy-on-write", "local", id="history-two-drivers"),
]


@pytest.mark.parametrize(("mode", "writes", "rival"), CAMPAIGNS if KILLS else CAMPAIGNS[:3])
def test_each_key_has_the_rows_of_its_records(processes, queue_feed, gateway, mode, writes, rival):
    feed = queue_feed
    feed.set(f"""
        aws.endpoint = "{gateway.endpoint}"
        source.queue = null
        source.file {{ path = "s3://{feed.bucket}/in", max_files_per_trigger = 50 }}
        source.schema = [
          {{ name: id, type: int }}, {{ name: twin, type: int }}, {{ name: qty, type: int }}
          {{ name: at, type: bigint }}, {{ name: note, type: string }}, {{ name: op, type: string }}
        ]
        destination {{ mode = {mode}, keys = [id], order_by = at, delete_when = "op = 'D'" }}
        destination.properties {{ "write.merge.mode" = {writes} }}""")
    seed = f"{SEED} {mode} {writes} {rival}"
    campaign = Campaign(feed, processes, gateway, has_queue=False, seed=seed, rival_engine=rival)
    campaign.run(KILLS or 3, mishaps_a_driver=1)

    drain = ("--set", "source.file.max_files_per_trigger=10000", "--once")
    last = processes.icefeed("run", feed.conf, *drain)
    assert last.wait() in (0, 3), last.log
    campaign.count_batches()
    print(f"\n{mode}, {writes}, rival {rival}: {dict(sorted(campaign.tally.items()))}")

    changer = campaign.uploader
    changer.check()
    assert differences(changer.landed_ids(), changer.ids()) == ([], [])
    assert differences(feed.rejected_ids(), changer.ids(bad=True)) == ([], [])
    verified = processes.icefeed("verify", feed.conf, "--json").succeed()
    assert json.loads(verified.out)["set_aside"] == []
