"""`icefeed preview`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
    AsJson,
    Conf,
    FeedNames,
    Overrides,
    read_feeds,
    run_for_each_feed,
)
from icefeed.cli.output import ROWS_IN_A_TABLE, plain_rows, print_json_rows, print_table
from icefeed.logs import log


def preview(
    conf: Conf = None,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Defaults to the source's files, oldest first."),
    ] = None,
    as_json: AsJson = False,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"The most rows to show: {ROWS_IN_A_TABLE}, or all with --json."),
    ] = None,
    as_records: Annotated[
        bool, typer.Option("--records", help="Show the records before the transform.")
    ] = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show the rows that a load would produce, and what it would set aside. Writes nothing."""
    if limit is None and not as_json:
        limit = ROWS_IN_A_TABLE

    def preview_feed(feed: Feed) -> int:
        destination = feed.settings.destination
        if destination.is_keyed:
            log.info(
                "These are the rows before the %s, which merges those of one key.", destination.mode
            )
        on_rows = print_json_rows if as_json else None
        result = feed.preview(paths or (), limit, as_records, on_rows=on_rows)
        if result.rows.column_names:
            print_table(result.rows.column_names, plain_rows(result.rows))
        return EXIT_SET_ASIDE if result.set_aside else 0

    feeds = read_feeds(conf, overrides, names).for_preview().holding(*paths or ())
    run_for_each_feed(feeds, preview_feed, as_json)
