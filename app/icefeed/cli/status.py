"""`icefeed status`"""

from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Finding, IcefeedError, Status
from icefeed.cli import facts
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    Overrides,
    SomeFiles,
    conf_and_globs,
    read_feeds,
    time_of,
)
from icefeed.cli.output import print_facts, print_json, print_table
from icefeed.cli.page import page
from icefeed.logs import naming

_MOST_SHOWN = 50


def status(
    words: SomeFiles = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only files recorded since: 2h, or a time.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 on a failure, an unresolved file, a warning or an unmet `expect`.",
        ),
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a page.", dir_okay=False)
    ] = None,
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show whether the job works, what it has loaded, and what waits or is set aside."""
    conf, globs = conf_and_globs(words or [])
    start = time_of("--since", since)
    feeds = read_feeds(conf, overrides, names)
    found = list(feeds.status(*globs, since=start).values())
    if as_json or feeds.is_single or (names and len(found) == 1):
        for one in found:
            with naming(None if feeds.is_single else one.job):
                (print_json if as_json else _print)(one)
    else:
        columns, *rows = facts.overview(found)
        print_table(columns, rows)
    if html:
        asked = {one.job for one in found if one.table}
        kinds = {feed.name: feed.rejects(start) for feed in feeds.each() if feed.name in asked}
        try:
            html.write_text(page(found, kinds, conf, feeds.is_single), encoding="utf-8")
        except OSError as error:
            raise IcefeedError(f"Cannot write {html}: {error.strerror}. Choose another.") from error
    raise typer.Exit(int(check and not all(one.is_well for one in found)))


def print_rows(table: facts.Rows) -> None:
    """Nothing, if there are none."""
    if rows := table[1:]:
        print()
        print_table(table[0], rows)


def print_findings(title: str, findings: list[Finding]) -> None:
    print_rows(facts.findings(title, findings[:_MOST_SHOWN]))
    if len(findings) > _MOST_SHOWN:
        print(f"And {len(findings) - _MOST_SHOWN:,} more, which --json lists.")


def _print(found: Status) -> None:
    print_facts(facts.facts(found))
    print_rows(facts.outcomes(found.outcomes))
    print_rows(facts.fields(found))
    print_findings("waiting", found.waiting)
    print_findings("unresolved", found.unresolved)
    print_findings("last set aside", facts.resolved_set_aside(found))
