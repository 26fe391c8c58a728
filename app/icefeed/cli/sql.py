"""`icefeed sql`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from icefeed.cli.options import AsJson, Overrides, read_feed
from icefeed.cli.output import plain_rows, print_json_rows, print_table
from icefeed.errors import ConfigError


def sql(
    words: Annotated[list[str], typer.Argument(metavar="[CONF] QUERY", help="Spark SQL.")],
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Run a query against the job's catalog."""
    *conf, query = words
    if len(conf) > 1 or os.path.isfile(query):
        raise ConfigError('Give one query, in quotes: icefeed sql CONF "SELECT * FROM orders".')
    rows = read_feed(Path(conf[0]) if conf else None, overrides).sql(query)
    if rows is not None and as_json:
        print_json_rows(rows)
    elif rows is not None:
        print_table(rows.column_names, plain_rows(rows))
