"""`icefeed maintain`"""

from icefeed.api import Feed
from icefeed.cli.options import (
    Conf,
    FeedNames,
    JobStopped,
    Overrides,
    for_each,
    to_change,
)
from icefeed.logs import printable


def maintain(
    conf: Conf = None,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Compact the tables, expire their snapshots and delete unused files, now."""

    def one(feed: Feed) -> None:
        for tidied in feed.maintain(job_stopped=job_stopped):
            print(printable(str(tidied)))

    for_each(to_change(conf, overrides, names), one)
