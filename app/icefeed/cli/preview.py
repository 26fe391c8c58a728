"""`icefeed preview`"""

from typing import Annotated

import typer

from icefeed.api import Feed
from icefeed.cli.options import (
    SET_ASIDE,
    AsJson,
    Conf,
    FeedNames,
    Overrides,
    for_each,
    read_feeds,
)
from icefeed.cli.output import plain_rows, print_json_rows, print_table
from icefeed.logs import log

_ROWS_IN_A_TABLE = 20


def preview(
    conf: Conf = None,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Defaults to the source's files, oldest first."),
    ] = None,
    as_json: AsJson = False,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"The most rows to show: {_ROWS_IN_A_TABLE}, or all with --json."),
    ] = None,
    as_records: Annotated[
        bool, typer.Option("--records", help="Show the records before the transform.")
    ] = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show the rows that a load would produce, and what it would set aside. Writes nothing."""
    if limit is None and not as_json:
        limit = _ROWS_IN_A_TABLE

    def one(feed: Feed) -> int:
        if (to := feed.settings.destination).is_keyed:
            log.info("These are the rows before the %s, which merges those of one key.", to.mode)
        found = feed.preview(
            paths or (), limit, as_records, on_rows=print_json_rows if as_json else None
        )
        if found.rows.column_names:
            print_table(found.rows.column_names, plain_rows(found.rows))
        return SET_ASIDE * found.set_aside

    for_each(read_feeds(conf, overrides, names).holding(*paths or ()), one, as_json)
