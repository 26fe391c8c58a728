"""`icefeed preview`"""

from typing import Annotated

import typer

from icefeed.cli.options import SET_ASIDE, AsJson, Conf, Overrides, read_feed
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
    overrides: Overrides = None,
) -> None:
    """Show the rows that a load would produce, and what it would set aside. Writes nothing."""
    feed = read_feed(conf, overrides)
    if limit is None and not as_json:
        limit = _ROWS_IN_A_TABLE
    if (mode := feed.settings.destination.mode) != "append":
        log.info("These are the rows before the %s, which merges those of one key.", mode)
    found = feed.preview(
        paths or (), limit, as_records, on_rows=print_json_rows if as_json else None
    )
    if found.rows.column_names:
        print_table(found.rows.column_names, plain_rows(found.rows))
    if found.set_aside:
        raise typer.Exit(SET_ASIDE)
