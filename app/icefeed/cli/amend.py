"""`icefeed reload` and `icefeed undo`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    GLOB_HELP,
    SET_ASIDE,
    FeedNames,
    JobStopped,
    Overrides,
    conf_and_globs,
    for_each,
    to_change,
)
from icefeed.logs import counted, printable

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONF] GLOB...", help=GLOB_HELP, show_default=False),
]


def reload(
    words: Words = None,
    rolled_back: Annotated[
        bool, typer.Option("--rolled-back", help="Load again what a rollback removed.")
    ] = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Replace the rows of loaded files by their present content."""
    conf, globs = conf_and_globs(words or [], is_required=not rolled_back)

    def one(feed: Feed) -> int:
        done = feed.reload(*globs, rolled_back=rolled_back, job_stopped=job_stopped)
        files = counted(done.file_count - done.files_set_aside, "file")
        rows, rejects = counted(done.rows_loaded, "row"), counted(done.rows_rejected, "reject")
        print(f"Reloaded {files}: {rows}, {rejects}.")
        if done.files_set_aside:
            print(f"{counted(done.files_set_aside, 'file')} could not be read; the log says why.")
        return SET_ASIDE * done.set_aside

    for_each(to_change(conf, overrides, names), one)


def undo(
    words: Words = None,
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
    conf, globs = conf_and_globs(words or [], is_required=not rolled_back)

    def one(feed: Feed) -> None:
        done = feed.undo(
            *globs, rolled_back=rolled_back, keep_rows=keep_rows, job_stopped=job_stopped
        )
        undone = [file.path for file in done.files if file.outcome == "undone"]
        aside = [file.path for file in done.files if file.outcome != "undone"]
        if undone or not (aside or keep_rows):
            _print_files("Undid", undone)
        if aside or keep_rows:
            _print_files("Put aside", aside)

    for_each(to_change(conf, overrides, names), one)


def _print_files(verb: str, paths: list[str]) -> None:
    print(f"{verb} {counted(len(paths), 'file')}.")
    for path in paths:
        print(printable(path))
