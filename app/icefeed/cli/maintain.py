"""`icefeed maintain`"""

from icefeed.cli.options import Conf, JobStopped, Overrides, read_feed
from icefeed.logs import printable


def maintain(
    conf: Conf = None, job_stopped: JobStopped = False, overrides: Overrides = None
) -> None:
    """Compact the tables, expire their snapshots and delete unused files, now."""
    for tidied in read_feed(conf, overrides).maintain(job_stopped=job_stopped):
        print(printable(str(tidied)))
