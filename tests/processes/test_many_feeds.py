"""Feeds of every kind in one real driver."""

import pytest

from tests.support.many import Many
from tests.support.processes import ROOT

pytestmark = [pytest.mark.long, pytest.mark.jvm]


@pytest.mark.platform
@pytest.mark.parametrize("is_submitted", [False, True])
def test_both_engines_and_both_formats_share_a_driver(lone_feed, processes, is_submitted):
    many = Many(lone_feed).folders(
        "feeds.all.overrides.merged.destination { mode = upsert, keys = [id] }",
        "feeds.all.overrides.delta.destination.format = delta",
        f'checkpoint_location = "{lone_feed.folder}/checkpoints"',
    )
    tables = ("appended", "merged", "delta")
    for name in tables:
        many.upload(f"{name}/1", [1, 1])
    pid_file = lone_feed.folder / "pid"
    command = ("spark-submit", ROOT / "app/driver.py") if is_submitted else ("icefeed", "run")
    driver = processes.start(*command, many.conf, env={"ICEFEED_PID_FILE": str(pid_file)})
    driver.wait_for(lambda: driver.log.count(", 2 rows") == 3, "the first batches")
    for name in tables:
        many.upload(f"{name}/2", [2])
    driver.wait_for(lambda: driver.log.count(", 1 row") == 3, "the second batches")
    processes.start("kill", pid_file.read_text().strip()).succeed()
    driver.succeed()

    assert "has failed" not in driver.log
    assert ("default.appended: The engine is local" in driver.log) != is_submitted
    on_spark = tables if is_submitted else ["delta"]
    checkpoints = {path.name for path in (lone_feed.folder / "checkpoints").iterdir()}
    assert checkpoints == {f"default.{name}" for name in on_spark}
    assert (many.ids("appended"), many.ids("merged")) == ([1, 1, 2], [1, 2])
    lone_feed.format = "delta"
    assert many.ids("delta") == [1, 1, 2]
