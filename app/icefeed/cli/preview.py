"""`icefeed preview`"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from icefeed.cli.options import SET_ASIDE, AsJson, Conf, Overrides, read_settings, spark_conf
from icefeed.logs import log

_ROWS_IN_A_TABLE = 20
_WITH_TEXT = "destination.rejects.keep_text=true"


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
    settings = read_settings(conf, [*(overrides or ()), *[_WITH_TEXT] * as_records])

    from icefeed.job.preview import Preview

    if limit is None and not as_json:
        limit = _ROWS_IN_A_TABLE
    if (mode := settings.destination.mode) != "append":
        log.info("These are the rows before the %s, which merges those of one key.", mode)
    with tempfile.TemporaryDirectory(prefix="icefeed-") as folder:
        load = Preview(settings, spark_conf(settings), paths or [], Path(folder))
        if settings.transform and load.schema and not as_records:
            from icefeed.job.inspection import session_for_sql
            from icefeed.job.preview_sql import SqlPreview

            with session_for_sql(settings) as (settings, session):
                rows = SqlPreview(load, settings, session)
                _print(rows.columns, rows.batches(limit), as_json)
        else:
            _print(load.columns, load.batches(limit), as_json)
    if load.set_aside:
        raise typer.Exit(SET_ASIDE)


def _print(columns: list[str], batches: Iterable[Any], as_json: bool) -> None:
    from icefeed.cli.output import json_line, plain_rows, print_table

    rows = (row for batch in batches for row in plain_rows(batch))
    if as_json:
        for row in rows:
            print(json_line(columns, row))
    elif columns:
        print_table(columns, rows)
