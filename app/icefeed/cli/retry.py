"""`icefeed retry`"""

import typer

from icefeed.cli.options import (
    SET_ASIDE,
    AsJson,
    Overrides,
    SomeFiles,
    conf_and_globs,
    read_settings,
)
from icefeed.cli.writing import GIVES_UP_SECONDS, JobStopped, writing_session
from icefeed.logs import counted
from icefeed.retry import Patience


def retry(
    words: SomeFiles = None,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Load rejected rows, and failed and skipped files, with the present config."""
    conf, globs = conf_and_globs(words or [])
    settings = read_settings(conf, overrides)

    from icefeed.cli.output import print_json
    from icefeed.job.retrying import Retrier

    with writing_session(settings, job_stopped) as session:
        totals = Retrier(settings, session, Patience(GIVES_UP_SECONDS)).retry(globs)
    if as_json:
        print_json(totals)
    elif totals.files:
        print(
            f"Retried {counted(totals.files, 'file')}: {counted(totals.rows, 'row')} loaded. "
            f"Still set aside: {counted(totals.rejects, 'reject')}, "
            f"{counted(totals.files_set_aside, 'file')}."
        )
    else:
        print("No file or rejected row is there to retry.")
    if totals.set_aside:
        raise typer.Exit(SET_ASIDE)
