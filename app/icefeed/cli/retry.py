"""`icefeed retry`"""

from typing import Annotated

import typer

from icefeed.api import Feed, Result
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
    AsJson,
    ConfAndOptionalGlobs,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
    split_conf_and_globs,
)
from icefeed.cli.output import print_json
from icefeed.logs import counted


def retry(
    words: ConfAndOptionalGlobs = None,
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
    conf, globs = split_conf_and_globs(words or [])

    def retry_feed(feed: Feed) -> int:
        result = feed.retry(*globs, whole=whole, job_stopped=job_stopped)
        _print_result(result, as_json)
        return EXIT_SET_ASIDE if result.set_aside else 0

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), retry_feed, as_json)


def _print_result(result: Result, as_json: bool) -> None:
    if as_json:
        counts = {
            "files": result.file_count,
            "rows": result.rows_loaded,
            "rejects": result.rows_rejected,
            "filtered": result.rows_filtered,
            "files_set_aside": result.files_set_aside,
        }
        print_json(counts)
    elif result.file_count:
        print(
            f"Retried {counted(result.file_count, 'file')}: {counted(result.rows_loaded, 'row')} "
            f"loaded. Still set aside: {counted(result.rows_rejected, 'reject')}, "
            f"{counted(result.files_set_aside, 'file')}."
        )
    else:
        print("No file or rejected row is there to retry.")
