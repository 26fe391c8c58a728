"""`icefeed verify`"""

from typing import Annotated

import typer

from icefeed.api import Feed, Verification
from icefeed.cli.facts import outcomes
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    JobStopped,
    Overrides,
    SomeFiles,
    conf_and_globs,
    for_each,
    read_feeds,
    time_of,
    to_change,
)
from icefeed.cli.output import print_facts, print_json
from icefeed.cli.status import print_findings, print_rows
from icefeed.errors import ConfigError
from icefeed.logs import counted, log


def verify(
    words: SomeFiles = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only files modified since: 2h, or a time.")
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="T", help="Only files modified before; spares those on their way."),
    ] = None,
    accept: Annotated[
        bool,
        typer.Option(
            "--accept",
            help="First record that the table's number of rows is right, as after your own DELETE.",
        ),
    ] = False,
    as_json: AsJson = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Compare source, ledger and table. Exits with 1 if they differ."""
    conf, globs = conf_and_globs(words or [])
    start, end = time_of("--since", since), time_of("--until", until)
    if accept and (globs or start or end):
        raise ConfigError("--accept is about the whole table. Name no files or times.")

    def one(feed: Feed) -> int:
        if accept:
            rows = feed.accept_rows(job_stopped=job_stopped)
            log.info(
                "Accepted that the table has %s %s than the ledger says.",
                counted(abs(rows), "row"),
                "more" if rows > 0 else "fewer",
            )
        found = feed.verify(*globs, since=start, until=end)
        (print_json if as_json else _print)(found)
        return int(bool(found.differences))

    for_each((to_change if accept else read_feeds)(conf, overrides, names), one, as_json)


def _print(found: Verification) -> None:
    facts = [("checked", what) for what in found.checked]
    facts += [("not checked", what) for what in found.not_checked]
    if found.unverified_files:
        facts.append(
            ("unverified", f"{counted(found.unverified_files, 'file')} that an earlier job read")
        )
    print_facts(facts)
    print_rows(outcomes(found.outcomes))
    print_findings("set aside", found.set_aside)
    print_findings("difference", found.differences)
    print(
        f"\n{counted(len(found.differences), 'difference')}."
        if found.differences
        else "\nNo differences."
    )
