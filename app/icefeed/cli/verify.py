"""`icefeed verify`"""

from typing import Annotated

import typer

from icefeed.api import Feed, Verification
from icefeed.cli.options import (
    AsJson,
    ConfAndOptionalGlobs,
    FeedNames,
    JobStopped,
    Overrides,
    parse_time,
    read_feeds,
    read_feeds_to_change,
    run_for_each_feed,
    split_conf_and_globs,
)
from icefeed.cli.output import print_facts, print_json, print_rows
from icefeed.cli.status_text import outcomes_table, print_findings
from icefeed.errors import ConfigError
from icefeed.logs import counted, log


def verify(
    words: ConfAndOptionalGlobs = None,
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
    conf, globs = split_conf_and_globs(words or [])
    start = parse_time("--since", since)
    end = parse_time("--until", until)
    if accept and (globs or start or end):
        raise ConfigError("--accept is about the whole table. Name no files or times.")

    def verify_feed(feed: Feed) -> int:
        if accept:
            rows = feed.accept_rows(job_stopped=job_stopped)
            log.info(
                "Accepted that the table has %s %s than the ledger says.",
                counted(abs(rows), "row"),
                "more" if rows > 0 else "fewer",
            )
        verification = feed.verify(*globs, since=start, until=end)
        if as_json:
            print_json(verification)
        else:
            _print_verification(verification)
        return 1 if verification.differences else 0

    read = read_feeds_to_change if accept else read_feeds
    run_for_each_feed(read(conf, overrides, names), verify_feed, as_json)


def _print_verification(verification: Verification) -> None:
    facts = [("checked", what) for what in verification.checked]
    facts += [("not checked", what) for what in verification.not_checked]
    if verification.unverified_files:
        files = counted(verification.unverified_files, "file")
        facts.append(("unverified", f"{files} that an earlier job read"))
    print_facts(facts)
    print_rows(outcomes_table(verification.outcomes))
    print_findings("set aside", verification.set_aside)
    print_findings("difference", verification.differences)
    if verification.differences:
        print(f"\n{counted(len(verification.differences), 'difference')}.")
    else:
        print("\nNo differences.")
