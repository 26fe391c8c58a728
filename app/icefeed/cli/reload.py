"""`icefeed reload`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
    ConfAndGlobs,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
    split_conf_and_globs,
)
from icefeed.logs import counted


def reload(
    words: ConfAndGlobs = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Load again what a rollback removed.")
    ] = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Replace the rows of loaded files by their present content."""
    conf, globs = split_conf_and_globs(words or [], needs_glob=not rolled_back)

    def reload_feed(feed: Feed) -> int:
        result = feed.reload(*globs, rolled_back=rolled_back, job_stopped=job_stopped)
        files = counted(result.file_count - result.files_set_aside, "file")
        rows = counted(result.rows_loaded, "row")
        rejects = counted(result.rows_rejected, "reject")
        print(f"Reloaded {files}: {rows}, {rejects}.")
        if result.files_set_aside:
            print(f"{counted(result.files_set_aside, 'file')} could not be read; the log says why.")
        return EXIT_SET_ASIDE if result.set_aside else 0

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), reload_feed)
