"""`icefeed rebuild`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
    Conf,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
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

    def rebuild_feed(feed: Feed) -> int:
        result = feed.rebuild(dry_run=dry_run, whole=whole, job_stopped=job_stopped)
        files = counted(result.file_count - result.files_set_aside, "file")
        if dry_run:
            print(f"Would rebuild the table from {files}.")
        else:
            rows = counted(result.rows_loaded, "row")
            rejects = counted(result.rows_rejected, "reject")
            print(f"Rebuilt the table from {files}: {rows}, {rejects}.")
        for change in result.changes:
            print(f"  {printable(change)}")
        if result.files_set_aside:
            print(f"{counted(result.files_set_aside, 'file')} failed again; the log says why.")
        return EXIT_SET_ASIDE if result.set_aside else 0

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), rebuild_feed)
