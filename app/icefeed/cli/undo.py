"""`icefeed undo`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    ConfAndGlobs,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
    split_conf_and_globs,
)
from icefeed.logs import counted, printable


def undo(
    words: ConfAndGlobs = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Accept a rollback: what it removed stays out.")
    ] = False,
    keep_rows: Annotated[
        bool, typer.Option("--keep-rows", help="Only put aside what has failed or was skipped.")
    ] = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Remove the rows of loaded files, or put failed ones aside. They then stay out."""
    conf, globs = split_conf_and_globs(words or [], needs_glob=not rolled_back)

    def undo_in_feed(feed: Feed) -> None:
        result = feed.undo(
            *globs, rolled_back=rolled_back, keep_rows=keep_rows, job_stopped=job_stopped
        )
        undone = [file.path for file in result.files if file.outcome == "undone"]
        put_aside = [file.path for file in result.files if file.outcome != "undone"]
        if undone or not (put_aside or keep_rows):
            _print_files("Undid", undone)
        if put_aside or keep_rows:
            _print_files("Put aside", put_aside)

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), undo_in_feed)


def _print_files(verb: str, paths: list[str]) -> None:
    print(f"{verb} {counted(len(paths), 'file')}.")
    for path in paths:
        print(printable(path))
