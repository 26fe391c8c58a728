"""`icefeed maintain`"""

from icefeed.cli.options import Conf, Overrides, read_settings
from icefeed.cli.writing import GIVES_UP_SECONDS, JobStopped, writing_session
from icefeed.logs import printable
from icefeed.retry import Patience


def maintain(
    conf: Conf = None, job_stopped: JobStopped = False, overrides: Overrides = None
) -> None:
    """Compact the tables, expire their snapshots and delete unused files, now."""
    settings = read_settings(conf, overrides)

    from icefeed.job.upkeep import maintain_now

    with writing_session(settings, job_stopped) as session:
        for tidied in maintain_now(settings, session, Patience(GIVES_UP_SECONDS)):
            print(printable(str(tidied)), flush=True)
