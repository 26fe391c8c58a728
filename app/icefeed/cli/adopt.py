"""`icefeed adopt`"""

from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    JobStopped,
    Overrides,
    for_each,
    time_of,
    to_change,
)
from icefeed.cli.output import print_json
from icefeed.errors import ConfigError
from icefeed.logs import counted, printable


def adopt(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONF] [CHECKPOINT]",
            help="The checkpoint of the Spark file stream, which must have been stopped.",
            show_default=False,
        ),
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="T", help="Adopt the files modified before this time.")
    ] = None,
    tables: Annotated[
        bool, typer.Option("--tables", help="Register the job's tables after catalog.db was lost.")
    ] = False,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Record the files that an earlier job loaded, so that they never load again."""
    conf = list(words or ())
    checkpoint = conf.pop() if conf and before is None and not tables else None
    ways = sum(map(bool, (checkpoint, before, tables)))
    if len(conf) > 1 or ways != 1 or Path(checkpoint or "").is_file():
        raise ConfigError(
            "Give either a checkpoint, --before or --tables: icefeed adopt CONF "
            "s3://bucket/checkpoint."
        )
    what = checkpoint or time_of("--before", before)

    def register(feed: Feed) -> None:
        found = feed.adopt_tables()
        if as_json:
            print_json({"tables": found})
        else:
            print(printable(f"Registered {', '.join(found) or 'no table'}."))

    def record(feed: Feed) -> None:
        assert what
        adopted = feed.adopt(what, job_stopped=job_stopped)
        if as_json:
            print_json(adopted)
            return
        known = f" {adopted.known_files:,} more had been recorded." * bool(adopted.known_files)
        files = counted(adopted.files, "file")
        print(f"Adopted {files}, as unverified.{known} All others will load.")

    feeds = to_change(Path(conf[0]) if conf else None, overrides, names)
    for_each(feeds, record if what else register, as_json)
