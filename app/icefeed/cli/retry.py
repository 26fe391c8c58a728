"""`icefeed retry`"""

import json

import typer

from icefeed.cli.options import (
    SET_ASIDE,
    AsJson,
    JobStopped,
    Overrides,
    SomeFiles,
    conf_and_globs,
    read_feed,
)
from icefeed.logs import counted


def retry(
    words: SomeFiles = None,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    overrides: Overrides = None,
) -> None:
    """Load rejected rows, and failed and skipped files, with the present config."""
    conf, globs = conf_and_globs(words or [])
    done = read_feed(conf, overrides).retry(*globs, job_stopped=job_stopped)
    if as_json:
        rows = {
            "rows": done.rows_loaded,
            "rejects": done.rows_rejected,
            "filtered": done.rows_filtered,
        }
        print(
            json.dumps({"files": done.file_count, **rows, "files_set_aside": done.files_set_aside})
        )
    elif done.file_count:
        print(
            f"Retried {counted(done.file_count, 'file')}: {counted(done.rows_loaded, 'row')} "
            f"loaded. Still set aside: {counted(done.rows_rejected, 'reject')}, "
            f"{counted(done.files_set_aside, 'file')}."
        )
    else:
        print("No file or rejected row is there to retry.")
    if done.set_aside:
        raise typer.Exit(SET_ASIDE)
