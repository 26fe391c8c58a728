"""`icefeed status`

`commands/status.py` finds the values, `status_text.py` has the lines and columns that show them,
and `status_page.py` lays those out for `--html`.
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Feeds, IcefeedError, Status
from icefeed.cli import status_text
from icefeed.cli.options import (
    AsJson,
    ConfAndOptionalGlobs,
    FeedNames,
    Overrides,
    parse_time,
    read_feeds,
    split_conf_and_globs,
)
from icefeed.cli.output import print_facts, print_json, print_rows, print_table
from icefeed.cli.status_page import render_page
from icefeed.cli.status_text import print_findings
from icefeed.logs import log_prefix


def status(
    words: ConfAndOptionalGlobs = None,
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
    conf, globs = split_conf_and_globs(words or [])
    start = parse_time("--since", since)
    feeds = read_feeds(conf, overrides, names)
    statuses = list(feeds.status(*globs, since=start).values())
    if as_json:
        for feed_status in statuses:
            print_json(feed_status)
    elif feeds.is_single or (names and len(statuses) == 1):
        for feed_status in statuses:
            with log_prefix(None if feeds.is_single else feed_status.job):
                _print_in_full(feed_status)
    else:
        headings, *rows = status_text.overview_table(statuses)
        print_table(headings, rows)
    if html:
        _write_page(html, feeds, statuses, conf, start)
    are_all_well = all(feed_status.is_well for feed_status in statuses)
    raise typer.Exit(1 if check and not are_all_well else 0)


def _print_in_full(feed_status: Status) -> None:
    print_facts(status_text.facts(feed_status))
    print_rows(status_text.outcomes_table(feed_status.outcomes))
    print_rows(status_text.field_changes_table(feed_status))
    print_findings("waiting", feed_status.waiting)
    print_findings("unresolved", feed_status.unresolved)
    print_findings("last set aside", status_text.resolved_set_aside(feed_status))


def _write_page(
    path: Path, feeds: Feeds, statuses: list[Status], conf: Path | None, since: datetime | None
) -> None:
    with_table = {feed_status.job for feed_status in statuses if feed_status.table}
    rejects = {feed.name: feed.rejects(since) for feed in feeds.each() if feed.name in with_table}
    try:
        path.write_text(render_page(statuses, rejects, conf, feeds.is_single), encoding="utf-8")
    except OSError as error:
        raise IcefeedError(f"Cannot write {path}: {error.strerror}. Choose another.") from error
