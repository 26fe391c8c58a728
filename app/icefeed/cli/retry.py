"""`icefeed retry`"""

from typing import Annotated

import typer

from icefeed.api import Feed, Result
from icefeed.cli.options import (
    SET_ASIDE,
    AsJson,
    FeedNames,
    JobStopped,
    Overrides,
    SomeFiles,
    conf_and_globs,
    for_each,
    to_change,
)
from icefeed.cli.output import print_json
from icefeed.logs import counted


def retry(
    words: SomeFiles = None,
    whole: Annotated[
        bool,
        typer.Option(
            "--whole", help="Take the parts that the named deliveries have now for all of them."
        ),
    ] = False,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Load rejected rows, and failed and skipped files, with the present config."""
    conf, globs = conf_and_globs(words or [])

    def one(feed: Feed) -> int:
        done = feed.retry(*globs, whole=whole, job_stopped=job_stopped)
        _print(done, as_json)
        return SET_ASIDE * done.set_aside

    for_each(to_change(conf, overrides, names), one, as_json)


def _print(done: Result, as_json: bool) -> None:
    if as_json:
        rows = {
            "rows": done.rows_loaded,
            "rejects": done.rows_rejected,
            "filtered": done.rows_filtered,
        }
        print_json({"files": done.file_count, **rows, "files_set_aside": done.files_set_aside})
    elif done.file_count:
        print(
            f"Retried {counted(done.file_count, 'file')}: {counted(done.rows_loaded, 'row')} "
            f"loaded. Still set aside: {counted(done.rows_rejected, 'reject')}, "
            f"{counted(done.files_set_aside, 'file')}."
        )
    else:
        print("No file or rejected row is there to retry.")
