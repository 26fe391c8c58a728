"""`icefeed rebuild`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    SET_ASIDE,
    Conf,
    FeedNames,
    JobStopped,
    Overrides,
    for_each,
    to_change,
)
from icefeed.logs import counted, printable


def rebuild(
    conf: Conf = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and write nothing.")
    ] = False,
    whole: Annotated[
        bool,
        typer.Option(
            "--whole", help="Also remove rows that no file brings, such as other writers'."
        ),
    ] = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Read all loaded files again, and replace the table's rows, schema and partitioning."""

    def one(feed: Feed) -> int:
        done = feed.rebuild(dry_run=dry_run, whole=whole, job_stopped=job_stopped)
        files = counted(done.file_count - done.files_set_aside, "file")
        if dry_run:
            print(f"Would rebuild the table from {files}.")
        else:
            rows, rejects = counted(done.rows_loaded, "row"), counted(done.rows_rejected, "reject")
            print(f"Rebuilt the table from {files}: {rows}, {rejects}.")
        for change in done.changes:
            print(f"  {printable(change)}")
        if done.files_set_aside:
            print(f"{counted(done.files_set_aside, 'file')} failed again; the log says why.")
        return SET_ASIDE if done.set_aside else 0

    for_each(to_change(conf, overrides, names), one)
