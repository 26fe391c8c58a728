"""`icefeed maintain`"""

from icefeed.api import Feed
from icefeed.cli.options import (
    Conf,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
)
from icefeed.logs import printable


def maintain(
    conf: Conf = None,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Compact the tables, expire their snapshots and delete unused files, now."""

    def maintain_feed(feed: Feed) -> None:
        for upkeep_result in feed.maintain(job_stopped=job_stopped):
            print(printable(str(upkeep_result)))

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), maintain_feed)
