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
    parse_time,
    read_feeds_to_change,
    run_for_each_feed,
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
    given = [choice for choice in (checkpoint, before, tables) if choice]
    if len(conf) > 1 or len(given) != 1 or Path(checkpoint or "").is_file():
        raise ConfigError(
            "Give either a checkpoint, --before or --tables: icefeed adopt CONF "
            "s3://bucket/checkpoint."
        )
    checkpoint_or_time = checkpoint or parse_time("--before", before)

    def adopt_tables(feed: Feed) -> None:
        registered = feed.adopt_tables()
        if as_json:
            print_json({"tables": registered})
        else:
            print(printable(f"Registered {', '.join(registered) or 'no table'}."))

    def adopt_files(feed: Feed) -> None:
        assert checkpoint_or_time
        adopted = feed.adopt(checkpoint_or_time, job_stopped=job_stopped)
        if as_json:
            print_json(adopted)
            return
        known = f" {adopted.known_files:,} more had been recorded." if adopted.known_files else ""
        files = counted(adopted.files, "file")
        print(f"Adopted {files}, as unverified.{known} All others will load.")

    feeds = read_feeds_to_change(Path(conf[0]) if conf else None, overrides, names)
    run_for_each_feed(feeds, adopt_files if checkpoint_or_time else adopt_tables, as_json)
