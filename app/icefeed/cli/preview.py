"""`icefeed preview`"""

from typing import Annotated

import typer

from icefeed.cli.options import SET_ASIDE, AsJson, Conf, Overrides, read_settings, spark_conf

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
    overrides: Overrides = None,
) -> None:
    """Show the rows that a load would produce, and what it would set aside. Writes nothing."""
    settings = read_settings(conf, overrides)

    from icefeed.cli.output import json_line, plain_rows, print_table
    from icefeed.job.preview import Preview

    if limit is None and not as_json:
        limit = _ROWS_IN_A_TABLE
    load = Preview(settings, spark_conf(settings), paths or [])
    rows = (row for batch in load.batches(limit) for row in plain_rows(batch))
    if as_json:
        for row in rows:
            print(json_line(load.columns, row))
    elif load.columns:
        print_table(load.columns, rows)
    if load.set_aside:
        raise typer.Exit(SET_ASIDE)
